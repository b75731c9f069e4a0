"""A mask that depends on no input is a weight of each region that reads it, and crosses no cut.

sdpa(q, k, v, mask)  ->  sdpa(q, k, v), if the mask hides nothing
"""

from dataclasses import replace

from hetq.compile.rewrites import constants
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Step
from hetq.ir.tensors import Contents

WHAT = "its mask hides nothing, so it was left out"


def built_in(
    region: Program, model: FloatModel, contents: Contents
) -> tuple[Program, dict[str, str]]:
    """With what each of the user's ops became."""
    attends = [step for step in region.steps if step.base == "scaled_dot_product_attention"]
    wanted = {*region.inputs, *(name for step in attends for name in step.reads)}
    if not (names := sorted(wanted & model.constant_masks)):
        return region, {}
    making = replace(model.program.returning(map(Ref, names)), inputs={})
    masks = dict(zip(map(Ref, names), Interpreter(contents).run(making, []), strict=True))
    idle = {
        step.name: mask
        for step in attends
        if (mask := step.arguments.get("attn_mask")) in masks and masks[mask].all()
    }

    def held(ref: Ref) -> object:
        crosses = ref in masks and ref.name in region.inputs
        return contents.add(masks[ref].contiguous().clone(), ref.name) if crosses else ref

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
