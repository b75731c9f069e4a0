"""What one browser tab is looking at. The project itself is the studio's."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hetq.costs import Costs
from hetq.graph.model import Node, Stage
from hetq.plan import Plan
from hetq.result import NodeError, Preview, Rescale, Result
from hetq.ui.canvas.overlays import OVERLAYS, Facts, Overlay
from hetq.ui.canvas.pane import Pane
from hetq.ui.canvas.views import View, aten_view, lowered_view
from hetq.ui.session.studio import ERRORS, Studio, explain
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
    """An ETDump. It is of one revision's program."""

    revision: int
    path: str
    mhz: float


class Tab:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        self.now = studio.now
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
        self.panes = [Pane("aten", self.panes[0].room)]
        self.drawn = False
        """Whether the graph is on screen. Until then nothing else may take time."""
        self.selection: frozenset[str] = frozenset()
        """Names in the ATen graph, whichever view they were selected in."""
        self.focus: Node | None = None
        """The clicked node, where it is not one of the ATen graph."""
        self.query = ""
        self.dragging = False
        self.hovered: str | None = None
        self.previews: Mapping[str, Preview] = {}
        self.finding: str | None = None
        self.order = TableOrder()
        self.dialog: Dialog | None = None
        self.download_revision: int | None = None
        """The revision whose program this tab is waiting to download."""
        self.corrected: frozenset[str] = frozenset()
        self.compared: str | None = None
        """The variant that the second pane shows."""
        self.plan_error: tuple[int, str] | None = None
        """Why the typed plan was refused, and under which revision."""
        self.trace: Trace | None = None
        self._totals = Totals((), None)
        self._told: set[str] = set()
        self._overlay: tuple[tuple[object, ...], Overlay] | None = None

    def catch_up(self) -> None:
        """Takes the studio's latest snapshot, and asks for what this tab still lacks."""
        old, now = self.now, self.studio.now
        if self.holding and not now.sketch:
            now, self.holding = self.studio.past_sketch(), False
        self.now = now
        if now.opening is not old.opening:
            self._reset()
            if old.sketch and now.load_error and now.project:
                self.dialog = Dialog("open", {"sources": old.sources, "submitted": True})
        elif old.sketch and now.project:
            self._leave_sketch()
        if now.project is None:
            for pane in self.panes if now.sketch else ():
                self._supply(pane)
            return
        if now.result is not old.result:
            self._note_corrections()
        if self.drawn:
            self.studio.confirm()
            self._tell_of_saving()
        linking = self.page in ("boundaries", "debug", "accuracy", "cost") or self.variant
        timing = OVERLAYS[self.overlay_name].needs_costs
        if linking or timing or self.download_revision == now.revision:
            self.studio.verify()
        self._deliver()
        for pane in self.panes:
            self._supply(pane)
        if self.dragging and now.result:
            self.previews = now.project.preview(self.selected_ops)

    @property
    def result(self) -> Result | None:
        return self.now.result if self.drawn else None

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
    def variant(self) -> Plan | None:
        return self.now.kept.variants.get(self.compared) if self.compared else None

    @property
    def variant_key(self) -> Hashable:
        return "variant", self.variant and self.variant.to_json()

    @property
    def variant_result(self) -> Result | None:
        if not (plan := self.variant):
            return None
        return self.studio.ask(self.variant_key, lambda project: project.try_plan(plan))

    def compare(self, variant: str | None) -> None:
        self.compared, self.overlay_name = variant, "actual"
        self.set_stages(["aten", "aten"] if variant else ["aten"])

    def rescales(self, names: Collection[str]) -> list[Rescale]:
        delegates = self.result.delegates if self.result else ()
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
            self._overlay = inputs, kind.make(Facts(self.now.graph, self.result, errors, costs))
        return self._overlay[1]

    def errors(self) -> Mapping[str, NodeError] | None:
        self.studio.ask(ERRORS, lambda project: project.node_errors())
        return self.now.answers.get(ERRORS)

    @property
    def current_trace(self) -> Trace | None:
        return self.trace if self.trace and self.trace.revision == self.now.revision else None

    @property
    def costs_key(self) -> Hashable:
        return "costs", self.current_trace

    def costs(self) -> Costs | None:
        """Timed only once verifying has ended, so that the two do not compete."""
        trace = self.current_trace
        options: dict[str, Any] = {"etdump": trace.path, "etdump_mhz": trace.mhz} if trace else {}
        if self.now.checked:
            self.studio.ask(self.costs_key, lambda project: project.costs(**options))
        return self.now.answers.get(self.costs_key)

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
        kept = dict(enumerate(self.panes))
        self.panes = [
            kept[at] if at in kept and kept[at].stage == stage else Pane(stage)
            for at, stage in enumerate(stages)
        ]
        for at, pane in enumerate(self.panes):
            pane.room = pane.room or kept.get(at, kept[0]).room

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
            view: View | None = pane.view or aten_view(graph)
        else:
            result = self.now.result
            # Linking changes the q/dq nodes on the boundaries.
            key = (stage, result and result.state)
            self.studio.ask(key, lambda project: lowered_view(project, stage, result))
            view = self.now.answers.get(key) or pane.view
            pane.stale = not {key, (stage, "confirmed")} & self.now.answers.keys()
            pane.failure = self.now.failures.get(key) or self.now.failure
        if view and pane.room and view is not pane.view:
            first = pane.view is None
            pane.load(view)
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
        now = self.now
        if self.download_revision is None:
            return
        if self.download_revision != now.revision:
            self.say("The plan changed, so the build was dropped.", "warning")
        elif now.failure:
            self.say(now.failure, "error")
        elif not now.result or not now.checked:
            return
        elif now.result.pte:
            self.effect("download", url="/hetq/download/pte")
        elif now.result.ok:
            self.say("A target is only simulated, so there is no program to download.", "warning")
        else:
            self.say("The program failed its checks, so there is nothing to download.", "error")
            self.effect("navigate", page="debug")
        self.download_revision = None
