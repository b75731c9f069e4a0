"""The results of two plans for one model, side by side."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hetq.results.accuracy import Accuracy
from hetq.results.costs import Costs
from hetq.results.result import Result


class MovedOp(NamedTuple):
    node: str
    module: str
    first: str
    second: str


class Row(NamedTuple):
    name: str
    first: str
    second: str
    change: str


@dataclass(frozen=True)
class Comparison:
    moves: tuple[MovedOp, ...]
    """The ops that really run on different targets."""
    measures: tuple[Row, ...]


_MEASURES: Mapping[str, Callable[[Result], float | None]] = {
    "Delegates": lambda result: len(result.delegates),
    "Boundaries": lambda result: len(result.boundaries),
    "Boundary bytes": lambda result: sum(boundary.nbytes for boundary in result.boundaries),
    "Fallbacks": lambda result: sum(node.fell_back for node in result.nodes.values()),
    "Errors": lambda result: sum(finding.severity == "error" for finding in result.findings),
    ".pte bytes": lambda result: result.pte_bytes,
}


def compare(
    first: Result,
    second: Result,
    first_costs: Costs | None = None,
    second_costs: Costs | None = None,
) -> Comparison:
    moves = (
        MovedOp(name, node.module, node.actual, second.nodes[name].actual)
        for name, node in first.nodes.items()
        if node.actual != second.nodes.get(name, node).actual
    )
    measures = (_measure(name, of(first), of(second)) for name, of in _MEASURES.items())
    costs = _costs(first_costs, second_costs) if first_costs and second_costs else ()
    return Comparison(
        tuple(moves), (*measures, *_accuracies(first.accuracy, second.accuracy), *costs)
    )


def _accuracies(first: Accuracy | None, second: Accuracy | None) -> Iterator[Row]:
    if first and second and first.kl is not None and second.kl is not None:
        change = f"{second.kl - first.kl:+.3f}" if first.kl != second.kl else ""
        yield Row("KL", f"{first.kl:.3f}", f"{second.kl:.3f}", change)
        return

    def rounded(accuracy: Accuracy | None) -> float | None:
        db = accuracy.sqnr_db if accuracy else None
        return round(db, 1) if db is not None and math.isfinite(db) else None

    row = _measure("SQNR, dB", rounded(first), rounded(second))
    yield row._replace(
        **{
            side: accuracy.headline
            for side, accuracy in {"first": first, "second": second}.items()
            if accuracy and rounded(accuracy) is None
        }
    )
    if first and second and (a := first.metric) and (b := second.metric):
        change = f"{b.value - a.value:+.4g}" if a.value != b.value else ""
        yield Row(a.name, f"{a.value:.4g}", f"{b.value:.4g}", change)


def _costs(first: Costs, second: Costs) -> Iterator[Row]:
    """A change is given only between totals that both cover the whole program."""
    for name, a, b in (
        ("Time on this host (measured)", first.host, second.host),
        ("Time on the device (estimated)", first.device, second.device),
    ):
        alike = a.complete and b.complete and a.seconds
        yield Row(name, str(a), str(b), f"{b.seconds / a.seconds - 1:+.0%}" if alike else "")


def _measure(name: str, first: float | None, second: float | None) -> Row:
    change = round(second - first, 1) if first is not None and second is not None else 0
    before, after = ("–" if value is None else f"{value:,}" for value in (first, second))
    return Row(name, before, after, f"{change:+,}" if change else "")
