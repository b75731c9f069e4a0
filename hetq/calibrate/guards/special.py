"""Values that stand for something other than a magnitude: masks, sentinels and indices."""

from collections.abc import Collection, Iterator, Mapping

import torch

from hetq.calibrate.guards.flow import (
    CARRIERS,
    CASTS,
    FILLS,
    ROUNDINGS,
    TESTS,
    downstream,
    upstream,
)
from hetq.calibrate.guards.masks import MASKING
from hetq.calibrate.statistics import Stats
from hetq.ir import ops
from hetq.ir.program import Program, Ref, Spec, Step, Weight, is_float
from hetq.ir.tensors import Contents
from hetq.trees import leaves

_SENTINEL = 1e9
"""A value beyond this stands for infinity, wherever it goes."""
_LOW_SENTINEL = -1e4
"""So does a constant below this."""
_SOFTMAXES = {"softmax", "_softmax", "log_softmax", "_log_softmax", "scaled_dot_product_attention"}
_SOFTMAXES |= {"logsumexp", "max", "amax", "argmax", "topk"}
_EXACT_USES = TESTS | ROUNDINGS | {"eq", "ne", "sin", "cos"}


def sentinels(
    program: Program, contents: Contents, stats: Mapping[str, Stats], but: Collection[str] = ()
) -> Iterator[str]:
    """Constants count as well as statistics: the calibration data may mask nothing.

    The steps in `but` count only if they read a sentinel from another.
    """

    def carries(step: Step) -> bool:
        return ops.family(step.base) in CARRIERS

    def extremes(name: str) -> Iterator[float]:
        if name in stats and (stats[name].unbounded or name in program.inputs):
            huge = stats[name].unbounded or max(-stats[name].low, stats[name].high) >= _SENTINEL
            yield _SENTINEL if huge else max(stats[name].low, MASKING)
        step = program.by_name.get(name)
        if step and (carries(step) or step.base in _SOFTMAXES) and is_float(step.value):
            for leaf in leaves((step.args, step.kwargs)):
                if isinstance(leaf, Weight) and is_float(leaf.spec) and contents[leaf.key].numel():
                    yield from map(float, torch.aminmax(contents[leaf.key].detach()))
                elif isinstance(leaf, (int, float)) and ops.family(step.base) not in ops.MOVES:
                    # `scores - 1e4 * mask` masks too; a size or an index is no value.
                    if step.base == "mul" and -_LOW_SENTINEL <= leaf < _SENTINEL:
                        yield MASKING
                    elif isinstance(leaf, float) or step.base in FILLS | {"mul"}:
                        yield min(leaf, 0) if isinstance(leaf, int) else leaf

    found = {name: list(extremes(name)) for name in program.values if name not in but}
    huge = {
        name
        for name, values in found.items()
        if any(not _LOW_SENTINEL < v < _SENTINEL for v in values)
    }
    low = {name for name, values in found.items() if any(v <= MASKING for v in values)}
    softmaxes = [step.name for step in program.steps if step.base in _SOFTMAXES]
    masks = downstream(program, low, carries) & upstream(program, softmaxes, carries)
    tainted = downstream(program, huge, carries) | masks
    for step in program.steps:
        reads_it = any(name in tainted and name not in softmaxes for name in step.reads)
        if step.name in tainted or reads_it:
            yield step.name


def exact(program: Program) -> set[str]:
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
        if step.base in _EXACT_USES or (ops.family(step.base) in CASTS and not is_float(step.value))
        if all(isinstance(a, Ref) and a.name in whole for a in step.args[:1])
    ]
    exact = upstream(program, uses, lambda step: step.name in whole and is_float(step.value))
    return exact & set(program.by_name)
