"""How close a compiled program comes to the float model, and the words for it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hetq.results.report import picked, plain

Evidence = Literal["command", "runtime", "reference", "simulated"]
"""Where a figure came from, most trustworthy first."""
EVIDENCE: Mapping[Evidence, str] = {
    "command": "measured by your command",
    "runtime": "measured on the ExecuTorch runtime",
    "reference": "measured with a reference model",
    "simulated": "simulated",
}
OutputKind = Literal["values", "scores", "labels", "set"]
"""Magnitudes; magnitudes of which the largest wins; integers or bools; the indices of a top-k."""


def decibels(db: float) -> str:
    return "exact" if db == math.inf else f"{db:.1f} dB"


@dataclass(frozen=True, slots=True)
class LostSlices:
    """Those along one axis of an output that had signal, and have lost it."""

    axis: int
    first: tuple[int, ...]
    count: int


@dataclass(frozen=True, slots=True)
class OutputAccuracy:
    """One output against the float model's. An SQNR is infinite if there is no error at all."""

    position: int
    kind: OutputKind
    sqnr_db: float | None = None
    """Over all samples. None for labels and sets."""
    worst_db: float | None = None
    worst_sample: int | None = None
    agreement: float | None = None
    """The share of labels that match, of rows with the same top-1, or of shapes that match."""
    compared: int = 0
    """How many the agreement is of."""
    centred_db: float | None = None
    """For scores, the SQNR about each row's mean, which an offset cannot flatter."""
    recall: float | None = None
    """For bools, the share of the true values that are still true."""
    lost: LostSlices | None = None
    not_finite_in: int | None = None
    """The first sample on which it has a NaN, or an infinity that the float model has not."""

    @property
    def exact(self) -> bool:
        return self.sqnr_db in (None, math.inf) and self.agreement in (None, 1)

    @property
    def summary(self) -> str:
        if self.exact or self.not_finite_in is not None:
            return "exact" if self.not_finite_in is None else "not finite"
        return ", ".join(self._figures())

    def _figures(self) -> Iterator[str]:
        if self.sqnr_db is not None:
            yield decibels(self.sqnr_db)
        if self.worst_db is not None and self.sqnr_db and self.worst_db < self.sqnr_db - 0.05:
            yield f"worst samples {decibels(self.worst_db)}"
        if self.agreement is not None:
            what = {"scores": "same top-1", "values": "same shape"}.get(self.kind, "match")
            yield f"{self.agreement:.1%} {what}"


@dataclass(frozen=True, slots=True)
class Extreme:
    """Calls that hetq made from the user's samples: an end of a dynamic size, or a long run."""

    name: str
    outputs: tuple[OutputAccuracy, ...]


@dataclass(frozen=True, slots=True)
class MetricValue:
    """What the user's own function says of the program, and of the float model."""

    name: str
    value: float
    float_value: float
    higher_is_better: bool | None = None

    @property
    def drop(self) -> float:
        """Unless the function says which way is better, a change either way counts."""
        change = round(self.float_value - self.value, 12)
        if self.higher_is_better is None:
            return abs(change)
        return change if self.higher_is_better else -change


@dataclass(frozen=True, slots=True)
class Accuracy:
    """The compiled program against the float model."""

    measured_on: Evidence
    samples: int
    held_out: bool
    """Whether the samples were apart from those that calibrated the model."""
    outputs: tuple[OutputAccuracy, ...]
    extremes: tuple[Extreme, ...] = ()
    top1_agreement: float | None = None
    top1: float | None = None
    float_top1: float | None = None
    metric: MetricValue | None = None
    command: str | None = None
    """The name of the user's command, if that ran the program."""
    kl: float | None = None
    """For a language model: the mean KL divergence of the next token from the float model's."""
    perplexity: float | None = None
    float_perplexity: float | None = None
    tokens: int | None = None
    """How many those are of."""
    available: int | None = None
    """How many samples a longer run could take. None if that is not hetq's to choose."""

    @property
    def partial(self) -> bool:
        return self.samples < (self.available or 0)

    @property
    def source(self) -> str:
        """Such as "measured on the ExecuTorch runtime"."""
        by_command = f"measured by the command {self.command}"
        return by_command if self.command else EVIDENCE[self.measured_on]

    @property
    def outputs_db(self) -> tuple[float, ...]:
        return tuple(each.sqnr_db for each in self.outputs if each.sqnr_db is not None)

    @property
    def sqnr_db(self) -> float | None:
        """Of the worst output. None if all are labels."""
        return min(self.outputs_db, default=None)

    @property
    def exact(self) -> bool:
        return all(output.exact for output in self.outputs)

    @property
    def closeness_db(self) -> float:
        """The SQNR, or with none the share of labels that differ, as if that were noise."""
        if self.kl is not None:  # which grows as the noise's power does
            return -10 * math.log10(self.kl) if self.kl > 0 else math.inf
        if self.sqnr_db is not None:
            return self.sqnr_db
        differing = 1 - self._agreement
        return -10 * math.log10(differing) if differing else math.inf

    @property
    def headline(self) -> str:
        """Such as "38.1 dB", "97.5% match", "KL 0.250" or "exact"."""
        if self.kl is not None:
            return f"KL {self.kl:.3f}"
        if self.exact or self.sqnr_db not in (None, math.inf):
            return decibels(self.closeness_db)
        return f"{self._agreement:.1%} match"

    @property
    def details(self) -> list[tuple[str, str]]:
        """A name and figures for each output, and for each at each extreme."""
        if self.kl is not None:
            return [
                ("Perplexity", f"{self.perplexity:.1f} (float: {self.float_perplexity:.1f})"),
                ("Same next token", f"{self.top1_agreement:.1%} of {self.tokens:,} tokens"),
            ]
        groups = [("", self.outputs), *((f" {each.name}", each.outputs) for each in self.extremes)]
        return [
            (f"Output{f' {output.position}' * (len(outputs) > 1)}{when}", output.summary)
            for when, outputs in groups
            for output in outputs
            if not self.exact
        ]

    @property
    def top1_drop(self) -> float | None:
        """In percentage points."""
        if self.top1 is None or self.float_top1 is None:
            return None
        return round(100 * (self.float_top1 - self.top1), 9)

    def to_dict(self) -> dict[str, Any]:
        return plain(picked(self, "sqnr_db", "outputs_db", "exact", "partial")) | plain(self)

    @property
    def _agreement(self) -> float:
        return min((o.agreement for o in self.outputs if o.agreement is not None), default=1)
