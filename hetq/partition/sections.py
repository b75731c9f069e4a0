"""Where a long region can be lowered in sections, at no cost to its program.

A transformer's norms are on portable kernels under XNNPACK, and all later layers wait for each
one. No delegate can span such an op. So the ops between two of them are lowered by themselves, in
parallel, and an edit lowers only the sections that it touches.
"""

from collections.abc import Collection, Mapping
from itertools import groupby

import torch

from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Spec

_FEWEST_LAYERS = 16
"""A smaller model is quicker to lower in one piece."""


def split(
    model: FloatModel, units: tuple[str, ...], never_taken: frozenset[str]
) -> list[tuple[str, ...]]:
    """These units by section, in running order. The sections are the model's, whatever the plan."""
    known = vars(model).setdefault("sections", {})
    if never_taken not in known:
        known[never_taken] = _numbers(model, never_taken)
    return [tuple(some) for _, some in groupby(units, known[never_taken].get)]


def _numbers(model: FloatModel, never_taken: Collection[str]) -> Mapping[str, int]:
    layers = {unit for unit in model.reads if model.operator(unit) in ops.HEAVY}
    if len(layers) < _FEWEST_LAYERS or model.quantized or model.fused:
        return {}
    last_reader = {source: unit for unit, sources in model.reads.items() for source in sources}
    varying, awaited = set[str](), set[str]()
    numbers, number, has_layer = {}, 0, False
    for unit, sources in model.reads.items():
        # Only the op's own input may cross, so it has no neighbour to share a delegate with.
        if has_layer and model.operator(unit) in never_taken and awaited <= {*sources[:1]}:
            number, has_layer = number + 1, False
        numbers[unit], has_layer = number, has_layer or unit in layers
        names = (name for step in model.steps[unit] for name in step.reads)
        if any(name in model.program.inputs or model.units[name] in varying for name in names):
            varying.add(unit)
        awaited -= {source for source in sources if last_reader[source] == unit}
        known = unit in varying or model.steps[unit][-1].name in model.constant_tables
        if unit in last_reader and not (known and _is_mask_or_size(model, unit)):
            awaited.add(unit)
    return numbers


def _is_mask_or_size(model: FloatModel, unit: str) -> bool:
    value = model.steps[unit][-1].value
    return value.dtype == torch.bool if isinstance(value, Spec) else hasattr(value, "free_symbols")
