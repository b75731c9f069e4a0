"""Rewriting, calibrating and quantizing one region. This runs in a worker."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from hetq.backends import Backend
from hetq.calibrate import hidden, observers
from hetq.calibrate.guards.masks import Masks, masks_of
from hetq.calibrate.replay import replayed
from hetq.compile.affine import with_kernels
from hetq.compile.job import Lower
from hetq.compile.ports import adopt_grids
from hetq.compile.prequantized import around
from hetq.compile.quantize import Hazards, quantize
from hetq.compile.recovery import channels, rounding
from hetq.compile.recovery.rows import LayerRows
from hetq.compile.rewrites import Sample, for_quantizer, masks, rewritten
from hetq.compile.rewrites.early import mask_value
from hetq.compile.rewrites.embedding import with_integer_tables
from hetq.ir.ops import HIDDEN
from hetq.ir.program import Program, layer_weight
from hetq.ir.tensors import Contents


def prepare_region(
    job: Lower, source: Program, contents: Contents, backend: Backend
) -> tuple[Program, dict[str, str], dict[str, str], dict[str, list[str]]]:
    """What the partitioner is shown, with its repairs, rewrites and recoveries."""
    recoveries: dict[str, list[str]] = {}
    model = job.stored.model
    fixed = {name for name in source.by_name if model.units[name] in model.quantized}
    adapter, early = job.region.adapter, dict[str, str]()
    if adapter.rewrites:
        source, early = masks.built_in(source, model, contents)
        source, merged = masks.made_once(source)
        early |= merged

    wide = _wide(job, source)
    hides = Masks()
    if adapter.fits_outliers and adapter.guarded:
        hides = masks_of(model.program, contents)
        source, raised = mask_value.raised(source, contents, hidden.handling(source, hides, wide))
        early |= raised

    def sample_of(part: Program) -> Sample:
        samples = job.samples
        return (lambda: next(replayed(job.stored, samples, list(part.inputs)))) if samples else None

    def quantized_part(part: Program) -> tuple[Program, dict[str, str]]:
        formed = part
        if adapter.rewrites:
            formed, became = for_quantizer(
                part, contents, adapter, sample_of(part), wide, job.stats
            )
            early.update(became)
        return _quantized(job, part, formed, contents, backend, recoveries, hides)

    quantized, repairs = around(source, fixed, quantized_part)
    quantized = with_kernels(quantized, model, contents, backend)
    if not adapter.rewrites:
        return quantized, repairs, {}, recoveries
    program, rewrites = rewritten(quantized, contents, adapter, sample_of(source))
    tied = {weight.key for step in job.stored.model.program.steps if (weight := layer_weight(step))}
    program, tables = with_integer_tables(program, contents, backend, tied)
    return program, repairs, early | rewrites | tables, recoveries


def _wide(job: Lower, source: Program) -> set[str]:
    """The steps that get 16 bits."""
    region, units = job.region, job.stored.model.units
    wide = set(region.units if region.adapter.numerics.is_wide else region.widened)
    wide.difference_update(region.spared)
    return {step.name for step in source.steps if units[step.name] in wide}


def _quantized(
    job: Lower,
    source: Program,
    formed: Program,
    contents: Contents,
    backend: Backend,
    recoveries: dict[str, list[str]],
    hides: Masks,
) -> tuple[Program, dict[str, str]]:
    """`formed` is `source` as it was rewritten. Adds to `recoveries`."""
    model = job.stored.model
    hazards = Hazards.of(job.region, model, job.stats)
    if job.samples is None:
        return quantize(formed, contents, backend, hazards, observers.calibrate_blindly)
    # A mask's values are no lower than `HIDDEN` any more, so its statistics do not hold.
    samples, stats = job.samples, {n: s for n, s in job.stats.items() if n not in hides.hiding}
    if backend.recoveries.get("equalize") and backend.takes_float and job.uneven:
        sums = [op for op in channels.float_sums(model.program, source) if op not in hazards.spared]
        recoveries |= {op: [channels.SUMS] for op in sums}
        hazards = replace(hazards, spared={*hazards.spared, *sums})

    def inputs() -> Iterator[list[Any]]:
        for row in replayed(job.stored, samples, list(source.inputs)):
            named = zip(source.inputs, row, strict=True)
            yield [value.clamp(min=HIDDEN) if n in hides.hiding else value for n, value in named]

    def calibrate(prepared: fx.GraphModule) -> None:
        if backend.recoveries.get("equalize"):
            for what, op in channels.Equalizer(prepared, model.program, source, stats).run():
                recoveries[op] = [*dict.fromkeys([*recoveries.get(op, ()), what])]
        observers.calibrate(prepared, source, stats, inputs)
        hidden.make_room(prepared, source, hides, _wide(job, source))
        adopt_grids(prepared, source, job.region.handoff)
        # One sample leaves none to judge by.
        if samples.count > 1 and backend.recoveries.get("rounding"):
            rows = LayerRows(job.stored, samples)
            for op in rounding.compensate(prepared, source, contents, rows):
                recoveries.setdefault(op, []).append(rounding.WHAT)

    return quantize(formed, contents, backend, hazards, calibrate)
