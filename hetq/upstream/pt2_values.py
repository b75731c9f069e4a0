"""The dtypes, shapes and symbols of a `.pt2`, as the fake values that `meta["val"]` holds."""

import ast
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

from hetq.upstream.pt2_trust import NeedsCode

DTYPES = serialize._SERIALIZE_TO_TORCH_DTYPE
LAYOUTS = serialize._SERIALIZE_TO_TORCH_LAYOUT
MEMORY_FORMATS = serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT
CPU = torch.device("cpu")
_META = torch.device("meta")

_SYMPY = """Add Mul Pow Abs Integer Rational Equality Unequality LessThan StrictLessThan GreaterThan
    StrictGreaterThan And Or Not Piecewise floor ceiling"""
_CONSTRUCTORS: dict[str, Any] = {
    **{name: getattr(sympy, name) for name in _SYMPY.split()},
    **{
        name: value
        for name, value in vars(functions).items()
        if isinstance(value, type) and issubclass(value, sympy.Basic)
    },
    "ExprCondPair": sympy.functions.elementary.piecewise.ExprCondPair,
}
_CONSTANTS = {"true": sympy.true, "false": sympy.false, "oo": sympy.oo, "int_oo": int_oo}
_POWERS = ("Pow", "PowByNatural", "FloatPow", "LShift", "RShift")
_SYMBOL = re.compile(r"[a-z]+\d+")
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
        self._expressions: dict[str, Any] = {}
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
        expression, hint = self._symbolic(entry["as_expr"])
        return self._shapes.create_symintnode(expression, hint=hint)

    def real(self, entry: dict[str, Any]) -> Any:
        if "as_float" in entry:
            return float(entry["as_float"])
        expression, hint = self._symbolic(entry["as_expr"])
        return self._shapes.create_symfloatnode(expression, hint=hint)

    def boolean(self, entry: dict[str, Any]) -> Any:
        if "as_bool" in entry:
            return bool(entry["as_bool"])
        return self._shapes.create_symboolnode(self._symbolic(entry["as_expr"])[0])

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

    def _symbolic(self, entry: dict[str, Any]) -> tuple[Any, Any]:
        text, hint = entry["expr_str"], entry.get("hint")
        if hint is not None:
            hint = int(hint["as_int"]) if "as_int" in hint else float(*hint.values())
        if text not in self._expressions:
            self._expressions[text] = _evaluate(ast.parse(text, mode="eval").body)
            for part in sympy.postorder_traversal(self._expressions[text]):
                self._declare(part)
        expression = self._expressions[text]
        if hint is not None:
            self._deduce(expression, hint)
        return expression, hint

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

    def _deduce(self, expression: Any, hint: Any) -> None:
        """Notes the size that a symbol was traced with, even if only `2 * s + 1` is an axis."""
        unknown = expression.free_symbols - self._shapes.backed_var_to_val.keys()
        if len(unknown) == 1 == len(expression.free_symbols):
            (symbol,) = unknown
            if expression.is_Symbol:
                self._shapes.add_backed_var_to_val(symbol, hint)
            elif isinstance(expression, sympy.Add | sympy.Mul):
                self._shapes.add_backed_var_to_val(symbol, solve_axis(expression, int(hint)))


def solve_axis(expression: Any, size: int) -> int:
    """The value of the symbol in an input's axis, which torch limits to `a * symbol + b`."""
    (symbol,) = expression.free_symbols
    offset = expression.subs(symbol, 0)
    return int((size - offset) // (expression.subs(symbol, 1) - offset))


def _bound(limit: int | None, absent: Any) -> Any:
    return absent if limit is None else sympy.Integer(int(limit))


def _evaluate(tree: ast.expr) -> Any:
    """Reads sympy's `srepr`. No string reaches `sympify`, which would hand it to `eval`."""
    match tree:
        case ast.Constant(int() | float() as number):
            return sympy.sympify(number, strict=True)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], facts) if _SYMBOL.fullmatch(
            name
        ):
            return sympy.Symbol(name, **{str(f.arg): bool(_evaluate(f.value)) for f in facts})
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return sympy.Float(float(digits))
        case ast.Call(ast.Name(name), operands, []) if name in _CONSTRUCTORS:
            values = [_evaluate(operand) for operand in operands]
            # No size is beyond 64 bits, and a tower of powers would never be worked out.
            if name in _POWERS and any(
                x.is_number and abs(x) > limit for x, limit in zip(values, (2**64, 64), strict=True)
            ):
                raise ValueError("a shape is too large")
            return _CONSTRUCTORS[name](*values)
    raise NeedsCode(f"the shape {ast.unparse(tree)[:80]!r}, which is not plain arithmetic")
