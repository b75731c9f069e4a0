"""The dtypes, shapes and symbols of a `.pt2`, as the fake values that `meta["val"]` holds."""

import re
from typing import Any

import sympy
import torch
from torch._export.serde import serialize
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from hetq.upstream.pt2.sizes import Sizes

DTYPES = serialize._SERIALIZE_TO_TORCH_DTYPE
LAYOUTS = serialize._SERIALIZE_TO_TORCH_LAYOUT
MEMORY_FORMATS = serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT
CPU = torch.device("cpu")
_META = torch.device("meta")

_FUNCTIONS: dict[str, Any] = {
    "int_oo": int_oo,
    **{
        name: value
        for name, value in vars(functions).items()
        if isinstance(value, type) and issubclass(value, sympy.Basic)
    },
}
_UNBACKED = re.compile(r"(u|zuf)(\d+)")


class Values:
    """Makes the fake values of one program, in one shape environment."""

    def __init__(self, ranges: dict[str, Any]) -> None:
        self._shapes = symbolic_shapes.ShapeEnv(assume_static_by_default=True)
        self._mode = FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=self._shapes
        )
        self._ranges = {
            name: ValueRanges(_bound(limits["min_val"], -int_oo), _bound(limits["max_val"], int_oo))
            for name, limits in ranges.items()
        }
        self._sizes = Sizes(_FUNCTIONS, self._shapes.add_backed_var_to_val, self._declare)
        self._seen: dict[str, Any] = {}
        self._unbound: set[sympy.Symbol] = set()

    @property
    def range_constraints(self) -> dict[Any, Any]:
        return {self._seen[k]: limits for k, limits in self._ranges.items() if k in self._seen}

    def tensor(self, meta: dict[str, Any]) -> FakeTensor:
        # Built directly: dispatching `empty_strided` through the fake mode costs ten times as much.
        empty = torch.empty_strided(
            [size["as_int"] if "as_int" in size else self.integer(size) for size in meta["sizes"]],
            [x["as_int"] if "as_int" in x else self.integer(x) for x in meta["strides"]],
            dtype=DTYPES[meta["dtype"]],
            device=_META,
        )
        return FakeTensor(self._mode, empty, CPU, requires_grad=meta["requires_grad"])

    def integer(self, entry: dict[str, Any]) -> Any:
        if "as_int" in entry:
            return int(entry["as_int"])
        expression, hint = self._sizes.read(entry["as_expr"])
        return self._shapes.create_symintnode(expression, hint=hint)

    def real(self, entry: dict[str, Any]) -> Any:
        if "as_float" in entry:
            return float(entry["as_float"])
        expression, hint = self._sizes.read(entry["as_expr"])
        return self._shapes.create_symfloatnode(expression, hint=hint)

    def boolean(self, entry: dict[str, Any]) -> Any:
        if "as_bool" in entry:
            return bool(entry["as_bool"])
        return self._shapes.create_symboolnode(self._sizes.read(entry["as_expr"])[0])

    def learn(self, node: torch.fx.Node) -> None:
        """Records which data-dependent sizes a node defines, and what it asserts about them."""
        if self._unbound and node.meta.get("val") is not None:
            bindings = symbolic_shapes._free_unbacked_symbols_with_path(
                node.meta["val"], (), shape_env=self._shapes, pending=self._unbound, simplify=True
            )
            if bindings:
                node.meta["unbacked_bindings"] = bindings
        if self._seen and node.target is torch.ops.aten._assert_scalar.default:
            claim = getattr(node.args[0], "meta", {}).get("val")
            if isinstance(claim, torch.SymBool):
                self._shapes.guard_or_defer_runtime_assert(claim.node.expr, "", node)

    def _declare(self, part: Any) -> None:
        name = str(part)
        if part.is_number or name in self._seen:
            return
        self._seen[name] = part
        if part.is_Symbol and (limits := self._ranges.get(name)):
            self._shapes.constrain_symbol_range(part, limits.lower, limits.upper)
        if part.is_Symbol:
            self._shapes.var_to_stack[part] = symbolic_shapes.CapturedTraceback.extract()
        if unbacked := _UNBACKED.fullmatch(name):
            self._unbound.add(part)
            # Symbols that later tracing makes must not take this one's name.
            counter = f"unbacked_sym{'int' if unbacked[1] == 'u' else 'float'}_counter"
            taken = max(getattr(self._shapes, counter), int(unbacked[2]) + 1)
            setattr(self._shapes, counter, taken)


def _bound(limit: int | None, absent: Any) -> Any:
    return absent if limit is None else sympy.Integer(int(limit))
