"""Ops that must stay in float, because quantizing them would wreck the result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from hetq.backends.registry import Adapter
from hetq.ir import ops
from hetq.ir.program import Program, Ref, Spec, Step, Weight, is_float, leaves
from hetq.ir.tensors import Contents
from hetq.lowering.calibration import Stats
from hetq.lowering.model import FloatModel

_MASKING = -30.0
"""A constant below this, on its way to a softmax or a maximum, is there to switch scores off."""
_SENTINEL = 1e9
"""A value beyond this stands for infinity, wherever it goes."""
_LOW_SENTINEL = -1e4
"""So does a constant below this."""
_SOFTMAXES = {"softmax", "_softmax", "log_softmax", "_log_softmax", "scaled_dot_product_attention"}
_SOFTMAXES |= {"logsumexp", "max", "amax", "argmax", "topk"}
_FILLS = {"full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill", "where", "pad"}
_CASTS = {"to", "_to", "type_as"}
_CARRIERS = (
    ops.MOVES
    | _FILLS
    | _CASTS
    | {"add", "sub", "rsub", "mul", "div", "neg", "cat", "stack", "repeat", "triu", "tril"}
    | {"index", "index_select", "gather", "copy", "slice_scatter", "maximum", "minimum"}
)
"""Ops whose output keeps the size of their inputs' values."""
_EXACT_USES = {"eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "round", "trunc", "sin", "cos"}


_NORMS = {"layer_norm", "native_layer_norm", "rms_norm", "group_norm", "native_group_norm"}
_OUTLIER = 12
"""Times the RMS. Squared, as in a norm, it leaves typical values two of 256 levels."""


@dataclass(frozen=True)
class Guards:
    """The reason for each unit."""

    always: Mapping[str, str]
    at_8_bits: Mapping[str, str]
    """With these added for a backend that would decompose the op into 8-bit arithmetic."""

    def on(self, adapter: Adapter) -> Mapping[str, str]:
        kind = adapter.kind
        narrow = not kind.takes_float and kind.activations.get(adapter.scheme) == "int8"
        return self.at_8_bits if narrow else self.always


def float_ops(model: FloatModel, contents: Contents, stats: Mapping[str, Stats]) -> Guards:
    if model.quantized:
        return Guards({}, {})
    always = _always(model, contents, stats)
    return Guards(always, dict(_at_8_bits(model, stats)) | always)


def _at_8_bits(model: FloatModel, stats: Mapping[str, Stats]) -> Iterator[tuple[str, str]]:
    narrow = narrow_averages(model.program, stats)
    for step in model.program.steps:
        unit, seen = model.units[step.name], stats.get(step.reads[0]) if step.reads else None
        if step.base == "scaled_dot_product_attention":
            if step.arguments.get("is_causal") or step.arguments.get("attn_mask"):
                yield unit, "its mask would swamp the scores in 8 bits"
        elif step.base in _NORMS and seen and max(-seen.low, seen.high) > _OUTLIER * seen.rms:
            yield unit, "its input has outliers, which leave nothing of a variance in 8 bits"
        elif step.origin in narrow and "pool" in step.base and not is_global_pool(step):
            yield unit, "a pool works on its input's scale, too coarse for this average in 8 bits"


def is_global_pool(step: Step) -> bool:
    return step.base == "adaptive_avg_pool2d" and step.args[1] == [1, 1]


def _always(model: FloatModel, contents: Contents, stats: Mapping[str, Stats]) -> dict[str, str]:
    program = model.program
    found = {
        "the calibration data takes only one of its branches": (
            step.name
            for step in program.steps
            if step.base == "cond" and (test := stats.get(step.reads[0])) and test.low == test.high
        ),
        "its tensors are not float32, which quantizers need": (
            step.name
            for step in program.steps
            for value in leaves([program.values[name] for name in (step.name, *step.reads)])
            if is_float(value) and value.dtype != torch.float32
        ),
        "it computes exact whole numbers in float": _exact(program),
        "it handles a mask or sentinel value that would swamp an integer range": _sentinels(
            program, contents, stats
        ),
    }
    return {
        model.units[name]: reason
        for reason, names in found.items()
        for name in names
        if any(
            map(is_float, leaves([program.values[n] for n in (name, *program.by_name[name].reads)]))
        )
    }


def narrow_averages(region: Program, stats: Mapping[str, Stats]) -> set[str]:
    """Averages that lose over three bits, and fall under 30 dB, on their input's 8-bit scale."""
    narrow = set()
    for step in region.steps:
        if ("mean" in step.base or "avg" in step.base) and {step.name, *step.reads} <= stats.keys():
            source, result = stats[step.reads[0]], stats[step.name]
            span = max(source.high, 0) - min(source.low, 0)
            noise = span / 255 / 12**0.5
            if span > 8 * (max(result.high, 0) - min(result.low, 0)) and result.rms < 32 * noise:
                narrow.add(step.origin or step.name)
    return narrow


def _sentinels(program: Program, contents: Contents, stats: Mapping[str, Stats]) -> Iterator[str]:
    """Constants count as well as statistics: the calibration data may mask nothing."""

    def carries(step: Step) -> bool:
        return ops.family(step.base) in _CARRIERS

    def extremes(name: str) -> Iterator[float]:
        if name in stats and (stats[name].unbounded or name in program.inputs):
            huge = stats[name].unbounded or max(-stats[name].low, stats[name].high) >= _SENTINEL
            yield _SENTINEL if huge else max(stats[name].low, _MASKING)
        step = program.by_name.get(name)
        if step and (carries(step) or step.base in _SOFTMAXES) and is_float(step.value):
            for leaf in leaves((step.args, step.kwargs)):
                if isinstance(leaf, Weight) and is_float(leaf.spec) and contents[leaf.key].numel():
                    yield from map(float, torch.aminmax(contents[leaf.key].detach()))
                elif isinstance(leaf, (int, float)) and ops.family(step.base) not in ops.MOVES:
                    # `scores - 1e4 * mask` masks too; a size or an index is no value.
                    if step.base == "mul" and -_LOW_SENTINEL <= leaf < _SENTINEL:
                        yield _MASKING
                    elif isinstance(leaf, float) or step.base in _FILLS | {"mul"}:
                        yield min(leaf, 0) if isinstance(leaf, int) else leaf

    found = {name: list(extremes(name)) for name in program.values}
    huge = {
        name
        for name, values in found.items()
        if any(not _LOW_SENTINEL < v < _SENTINEL for v in values)
    }
    low = {name for name, values in found.items() if any(v <= _MASKING for v in values)}
    softmaxes = [step.name for step in program.steps if step.base in _SOFTMAXES]
    masks = _downstream(program, low, carries) & _upstream(program, softmaxes, carries)
    tainted = _downstream(program, huge, carries) | masks
    for step in program.steps:
        reads_it = any(name in tainted and name not in softmaxes for name in step.reads)
        if step.name in tainted or reads_it:
            yield step.name


def _exact(program: Program) -> set[str]:
    """Float arithmetic on integers alone, such as positions, that ends in an index or a test."""
    whole = {name for name, value in program.inputs.items() if not is_float(value)}
    for step in program.steps:
        learned = any(is_float(w.spec) and len(w.spec.shape) > 1 for w in step.find(Weight))
        of_whole = all(name in whole for name in step.reads) and not learned
        if of_whole or (isinstance(step.value, Spec) and not is_float(step.value)):
            whole.add(step.name)
    uses = [
        step.name
        for step in program.steps
        if step.base in _EXACT_USES
        or (ops.family(step.base) in _CASTS and not is_float(step.value))
        if all(isinstance(a, Ref) and a.name in whole for a in step.args[:1])
    ]
    exact = _upstream(program, uses, lambda step: step.name in whole and is_float(step.value))
    return exact & set(program.by_name)


def _downstream(program: Program, seeds: Iterable[str], passes: Callable[[Step], bool]) -> set[str]:
    reached = set(seeds)
    for step in program.steps:
        if passes(step) and is_float(step.value) and not reached.isdisjoint(step.reads):
            reached.add(step.name)
    return reached


def _upstream(program: Program, seeds: Iterable[str], passes: Callable[[Step], bool]) -> set[str]:
    reached = set(seeds)
    for step in reversed(program.steps):
        if step.name in reached:
            reached.update(
                n for n in step.reads if n in program.inputs or passes(program.by_name[n])
            )
    return reached
