"""What one browser tab is looking at. The project itself is the studio's."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal

from hetq.backends import devices
from hetq.backends.devices import Profile
from hetq.backends.registry import LANGUAGE_PLAN, STARTER_PLAN
from hetq.graph.model import Node, Stage
from hetq.plan import Plan
from hetq.plan.rules import requested_targets
from hetq.results.costs import Costs
from hetq.results.result import UNCALIBRATED, NodeError, Preview, Rescale, Result
from hetq.ui.canvas.overlays import OVERLAYS, Facts, Overlay
from hetq.ui.canvas.pane import Pane
from hetq.ui.canvas.views import STAGES, View, aten_view, found_in, lowered_view
from hetq.ui.session.drafts import Drafts
from hetq.ui.session.snapshot import ERRORS, Step
from hetq.ui.session.studio import Studio, explain
from hetq.ui.session.totals import Totals

LEAST_ZOOM = {"overview": 0.6, "all": 0.15, "none": 0.15}
"""For each depth, the zoom below which a part of the graph says more than the whole."""


@dataclass(frozen=True, slots=True)
class Dialog:
    template: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True, slots=True)
class TableOrder:
    column: str = "order"
    descending: bool = False
    page: int = 0


@dataclass(frozen=True, eq=False)
class Trace:
    """An ETDump. It holds for as long as the plan and the data give the same program."""

    program: object
    path: str
    mhz: float | None
    """None leaves it to the device's profile."""


@dataclass(frozen=True)
class Bookmark:
    """Where a tab was in one model. It outlasts a reload, and a visit to another model."""

    stages: tuple[Stage, ...] = ("aten",)
    selection: frozenset[str] = frozenset()
    drafts: Drafts = field(default_factory=Drafts)
    trace: Trace | None = None


class Tab:
    def __init__(self, studio: Studio, bookmarks: dict[str, Bookmark] | None = None) -> None:
        self.studio = studio
        self.now = studio.now
        self._bookmarks = {} if bookmarks is None else bookmarks
        self.page = "explorer"
        self.read_only = False
        """Whether its panels are for the offline report."""
        self.overlay_name = "actual"
        self.effects: list[dict[str, Any]] = []
        self.holding = False
        """Whether an edit of this tab's waits for the model to load."""
        self.panes = [Pane("aten")]
        self._reset()

    def _reset(self) -> None:
        mark = self._bookmarks.get(self.now.sources.model, Bookmark())
        rooms = [pane.room for pane in (*self.panes, self.panes[0])]
        self.panes = [Pane(stage, room) for stage, room in zip(mark.stages, rooms, strict=False)]
        if lacking := [pane for pane in self.panes if pane.stage not in self.stages]:
            self.panes = [Pane(next(iter(self.stages)), lacking[0].room or rooms[0])]
        self.drafts = deepcopy(mark.drafts)
        self.drawn = False
        """Whether the graph is on screen. Until then nothing else may take time."""
        self.selection = mark.selection.intersection(self.now.graph.nodes if self.now.model else ())
        """Names in the ATen graph, whichever view they were selected in."""
        self.focus: tuple[Pane, Node] | None = None
        """The clicked node, where it is not one of the ATen graph."""
        self.method: str | None = None
        """The one that is shown and placed. None stands for all."""
        self.prompt: tuple[str, bool] | None = None
        """What a language model is to continue, and whether as a chat."""
        self.query = ""
        self.dragging = False
        self.hovered: str | None = None
        self.previews: Mapping[str, Preview] = {}
        self.finding: str | None = None
        self.order = TableOrder()
        self.dialog: Dialog | None = None
        self.awaited: tuple[int, str] | None = None
        """The revision whose program this tab is waiting for, and the download that needs it."""
        self.corrected: frozenset[str] = frozenset()
        self.compared: str | None = None
        """The variant that the second pane shows."""
        self.plan_error: tuple[int, str] | None = None
        """Why the typed plan was refused, and under which revision."""
        self.trace = mark.trace
        self._totals = Totals((), None)
        self._told: set[str] = set()
        self._overlay: tuple[tuple[object, ...], Overlay] | None = None

    def catch_up(self) -> None:
        """Takes the studio's latest snapshot, and asks for what this tab still lacks."""
        old, now = self.now, self.studio.now
        if old.model:
            self._bookmarks[old.sources.model] = self._bookmark()
        if self.holding and not now.sketch:
            now, self.holding = self.studio.past_sketch(), False
        self.now = now
        if now.opening is not old.opening:
            self._reset()
            if old.sketch and now.load_error and now.model:
                self.dialog = Dialog("open", {"sources": old.sources, "submitted": True})
        elif now.seen and now.load_error and not old.load_error and not self.dialog:
            self.say(now.load_error, "error")
        elif old.sketch and now.project:
            self._leave_sketch()
        if now.project is None:
            for pane in self.panes if now.model else ():
                self._supply(pane)
            return
        if old.project and now.graph is not old.graph:
            self.select(())
        if now.result is not old.result:
            self._note_corrections()
        if self.drawn:
            self.studio.build()
            self._tell_of_saving()
        self._deliver()
        for pane in self.panes:
            self._supply(pane)
        if self.dragging and now.result:
            self.previews = now.project.preview(self.selected_ops)

    @property
    def result(self) -> Result | None:
        return self.now.result if self.drawn else None

    @property
    def stages(self) -> Mapping[Stage, str]:
        """The views that there are, with their titles."""
        seen = self.now.seen
        return {s: title for s, title in STAGES.items() if not seen or seen.view(s)}

    @property
    def methods(self) -> tuple[str, ...]:
        return self.now.project.methods if self.now.project else ()

    @property
    def editable(self) -> bool:
        return not (self.read_only or self.now.seen)

    @property
    def verified(self) -> bool:
        """Whether the program has passed, and every pane shows it."""
        passed = self.now.passed and not self.now.seen
        return self.drawn and passed and not any(pane.stale for pane in self.panes)

    @property
    def found(self) -> frozenset[str]:
        return found_in(self.now.graph, tuple(p.view for p in self.panes if p.view), self.query)

    @property
    def selected_ops(self) -> list[str]:
        if not self.selection:
            return []
        return [node.name for node in self.now.graph.ops if node.name in self.selection]

    @property
    def totals(self) -> Totals:
        """Of the whole model."""
        if self._totals.ops is not self.now.graph.ops or self._totals.result is not self.result:
            self._totals = Totals(self.now.graph.ops, self.result)
        return self._totals

    @property
    def offered_devices(self) -> Mapping[str, Profile]:
        """All that are known, until a model that came without a plan has been given one."""
        untouched = (
            self.now.project
            and not self.read_only
            and self.now.plan in (STARTER_PLAN, LANGUAGE_PLAN)
        )
        return devices.known() if untouched else {}

    @property
    def variant(self) -> Plan | None:
        return self.now.kept.variants.get(self.compared) if self.compared else None

    @property
    def variant_key(self) -> Hashable:
        return "variant", self.variant and self.variant.to_json()

    @property
    def variant_result(self) -> Result | None:
        if not (plan := self.variant):
            return None
        return self.studio.ask(self.now, self.variant_key, lambda project: project.try_plan(plan))

    def files_meant(self, fields: Mapping[str, str | None]) -> dict[str, str | None]:
        """The Open form begins with the open model's files. Another model gets only typed ones."""
        own, typed = asdict(self.now.sources), self.drafts.of("open")
        other = self.now.project and fields["model"] != own["model"]
        return {
            role: None if other and role not in typed and name == own[role] else name
            for role, name in fields.items()
        }

    def compare(self, variant: str | None) -> None:
        self.compared, self.overlay_name = variant, "actual"
        self.set_stages(["aten", "aten"] if variant else ["aten"])

    def rescales(self, names: Collection[str]) -> list[Rescale]:
        delegates = self.result.delegates if self.result and self.now.linked else ()
        found = [each for one in delegates for each in one.rescales if each.node in names]
        order = {name: at for at, name in enumerate(self.now.graph.nodes)} if found else {}
        return sorted(found, key=lambda each: order[each.node])

    @property
    def overlay(self) -> Overlay:
        kind = OVERLAYS[self.overlay_name]
        errors = self.errors() if kind.needs_errors else None
        costs = self.costs() if kind.needs_costs else None
        inputs = (kind, self.result, errors, costs)
        if not self._overlay or any(
            a is not b for a, b in zip(inputs, self._overlay[0], strict=True)
        ):
            facts = Facts(self.now.graph, self.result, self.now.colours(), errors, costs)
            self._overlay = inputs, kind.make(facts)
        return self._overlay[1]

    def errors(self) -> Mapping[str, NodeError] | None:
        if self.now.seen:
            return None
        return self.studio.ask(self.now, ERRORS, lambda p: p.node_errors(), Step.CHECKED)

    @property
    def current_trace(self) -> Trace | None:
        return self.trace if self.trace and self.trace.program == self.program else None

    @property
    def program(self) -> object:
        """All that decides the `.pte`, which figures, requirements and wording do not."""
        if self.now.seen:
            return self.now.opening
        plan = self.now.plan
        kinds = {n: t.model_copy(update={"speed": None}) for n, t in plan.targets.items()}
        asked = [kinds[target] for target in requested_targets(plan, self.now.graph).values()]
        rest = plan.model_dump(exclude={"targets", "default", "rules", "pins", "device", "require"})
        return self.now.subject, asked, kinds[plan.default], rest, plan.device.profile

    @property
    def costs_key(self) -> Hashable:
        return "costs", self.current_trace

    def costs(self) -> Costs | None:
        """Timed only once verifying has ended, so that the two do not compete."""
        trace = self.current_trace
        options: dict[str, Any] = {"etdump": trace.path, "etdump_mhz": trace.mhz} if trace else {}
        return self.studio.ask(self.now, self.costs_key, lambda p: p.costs(**options), Step.CHECKED)

    def select(self, names: Iterable[str], *, reveal: bool = False) -> None:
        self.selection = frozenset(names).intersection(self.now.graph.nodes)
        self.focus = self.finding = None
        if reveal:
            self.reveal(range(len(self.panes)))

    def reveal(self, panes: Iterable[int], *, gently: bool = False) -> None:
        """Brings the selection into sight. `gently` keeps the camera if it is in sight already."""
        for index in panes:
            if rect := self.panes[index].reveal(self.selection):
                self.effect("look", pane=index, rect=rect, glide=True, gently=gently)

    def set_stages(self, stages: Iterable[Stage]) -> None:
        kept, stages = dict(enumerate(self.panes)), [s for s in stages if s in self.stages]
        if not stages:
            return
        self.panes = [
            kept[at] if at in kept and kept[at].stage == stage else Pane(stage)
            for at, stage in enumerate(stages)
        ]
        for at, pane in enumerate(self.panes):
            pane.room = pane.room or kept.get(at, kept[0]).room
        if self.focus and self.focus[0] not in self.panes:
            self.focus = None

    def once_open(self, action: Callable[[], None]) -> None:
        """For an edit, which may be made while there is only a sketch."""

        def act() -> None:
            try:
                action()
            except Exception as error:
                self.say(explain(error), "error")

        if self.now.sketch:
            self.holding = True
            self.say("The edit will be made as soon as the model has loaded.")
        self.studio.once_open(act)

    def effect(self, do: str, **arguments: Any) -> None:
        self.effects.append({"do": do, **arguments})

    def say(self, text: str, tone: Literal["plain", "warning", "error"] = "plain") -> None:
        self.effect("toast", text=text, tone=tone)

    def _bookmark(self) -> Bookmark:
        stages = tuple(pane.stage for pane in self.panes[: 1 if self.compared else None])
        return Bookmark(stages, self.selection, self.drafts, self.trace)

    def _leave_sketch(self) -> None:
        """The picture stays as it is, unless the project's graph is not the one that was drawn."""
        view = aten_view(self.now.graph)
        self._overlay = None
        self.selection = self.selection.intersection(self.now.graph.nodes)
        for pane in self.panes:
            if pane.stage == "aten" and pane.view and pane.view.tree.nodes != view.tree.nodes:
                pane.load(view)

    def _supply(self, pane: Pane) -> None:
        stage, graph = pane.stage, self.now.graph
        if stage == "aten":
            view: View | None = pane.view
            basis = graph, self.method if graph.methods else None
            if not view or (self.methods and view.basis != basis):
                view, pane.untouched = aten_view(*basis), pane.untouched or bool(view)
        elif seen := self.now.seen:
            view = pane.view or lowered_view(seen, stage, seen.result)
        else:
            # Linking changes the q/dq nodes on the boundaries, and scales far from them.
            work = partial(lowered_view, stage=stage, result=self.now.result, method=self.method)
            key = (stage, self.method) if self.method else stage
            view = self.studio.ask(self.now, key, work, Step.LINKED) or pane.view
            pane.stale = key not in self.now.answers
            pane.failure = self.now.failures.get(key) or self.now.failure
        if view and pane.room and view is not pane.view:
            first = pane.view is None
            pane.load(view)
            if self.focus and self.focus[0] is pane:
                twin = view.twin(self.focus[1])
                self.focus = (pane, twin) if twin else None
            if pane.untouched:
                self.fit(self.panes.index(pane), LEAST_ZOOM["overview"])
            if first and self.selection:
                self.reveal([self.panes.index(pane)], gently=True)

    def fit(self, index: int, least: float = 0) -> None:
        """Shows the whole graph or, if that takes a zoom below `least`, its beginning."""
        if outline := self.panes[index].outline:
            self.effect("look", pane=index, rect=outline.bounds(), least=least)

    def _tell_of_saving(self) -> None:
        keeper = self.now.kept
        news = {*keeper.notes, *([f"Not saved. {keeper.problem}"] if keeper.problem else [])}
        for words in news - self._told:
            self.say(words, "error" if keeper.problem else "warning")
        self._told = news

    def _note_corrections(self) -> None:
        known, change, result = self.corrected, self.now.change, self.now.result
        self.corrected = frozenset()
        if change and result and result is not change.prediction:
            predicted = change.prediction.nodes
            self.corrected = frozenset(
                name for name, node in result.nodes.items() if node.actual != predicted[name].actual
            )
            if self.corrected - known:
                count = len(self.corrected)
                self.say(f"The prediction was corrected for {count} of the ops.", "warning")

    def _deliver(self) -> None:
        if self.awaited is None:
            return
        now, (revision, download) = self.now, self.awaited
        if revision != now.revision:
            self.say("The plan changed, so the build was dropped.", "warning")
        elif now.failure:
            self.say(now.failure, "error")
        elif not now.result or not now.checked:
            return
        elif now.result.pte:
            self.effect("download", url=f"/hetq/download/{download}")
            if download == "pte" and now.result.ptd:
                self.effect("download", url="/hetq/download/ptd")
            if needs := now.result.needs:
                words = f"The program needs {needs.linked}. {needs.verdict}"
                self.say(words, "plain" if needs.devices else "warning")
        elif now.result.ok and (why := now.result.withheld):
            fields = {"why": why, "download": download, "needs_data": why.kind == UNCALIBRATED}
            self.dialog = Dialog("withheld", fields)
        else:
            self.say("The program failed its checks, so there is nothing to download.", "error")
            self.effect("navigate", page="debug")
        self.awaited = None
