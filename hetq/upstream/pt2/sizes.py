"""The symbolic sizes in a `.pt2`, as sympy expressions. It imports no torch."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE

from hetq.upstream.pt2.trust import NeedsCode

_SYMPY = """Add Mul Pow Abs Integer Rational Equality Unequality LessThan StrictLessThan GreaterThan
    StrictGreaterThan And Or Not Piecewise floor ceiling true false oo"""
_NAMES: dict[str, Any] = {
    **{name: getattr(sympy, name) for name in _SYMPY.split()},
    "ExprCondPair": sympy.functions.elementary.piecewise.ExprCondPair,
}
_POWERS = ("Pow", "PowByNatural", "FloatPow", "LShift", "RShift")
_SYMBOL = re.compile(r"[a-z]+\d+")


class _Arithmetic(sympy.Function):
    """Prints as torch's function of the same name, and is worked out only for numbers."""

    is_integer = True
    precedence = 35
    compute: Callable[..., Any]

    @classmethod
    def eval(cls, *operands: Any) -> Any:
        return cls.compute(*operands) if all(x.is_Number for x in operands) else None


class FloorDiv(_Arithmetic):
    compute = staticmethod(operator.floordiv)

    def _sympystr(self, printer: Any) -> str:
        operands = (printer.parenthesize(x, PRECEDENCE["Atom"] - 0.5) for x in self.args)
        return f"({'//'.join(operands)})"


class Mod(_Arithmetic):
    compute = staticmethod(operator.mod)


class PythonMod(Mod):
    pass


STAND_INS: Mapping[str, Any] = {
    kind.__name__: kind for kind in (FloorDiv, Mod, PythonMod, sympy.Max, sympy.Min)
}
"""For the functions of torch's that slices, strides and pads put in shapes."""


class Sizes:
    """Reads the sizes of one program. `functions` are what they may name, besides sympy's own.

    `on_example` is told the size that each symbol was traced with, and `on_part` each part of a
    new expression.
    """

    def __init__(
        self,
        functions: Mapping[str, Any],
        on_example: Callable[[Any, Any], object],
        on_part: Callable[[Any], object] = lambda _: None,
    ) -> None:
        self._names = {**_NAMES, **functions}
        self._on_example, self._on_part = on_example, on_part
        self._expressions: dict[str, Any] = {}
        self._solved: set[sympy.Symbol] = set()

    def read(self, entry: dict[str, Any]) -> tuple[Any, Any]:
        """An expression, and its value for the example if it does not depend on the data."""
        text, hint = entry["expr_str"], entry.get("hint")
        if hint is not None:
            hint = int(hint["as_int"]) if "as_int" in hint else float(*hint.values())
        if text not in self._expressions:
            self._expressions[text] = self._evaluate(ast.parse(text, mode="eval").body)
            for part in sympy.postorder_traversal(self._expressions[text]):
                self._on_part(part)
        expression = self._expressions[text]
        if hint is not None:
            self._deduce(expression, hint)
        return expression, hint

    def _deduce(self, expression: Any, hint: Any) -> None:
        """Notes the size that a symbol was traced with, even if only `2 * s + 1` is an axis."""
        symbols = expression.free_symbols
        linear = isinstance(expression, sympy.Symbol | sympy.Add | sympy.Mul)
        if linear and len(symbols) == 1 and not symbols <= self._solved:
            self._solved |= symbols
            size = hint if expression.is_Symbol else solve_axis(expression, int(hint))
            self._on_example(next(iter(symbols)), size)

    def _evaluate(self, tree: ast.expr) -> Any:
        """Reads sympy's `srepr`. No string reaches `sympify`, which would hand it to `eval`."""
        match tree:
            case ast.Constant(int() | float() as number):
                return sympy.sympify(number, strict=True)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand)
            case ast.Name(name) if isinstance(self._names.get(name), sympy.Basic):
                return self._names[name]
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], facts) if (
                _SYMBOL.fullmatch(name)
            ):
                return sympy.Symbol(
                    name, **{str(f.arg): bool(self._evaluate(f.value)) for f in facts}
                )
            case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
                return sympy.Float(float(digits))
            case ast.Call(ast.Name(name), operands, []) if isinstance(self._names.get(name), type):
                values = [self._evaluate(operand) for operand in operands]
                # No size is beyond 64 bits, and a tower of powers would never be worked out.
                if name in _POWERS and any(
                    x.is_number and abs(x) > limit
                    for x, limit in zip(values, (2**64, 64), strict=True)
                ):
                    raise ValueError("a shape is too large")
                return self._names[name](*values)
        raise NeedsCode(f"the shape {ast.unparse(tree)[:80]!r}, which is not plain arithmetic")


def solve_axis(expression: Any, size: int) -> int:
    """The value of the symbol in an input's axis, which torch limits to `a * symbol + b`."""
    (symbol,) = expression.free_symbols
    offset = expression.subs(symbol, 0)
    return int((size - offset) // (expression.subs(symbol, 1) - offset))
