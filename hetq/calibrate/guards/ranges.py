"""Tensors whose range is far wider than the values that matter."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from hetq.calibrate.guards.flow import CARRIERS, CASTS, upstream
from hetq.calibrate.statistics import Stats
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Ref, Step

_UNEVEN = 30
"""As `Stats.spread`."""
_SPREAD = 90
"""With a range this many times the median magnitude, 8 bits give a typical value under 20 dB."""
_HEAVY_SPREAD = 300
"""A product in float costs much more than a sum does, so it has to be worse."""
_SENTINEL = 1e4
_MOST_KEYS = 512
"""With more, an even share of the attention is under half a step of 8 bits."""
_OUTLIER = 12
"""Times the RMS. Squared, as in a norm, it leaves typical values two of 256 levels."""


def at_8_bits(model: FloatModel, stats: Mapping[str, Stats]) -> Iterator[tuple[str, str]]:
    narrow = narrow_averages(model.program, stats)
    variance = "its input has outliers, which leave nothing of a variance in 8 bits"
    for square, *rest in written_out_norms(model.program):
        if _has_outliers(stats.get(square.reads[0])):
            yield from ((model.units[step.name], variance) for step in (square, *rest))
    for step in model.program.steps:
        unit, seen = model.units[step.name], stats.get(step.reads[0]) if step.reads else None
        if step.base == "scaled_dot_product_attention":
            if step.arguments.get("is_causal") or step.arguments.get("attn_mask"):
                yield unit, "its mask would swamp the scores in 8 bits"
            elif _keys(model.program, step) > _MOST_KEYS:
                yield unit, "it attends to so many keys that 8 bits round most weights to zero"
        elif step.base in ops.NORMS and _has_outliers(seen):
            yield unit, variance
        elif step.origin in narrow and "pool" in step.base and not is_global_pool(step):
            yield unit, "a pool works on its input's scale, too coarse for this average in 8 bits"


def _keys(program: Program, attention: Step) -> int:
    key = attention.args[1]
    return program.size((program.values[key.name] if isinstance(key, Ref) else key.spec).shape[-2])


def _has_outliers(seen: Stats | None) -> bool:
    return seen is not None and max(-seen.low, seen.high) > _OUTLIER * seen.rms


def written_out_norms(program: Program) -> Iterator[list[Step]]:
    """The steps of each `x * rsqrt(mean(x ** 2) + eps) * weight`, from the square on."""
    for square in program.steps:
        chain = [square] if square.base in ("pow", "mul") and len(square.reads) == 1 else []
        while chain and len(users := program.users[chain[-1].name]) == 1:
            if ops.family(users[0].base) not in CASTS | {"mean", "add", "rsqrt", "mul"}:
                break
            chain.append(users[0])
        bases = [step.base for step in chain]
        if bases[1:2] == ["mean"] and "rsqrt" in bases:
            yield chain


def rms_norm_of(chain: Sequence[Step]) -> float | None:
    """Its eps, if a written-out norm begins with the usual five steps, over a fixed last axis."""
    if [step.base for step in chain[1:5]] != ["mean", "add", "rsqrt", "mul"]:
        return None
    square, mean, add, root, scaled = chain[:5]
    source, shape = Ref(square.reads[0]), square.value.shape
    usual = (
        square.args in ((source, 2), (source, source))
        and mean.args[1:] in (([-1], True), ([len(shape) - 1], True))
        and isinstance(add.args[1], float)
        and not (mean.kwargs or add.kwargs)
        and set(scaled.reads) == {source.name, root.name}
        and isinstance(shape[-1], int)
    )
    return add.args[1] if usual else None


def residual_stream(program: Program) -> set[str]:
    """What reaches a norm through sums and moves, and the tensors that feed that."""
    norms = [step.name for step in program.steps if step.base in ops.NORMS]
    norms += [square.name for square, *_ in written_out_norms(program)]
    stream = upstream(program, norms, lambda step: ops.family(step.base) in CARRIERS) - set(norms)
    stream |= {name for step in program.steps if step.name in stream for name in step.reads}
    return stream | {program.by_name[n].reads[0] for n in norms if program.by_name[n].reads}


def has_uneven_stream(program: Program, stats: Mapping[str, Stats]) -> bool:
    made = (stats[n] for n in residual_stream(program) if n in stats and n in program.by_name)
    return any(each.spread > _UNEVEN and each.low < 0 for each in made)


def residuals(model: FloatModel, stats: Mapping[str, Stats]) -> dict[str, str]:
    """A transformer's residual stream has a few huge values, and a norm then magnifies the rest."""
    program = model.program
    stream = residual_stream(program)

    def swamped(name: str) -> bool:
        if name not in stream or name not in stats or stats[name].low >= 0:
            return False  # after a ReLU, the median is zero whatever the scale
        heavy = name in program.by_name and program.by_name[name].base in ops.HEAVY
        return stats[name].spread > (_HEAVY_SPREAD if heavy else _SPREAD)

    reason = "a few huge values leave the rest of its tensor nothing in 8 bits, and a norm follows"
    return {
        model.units[step.name]: reason
        for step in program.steps
        if swamped(step.name)
        or (step.name in stream and step.base not in ops.HEAVY and any(map(swamped, step.reads)))
    }


def swamped_linears(region: Program, stats: Mapping[str, Stats]) -> set[str]:
    """Those whose output no static 8-bit grid can hold, although their weights are ordinary."""
    return {
        step.origin or step.name
        for step in region.steps
        if step.base == "linear" and {step.name, *step.reads} <= stats.keys()
        if len(step.reads) == 1 and step.value.dtype == torch.float32
        if stats[step.name].spread > _HEAVY_SPREAD
        if not (seen := stats[step.reads[0]]).unbounded and seen.high - seen.low < _SENTINEL
    }


def is_global_pool(step: Step) -> bool:
    return step.base == "adaptive_avg_pool2d" and step.args[1] == [1, 1]


def hopeless_norms(program: Program, stats: Mapping[str, Stats]) -> Iterator[str]:
    whole = ([step] for step in program.steps if step.base in ops.NORMS and step.reads)
    for steps in (*whole, *written_out_norms(program)):
        if (seen := stats.get(steps[0].reads[0])) and seen.low < 0 and seen.spread > _HEAVY_SPREAD:
            yield from (step.name for step in steps)


def scalable_norms(program: Program) -> Iterator[str]:
    """The steps of the norms that hetq can write in a form for 16 bits."""
    for step in program.steps:
        if step.base == "layer_norm" or (step.base == "rms_norm" and step.arguments.get("weight")):
            yield step.name
    for chain in written_out_norms(program):
        yield from (step.name for step in chain if rms_norm_of(chain) is not None)


def narrow_averages(region: Program, stats: Mapping[str, Stats]) -> set[str]:
    """Averages that lose over three bits, and fall under 30 dB, on their input's 8-bit scale."""
    narrow = set()
    for step in region.steps:
        if ("mean" in step.base or "avg" in step.base) and {step.name, *step.reads} <= stats.keys():
            source, result = stats[step.reads[0]], stats[step.name]
            noise = source.step / 12**0.5
            if source.step > 8 * result.step and result.rms < 32 * noise:
                narrow.add(step.origin or step.name)
    return narrow
