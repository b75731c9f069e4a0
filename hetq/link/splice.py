"""Joining lowered regions into one program, without tracing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from hetq.compile.ports import integer_name
from hetq.graph.model import QParams
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Ref, Spec, Step
from hetq.trees import map_leaves

ON_MASKS = frozenset({"logical_not", "any", "_to_copy", "_to_dim_order_copy"})
"""What each section does to an attention mask. The program does it once."""


def step_name(part: int, name: str) -> str:
    return f"r{part}_{name}"


def splice(
    model: FloatModel,
    parts: Iterable[tuple[Program, Sequence[str]]],
    ends: Mapping[str, QParams] = {},
) -> Program:
    """Each part is a region's program, with the names of the model's tensors that it returns.

    A tensor that no part makes, as its op could not be lowered, is left empty. The model's
    inputs and outputs in `ends` are integers.
    """
    whole = model.program
    inputs = {
        name: replace(value, dtype=getattr(torch, ends[name].dtype)) if name in ends else value
        for name, value in whole.inputs.items()
    }
    held = {integer_name(name) if name in ends else name: Ref(name) for name in inputs}
    values, steps, symbols = dict(inputs), list[Step](), dict(whole.symbols)
    done: dict[str, str] = {}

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
        local = {Ref(n): map_leaves(held.get(n, ()), Ref, contiguous) for n in program.inputs}
        for symbol, own in program.symbols.items():
            # Two regions may have given one name to different sizes that depend on the data.
            known = symbols.setdefault(symbol, own)
            symbols[symbol] = replace(
                known, low=min(known.low, own.low), high=max(known.high, own.high)
            )
        for step in program.steps:
            new = replace(step.mapped(Ref, local.__getitem__), name=step_name(number, step.name))
            name = new.name
            on_mask = new.base in ON_MASKS and new.reads
            if on_mask and getattr(values.get(new.reads[0]), "dtype", None) == torch.bool:
                name = done.setdefault(repr((new.op, new.args, new.kwargs)), name)
            local[Ref(step.name)] = Ref(name)
            if name == new.name:
                values[name] = step.value
                steps.append(new)
        results = map_leaves(program.outputs, Ref, local.__getitem__)
        held.update(zip(tensors, results, strict=True))
    written = whole.outputs[: len(model.writes)]
    integers = {Ref(name): Ref(integer_name(name)) for name in ends}
    returned = map_leaves(model.outputs, Ref, lambda ref: integers.get(ref, ref))
    outputs = map_leaves((*written, *returned), Ref, lambda ref: held.get(ref.name, ()))
    joined = Program(inputs, tuple(steps), outputs, symbols)
    # A constant that one region gives, and that those which read it have built in.
    unread = (
        s for s in steps if not (s.reads or joined.users[s.name] or s.name in joined.returned)
    )
    idle = {step.name for step in unread if "clone" in step.base}
    return replace(joined, steps=tuple(s for s in steps if s.name not in idle)) if idle else joined
