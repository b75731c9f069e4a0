"""The open project and the work on it, shared by all tabs."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from hetq.errors import HetqError, InputError, Superseded
from hetq.graph.model import Graph
from hetq.inputs.sketch import Sketch, sketch_model
from hetq.plan import Plan
from hetq.result import Finding, Progress, Result
from hetq.saving import Keeper, Sources
from hetq.ui.session.searcher import Searcher

if TYPE_CHECKING:
    from hetq.project import Project

T = TypeVar("T")

DEMO = "demo:digits"
_LOWER = "lower"
VERIFY = "verify"
ERRORS = "errors"
"""The key under which the error of each node is kept."""
_HEAD_START = 0.12
"""Seconds that lowering waits, so that the prediction is painted before the two compete."""
_BURST = 0.2
_PATIENCE = 1.5
"""Seconds that loading waits for a tab to paint the sketch. Importing torch would starve it."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Change:
    """The latest edit, and the result that it is compared with."""

    label: str
    before: Result | None
    prediction: Result


@dataclass(frozen=True)
class Snapshot:
    """All that tabs show of the project, at one moment."""

    sources: Sources
    project: "Project | None" = None
    keeper: Keeper | None = None
    sketch: Sketch | None = None
    """Stands in for the project while that loads."""
    opening: object = None
    """The same for a sketch and for the project that takes over from it."""
    loading: str | None = None
    load_error: str | None = None
    revision: int = 0
    """Counts edits. Work that began under another revision is dropped."""
    result: Result | None = None
    change: Change | None = None
    progress: Progress | None = None
    asked: frozenset[Hashable] = frozenset()
    answers: Mapping[Hashable, Any] = field(default_factory=dict)
    failures: Mapping[Hashable, str] = field(default_factory=dict)

    @property
    def model(self) -> "Project | Sketch | None":
        return self.project or self.sketch

    @property
    def graph(self) -> Graph:
        return self._needed(self.model).graph

    @property
    def opened(self) -> "Project":
        return self._needed(self.project)

    @property
    def kept(self) -> Keeper:
        return self._needed(self.keeper)

    def _needed(self, part: T | None) -> T:
        if part is None:
            raise InputError(
                "The model is still loading." if self.sketch else "Open a model first."
            )
        return part

    @property
    def plan(self) -> Plan:
        return self.result.plan if self.result else self.opened.plan

    @property
    def subject(self) -> object:
        """Stays the same while only the plan changes."""
        return self.opening, self.sources.data, self.sources.eval_data

    @property
    def checked(self) -> bool:
        """Whether verifying has ended. It stops short of "verified" if lowering found errors."""
        return VERIFY in self.answers

    @property
    def building(self) -> bool:
        return VERIFY in self.asked and not self.checked and not self.failure

    @property
    def failure(self) -> str | None:
        """Why lowering or verifying could not finish."""
        return self.failures.get(_LOWER) or self.failures.get(VERIFY)

    @property
    def findings(self) -> dict[str, Finding]:
        return {finding_key(each): each for each in (self.result.findings if self.result else ())}

    def finding(self, key: str) -> Finding:
        if finding := self.findings.get(key):
            return finding
        raise InputError("That finding is out of date: the plan has changed since.")


def finding_key(finding: Finding) -> str:
    """Names a finding by content, as its place in the list changes while results land."""
    return xxhash.xxh64_hexdigest(repr((finding.kind, finding.nodes, finding.message)).encode())


def explain(error: Exception) -> str:
    """What to tell the user. A fault of hetq's own also goes to the terminal, in full."""
    if isinstance(error, HetqError):
        return str(error)
    _log.error("Unexpected error", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}. The terminal has the details."


class Studio:
    """Edits are predicted at once, in the caller's thread. All else runs in the background."""

    def __init__(self, sources: Sources) -> None:
        self.now = Snapshot(sources)
        self.trusted = {sources.model}
        """The models that may run code: named on the command line, or confirmed in the page."""
        self.listeners: set[Callable[[], None]] = set()
        self.searcher = Searcher(self._update, explain)
        self._lock = threading.RLock()
        self._opening: object = None
        self._repredicting = threading.Lock()
        self._painted = threading.Event()
        self._changed = threading.Condition(self._lock)
        self._behind = self.now
        """What a sketch hides. It comes back if the sketched model cannot be opened."""
        self._held: list[Callable[[], None]] = []

    def open(self, sources: Sources, *, history: bool = True) -> None:
        """Replaces the project, unless the new one cannot be opened. What was saved comes back."""
        opening = self._opening = object()

        def load() -> None:
            try:
                self._show_sketch(opening, sources)
                import hetq

                project = hetq.open(
                    sources.model, sources.data, sources.plan, eval_data=sources.eval_data
                )
            except Exception as error:
                self._give_up(opening, error)
                return
            if retired := self._take_over(opening, project, sources, history):
                retired.close()
                gc.unfreeze()
                gc.collect()
            # A full collection of torch and a large model takes half a second, mid-gesture.
            gc.freeze()

        self._update(loading=sources.model, load_error=None)
        threading.Thread(target=load, daemon=True).start()

    def painted(self) -> None:
        """A tab has the graph on screen."""
        self._painted.set()

    def once_open(self, action: Callable[[], None]) -> None:
        """Acts at once or, under a sketch, as its project takes over. Actions keep their order."""
        with self._lock:
            if self.now.sketch:
                self._held.append(action)
            else:
                action()

    def past_sketch(self) -> Snapshot:
        """Waits until no sketch is shown, and the actions that were held for it are done."""
        with self._changed:
            self._changed.wait_for(lambda: not self.now.sketch)
            return self.now

    def close(self) -> None:
        with self._lock:
            self._opening = None
            project = self._unsketched().project
            self.now = self._behind = Snapshot(self.now.sources, revision=self.now.revision + 1)
            self._changed.notify_all()
        if project:
            project.close()
        gc.unfreeze()

    def edit(self, label: str, change: Callable[["Project"], object], **sources: Any) -> None:
        """Applies a change of the plan or the data, saves it, and publishes its prediction."""
        with self._lock:
            old, project = self.now, self.now.opened
            change(project)
            old.kept.save(replace(old.sources, **sources))
            result = project.predict(wait=False)
            settled = old.result and old.result.state != "predicted"
            before = old.result if settled or not old.change else old.change.before
            self.now = Snapshot(
                replace(old.sources, **sources),
                project,
                old.keeper,
                opening=old.opening,
                loading=old.loading,
                revision=old.revision + 1,
            )
            self._update(result=result, change=Change(label, before, result))

    def keep(self, change: Callable[[Keeper], object], **sources: Any) -> None:
        """Applies and saves a change that leaves the plan as it is."""
        with self._lock:
            change(self.now.kept)
            self.now.kept.save(changed := replace(self.now.sources, **sources))
            self._update(sources=changed)

    def confirm(self) -> None:
        """Predicts and lowers the current plan, unless that has begun."""

        def lower(project: "Project", revision: int) -> None:
            if not self.now.result:
                self._repredict()
            time.sleep(_HEAD_START)
            if self.now.revision == revision:
                project.probe(self._verdicts_landed)
                self._land(revision, project.lower(lambda step: self._step(revision, step)))

        self._start(_LOWER, lower)

    def verify(self) -> None:
        """Links and runs the current plan once it is lowered, unless that has begun."""

        def verify(project: "Project", revision: int) -> None:
            self._land(revision, project.verify(lambda step: self._step(revision, step)))

        if _LOWER in self.now.answers:
            self._start(VERIFY, verify)

    def ask(self, key: Hashable, work: Callable[["Project"], T]) -> T | None:
        """The answer for the current plan, or None while it is worked out, after lowering."""
        if _LOWER in self.now.answers:
            self._start(key, lambda project, _: work(project))
        return self.now.answers.get(key)

    def _unsketched(self) -> Snapshot:
        return self._behind if self.now.sketch else self.now

    def _show_sketch(self, opening: object, sources: Sources) -> None:
        try:
            sketch = sketch_model(sources.model)
        except Exception:
            return  # Loading says what is wrong, or reads what a sketch cannot.
        with self._lock:
            if not sketch or self._opening is not opening:
                return
            if self.now.sources.model != sources.model:
                self._held.clear()
            self._behind, revision = self._unsketched(), self.now.revision + 1
            self.now = Snapshot(sources, sketch=sketch, opening=opening, revision=revision)
            self._painted.clear()
            self._update(loading=sources.model)
        self._painted.wait(_PATIENCE)

    def _give_up(self, opening: object, error: Exception) -> None:
        with self._lock:
            if self._opening is not opening:
                return
            if self.now.sketch:
                self._held.clear()
                # The work on the hidden project was dropped, so it is asked for again.
                back, revision = self._behind, self.now.revision + 1
                sources = back.sources if back.project else self.now.sources
                self.now = Snapshot(
                    sources, back.project, back.keeper, opening=back.opening, revision=revision
                )
            self._update(loading=None, load_error=explain(error))

    def _take_over(
        self, opening: object, project: "Project", sources: Sources, history: bool
    ) -> "Project | None":
        """Returns the project that is no longer needed."""
        from hetq.lowering.workers import warm_up

        with self._lock:
            if self._opening is not opening:
                return project
            retired, sketched = self._unsketched().project, self.now.opening is opening
            held, self._held = self._held if sketched else [], []
            keeper = Keeper(project, sources)
            keeper.resume(history=history)
            keeper.save(sources)
            revision = self.now.revision + (not sketched)
            self._behind = Snapshot(sources)
            self.now = Snapshot(sources, project, keeper, opening=opening, revision=revision)
            self._update()
            warm_up()
            for action in held:
                action()
            return retired

    def _verdicts_landed(self) -> None:
        """Verdicts come in bursts, and one new prediction serves a whole burst."""

        def catch_up() -> None:
            time.sleep(_BURST)
            self._repredicting.release()
            self._repredict()

        if self._repredicting.acquire(blocking=False):
            threading.Thread(target=catch_up, daemon=True).start()

    def _repredict(self) -> None:
        """New verdicts improve the prediction, and the previews of a drag."""
        old = self.now
        with suppress(Superseded):
            if old.project and (not old.result or old.result.state == "predicted"):
                result = old.project.predict(wait=False)
                with self._lock:
                    if self.now.revision == old.revision and self.now.result is old.result:
                        self._update(result=result)
        self._update()

    def _start(self, key: Hashable, work: Callable[["Project", int], object]) -> None:
        with self._lock:
            project, revision = self.now.project, self.now.revision
            if project is None or key in self.now.asked:
                return
            self._update(asked=self.now.asked | {key})

        def run() -> None:
            try:
                outcome, value = "answers", work(project, revision)
            except Superseded:
                return
            except Exception as error:
                if self.now.revision != revision:
                    return
                outcome, value = "failures", explain(error)
            with self._lock:
                if self.now.revision == revision:
                    self._update(**{outcome: {**getattr(self.now, outcome), key: value}})

        threading.Thread(target=run, daemon=True).start()

    def _step(self, revision: int, progress: Progress) -> None:
        with self._lock:
            shown = self.now.result
            if self.now.revision == revision:
                pending = not shown or shown.state == "predicted"
                self._update(progress=progress, result=(pending and progress.result) or shown)

    def _land(self, revision: int, result: Result) -> None:
        with self._lock:
            if self.now.revision == revision:
                self._update(result=result, progress=None)

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self.now = replace(self.now, **changes)
            self._changed.notify_all()
            for listener in tuple(self.listeners):
                listener()
