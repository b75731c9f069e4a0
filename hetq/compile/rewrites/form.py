"""Writing the steps that are to take one op's place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hetq.ir.program import Program, Ref, Spec, Step


class Form:
    """`op` reads nothing but the inputs of `alone`, which is a program of just that op."""

    def __init__(self, alone: Program) -> None:
        self.op, self._alone = alone.steps[0], alone
        self._steps: list[Step] = []

    def spec(self, operand: Ref) -> Spec:
        return self._alone.inputs[operand.name]

    def value(self, operand: Any) -> Any:
        """A size or a number as itself, be it written out or computed."""
        return self._alone.inputs[operand.name] if isinstance(operand, Ref) else operand

    def add(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        """`op` is an ATen operator with its overload, such as `"mul.Tensor"`."""
        self._steps.append(
            Step(name := f"part_{len(self._steps)}", f"aten.{op}", args, kwargs, None)
        )
        return Ref(name)

    def reshaped(self, tensor: Ref, shape: Sequence[Any]) -> Ref:
        """One dynamic size is written as -1, since a delegate takes no size as an input."""
        dynamic = [size for size in shape if not isinstance(size, int)]
        sizes = [
            n if isinstance(n, int) else -1 if len(dynamic) == 1 else self.size(n) for n in shape
        ]
        return self.add("reshape.default", tensor, sizes)

    def size(self, extent: Any) -> Any:
        """A size that is a product of those of the op's inputs."""
        if isinstance(extent, int) or extent.is_Integer:
            return int(extent)
        for name, spec in self._alone.inputs.items():
            if isinstance(spec, Spec) and extent in spec.shape:
                return self.add("sym_size.int", Ref(name), spec.shape.index(extent))
        first, rest = extent.as_two_terms()
        factors = self.size(first), self.size(rest)
        self._steps.append(
            Step(name := f"part_{len(self._steps)}", "operator.mul", factors, {}, None)
        )
        return Ref(name)

    def giving(self, result: Ref) -> Program:
        return replace(self._alone, steps=tuple(self._steps), outputs=(result,))
