"""Attention's masks, which models tend to make anew in each call and each layer.

One that depends on no input becomes a weight of each region that reads it, so it crosses no cut.
So does a table of indices, such as relative positions, which Hexagon would compute wrongly.
A mask that hides nothing is left out, and equal ones are made once.
"""

from dataclasses import replace

from hetq.calibrate.guards.masks import ATTENTION
from hetq.compile.rewrites import constants
from hetq.ir import ops
from hetq.ir.float_model import FloatModel, foldable
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Step
from hetq.ir.tensors import Contents
from hetq.partition.answers import Verdicts

WHAT = "its mask hides nothing, so it was left out"
AGAIN = "an earlier op makes the same mask, so it is made once"


def made_once(region: Program) -> tuple[Program, dict[str, str]]:
    """With what each of the user's ops became."""
    given = (step.arguments.get("attn_mask") for step in region.steps if step.base == ATTENTION)
    making = region.returning(mask for mask in given if isinstance(mask, Ref)).by_name
    firsts, same, steps = dict[str, Ref](), dict[Ref, Ref](), []
    for step in region.steps:
        step = step.mapped(Ref, lambda ref: same.get(ref, ref)) if same else step
        if step.name in making and step.name not in region.returned and _mergeable(step):
            first = firsts.setdefault(repr((step.op, step.args, step.kwargs)), Ref(step.name))
            if first.name != step.name:
                same[Ref(step.name)] = first
                continue
        steps.append(step)
    became = {region.by_name[ref.name].origin or "": AGAIN for ref in same}
    return replace(region, steps=tuple(steps)), became


def _mergeable(step: Step) -> bool:
    """A partitioner wants a q/dq step for each reader."""
    return bool(step.reads) and step.base not in ops.QDQ and foldable(step)


def built_in(
    region: Program, model: FloatModel, contents: Contents
) -> tuple[Program, dict[str, str]]:
    """With what each of the user's ops became."""
    attends = [step for step in region.steps if step.base == ATTENTION]
    readers = (step for step in region.steps if step.name not in model.constant_tables)
    wanted = {*region.inputs, *(name for step in readers for name in step.reads)}
    if not (names := sorted(wanted & model.constant_tables)):
        return region, {}
    making = replace(model.program.returning(map(Ref, names)), inputs={})
    masks = dict(zip(map(Ref, names), Interpreter(contents).run(making, []), strict=True))
    idle = {
        step.name: mask
        for step in attends
        if (mask := step.arguments.get("attn_mask")) in masks and masks[mask].all()
    }

    def held(ref: Ref) -> object:
        return contents.add(masks[ref].contiguous().clone(), ref.name) if ref in masks else ref

    def changed(step: Step) -> Step:
        return step.mapped(Ref, lambda ref: None if ref == idle.get(step.name) else held(ref))

    inputs = {name: value for name, value in region.inputs.items() if Ref(name) not in masks}
    new = replace(region, inputs=inputs, steps=tuple(map(changed, region.steps)))
    needed = [Ref(name) for name in new.by_name if name not in making.by_name]
    kept = new.returning([*new.outputs, *needed]).by_name
    gone = [step for step in new.steps if step.name not in kept]
    became = {step.origin or "": constants.WHAT for step in gone}
    became |= {region.by_name[name].origin or "": WHAT for name in idle}
    return replace(new, steps=tuple(kept.values())), became


def excused(verdicts: Verdicts, model: FloatModel) -> Verdicts:
    """A region gives a constant mask by a copy that no backend takes. The linker drops that."""
    made = {model.units[name] for name in model.constant_tables}
    rejected, partly = (
        {unit: why for unit, why in each.items() if unit not in made}
        for each in (verdicts.rejected, verdicts.partly)
    )
    return replace(verdicts, rejected=rejected, partly=partly)
