"""Writing the steps that are to take one op's place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from hetq.ir.capture import Capture
from hetq.ir.materialize import Materializer
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import leaves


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
        program, contents = (
            replace(self._alone, steps=tuple(self._steps), outputs=(result,)),
            Contents(),
        )
        # Through a graph, which gives each new step its type.
        typed = Capture(contents).module(Materializer(program, contents).module())
        return replace(typed, symbols=program.symbols)


def _operands(step: Step) -> list[Any]:
    return [leaf for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, (Ref, Weight))]


def alone(region: Program, step: Step) -> Program:
    """Its inputs stand for the step's tensors and sizes, in the order of its arguments."""
    inputs: dict[str, Any] = {}

    def operand(leaf: Ref | Weight) -> Ref:
        value = leaf.spec if isinstance(leaf, Weight) else region.values[leaf.name]
        inputs[name := f"operand_{len(inputs)}"] = value
        return Ref(name)

    op = step.mapped((Ref, Weight), operand)
    op = Step("op", op.op, op.args, op.kwargs, op.value, parameters=op.parameters)
    return Program(inputs, (op,), (Ref("op"),), region.symbols)


def pasted(region: Program, forms: Mapping[str, Program]) -> Program:
    """With each form in place of the step of its name."""
    if not forms:
        return region
    steps: dict[str, Step] = {}
    for step in region.steps:
        if step.name in forms:
            _paste(step, forms[step.name], steps)
        else:
            steps[step.name] = step
    return replace(region, steps=tuple(steps.values())).returning(region.outputs)


def _paste(step: Step, recipe: Program, steps: dict[str, Step]) -> None:
    """A part that is there already, such as a mask's bias from an earlier layer, is used again."""
    held = dict(zip(recipe.inputs, _operands(step), strict=True))
    for part in recipe.steps:
        new = part.mapped(Ref, lambda ref: held[ref.name])
        last = Ref(part.name) == recipe.outputs[0]
        name = step.name if last else f"{part.base}_{_digest(new)}"
        where = {"origin": step.origin, "scope": step.scope, "source": step.source}
        steps.setdefault(name, replace(new, name=name, **where))  # type: ignore[arg-type]
        held[part.name] = Ref(name)


def _digest(step: Step) -> str:
    return xxhash.xxh3_64_hexdigest(repr((step.op, step.args, step.kwargs)).encode())
