"""Joining lowered regions into one program, without tracing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hetq.ir.program import Program, Ref, Spec, Step, map_leaves
from hetq.lowering.model import FloatModel


def step_name(part: int, name: str) -> str:
    return f"r{part}_{name}"


def splice(model: FloatModel, parts: Iterable[tuple[Program, Sequence[str]]]) -> Program:
    """Each part is a region's program, with the names of the model's tensors that it returns.

    A tensor that no part makes, as its op could not be lowered, is left empty.
    """
    whole = model.program
    held = {name: Ref(name) for name in whole.inputs}
    values, steps = dict(whole.inputs), list[Step]()

    def contiguous(ref: Ref) -> Ref:
        """Regions are compiled for contiguous inputs, whatever made them."""
        spec = values.get(ref.name)
        if not isinstance(spec, Spec) or not spec.channels_last:
            return ref
        name = f"{ref.name}_contiguous"
        if name not in values:
            values[name] = replace(spec, channels_last=False)
            op = "edge.dim_order_ops._to_dim_order_copy.default"
            steps.append(Step(name, op, (ref,), {"dim_order": [0, 1, 2, 3]}, values[name]))
        return Ref(name)

    for number, (program, tensors) in enumerate(parts):
        local = {name: map_leaves(held.get(name, ()), Ref, contiguous) for name in program.inputs}
        for step in program.steps:
            step = step.mapped(Ref, lambda ref, local=local: local[ref.name])  # type: ignore[misc]
            local[step.name] = Ref(name := step_name(number, step.name))
            values[name] = step.value
            steps.append(replace(step, name=name))
        results = map_leaves(program.outputs, Ref, lambda ref, local=local: local[ref.name])  # type: ignore[misc]
        held.update(zip(tensors, results, strict=True))
    outputs = map_leaves(whole.outputs, Ref, lambda ref: held.get(ref.name, ()))
    return Program(whole.inputs, tuple(steps), outputs, whole.symbols)
