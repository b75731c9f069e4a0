"""Dynamic sizes in torch's `ShapeEnv`, which has no public way to declare or read a symbol."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges


def example_size(env: Any, symbol: sympy.Symbol) -> int | None:
    example = env.backed_var_to_val.get(symbol)
    return None if example is None else int(example)


def declare(env: ShapeEnv, symbol: sympy.Symbol, low: Any, high: Any, example: int | None) -> None:
    if example is None:
        # Keeps the symbols that tracing makes from taking this one's name.
        while env.create_unbacked_symint().node.expr != symbol and symbol not in env.var_to_range:
            pass
        env.pending_fresh_unbacked_symbols.clear()
    else:
        env.add_backed_var_to_val(symbol, example)
        # Export traces sizes as 2 or more, and lets the graph stand for 0 and 1 as well.
        low = max(low, min(2, example))
    env.var_to_range.pop(symbol, None)
    env._update_var_to_range(symbol, ValueRanges(low, high), is_constraint=True)


@contextmanager
def for_every_size() -> Iterator[None]:
    """Runs fake ops as export does, so that none fixes or limits a dynamic size.

    Otherwise a convolution picks a kernel by the batch, and C++ kernels such as `slice` and `pad`
    read a symbolic size as the example's.
    """
    with _ignore_backend_decomps(), enable_python_dispatcher():
        yield


def depends_on_data(size: Any) -> bool:
    """Whether it is the symbol of a size that only running the model can tell."""
    return isinstance(size, sympy.Symbol) and symbol_is_type(size, SymT.UNBACKED_INT)


def value_range(low: Any, high: Any) -> Any:
    return ValueRanges(low, high)


def symbolic(env: ShapeEnv, expr: sympy.Basic) -> Any:
    """A `SymInt`, `SymFloat` or `SymBool` for an expression of declared symbols."""
    example = expr.xreplace(env.backed_var_to_val)
    if not isinstance(expr, sympy.Expr):
        return torch.SymBool(
            SymNode(expr, env, bool, None if example.free_symbols else bool(example))
        )
    if expr.is_integer:
        return env.create_symintnode(expr, hint=None if example.free_symbols else int(example))
    return torch.SymFloat(
        SymNode(expr, env, float, None if example.free_symbols else float(example))
    )
