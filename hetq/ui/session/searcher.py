"""The search that all tabs share. It outlasts edits, so that its plans can be tried in turn."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from hetq.errors import InputError, Superseded
from hetq.plan import Plan
from hetq.plan.merging import with_found
from hetq.results.proposal import Goal, Proposal, Sensitivity
from hetq.results.result import Progress

if TYPE_CHECKING:
    from hetq.project import Project


@dataclass(frozen=True)
class Searched:
    subject: object = None
    """The model and the data that all this is about."""
    typed: Mapping[str, str] = field(default_factory=dict)
    stop: threading.Event | None = None
    """Set while work is under way."""
    progress: Progress | None = None
    goal: Goal | None = None
    base: Plan | None = None
    """The plan that the search began from."""
    proposal: Proposal | None = None
    sensitivity: Sensitivity | None = None
    error: str | None = None
    cancelled: bool = False

    def applied_to(self, plan: Plan, index: int) -> Plan:
        """The plan with one of the candidates in it."""
        candidates = self.proposal.candidates if self.proposal else ()
        if not (self.base and self.goal and index in range(len(candidates))):
            raise InputError("That plan is out of date: search again.")
        return with_found(plan, self.base, candidates[index].plan, keep_rules=self.goal.keep_rules)


class Searcher:
    def __init__(self, changed: Callable[[], None], explain: Callable[[Exception], str]) -> None:
        self._now = Searched()
        self._changed, self._explain = changed, explain
        self._lock = threading.Lock()

    def about(self, subject: object) -> Searched:
        return self._now if self._now.subject == subject else Searched(subject)

    def search(
        self, subject: object, project: "Project", goal: Goal, typed: Mapping[str, str]
    ) -> None:
        def work(**controls: Any) -> dict[str, Any]:
            found = project.auto(**controls, **dict(goal))
            return {"proposal": found, "sensitivity": found.sensitivity}

        asked = replace(self.about(subject), typed=typed, goal=goal, base=project.plan)
        self._start(replace(asked, proposal=None), work)

    def measure(self, subject: object, project: "Project") -> None:
        self._start(
            self.about(subject), lambda **controls: {"sensitivity": project.sensitivity(**controls)}
        )

    def cancel(self) -> None:
        if stop := self._now.stop:
            stop.set()
            self._update(stop, stop=None, progress=None, cancelled=True)

    def _start(self, state: Searched, work: Callable[..., dict[str, Any]]) -> None:
        if state.stop:
            raise InputError("A search is under way. Cancel it first.")
        stop = threading.Event()
        self._now = replace(state, stop=stop, progress=None, error=None, cancelled=False)

        def run() -> None:
            try:
                outcome = work(progress=lambda step: self._update(stop, progress=step), stop=stop)
            except Superseded:
                outcome = {}
            except Exception as error:
                outcome = {"error": self._explain(error)}
            self._update(stop, **outcome, stop=None, progress=None)

        threading.Thread(target=run, daemon=True).start()
        self._changed()

    def _update(self, owner: threading.Event, /, **changes: Any) -> None:
        with self._lock:
            if self._now.stop is owner:
                self._now = replace(self._now, **changes)
        self._changed()
