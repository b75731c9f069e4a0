"""A model, its data and its plan: the one core behind the GUI, the CLI and Python."""

import os
import threading
from collections.abc import Callable, Collection, Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from hetq.analysis.fitting import on_device
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.simulation import simulate
from hetq.analysis.views import view
from hetq.backends import registry
from hetq.backends.registry import LANGUAGE_PLAN, STARTER_PLAN
from hetq.errors import HetqError, InputError
from hetq.export.reproducer import reproducer
from hetq.files import check_outputs, write_program
from hetq.graph.model import Graph, Stage
from hetq.inputs.data.load import DataSource
from hetq.inputs.metrics import Metric, MetricSource, load_metric
from hetq.inputs.models.load import ModelSource, load_model
from hetq.inputs.sources import with_context
from hetq.inputs.values import Model
from hetq.jobs.job import Work
from hetq.pipeline.advice import Adviser, without_fixes
from hetq.pipeline.build import Build, validated
from hetq.pipeline.executors import ExecutorSource
from hetq.pipeline.history import Datasets, Timeline, Version
from hetq.pipeline.model import ModelWithData, OpenModel
from hetq.plan import Plan, PlanSource, Rule, load_plan
from hetq.plan.rules import matches, with_rules, with_selection
from hetq.results.continuation import Continuation
from hetq.results.costs import Costs
from hetq.results.proposal import Goal, Proposal, Sensitivity
from hetq.results.recovery import Recovery
from hetq.results.result import Finding, Histogram, NodeError, Preview, Progress, Result
from hetq.run.command import Command, CommandSource

if TYPE_CHECKING:
    from hetq.export.compose import Composed

OnProgress = Callable[[Progress], None] | None


def open(
    model: ModelSource | Model,
    data: DataSource | None = None,
    plan: PlanSource | None = None,
    *,
    eval_data: DataSource | None = None,
    metric: MetricSource | None = None,
    executor: "ExecutorSource | None" = None,
    run_with: CommandSource | None = None,
    context: int | None = None,
) -> "Project":
    """Opens a model. Nothing is calibrated or lowered until it is asked for.

    `data` calibrates. Without it the example inputs do, which is enough to explore but not to
    build. Accuracy is measured on `eval_data`, or else on `data`, and by your own `metric` too.
    `executor` runs the jobs, in place of hetq's own worker processes. It may be a Dask client, or
    its scheduler's address. `run_with` is a command that runs the program on your device, for its
    accuracy and its costs there. `context` is the most tokens that an `llm:` model is to remember.
    """
    chosen = None if plan is None else load_plan(plan)
    scorer = None if metric is None else load_metric(metric)
    command = None if run_with is None else Command.parse(run_with)
    loaded = load_model(with_context(model, context))
    if command:
        loaded.require_plain("Running by a command")
    if scorer:
        loaded.require_plain("A metric of your own")
    chosen = chosen or loaded.plan or (LANGUAGE_PLAN if loaded.language else STARTER_PLAN)
    return Project(loaded, data, eval_data, chosen, executor, scorer, command)


def compose(program: ModelSource, plan: PlanSource, data: DataSource | None = None) -> "Composed":
    """`Project.compose`. The data only shows which ops must stay in float."""
    with open(program, data, plan) as project:
        return project.compose()


class Project:
    """Made by `hetq.open`. Any thread may call any method.

    Work that waits (`lower`, `verify`, `build`) raises `Superseded` if the plan or the data is
    changed meanwhile.
    """

    def __init__(
        self,
        model: Model,
        data: DataSource | None,
        eval_data: DataSource | None,
        plan: Plan,
        executor: "ExecutorSource | None",
        metric: Metric | None = None,
        command: Command | None = None,
    ) -> None:
        self.name = model.name
        self._command = command
        self._subject = OpenModel(model, executor, metric)
        self._editing = threading.RLock()
        self._shown: tuple[Build, PlacedModel] | None = None
        validated(plan, self._subject.graph)
        datasets = self.read_data(data, eval_data)
        self._timeline = Timeline((), Version(plan, datasets), ())
        self._now = Build.of(plan, _working_copy(datasets))
        self._adviser = Adviser(self._now, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._subject.close()
        self._now.workload.retire()

    @property
    def plan(self) -> Plan:
        return self._now.plan

    @property
    def graph(self) -> Graph:
        """A language model's has both of its methods only while they are placed apart."""
        return self._now.graph

    @property
    def methods(self) -> tuple[str, ...]:
        """Those that a rule may name. Empty if there is only `forward`."""
        return tuple(self.graph.whole.methods)

    @property
    def speaks(self) -> bool:
        """Whether it is a language model, which `generate` can prompt."""
        return bool(self._subject.model.language)

    @property
    def data_name(self) -> str | None:
        """None while the example inputs calibrate."""
        data = self._now.workload.data
        return data.name if data else None

    @property
    def sources(self) -> tuple[Path, ...]:
        """The files and folders that the model, the data and the metric were read from."""
        return self._now.workload.sources

    @property
    def can_undo(self) -> bool:
        return bool(self._timeline.past)

    @property
    def can_redo(self) -> bool:
        return bool(self._timeline.future)

    @property
    def timeline(self) -> Timeline:
        """The history with the data of each step."""
        return self._timeline

    def adopt(self, timeline: Timeline) -> None:
        """Every change of the project ends here. All that can be refused comes first."""
        with self._editing:
            present, earlier = timeline.present, self._now.workload
            if not (datasets := present.datasets).read:
                datasets = self.read_data(datasets.data, datasets.eval_data)
                timeline = _with_read(timeline, datasets)
            same_data = datasets is self._timeline.present.datasets
            workload = earlier if same_data else _working_copy(datasets)
            self._now, self._timeline = Build.of(present.plan, workload), timeline
            self._adviser = Adviser(self._now, present.before_fix)
        if not same_data:
            earlier.retire()
        elif engine := workload.started:
            engine.jobs.wake()

    def read_data(self, data: DataSource | None, eval_data: DataSource | None = None) -> Datasets:
        """Reads and checks data for `edit`. The project stays as it is."""
        return Datasets(data, eval_data, ModelWithData(self._subject, data, eval_data))

    def set_data(self, data: DataSource | None, eval_data: DataSource | None = None) -> None:
        """Replaces the data, undoably."""
        datasets = self.read_data(data, eval_data)
        with self._editing:
            self.edit(self.plan, datasets)

    def edit(self, plan: PlanSource, datasets: Datasets | None = None) -> None:
        """Replaces the plan, and with `datasets` the data too, as one step to undo."""
        new = load_plan(plan)
        with self._editing:
            old = self._timeline.present
            datasets = datasets or old.datasets
            if old.plan.to_json() != new.to_json() or datasets is not old.datasets:
                version = Version(new, datasets, self._adviser.moved_by_fix(new))
                self.adopt(self._timeline.then(version))

    def place(
        self,
        target: str,
        *,
        methods: Iterable[str] = (),
        modules: Iterable[str] = (),
        nodes: Iterable[str] = (),
        ops: Iterable[str] = (),
    ) -> None:
        """Adds a rule, which overrides those before it."""
        given = {"methods": methods, "modules": modules, "nodes": nodes, "ops": ops}
        names = {kind: (v,) if isinstance(v, str) else tuple(v) for kind, v in given.items()}
        try:
            rule = Rule.model_validate({"target": target, **names})
        except ValidationError as error:
            raise InputError(
                f"Cannot place: {error.errors()[0]['msg'].removeprefix('Value error, ')}."
            ) from None
        with self._editing:
            self.edit(with_rules(self.plan, self.graph, [rule]))

    def place_selection(
        self, target: str, nodes: Collection[str], method: str | None = None
    ) -> None:
        """Places these ops, by module rules wherever whole modules are among them.

        With a `method`, they are placed only in that one.
        """
        with self._editing:
            graph = self.graph
            if method and nodes:
                names = tuple(getattr(graph.nodes.get(n), "twin", None) or n for n in nodes)
                rule = Rule(target=target, methods=(method,), nodes=names)
                graph, nodes = graph.whole, matches(rule, graph)
            if nodes:
                self.edit(with_selection(self.plan, graph, target, nodes))

    def use_device(self, name: str) -> None:
        """Replaces the targets with a device's. Each rule goes to the one most like its own."""
        with self._editing:
            self.edit(on_device(self.plan, name, self.speaks))

    def undo(self) -> bool:
        with self._editing:
            if possible := self.can_undo:
                self.adopt(self._timeline.back())
            return possible

    def redo(self) -> bool:
        with self._editing:
            if possible := self.can_redo:
                self.adopt(self._timeline.forward())
            return possible

    def predict(self, wait: bool = True) -> Result:
        """The partition from verdicts. Without `wait`, an unprobed op counts as taken."""
        now = self._now
        if wait:
            now.require_backends()
            now.engine.probe_for(now.fitted, now.requested, self._work(now, None))
        return self._predicted(now)

    def probe(self, on_done: Callable[[], None] | None = None) -> None:
        """Probes every target in the background. `on_done` is called as verdicts land."""
        now = self._now
        usable = [
            adapter
            for adapter in registry.adapters(now.fitted).values()
            if not adapter.kind.missing()
        ]
        now.engine.probe(dict.fromkeys(usable), None, on_done)

    def preview(self, nodes: Collection[str]) -> dict[str, Preview]:
        """What each target would do with these ops, from the verdicts so far."""
        return self._now.preview(nodes)

    def lower(self, progress: OnProgress = None, *, fixes: bool = True) -> Result:
        """Confirms the partition by really lowering each region that has changed.

        Without `fixes` it does not wait for them to be tried, and its findings have none.
        """
        now = (adviser := self._adviser).now
        work = self._work(now, progress)
        result = now.result(self._confirm(now, work))
        return adviser.vetted(result, work) if fixes else without_fixes(result)

    def link(self, progress: OnProgress = None) -> Result:
        """`lower`, with the hand-offs, qparams and rescales that the program will have.

        Nothing has run, so the result is still only confirmed. A plan with errors is not linked.
        """
        now = (adviser := self._adviser).now
        work = self._work(now, progress)
        if (result := now.result(confirmed := self._confirm(now, work))).ok:
            linked = self._show(now, now.link(confirmed, work))
            result = replace(now.result(linked), state="confirmed")
        return adviser.vetted(result, work)

    def verify(
        self, progress: OnProgress = None, *, all_samples: bool = False, background: bool = False
    ) -> Result:
        """Lowers, links and runs. The result has the `.pte` if it is `ok`.

        A reference model is slow, and may get only the first few samples, unless `all_samples`.
        With `background`, the others are run one at a time, and give way to any other work.
        """
        now = (adviser := self._adviser).now
        work = replace(self._work(now, progress), can_wait=background)
        verified = now.verify(self._confirm(now, work), work, True, self._command, all_samples)
        self._show(now, verified.situation)
        return adviser.vetted(verified.result, work)

    def try_plan(self, plan: PlanSource, progress: OnProgress = None) -> Result:
        """`verify` for another plan. The project keeps its own, and shares the work."""
        other = self._now.with_plan(load_plan(plan))
        work = self._aside(other, progress)
        return other.verify(other.confirm(work), work, command=self._command).result

    def costs(
        self,
        plan: PlanSource | None = None,
        *,
        etdump: str | os.PathLike[str] | bytes | None = None,
        etdump_mhz: float | None = None,
        progress: OnProgress = None,
    ) -> Costs:
        """What the plan, or another, costs on this host and on the device.

        `etdump` was recorded on the device from the plan's `.pte`, in ticks of `etdump_mhz`: by
        default the profile's rate, or nanoseconds. Without one, `run_with` is asked for one.
        """
        from hetq.pipeline.costing import costs

        if etdump is not None:
            self._subject.model.require_plain("Reading an ETDump")
        now = self._now if plan is None else self._now.with_plan(load_plan(plan))
        work = self._work(now, progress) if plan is None else self._aside(now, progress)
        return costs(now, work, etdump, etdump_mhz, self._command)

    def generate(
        self, prompt: str, tokens: int = 48, *, chat: bool = False, progress: OnProgress = None
    ) -> Continuation:
        """What the float model and the plan's program say next. `chat` asks it as a user's turn."""
        from hetq.pipeline.prompting import continued

        now = self._now
        return continued(now, self._subject.model, prompt, tokens, chat, self._work(now, progress))

    def recoveries(self, progress: OnProgress = None) -> tuple[Recovery, ...]:
        """What each way to win back accuracy gains. The plan is built with it and without it."""
        from hetq.pipeline.recoveries import recoveries

        return recoveries(now := self._now, self._work(now, progress))

    def sensitivity(
        self, progress: OnProgress = None, stop: threading.Event | None = None
    ) -> Sensitivity:
        """For each block and target, the simulated accuracy with only that block there."""
        from hetq.search.driver import sensitivity

        return sensitivity(now := self._now, self._aside(now, progress, stop))

    def auto(
        self,
        *,
        progress: OnProgress = None,
        stop: threading.Event | None = None,
        **options: Any,
    ) -> Proposal:
        """Searches for the cheapest plan that meets `options`: the fields of a `Goal`.

        The project keeps its own plan; `edit` applies the proposal's. Setting `stop` cancels the
        search, which then raises `Superseded`.
        """
        from hetq.search.driver import Search

        now = self._now
        return Search(now, Goal.of(options), self._aside(now, progress, stop)).run()

    def export(self, kind: str, stem: str = "model") -> dict[str, bytes]:
        """The files of a `"script"`, `"etrecord"` or `"firmware"`, by name. The plan must pass."""
        from hetq.export.built import Built
        from hetq.export.kinds import export

        self._subject.model.require_plain(f"The export of the kind {kind}")
        now = self._now
        result, work = self.verify(), self._work(now, None)
        if result.ptd:
            raise InputError(f"The export of the kind {kind} needs external_weights to be off.")
        if not result.pte:
            raise HetqError(f"The plan gives no program. {result.obstacle.message}")
        confirmed = self._confirm(now, work)
        linked = self._show(now, now.link(confirmed, work))
        built = Built(now.engine, self._subject.model, confirmed, linked, work, result)
        return export(kind, built, stem)

    def build(
        self,
        path: str | os.PathLike[str],
        progress: OnProgress = None,
        *,
        all_samples: bool = False,
    ) -> Result:
        """Verifies, and writes the `.pte` only if the result is `ok`, with any `.ptd` beside it."""
        weights = Path(path).with_suffix(".ptd") if self.plan.external_weights else None
        check_outputs([Path(path), weights], self.sources)
        result = self.verify(progress, all_samples=all_samples)
        if result.ok and (withheld := result.withheld):
            others = (finding for finding in result.findings if finding is not withheld)
            return replace(result, findings=(replace(withheld, severity="error"), *others))
        write_program(path, result.pte, result.ptd)
        return result

    def compose(self) -> "Composed":
        """The confirmed partition, as a quantizer and partitioners for the stock pipeline."""
        from hetq.export.compose import compose

        self._subject.model.require_plain("Composing")
        # The stock pipeline gets the user's ops as they are.
        now = self._now.with_plan(self.plan.model_copy(update={"rewrites": False}))
        confirmed = now.confirm(self._aside(now, None))
        source: Any = self._subject.source
        return compose(confirmed, source.program, now.engine.stats)

    def view(self, stage: Stage) -> Graph | None:
        """The quantized and Edge graphs are those of the latest lowered plan, linked if it was."""
        if stage == "aten":
            return self.graph
        return view(self._shown[1], stage) if self._shown else None

    def histogram(self, node: str) -> Histogram | None:
        """Of the node's float values over the calibration data. None until it is calibrated."""
        now = self._now
        return now.engine.histogram(node) if now.workload.started else None

    def node_errors(self) -> dict[str, NodeError]:
        """The simulated error of each op that has a float output."""
        return self._simulate(None) or {}

    def compare(self, node: str) -> tuple[Histogram, Histogram] | None:
        """The op's float and simulated quantized values, in the same bins."""
        return self._simulate(node)

    def reproducer(self, finding: Finding) -> bytes:
        """A zip file with the ops of a finding that is `reproducible`, and a script that fails."""
        now = self._now
        work = self._work(now, None)
        return reproducer(now.engine, self._confirm(now, work), finding, work)

    def _work(self, now: Build, progress: OnProgress) -> Work:
        def report(stage: Any, done: int, total: int) -> None:
            if progress:
                landed = stage == "lowering" and 0 < done < total
                progress(Progress(stage, done, total, self._predicted(now) if landed else None))

        def so_far(done: int, total: int, accuracy: Any) -> None:
            assert progress
            progress(Progress("verifying", done, total, accuracy=accuracy))

        def current() -> bool:
            return now is self._now and not self._subject.closed

        return Work(current, report, so_far if progress else None)

    def _aside(
        self, other: Build, progress: OnProgress, stop: threading.Event | None = None
    ) -> Work:
        """Work on other plans, which an edit of the project's own does not end."""

        def current() -> bool:
            stopped = self._subject.closed or (stop is not None and stop.is_set())
            return other.workload is self._now.workload and not stopped

        def report(stage: Any, done: int, total: int) -> None:
            if progress:
                progress(Progress(stage, done, total))

        return Work(current, report)

    def _predicted(self, now: Build) -> Result:
        return without_fixes(now.result(self._show(now, now.predict())))

    def _confirm(self, now: Build, work: Work) -> PlacedModel:
        return self._show(now, now.confirm(work))

    def _show(self, now: Build, situation: PlacedModel) -> PlacedModel:
        """Once a plan is linked, no work that only lowers it takes its views back."""
        with self._editing:
            linked = self._shown and self._shown[0] is now and self._shown[1].linked
            news = situation.linked or (situation.state != "predicted" and not linked)
            if news and now is self._now:
                self._shown = now, situation
        return situation

    def _simulate(self, node: str | None) -> Any:
        now = self._now
        work = self._work(now, None)
        confirmed = self._confirm(now, work)
        if confirmed.partition.stranded:
            raise HetqError("Part of the model cannot be lowered, so it cannot be simulated.")
        return simulate(now.engine, confirmed, now.evaluation, work, node)


def _working_copy(datasets: Datasets) -> ModelWithData:
    """The history's own workload never starts an engine, so it holds nothing but the samples."""
    assert datasets.read
    return copy(datasets.read)


def _with_read(timeline: Timeline, read: Datasets) -> Timeline:
    """With the present's data, which has now been read, in every version that shares it."""

    def updated(version: Version) -> Version:
        shares = version.datasets is timeline.present.datasets
        return replace(version, datasets=read) if shares else version

    past, present, future = timeline
    return Timeline(tuple(map(updated, past)), updated(present), tuple(map(updated, future)))
