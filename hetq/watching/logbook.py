"""The trails and the stages of a script so far. Each change is on disk at once."""

import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from hetq.backends.blame import described
from hetq.graph.model import Stage as View
from hetq.plan import Target
from hetq.seen.notes import NOTES, Journal, Notes, Trail
from hetq.seen.values import Phase
from hetq.watching.failures import users_line
from hetq.watching.flow import Flow


class Logbook:
    """A trail and its flow have the same number."""

    def __init__(self, folder: Path) -> None:
        self.notes = Notes()
        self.flows: list[Flow] = []
        self._journal, self._began = Journal(folder / NOTES), 0.0

    def close(self) -> None:
        self._journal.close()

    def known(self, graph: fx.Graph) -> int | None:
        """The latest trail that the graph may be on."""
        # A later export may have got the id of a graph that is gone, so the earliest is the one.
        root = next((flow.root for flow in self.flows if flow.led_to(graph)), None)
        return max((n for n, flow in enumerate(self.flows) if flow.root is root), default=None)

    def number(self, made: ExportedProgram | fx.GraphModule) -> int:
        number = self.known(made.graph)
        return self.add(Flow.of(made)) if number is None else number

    def add(self, flow: Flow) -> int:
        self.flows.append(flow)
        self.note(trails=(*self.notes.trails, Trail(flow.graph)))
        return len(self.flows) - 1

    def lowered(self, manager: Any, lowered: bool) -> dict[str, int]:
        """Notes each method's Edge program, and gives its trail."""
        numbers = {}
        for method in sorted(manager.methods):
            edge = manager.exported_program(method)
            flow = self.flows[number := self._trail_of(method, edge)]
            news = {} if flow.edge and flow.edge.original is edge else flow.lowering(edge)
            self.change(number, name=method, lowered=lowered, **news)
            numbers[method] = number
        return numbers

    def _trail_of(self, method: str, edge: ExportedProgram) -> int:
        """A program that a partitioner has been given before begins a branch."""
        known = reversed(list(enumerate(zip(self.flows, self.notes.trails, strict=True))))
        own = [(n, flow, trail) for n, (flow, trail) in known if trail.name == method and flow.aten]
        for number, flow, trail in own:
            if flow.edge and flow.edge.original is edge:
                return number
            for turn in (n for n, (_, given) in enumerate(flow.turns) if given is edge):
                branch = self.add(replace(flow, turns=flow.turns[:turn], edge=None, emitted=None))
                self.change(branch, **vars(replace(trail, turns=trail.turns[:turn])))
                return branch
        root = self.flows[latest := self.number(edge)].root
        return next((number for number, flow, _ in own if flow.root is root), latest)

    def delegated(self, numbers: Mapping[str, int]) -> int:
        trails = (self.notes.trails[number] for number in numbers.values())
        return sum(len(each.nodes) for trail in trails for each in trail.placed().delegates)

    def aim(self, number: int, target: Target) -> None:
        trail = self.notes.trails[number]
        known = {**trail.targets, target.backend: target}
        self.change(number, targets={turn.target: known[turn.target] for turn in trail.turns})

    def change(self, number: int, /, **changes: Any) -> None:
        trails = list(self.notes.trails)
        trails[number] = replace(trails[number], **changes)
        self.note(trails=tuple(trails))

    def note(self, **changes: Any) -> None:
        self.notes = replace(self.notes, **changes)
        self._journal.write(self.notes)

    def begin(self, name: str, trails: Sequence[int]) -> int:
        phase = Phase(name, users_line(traceback.walk_stack(None)))
        self.note(stages=(*self.notes.stages, (phase, tuple(trails))))
        self._began = time.monotonic()
        return len(self.notes.stages) - 1

    def end(self, outcome: str, view: View, trails: Sequence[int] | None = None) -> None:
        *earlier, (phase, own) = self.notes.stages
        phase = replace(phase, seconds=time.monotonic() - self._began, outcome=outcome, view=view)
        self.note(stages=(*earlier, (phase, own if trails is None else tuple(trails))))

    @contextmanager
    def own_turn(self) -> Iterator[None]:
        """An exception of hetq's own is noted, and never reaches the script."""
        try:
            yield
        except Exception as error:
            with suppress(OSError):  # a full disk must not stop the script either
                self.note(faults=(*self.notes.faults, described(error)))
