"""Whether each output does its job: hetq's own floors, and the plan's in their place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hetq.analysis.verify.tally import LOST_DB
from hetq.plan import Require
from hetq.results.accuracy import Accuracy, OutputAccuracy

LEAST_SQNR_DB = 10.0
MOST_KL = 1.0
"""A small model at 4 bits gets about half of this, and is fluent. Broken ones get over 3."""
OF_ACCURACY = ("low-accuracy", "low-agreement", "top1-drop", "metric-drop")
"""The kinds of finding that no one op need be to blame for."""
_LEAST_MATCHING = 0.8
_LEAST_TOP1 = 0.5
_FLATTERED_TOP1 = 0.9
_FLATTERED_DB = 15.0
"""Scores that are under this about their mean, and far better with it, must agree more often."""
_LEAST_RECALL = 0.5


@dataclass(frozen=True)
class Shortfall:
    kind: str
    """Of the finding."""
    message: str


def shortfalls(accuracy: Accuracy, require: Require) -> list[Shortfall]:
    """For each output the first that it has, and then the user's own measures."""
    if accuracy.kl is not None:
        return list(_as_language(accuracy, accuracy.kl, require))
    found: dict[int, Shortfall] = {}
    groups = [("", accuracy.outputs), *((f" {e.name}", e.outputs) for e in accuracy.extremes)]
    for when, outputs in groups:
        for output in outputs:
            name = f"output {output.position}" if len(outputs) > 1 else "the output"
            for shortfall in _of_output(output, f"{name}{when}", require, extreme=bool(when)):
                found.setdefault(output.position, shortfall)
    return [*found.values(), *_of_own_measures(accuracy, require)]


def _as_language(accuracy: Accuracy, kl: float, require: Require) -> Iterator[Shortfall]:
    """The SQNR of logits refuses fluent models, so only a floor that the plan gives applies."""
    [logits], most = accuracy.outputs, MOST_KL if require.max_kl is None else require.max_kl
    lenient = {"min_sqnr_db": -math.inf if require.min_sqnr_db is None else require.min_sqnr_db}
    yield from _of_output(
        logits, "the logits", require.model_copy(update=lenient | {"max_top1_drop": 100}), False
    )
    if kl > most:
        bar = (
            "the most that hetq writes by default"
            if require.max_kl is None
            else "the plan's require.max_kl"
        )
        yield Shortfall(
            "low-accuracy", f"The KL from the float model is {kl:.3f}, over {most:g}, {bar}."
        )
    yield from _of_own_measures(accuracy, require)


def has_own_floors(require: Require) -> bool:
    """Whether the user has taken the judging over, so that none of hetq's floors apply."""
    lower = require.min_sqnr_db is not None and require.min_sqnr_db < LEAST_SQNR_DB
    return lower or require.max_top1_drop is not None or require.max_metric_drop is not None


def sqnr_floor(require: Require) -> float:
    if require.min_sqnr_db is not None:
        return require.min_sqnr_db
    return -math.inf if has_own_floors(require) else LEAST_SQNR_DB


def _of_output(
    output: OutputAccuracy, name: str, require: Require, extreme: bool
) -> Iterator[Shortfall]:
    if (sample := output.not_finite_in) is not None:
        where = "" if extreme else f" on sample {sample}"
        yield Shortfall("not-finite", f"There is a NaN or a new infinity in {name}{where}.")
    floor = sqnr_floor(require)
    if extreme:  # whose inputs are not the user's, so only a useless result counts
        floor = min(floor, LEAST_SQNR_DB)
    if output.sqnr_db is not None and output.sqnr_db < floor:
        own = floor == require.min_sqnr_db
        bar = "the plan's require.min_sqnr_db" if own else "the least that hetq writes by default"
        message = f"The SQNR of {name} is {output.sqnr_db:.1f} dB, under {floor:g} dB, {bar}."
        yield Shortfall("low-accuracy", message)
    least, share = require.min_agreement, output.agreement
    if least is not None and share is not None and share < least and not extreme:
        yield _disagrees(output, name, f"require.min_agreement is {least:.1%}")
    if not has_own_floors(require):
        yield from _by_default(output, name, extreme, least)


def _by_default(
    output: OutputAccuracy, name: str, extreme: bool, own: float | None
) -> Iterator[Shortfall]:
    if not extreme and output.worst_db is not None and output.worst_db < LOST_DB:
        yield Shortfall(
            "low-accuracy",
            f"On sample {output.worst_sample}, {name} gets only {output.worst_db:.1f} dB, although "
            f"all samples together get {output.sqnr_db:.1f} dB. If some samples are far larger "
            "than the rest, leave those out, or use a scheme that quantizes at run time.",
        )
    if lost := output.lost:
        more = f" and {lost.count - len(lost.first)} more" if lost.count > len(lost.first) else ""
        yield Shortfall(
            "low-accuracy",
            f"Along axis {lost.axis} of {name}, nothing is left of the values at "
            f"{', '.join(map(str, lost.first))}{more}: they are far smaller than the rest, with "
            "which they share a scale.",
        )
    if own is not None and not extreme:
        return
    least = min(_least_agreement(output), 1 if own is None else own)
    if output.agreement is not None and _at_best(output) < least:
        yield _disagrees(output, name, f"hetq needs {least:.0%}")
    if own is None and output.recall is not None and output.recall < _LEAST_RECALL:
        message = f"Of the true values in {name}, only {output.recall:.1%} are still true."
        yield Shortfall("low-agreement", message)


def _least_agreement(output: OutputAccuracy) -> float:
    if output.kind != "scores":
        return _LEAST_MATCHING
    flattered = (output.centred_db or 0) < min(_FLATTERED_DB, (output.sqnr_db or 0) - 6)
    return _FLATTERED_TOP1 if flattered else _LEAST_TOP1


def _at_best(output: OutputAccuracy) -> float:
    """The most that the agreement is likely to be, given how few were compared (Wilson, 95%)."""
    share, spread = output.agreement or 0, 1.645**2 / output.compared
    reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return (share + spread / 2 + reach) / (1 + spread)


def _disagrees(output: OutputAccuracy, name: str, bar: str) -> Shortfall:
    what = {"scores": "top-1 classes", "values": "shapes"}.get(output.kind, "values")
    return Shortfall(
        "low-agreement",
        f"Only {output.agreement:.1%} of the {what} of {name} match the float model's, and {bar}.",
    )


def _of_own_measures(accuracy: Accuracy, require: Require) -> Iterator[Shortfall]:
    if require.max_kl is not None and accuracy.kl is None:
        yield Shortfall("no-metric", "require.max_kl is for a language model, opened as llm:NAME.")
    if (points := require.max_top1_drop) is not None:
        if (drop := accuracy.top1_drop) is None:
            message = "require.max_top1_drop needs class scores, and data with labels."
            yield Shortfall("no-labels", message)
        elif drop > points:
            message = f"require.max_top1_drop is {points:g} points, but top-1 drops by {drop:.2f}."
            yield Shortfall("top1-drop", message)
    if (most := require.max_metric_drop) is not None:
        if (metric := accuracy.metric) is None:
            message = "require.max_metric_drop needs your metric: give it with --metric or metric=."
            yield Shortfall("no-metric", message)
        elif metric.drop > most:
            hint = f" If that is a gain, set {metric.name}.higher_is_better."
            yield Shortfall(
                "metric-drop",
                f"require.max_metric_drop is {most:g}, but {metric.name} goes from "
                f"{metric.float_value:.4g} to {metric.value:.4g}."
                f"{hint if metric.higher_is_better is None else ''}",
            )
