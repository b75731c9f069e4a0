"""A program's outputs beside the float model's, call by call, and what they add up to."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from hetq.calibrate.roles import Role, roles
from hetq.calibrate.samples import Samples
from hetq.inputs.metrics import Metric
from hetq.ir.float_model import FloatModel
from hetq.ir.stored import StoredModel
from hetq.results.accuracy import Accuracy, Evidence, Extreme, LostSlices, OutputAccuracy
from hetq.run.sqnr import Divergence, Power, without_sentinels

LOST_DB = 3.0
"""Under this, the error is half as strong as the signal. An output of zeros gets 0 dB."""
_HIDDEN_DB = 20
"""A slice is lost only if its output as a whole is this much better, and so hides it."""
_FEWEST_IN_A_SLICE = 8
_FEW_SLICES = 128
_GAP = 16
"""In power. Slices of another kind than the rest lie this far under the next."""


@dataclass(frozen=True)
class Match:
    """One output in one call."""

    power: Power | None = None
    centred: Power = field(default_factory=Power)
    compared: int = 0
    agreeing: int = 0
    true: int = 0
    still_true: int = 0
    finite: bool = True


class Scored(NamedTuple):
    """Sums over the tokens of a text."""

    tokens: int
    kl: float
    surprise: float
    """The negative logarithm of the chance that was given to the true token."""
    float_surprise: float


class Text(NamedTuple):
    """What a language model is judged on: its float form with one method, and that form's calls."""

    stored: StoredModel
    samples: Samples


@dataclass(frozen=True)
class Call:
    outputs: Mapping[int, Match]
    """By position."""
    top1: tuple[int, int, int, int] = 0, 0, 0, 0
    """Of the first output's rows: all, the agreeing, the right, and the float model's right."""
    values: tuple[Any, Any] | None = None
    """The float model's outputs and the program's, if a metric wants them."""
    text: Scored | None = None


@dataclass(frozen=True)
class Tally:
    calls: Mapping[int, Call] = field(default_factory=dict)
    slices: Mapping[tuple[int, int], np.ndarray] = field(default_factory=dict)
    """By output and axis, each slice's signal, noise, values and values other than zero."""
    miscompiled: Mapping[str, Divergence] = field(default_factory=dict)
    error: str | None = None
    """Why the program could not be emitted, loaded or run."""
    failed_in: int | None = None
    """The call that raised."""
    repeatable: bool = True
    """False if the error may have come from the machine."""

    @property
    def failed(self) -> bool:
        return bool(self.error) or any(found.wrong for found in self.miscompiled.values())

    @staticmethod
    def sum(parts: Sequence["Tally"]) -> "Tally":
        slices: dict[tuple[int, int], np.ndarray] = {}
        for key, sums in (item for part in parts for item in part.slices.items()):
            slices[key] = slices.get(key, 0) + sums
        failed = next((part for part in parts if part.error), Tally())
        found = (item for part in parts for item in part.miscompiled.items())
        return Tally(
            {number: call for part in parts for number, call in part.calls.items()},
            slices,
            dict(sorted(found, key=lambda item: (item[1].wrong, -item[1].db))),  # the worst of each
            failed.error,
            failed.failed_in,
            failed.repeatable,
        )

    def only(self, numbers: Collection[int]) -> "Tally":
        return Tally({number: call for number, call in self.calls.items() if number in numbers})


@dataclass(frozen=True)
class Evaluation:
    """What accuracy is measured on, and by."""

    samples: Samples
    labels: Sequence[Any] | None
    held_out: bool
    metric: Metric | None = None
    text: Text | None = None

    def labels_of(self, calls: Iterable[int]) -> dict[int, Any]:
        """As lists, which a job's key can hold."""
        known = self.labels or ()
        return {call: known[call].tolist() for call in calls if call < len(known)}

    def accuracy(self, model: FloatModel, tally: Tally, evidence: Evidence) -> Accuracy:
        if self.text:
            model = self.text.stored.model
        samples, own, groups = (
            self.text.samples if self.text else self.samples,
            {},
            dict[str, dict[int, Call]](),
        )
        for number, call in sorted(tally.calls.items()):
            if number < samples.count:
                own[number] = call
            elif name := samples.extremes[number]:
                groups.setdefault(name, {})[number] = call

        def outputs(calls: Mapping[int, Call]) -> tuple[OutputAccuracy, ...]:
            return tuple(
                _output(position, role, calls, own, tally.slices if calls is own else {})
                for position, role in enumerate(roles(model))
                if role and any(position in call.outputs for call in calls.values())
            )

        rows, *counts = np.sum([(0,) * 4, *(call.top1 for call in own.values())], 0).tolist()
        agreement, *top1 = (count / rows if rows else None for count in counts)
        metric, kept = None, [call.values for call in own.values() if call.values]
        if self.metric and len(kept) == samples.count:
            metric = self.metric.of(kept, samples.given, self.labels)
        extremes = tuple(Extreme(name, outputs(calls)) for name, calls in groups.items())
        right, float_right = top1 if self.labels else (None, None)
        figures = outputs(own), extremes, agreement, right, float_right, metric
        accuracy = Accuracy(evidence, len(own), self.held_out, *figures)
        if not (texts := [call.text for call in own.values() if call.text]):
            return accuracy
        tokens, *sums = np.sum(texts, 0)
        kl, surprise, exact = (float(each / tokens) for each in sums)
        perplexities = {
            "perplexity": np.exp(surprise).item(),
            "float_perplexity": np.exp(exact).item(),
        }
        return replace(accuracy, kl=max(kl, 0.0), tokens=int(tokens), **perplexities)


def compared(
    number: int,
    roles: Sequence[Role | None],
    wanted: Sequence[Any],
    got: Sequence[Any],
    labels: Any = None,
    keep: bool = False,
) -> Tally:
    """Of one call."""
    matches, slices, top1 = {}, dict[tuple[int, int], np.ndarray](), None
    for position, (role, *pair) in enumerate(zip(roles, wanted, got, strict=True)):
        if not role or pair[0] is None:  # a constant, or another method's
            continue
        exact, own = map(torch.as_tensor, pair)
        if exact.shape != own.shape:
            matches[position] = Match(
                compared=1 if role.kind == "values" else max(exact.numel(), 1)
            )
        elif role.kind in ("labels", "set"):
            matches[position] = _labels(role, exact, own)
        else:
            top1 = top1 or _top1(exact, own, labels)
            finite = not (exact.isnan() | own.isnan() | (own.isinf() & (own != exact))).any()
            exact, own = without_sentinels(_real(exact), _real(own))
            matches[position] = _values(role, exact, own, finite)
            slices |= {(position, axis): sums for axis, sums in _slices(role, exact, own).items()}
    values = (tuple(wanted), tuple(got)) if keep else None
    return Tally({number: Call(matches, top1 or (0, 0, 0, 0), values)}, slices)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _labels(role: Role, exact: torch.Tensor, own: torch.Tensor) -> Match:
    same = exact == own
    if role.axis is not None and exact.dim():
        members = own.movedim(role.axis, -1).sort().values.contiguous()
        exact = exact.movedim(role.axis, -1).contiguous()
        same = torch.searchsorted(members, exact, right=True) > torch.searchsorted(members, exact)
    true = exact if exact.dtype == torch.bool else torch.zeros_like(same)
    agreeing, trues, still_true = (int(x.sum()) for x in (same, true, true & same))
    return Match(None, Power(), same.numel(), agreeing, trues, still_true)


def _values(role: Role, exact: torch.Tensor, own: torch.Tensor, finite: bool) -> Match:
    power = Power.between(exact, own)
    if (axis := role.axis) is None:
        return Match(power, compared=1, agreeing=1, finite=finite)
    same = exact.argmax(axis) == own.argmax(axis)
    centred = Power.between(*(scores - scores.mean(axis, True) for scores in (exact, own)))
    return Match(power, centred, same.numel(), int(same.sum()), finite=finite)


def _top1(exact: torch.Tensor, own: torch.Tensor, labels: Any) -> Any:
    if exact.dim() != 2 or exact.shape[1] < 2 or exact.is_complex():
        return 0, 0, 0, 0
    classes, found = exact.float().argmax(1), own.float().argmax(1)
    given = torch.tensor([] if labels is None else labels).flatten()
    known = given if len(given) == len(classes) else -1
    pairs = (classes, found), (found, known), (classes, known)
    return len(classes), *(int((one == other).sum()) for one, other in pairs)


def _slices(role: Role, exact: torch.Tensor, own: torch.Tensor) -> dict[int, np.ndarray]:
    if not role.sliced or not exact.numel():
        return {}
    parts = exact.square(), (exact - own).square(), torch.ones(()).expand_as(exact), exact != 0

    def sums(part: torch.Tensor, axis: int) -> torch.Tensor:
        others = [other for other in range(part.dim()) if other != axis]
        return (part.sum(others) if others else part).double()

    return {axis: torch.stack([sums(p, axis) for p in parts]).numpy() for axis in role.sliced}


def _output(
    position: int,
    role: Role,
    calls: Mapping[int, Call],
    typical: Mapping[int, Call],
    slices: Mapping[tuple[int, int], np.ndarray],
) -> OutputAccuracy:
    matches = {
        number: call.outputs[position] for number, call in calls.items() if position in call.outputs
    }
    total, agreeing, true, still_true = np.sum(
        [(0,) * 4, *((m.compared, m.agreeing, m.true, m.still_true) for m in matches.values())], 0
    ).tolist()
    agreement = agreeing / total if total else None
    if role.kind in ("labels", "set"):
        recall = still_true / true if true >= _FEWEST_IN_A_SLICE else None
        return OutputAccuracy(
            position, role.kind, agreement=agreement, compared=total, recall=recall
        )
    powers = {number: match.power for number, match in matches.items() if match.power}
    # A sample that happens to have little signal is judged by that of a typical one.
    signals = [
        p.signal for call in typical.values() if (p := call.outputs.get(position, Match()).power)
    ]
    least = float(np.median(signals)) if signals else 0
    fair = {number: Power(max(p.signal, least), p.noise) for number, p in powers.items()}
    db = sum((powers if calls is typical else fair).values(), Power()).db
    worst, sample = _worst(powers, fair)
    scores = role.kind == "scores"
    return OutputAccuracy(
        position,
        role.kind,
        db,
        worst,
        sample,
        agreement if scores or agreement != 1 else None,
        total,
        sum((match.centred for match in matches.values()), Power()).db if scores else None,
        lost=_lost({axis: s for (p, axis), s in slices.items() if p == position}, db),
        not_finite_in=next((number for number, m in matches.items() if not m.finite), None),
    )


def _worst(powers: Mapping[int, Power], fair: Mapping[int, Power]) -> tuple[Any, Any]:
    """The worst sample, or the best of a quarter that are worse still by their own signal."""
    ranked = sorted((power.db, number) for number, power in powers.items() if power.signal)
    quarter = ranked[len(ranked) // 4 :][:1] if len(ranked) >= 4 else []
    return min(
        [*((power.db, number) for number, power in fair.items()), *quarter], default=(None,) * 2
    )


def _lost(slices: Mapping[int, np.ndarray], whole_db: float) -> LostSlices | None:
    bar = 10 ** (min(LOST_DB, whole_db - _HIDDEN_DB) / 10) if whole_db < math.inf else 0
    for axis, (signal, noise, values, nonzero) in slices.items():
        had_signal = (values >= _FEWEST_IN_A_SLICE) & (2 * nonzero >= values)
        # Float arithmetic leaves such traces where the exact result is zero.
        had_signal &= signal > 1e-12 * signal.max()
        lost = np.flatnonzero(had_signal & (signal < bar * noise))
        if len(lost) and not _weak_by_chance(signal, lost):
            return LostSlices(axis, tuple(lost[:6].tolist()), len(lost))
    return None


def _weak_by_chance(signal: np.ndarray, lost: np.ndarray) -> bool:
    """Among a thousand logits some are near zero in every sample, and nothing sets them apart."""
    if len(lost) > max(1, len(signal) / 10):
        return False
    stronger = np.sort(signal[signal >= signal[lost].min()])
    return len(signal) > _FEW_SLICES or not (stronger[1:] > _GAP * stronger[:-1]).any()
