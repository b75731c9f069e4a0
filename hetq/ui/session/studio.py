"""The open project and the work on it, shared by all tabs.

    EMPTY or OPEN ──open──► SKETCHED ──loaded──► OPEN ──edit──► OPEN, at the next revision
          ▲                    │
          └──────refused───────┘

A `.pte`, an ETRecord or a script's run goes straight to SEEN, which is left as EMPTY is.
A model that cannot be sketched goes straight from its first phase to OPEN, or stays there. Under
each revision the program moves through its `Step`s in the background. An action is checked whole
before anything is changed, and `_enter` is the only way to another phase or revision.
"""

import gc
import logging
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hetq.errors import HetqError, Superseded
from hetq.inputs.pt2.sketch import sketch_model
from hetq.inputs.sources import demo_folder
from hetq.plan import Plan, PlanSource, load_plan
from hetq.results.result import Progress, Result
from hetq.saving import Keeper, Saved, Sources
from hetq.seen.values import Seen
from hetq.ui.canvas.colours import numbered
from hetq.ui.session import runs
from hetq.ui.session.searcher import Searcher
from hetq.ui.session.snapshot import BUILD, MORE_SAMPLES, Change, Phase, Snapshot, Step
from hetq.ui.session.stamps import Stamps

if TYPE_CHECKING:
    from hetq.project import Project

T = TypeVar("T")

DEMO = "demo:digits"
_HEAD_START = 0.12
"""Seconds that lowering waits, so that the prediction is painted before the two compete."""
_BURST = 0.2
_LINK = "link"
_PAUSE = 1.0
"""Seconds before work that nobody waits for. The next edit often comes sooner."""
_PATIENCE = 1.5
"""Seconds that loading waits for a tab to paint the sketch. Importing torch would starve it."""

_log = logging.getLogger(__name__)


def explain(error: Exception) -> str:
    """What to tell the user. A fault of hetq's own also goes to the terminal, in full."""
    if isinstance(error, HetqError):
        return str(error)
    _log.error("Unexpected error", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}. The terminal has the details."


@dataclass(frozen=True, eq=False)
class _Attempt:
    """One opening of a model, from the request until its project takes over or it is refused."""

    sources: Sources
    afresh: bool
    again: bool
    """Whether it is the model that is open, in which case no data means none."""
    stamps: Stamps = field(default_factory=Stamps)
    held: list[Callable[[], None]] = field(default_factory=list)


class Studio:
    """Edits are predicted at once, in the caller's thread. All else runs in the background.

    `metric` goes with the model of `sources`, and `run_with` with every model. Both are code, so
    only whoever starts the app can give them.
    """

    def __init__(
        self, sources: Sources, metric: str | None = None, run_with: str | None = None
    ) -> None:
        self.now = Snapshot(sources)
        self.trusted = {sources.model}
        """The models that may run code: named on the command line, or confirmed in the page."""
        self.listeners: set[Callable[[], None]] = set()
        self.searcher = Searcher(self._update, explain)
        self.stamps = Stamps()
        self._metrics = {sources.absolute().model: metric}
        self._run_with = run_with
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._repredicting = threading.Lock()
        self._painted = threading.Event()
        self._attempt: _Attempt | None = None
        self._behind = self.now
        """What a sketch hides. It comes back if the sketched model cannot be opened."""
        self._unsaved: dict[Path, Saved] = {}
        """The projects that were closed while they could not be saved."""

    # From one phase to another

    def open(self, sources: Sources, *, afresh: bool = False) -> None:
        """Replaces the project, unless the new one cannot be opened. What was saved comes back."""
        with self._lock:
            shown = self._unsketched()
            again = shown.phase is Phase.OPEN and shown.sources.model == sources.model
            attempt = _Attempt(sources, afresh, again)
            if self._attempt and self._attempt.sources.model == sources.model:
                attempt.held.extend(self._attempt.held)
            self._attempt = attempt
            self._update(loading=sources.model, load_error=None)
        threading.Thread(target=self._load, args=[attempt], daemon=True).start()

    def painted(self) -> None:
        """A tab has the graph on screen."""
        self._painted.set()

    def once_open(self, action: Callable[[], None]) -> None:
        """Acts at once or, under a sketch, as its project takes over. Actions keep their order."""
        with self._lock:
            if self.now.phase is not Phase.SKETCHED:
                action()
            elif self._attempt and self._attempt.sources.model == self.now.sources.model:
                self._attempt.held.append(action)

    def past_sketch(self) -> Snapshot:
        """Waits until no sketch is shown, and the actions that were held for it are done."""
        with self._changed:
            self._changed.wait_for(lambda: self.now.phase is not Phase.SKETCHED)
            return self.now

    def close(self) -> None:
        with self._lock:
            self._attempt, project = None, self._unsketched().project
            self._enter(Snapshot(self.now.sources))
        if project:
            project.close()
        gc.unfreeze()

    def _load(self, attempt: _Attempt) -> None:
        sources, project = attempt.sources, None
        try:
            attempt.stamps.take(sources.model, sources.data, sources.eval_data)
            if seen := runs.read_only(sources.model):
                return self._show_seen(attempt, seen)
            self._show_sketch(attempt)
            import hetq

            metric = self._metrics.get(sources.absolute().model)
            project = hetq.open(
                sources.model,
                sources.data,
                sources.plan,
                eval_data=sources.eval_data,
                metric=metric,
                run_with=self._run_with,
            )
            retired = self._take_over(attempt, project)
        except Exception as error:
            self._give_up(attempt, error)
            retired = None if project is self.now.project else project
        if retired:
            retired.close()
            gc.unfreeze()
            gc.collect()
        # A full collection of torch and a large model takes half a second, mid-gesture.
        gc.freeze()

    def choose(self, method: str) -> None:
        """Shows another method of a program that hetq did not build."""
        with self._lock:
            if seen := self.now.seen:
                self._enter(_of_seen(self.now.sources, seen.choose(method)))

    def _show_seen(self, attempt: _Attempt, seen: Seen) -> None:
        with self._lock:
            if self._attempt is not attempt:
                return
            self._attempt, earlier = None, self._unsketched()
            if earlier.keeper and earlier.keeper.problem:
                self._unsaved[earlier.keeper.file] = earlier.keeper.contents()
            self._enter(_of_seen(Sources(attempt.sources.model), seen))
        if earlier.project:
            earlier.project.close()

    def _show_sketch(self, attempt: _Attempt) -> None:
        try:
            sketch = sketch_model(attempt.sources.model)
        except Exception:
            return  # Loading says what is wrong, or reads what a sketch cannot.
        with self._lock:
            if not sketch or self._attempt is not attempt:
                return
            self._painted.clear()
            sources = attempt.sources
            self._enter(Snapshot(sources, sketch=sketch, opening=attempt, loading=sources.model))
        self._painted.wait(_PATIENCE)

    def _give_up(self, attempt: _Attempt, error: Exception) -> None:
        with self._lock:
            if self._attempt is not attempt:
                return
            self._attempt, why = None, explain(error)
            if self.now.phase is not Phase.SKETCHED:
                self._update(loading=None, load_error=why)
            elif self._behind.phase is Phase.SEEN:
                self._enter(replace(self._behind, loading=None, load_error=why))
            elif self._behind.phase is Phase.OPEN:
                # The work on the hidden project was dropped, so it is asked for again.
                self._enter(replace(_unworked(self._behind), loading=None, load_error=why))
            else:
                self._enter(Snapshot(attempt.sources, load_error=why))

    def _take_over(self, attempt: _Attempt, project: "Project") -> "Project | None":
        """Returns the project that is no longer needed."""
        from hetq.jobs.pool import warm_up

        with self._lock:
            if self._attempt is not attempt:
                return project
            earlier, keeper = self._unsketched(), Keeper(project, attempt.sources)
            if earlier.keeper and earlier.keeper.problem:
                self._unsaved[earlier.keeper.file] = earlier.keeper.contents()
            unsaved = self._unsaved.pop(keeper.file, None)
            keeper.variants = _shipped_variants(attempt.sources)
            keeper.resume(afresh=attempt.afresh, recall_data=not attempt.again, unsaved=unsaved)
            opened = Snapshot(attempt.sources, project, keeper, opening=attempt)
            self._attempt, self.stamps = None, attempt.stamps
            self._enter(_saved(opened), new_revision=self.now.opening is not attempt)
            warm_up()
            while attempt.held:
                attempt.held.pop(0)()
            return earlier.project

    def _unsketched(self) -> Snapshot:
        return self._behind if self.now.phase is Phase.SKETCHED else self.now

    def _enter(self, snapshot: Snapshot, *, new_revision: bool = True) -> None:
        sketched = snapshot.phase is Phase.SKETCHED
        self._behind = self._unsketched() if sketched else Snapshot(snapshot.sources)
        self.stamps.take_new(snapshot.sources.data, snapshot.sources.eval_data)
        self.now = replace(snapshot, revision=self.now.revision + new_revision)
        self._update()

    # From one revision to the next

    def edit(self, label: str, change: Callable[[Plan], PlanSource]) -> None:
        """`change` gets the plan as it is now, which another tab may just have edited."""
        self.act(label, lambda project: project.edit(change(project.plan)))

    def act(self, label: str, action: Callable[["Project"], object], **sources: Any) -> None:
        """Commits an action, saves it, and publishes its prediction.

        An action may refuse by raising, but only before it changes the project or its keeper.
        If it leaves the plan and the data as they were, the revision and its work go on.
        """
        with self._lock:
            old, project = self.now, self.now.opened
            action(project)
            new = _saved(replace(old, sources=replace(old.sources, **sources)))
            if new.version is old.version:
                self._update(sources=new.sources)
                return
            new = _unworked(new)
            try:
                result = project.predict(wait=False)
                unsettled = old.change and old.step is Step.PREDICTED
                before = old.change.before if old.change and unsettled else old.result
                before = before if new.graph is old.graph else None
                undoable = any(each is old.version for each in project.timeline.past[-1:])
                new = replace(new, result=result, change=Change(label, before, result, undoable))
            finally:
                self._enter(new)

    def keep(self, change: Callable[[Keeper], object]) -> None:
        """Applies and saves a change that leaves the plan as it is."""
        self.act("", lambda _: change(self.now.kept))

    # The work on one revision

    def build(self) -> None:
        """Lowers, links and verifies the current plan, unless that has begun."""

        def build(project: "Project", revision: int) -> None:
            if not self.now.result:
                self._repredict()
            time.sleep(_HEAD_START)
            if self.now.revision != revision:
                return
            project.probe(self._verdicts_landed)
            report = partial(self._report, revision)
            self._land(revision, Step.LOWERED, project.lower(report, fixes=False))

            def verifying(progress: Progress) -> None:
                report(progress)
                # Once the workers are busy, so that showing the hand-offs does not delay them.
                if progress.stage != "lowering" and self.now.revision == revision:
                    self._start(_LINK, self._link)

            if self.now.revision == revision:
                self._land(revision, Step.CHECKED, project.verify(verifying))
            now = self.now
            accuracy = now.result.accuracy if now.result and now.revision == revision else None
            if accuracy and accuracy.partial:
                self._start(MORE_SAMPLES, self._run_other_samples)

        self._start(BUILD, build)

    def _link(self, project: "Project", revision: int) -> None:
        if self.now.step is Step.LOWERED:
            self._land(revision, Step.LINKED, project.link())

    def _run_other_samples(self, project: "Project", revision: int) -> None:
        """A reference model gave its first answer on a few. The figure improves as the rest run."""

        def so_far(step: Progress) -> None:
            with self._lock:
                shown = self.now.result if self.now.revision == revision else None
                known = shown and shown.accuracy
                if shown and known and step.accuracy and step.accuracy.samples > known.samples:
                    self._update(result=replace(shown, accuracy=step.accuracy))

        time.sleep(_PAUSE)
        if self.now.revision == revision:
            final = project.verify(so_far, all_samples=True, background=True)
            self._land(revision, Step.CHECKED, final)

    def ask(
        self,
        seen: Snapshot,
        key: Hashable,
        work: Callable[["Project"], T],
        after: Step = Step.LOWERED,
    ) -> T | None:
        """The answer for the snapshot that a tab has `seen`, or None while it is worked out."""
        with self._lock:
            if seen.program is self.now.program and seen.step >= after:
                self._start(key, lambda project, _: work(project))
        return seen.answers.get(key)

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

    def _start(self, key: Hashable, work: Callable[[Any, int], object]) -> None:
        with self._lock:
            project = self.now.project or self.now.seen
            revision, program = self.now.revision, self.now.program
            if project is None or key in self.now.asked:
                return
            self._update(asked=self.now.asked | {key})

        def current() -> bool:
            """The build is of the revision, whichever program that comes to."""
            with self._lock:
                return self.now.revision == revision and (
                    key == BUILD or self.now.program is program
                )

        def run() -> None:
            while current():
                try:
                    outcome, value = "answers", work(project, revision)
                except Superseded:
                    time.sleep(_BURST)  # a job that it shared with stale work may have been stopped
                    continue
                except Exception as error:
                    outcome, value = "failures", current() and explain(error)
                with self._lock:
                    if current():
                        self._update(**{outcome: {**getattr(self.now, outcome), key: value}})
                return

        threading.Thread(target=run, daemon=True).start()

    def _report(self, revision: int, progress: Progress) -> None:
        with self._lock:
            shown = self.now.result
            if self.now.revision == revision:
                pending = not shown or shown.state == "predicted"
                self._update(progress=progress, result=(pending and progress.result) or shown)

    def _land(self, revision: int, step: Step, result: Result) -> None:
        with self._lock:
            if self.now.revision != revision or step < self.now.step:
                return
            if step is Step.CHECKED and _shape(result) != _shape(self.now.result or result):
                # A delegate failed when it was run, and its ops have gone elsewhere.
                asked = frozenset([BUILD])
                self.now = replace(self.now, program=object(), asked=asked, answers={}, failures={})
            progress = self.now.progress if step is Step.LINKED else None
            self._update(step=step, result=result, progress=progress)

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self.now = replace(self.now, **changes)
            self._changed.notify_all()
            for listener in tuple(self.listeners):
                listener()


def _shipped_variants(sources: Sources) -> dict[str, Plan]:
    """A demo's other plans, where it is opened on its own one."""
    kind, _, name = sources.model.partition(":")
    files = demo_folder(name).glob("variants/*.json") if kind == "demo" and not sources.plan else ()
    return {file.stem: load_plan(file) for file in sorted(files)}


def _of_seen(sources: Sources, seen: Seen) -> Snapshot:
    return Snapshot(sources, seen=seen, opening=object(), step=Step.CHECKED, result=seen.result)


def _saved(now: Snapshot) -> Snapshot:
    """Saves the project, and gives the snapshot with its present plan and data."""
    version = now.opened.timeline.present
    data, eval_data = (
        each if isinstance(each, str) else None
        for each in (version.datasets.data, version.datasets.eval_data)
    )
    sources = replace(now.sources, data=data, eval_data=eval_data)
    now.kept.colours = numbered(now.kept.colours, (now.version or version).plan, version.plan)
    now.kept.save(sources)
    return replace(
        now, sources=sources, version=version, numbers=now.kept.colours, own_graph=now.opened.graph
    )


def _shape(result: Result) -> object:
    return result.nodes, result.delegates, result.boundaries


def _unworked(now: Snapshot) -> Snapshot:
    parts = now.sources, now.project, now.keeper, now.version, now.numbers
    return Snapshot(*parts, opening=now.opening, loading=now.loading, own_graph=now.own_graph)
