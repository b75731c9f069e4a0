"""A script's program beside the one that hetq builds of the same model."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hetq.backends import stock
from hetq.jobs.pool import shared_workers
from hetq.results.comparison import Comparison, Row, compare
from hetq.results.costs import duration
from hetq.results.needs import Port
from hetq.results.result import Result
from hetq.seen.notes import MODEL, SAMPLES
from hetq.seen.values import Method

if TYPE_CHECKING:
    from hetq.project import Project

_SHOWN = "Delegates", "Boundaries", "Errors", ".pte bytes", "SQNR, dB"
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 200, 2.0


@dataclass(frozen=True)
class _Race:
    """Gives each program's fastest time on one thread. They take turns, on the same input."""

    kept: Path
    programs: tuple[tuple[Path | bytes, str, tuple[Port, ...]], ...] = field(repr=False)
    timeout = 600

    def __call__(self) -> list[float]:
        import torch
        from executorch.runtime import Runtime

        from hetq.inputs.models.saved import open_model_file
        from hetq.run.loop import quantized

        if (self.kept / SAMPLES).exists():
            sample = torch.load(self.kept / SAMPLES, weights_only=True, mmap=True)[0]
        else:
            sample = open_model_file(self.kept / MODEL).example
        loaded = [Runtime.get().load_program(pte) for pte, *_ in self.programs]
        calls = [
            (
                each.load_method(method),
                [quantized(v, p.qparams) for v, p in zip(sample, ports, strict=True)],
            )
            for each, (_, method, ports) in zip(loaded, self.programs, strict=True)
        ]
        fastest, end = [math.inf] * len(calls), time.monotonic() + _SECONDS
        for count in range(_MOST_RUNS):
            if count >= _FEWEST_RUNS and time.monotonic() > end:
                break
            for number, (method, inputs) in enumerate(calls):
                start = time.perf_counter()
                method.execute(inputs)
                fastest[number] = min(fastest[number], time.perf_counter() - start)
        return fastest


def against(script: Method, project: "Project") -> Comparison:
    """The script's is the first, and hetq's is that of the project's present plan."""
    theirs, ours = script.result, project.verify()

    def backend(target: str) -> str:
        return ours.plan.targets[target].backend if target in ours.plan.targets else target

    nodes = {name: replace(each, actual=backend(each.actual)) for name, each in ours.nodes.items()}
    both = {name: each for name, each in theirs.nodes.items() if name in nodes}
    found = compare(replace(theirs, nodes=both), replace(ours, nodes=nodes))
    rows = [row for row in found.measures if row.name in _SHOWN]
    for name, figure in (("Samples", "samples"), ("Run on", "measured_on")):
        first, second = (str(getattr(each.accuracy, figure, "–")) for each in (theirs, ours))
        rows.append(Row(name, first, second, ""))
    return Comparison(found.moves, (*rows, *_times(script, project, ours)))


def _times(script: Method, project: "Project", ours: Result) -> Iterator[Row]:
    theirs = script.result
    if script.estimates and ours.ok:
        estimates = [span.estimate for span in project.costs().spans if span.estimate]
        sums = (sum(each.seconds for each in side) for side in (script.estimates, estimates))
        yield _row(f"NPU time (estimated by {script.estimates[0].by})", *sums)
    entrants: dict[int, tuple[Path | bytes, str, tuple[Port, ...]]] = {}
    if script.program and theirs.needs and _runs_here(theirs):
        entrants[0] = script.program, script.name.partition(" ")[0], theirs.needs.inputs
    if ours.pte and ours.needs and _runs_here(ours):
        entrants[1] = ours.pte, "forward", ours.needs.inputs
    seconds: dict[int, float] = {}
    if entrants and script.kept:
        race = shared_workers().submit(_Race(script.kept, tuple(entrants.values())))
        seconds = dict(zip(entrants, race.result(), strict=True))
    yield _row("Time on this host (measured)", seconds.get(0), seconds.get(1))


def _runs_here(result: Result) -> bool:
    """An emulator's time says nothing of the device's."""
    known = [stock.BY_ID.get(each) for each in (result.needs.backends if result.needs else ())]
    ran = result.accuracy is not None
    return ran and all(each and each.backend().runs_on == "runtime" for each in known)


def _row(name: str, first: float | None, second: float | None) -> Row:
    change = f"{second / first - 1:+.0%}" if first and second else ""
    before, after = (duration(each) if each else "–" for each in (first, second))
    return Row(name, before, after, change)
