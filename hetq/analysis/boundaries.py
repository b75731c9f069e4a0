"""The tensors that pass from one region to another, and what that costs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from hetq.calibrate.statistics import Stats
from hetq.compile.ports import given_as, integer_name, same_grid, taken_as
from hetq.graph.model import QParams
from hetq.ir import ops
from hetq.ir.program import Spec
from hetq.link.handoffs import cannot_adopt
from hetq.partition.answers import Handoff
from hetq.partition.settle import Part
from hetq.plan import PORTABLE
from hetq.results.result import Boundary, BoundaryKind

if TYPE_CHECKING:
    from hetq.analysis.placed import PlacedModel


def boundaries(now: PlacedModel) -> Iterator[Boundary]:
    model = now.model
    # An op that stays in a region which rejects it runs on portable kernels.
    readers: dict[tuple[int, str, str], dict[str, int]] = defaultdict(dict)
    for number, part in enumerate(now.partition.parts):
        for unit in part.region.units:
            if any(now.part_of.get(source) is not part for source in model.reads[unit]):
                for step in model.steps[unit]:
                    for name in step.reads:
                        if now.part_of.get(model.units.get(name, ""), part).whole != part.whole:
                            readers[part.whole, name, now.actual(unit)][step.origin or unit] = (
                                number
                            )
    for (_, name, destination), consumers in readers.items():
        built_in = now.plan.rewrites and name in model.constant_tables
        if isinstance(model.program.values[name], Spec) and not built_in:
            part = now.partition.parts[number := min(consumers.values())]
            handoff = now.handoffs.parts[number] if now.handoffs else None
            yield _boundary(now, name, part, destination, tuple(consumers), handoff)


def _boundary(
    now: PlacedModel,
    name: str,
    part: Part,
    destination: str,
    consumers: tuple[str, ...],
    handoff: Handoff | None,
) -> Boundary:
    program, unit = now.model.program, now.model.units[name]
    source, spec = now.part_of[unit], program.values[name]
    tensor = program.by_name[name].origin or name
    given, taken = now.output_qparams(source).get(tensor), now.output_qparams(part).get(tensor)
    made, wanted = _activations(source, unit), _activations(part, *consumers)
    if source.answer.lowered:
        made = given.dtype if given else None
    if part.answer.lowered:
        inputs = (part.answer.lowered.input_qparams.get(each, {}) for each in consumers)
        taken = next((known[name] for known in inputs if name in known), None)
        wanted = taken.dtype if taken else None
    # What earlier lowerings found holds only for a side that still quantizes.
    given, taken = given if made else None, taken if wanted else None

    mode = now.plan.boundaries.get(tensor, now.plan.handoff)
    integers = all(each.region.adapter.create().passes_integers for each in (source, part))
    kind: BoundaryKind = "float" if spec.dtype.is_floating_point else "direct"
    dtype = spec.dtype
    if handoff and name in dict(handoff.takes):
        given = dict(handoff.takes)[name]
        taken = given if name in handoff.adopts else taken or given
        kind = "direct" if same_grid(given, taken) else "requantize"
        dtype = getattr(torch, given.dtype)
    elif not handoff and kind == "float" and mode != "float" and made and wanted and integers:
        kind, dtype = "direct" if made == wanted else "requantize", getattr(torch, made)

    converters = []
    if kind == "float" and given and handoff:
        converters.append(_dequantizer(source, name))
    if kind != "direct" and taken and handoff:
        converters.append(_quantizer(part, name, kind))
    rounds = taken and not taken.dynamic and not (given and same_grid(given, taken))
    stats = now.stats.get(name)
    added_db, clipped = _loss(stats, taken) if stats and taken and rounds else (None, None)
    return Boundary(
        tensor,
        now.actual(unit),
        destination,
        consumers,
        kind,
        program.numel(spec) * dtype.itemsize,
        given,
        taken,
        tuple(dict.fromkeys(converters)),
        added_db,
        clipped,
        (bool(made or given), bool(wanted or taken)),
        _not_direct(part, kind, given, taken) if handoff and mode == "direct" else None,
    )


def _not_direct(
    part: Part, kind: BoundaryKind, given: QParams | None, taken: QParams | None
) -> str | None:
    """A side that is in float needs no excuse."""
    if kind == "direct" or not given or not taken or given.dynamic or taken.dynamic:
        return None
    if kind == "requantize":
        return cannot_adopt(part, taken, given)
    return "one of the two sides cannot be lowered with integers at this end"


def _activations(part: Part, *names: str) -> str | None:
    """The integer type that these ops are expected to have, before they are lowered."""
    adapter, floats = part.region.adapter, {*part.region.spared, *part.answer.verdicts.rejected}
    if floats.intersection(names):
        return None
    if set(part.region.widened).intersection(names):
        return adapter.wide_type
    return adapter.kind.activations.get(adapter.scheme)


def _dequantizer(source: Part, name: str) -> str:
    lowered = source.answer.lowered
    exposed = (
        lowered and name in lowered.gives and given_as(lowered.edge, lowered.gives.index(name))
    )
    return PORTABLE if exposed else source.target


def _quantizer(part: Part, name: str, kind: BoundaryKind) -> str:
    edge = part.lowered.edge
    if integer_name(name) in edge.inputs:
        exposed = any(user.base in ops.QDQ for user in edge.users[integer_name(name)])
    else:  # a rescale goes into the delegate when the program is linked
        exposed = kind == "float" and taken_as(edge, name) is not None
    return PORTABLE if exposed else part.target


def _loss(stats: Stats, grid: QParams) -> tuple[float, float]:
    """The SQNR of putting the tensor on this grid, and the share that clips, from its histogram."""
    values, shares = stats.centres, stats.counts / max(stats.counts.sum(), 1)
    low, high = grid.range
    excess = np.maximum(low - values, values - high)
    clips = excess > grid.scales[0] / 2
    noise = shares @ np.where(clips, excess**2, grid.scales[0] ** 2 / 12)
    return 10 * math.log10(max(stats.rms**2, 1e-30) / max(noise, 1e-30)), float(shares @ clips)
