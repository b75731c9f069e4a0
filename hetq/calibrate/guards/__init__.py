"""Ops that must stay in float, because quantizing them would wreck the result."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from hetq.backends.registry import Adapter
from hetq.calibrate.guards.decisions import ruined_decisions
from hetq.calibrate.guards.masks import ATTENTION, masks_of
from hetq.calibrate.guards.ranges import at_8_bits, hopeless_norms, residuals, scalable_norms
from hetq.calibrate.guards.scales import growing_sums, slow_state, uneven_joins
from hetq.calibrate.guards.special import exact, sentinels
from hetq.calibrate.statistics import Stats
from hetq.ir.float_model import FloatModel
from hetq.ir.program import is_float
from hetq.ir.tensors import Contents
from hetq.trees import leaves


@dataclass(frozen=True)
class Guards:
    """The reason for each unit."""

    always: Mapping[str, str]
    at_8_bits: Mapping[str, str]
    """Those, and the ones for which 16 bits would do."""
    unless_rewritten: Collection[str] = ()
    """Of the first, the norms and masks that a rewrite fits into 16 bits."""

    def on(self, adapter: Adapter) -> Mapping[str, str]:
        """The units that must stay in float there."""
        if not adapter.guarded or adapter.scheme == "none":
            return {}
        scheme = adapter.kind.scheme_named(adapter.scheme)
        if scheme.is_narrow and not adapter.widens:
            return self.at_8_bits
        # A dynamic scheme quantizes no norm and no mask.
        fits = scheme.dynamic or (scheme.static_type and adapter.fits_outliers)
        return self._if_rewritten if fits else self.always

    def widened_on(self, adapter: Adapter) -> Mapping[str, str]:
        """The units that get 16 bits there, among others that have 8."""
        if not (adapter.guarded and adapter.widens):
            return {}
        floats = self.on(adapter)
        return {unit: why for unit, why in self.at_8_bits.items() if unit not in floats}

    @cached_property
    def _if_rewritten(self) -> Mapping[str, str]:
        return {u: why for u, why in self.always.items() if u not in self.unless_rewritten}


def float_ops(model: FloatModel, contents: Contents, stats: Mapping[str, Stats]) -> Guards:
    if model.wholly_quantized:
        return Guards({}, {})
    program = model.program
    always = _always(model, contents, stats)
    attention = (step.name for step in program.steps if step.base == ATTENTION)
    masks = set(masks_of(program, contents).hiding)
    cured = {*scalable_norms(program)}, {*masks, *attention}
    fitted = always.keys() - _always(model, contents, stats, *cured) if always else set()
    decisions, sums = ruined_decisions(model, stats), growing_sums(program, stats)
    joins, state = uneven_joins(program, stats), slow_state(model, stats)
    narrow = {
        "it handles a mask, which would swamp 8 bits": masks & program.by_name.keys(),
        "8 bits would change the index, class or test that is taken from it": decisions,
        "it handles parts of very different ranges, and 8 bits would erase the smaller": joins,
        "its values grow with a dynamic size, too far for one 8-bit scale": sums,
        "it handles state that builds up in steps too small for 8 bits": state,
    }
    found = _by_unit(model, narrow) | dict(at_8_bits(model, stats)) | residuals(model, stats)
    return Guards(_still_float(model, always), _still_float(model, found | always), fitted)


def _still_float(model: FloatModel, reasons: Mapping[str, str]) -> dict[str, str]:
    return {unit: reason for unit, reason in reasons.items() if unit not in model.quantized}


def _always(
    model: FloatModel,
    contents: Contents,
    stats: Mapping[str, Stats],
    norms: Collection[str] = (),
    masks: Collection[str] = (),
) -> dict[str, str]:
    """But for these steps of norms and masks."""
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
        "its input has extreme outliers, whose squares would swamp an integer range": (
            name for name in hopeless_norms(program, stats) if name not in norms
        ),
        "it computes exact whole numbers in float": exact(program),
        "it handles a mask or sentinel value that would swamp an integer range": sentinels(
            program, contents, stats, masks
        ),
    }
    return _by_unit(model, found)


def _by_unit(model: FloatModel, found: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """From the steps for each reason. One with no float tensor has nothing to guard."""
    program = model.program
    return {
        model.units[name]: reason
        for reason, names in found.items()
        for name in sorted(names)
        if any(
            map(is_float, leaves([program.values[n] for n in (name, *program.by_name[name].reads)]))
        )
    }
