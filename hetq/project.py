"""A model, its data and its plan: the one core behind the GUI, the CLI and Python."""

import copy
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from hetq.analysis import findings, gate
from hetq.analysis.situation import Situation
from hetq.analysis.verify import Evaluation, Verifier, simulate
from hetq.analysis.views import view
from hetq.backends import registry
from hetq.backends.registry import Adapter
from hetq.errors import HetqError, InputError, Superseded
from hetq.export.reproducer import reproducer
from hetq.files import check_output, write_output
from hetq.graph.model import Graph, QParams, Stage
from hetq.inputs import Data, DataSource, Model, ModelSource, load_data, load_model
from hetq.ir.describe import describe
from hetq.lowering.cache import Cache, cache_folder
from hetq.lowering.engine import Engine
from hetq.lowering.linking import hand_off
from hetq.lowering.model import SourceModel
from hetq.lowering.placement import Partition
from hetq.lowering.prepared import Prepared
from hetq.lowering.scheduler import Work
from hetq.lowering.workers import shared_workers
from hetq.plan import STARTER_PLAN, Plan, PlanSource, Rule, load_plan
from hetq.plan.rules import requested_targets, with_rules, with_selection
from hetq.result import (
    NOT_DEPLOYABLE,
    Finding,
    Histogram,
    NodeError,
    Preview,
    Progress,
    Result,
    State,
)

if TYPE_CHECKING:
    from hetq.export.compose import Composed

OnProgress = Callable[[Progress], None] | None


def open(
    model: ModelSource | Model,
    data: DataSource | None = None,
    plan: PlanSource | None = None,
    *,
    eval_data: DataSource | None = None,
    executor: Executor | None = None,
) -> "Project":
    """Opens a model. Nothing is calibrated or lowered until it is asked for.

    `data` calibrates; without it, the example inputs do. Accuracy is measured on `eval_data`, or
    else on `data`. `executor` runs the jobs, in place of hetq's own worker processes.
    """
    chosen = None if plan is None else load_plan(plan)
    loaded = model if isinstance(model, Model) else load_model(model)
    return Project(loaded, data, eval_data, chosen or loaded.plan or STARTER_PLAN, executor)


def compose(program: ModelSource, plan: PlanSource, data: DataSource | None = None) -> "Composed":
    """`Project.compose`. The data only shows which ops must stay in float."""
    with open(program, data, plan) as project:
        return project.compose()


@dataclass(frozen=True, eq=False)
class _Inputs:
    """The data in force. The engine is made on first use, so that drawing never waits for it."""

    data: Data | None
    eval_data: Data | None
    made: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Revision:
    """One state of the project. Work on it is dropped when another takes its place."""

    plan: Plan
    requested: Mapping[str, str]
    inputs: _Inputs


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
        executor: Executor | None,
    ) -> None:
        self.name = model.name
        self._model = model
        self._source = SourceModel(model.program)
        self.graph: Graph = describe(self._source.program)
        self._executor = executor
        self._cache = Cache(cache_folder() / "results")
        self._editing = threading.RLock()
        self._making = threading.RLock()
        self._prepared: Prepared | None = None
        self._closed = False
        self._past: list[Plan] = []
        self._future: list[Plan] = []
        self._remembered: dict[object, dict[str, QParams]] = {}
        self._shown: Situation | None = None
        self._now = _Revision(plan, self._validate(plan), self._load(data, eval_data))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._retire(self._now.inputs)
        if self._prepared:
            self._prepared.close()

    @property
    def plan(self) -> Plan:
        return self._now.plan

    @property
    def data_name(self) -> str | None:
        """None while the example inputs calibrate."""
        data = self._now.inputs.data
        return data.name if data else None

    @property
    def can_undo(self) -> bool:
        return bool(self._past)

    @property
    def can_redo(self) -> bool:
        return bool(self._future)

    @property
    def history(self) -> tuple[tuple[Plan, ...], tuple[Plan, ...]]:
        """The plans that `undo` and `redo` lead to, the nearest last."""
        with self._editing:
            return tuple(self._past), tuple(self._future)

    def restore(self, past: Iterable[Plan], plan: Plan, future: Iterable[Plan]) -> None:
        with self._editing:
            self._switch(plan)
            self._past, self._future = list(past), list(future)

    def set_data(self, data: DataSource | None, eval_data: DataSource | None = None) -> None:
        inputs = self._load(data, eval_data)
        with self._editing:
            earlier, self._now = self._now.inputs, replace(self._now, inputs=inputs)
            self._remembered = {}
        self._retire(earlier)

    def edit(self, plan: PlanSource) -> None:
        """Replaces the plan, undoably."""
        new = load_plan(plan)
        with self._editing:
            if (old := self.plan).to_json() != new.to_json():
                self._switch(new)
                self._past.append(old)
                self._future.clear()

    def place(
        self,
        target: str,
        *,
        modules: Iterable[str] = (),
        nodes: Iterable[str] = (),
        ops: Iterable[str] = (),
    ) -> None:
        """Adds a rule, which overrides those before it."""
        given = {"modules": modules, "nodes": nodes, "ops": ops}
        names = {kind: (v,) if isinstance(v, str) else tuple(v) for kind, v in given.items()}
        try:
            rule = Rule(target=target, **names)
        except ValidationError as error:
            raise InputError(
                f"Cannot place: {error.errors()[0]['msg'].removeprefix('Value error, ')}."
            ) from None
        with self._editing:
            self.edit(with_rules(self.plan, self.graph, [rule]))

    def place_selection(self, target: str, nodes: Collection[str]) -> None:
        """Places these ops, by module rules wherever whole modules are among them."""
        with self._editing:
            if nodes:
                self.edit(with_selection(self.plan, self.graph, target, nodes))

    def undo(self) -> bool:
        return self._travel(self._past, self._future)

    def redo(self) -> bool:
        return self._travel(self._future, self._past)

    def predict(self, wait: bool = True) -> Result:
        """The partition from verdicts. Without `wait`, an unprobed op counts as taken."""
        now = self._now
        if wait:
            self._require_backends(now)
            self._engine(now).probe_for(now.plan, now.requested, self._work(now, None))
        return self._predicted(now)

    def probe(self, on_done: Callable[[], None] | None = None) -> None:
        """Probes every target in the background. `on_done` is called as verdicts land."""
        now = self._now
        usable = [
            adapter
            for adapter in registry.adapters(now.plan).values()
            if not adapter.kind.missing()
        ]
        self._engine(now).probe(dict.fromkeys(usable), None, on_done)

    def preview(self, nodes: Collection[str]) -> dict[str, Preview]:
        """What each target would do with these ops, from the verdicts so far."""
        return self._preview(self._now, nodes)

    def lower(self, progress: OnProgress = None) -> Result:
        """Confirms the partition by really lowering each region that has changed."""
        now = self._now
        return self._result(now, self._confirm(now, self._work(now, progress)))

    def verify(self, progress: OnProgress = None) -> Result:
        """Lowers, links and runs. The result has the `.pte` if it is `ok`."""
        now = self._now
        work, engine = self._work(now, progress), self._engine(now)
        confirmed = self._confirm(now, work)
        if not (result := self._result(now, confirmed)).ok:
            return result
        linked = self._link(now, confirmed, work)
        found = Verifier(engine, confirmed, linked, self._evaluation(now), work).verify()
        if now is not self._now:
            raise Superseded("The plan or the data changed before this work was done.")
        self._shown = linked
        result = self._result(now, linked, [*found.findings, *gate.unmet(linked, found.pte)])
        size = len(found.pte) if found.pte and result.deployable else None
        result = replace(result, accuracy=found.accuracy, pte_bytes=size)
        return replace(result, pte=found.pte) if result.ok and result.deployable else result

    def try_plan(self, plan: PlanSource, progress: OnProgress = None) -> Result:
        """`verify` for another plan. The project keeps its own, and shares the work."""
        other, now = load_plan(plan), self._now
        self._engine(now)
        twin = copy.copy(self)
        twin._now, twin._remembered = _Revision(other, self._validate(other), now.inputs), {}
        return twin.verify(progress)

    def export(self, kind: str, stem: str = "model") -> dict[str, bytes]:
        """The files of a `"script"` or an `"etrecord"`, by name. The plan must pass its checks."""
        from hetq.export.built import Built, export

        now = self._now
        result, work = self.verify(), self._work(now, None)
        if not result.pte:
            errors = (f.message for f in result.findings if f.severity == "error")
            raise HetqError(f"The plan gives no program. {next(errors, 'It is only simulated.')}")
        confirmed = self._confirm(now, work)
        linked = self._shown = self._link(now, confirmed, work)
        return export(kind, Built(self._engine(now), self._model, confirmed, linked, work), stem)

    def build(self, path: str | os.PathLike[str], progress: OnProgress = None) -> Result:
        """Verifies, and writes the `.pte` only if the result is `ok`."""
        check_output(path)
        result = self.verify(progress)
        if not result.deployable:
            message = (
                "A program with a target that is not deployable can be checked, but not built."
            )
            refusal = Finding("error", NOT_DEPLOYABLE, (), message)
            return replace(result, findings=(refusal, *result.findings))
        if result.pte:
            write_output(path, result.pte)
        return result

    def compose(self) -> "Composed":
        """The confirmed partition, as a quantizer and partitioners for the stock pipeline."""
        from hetq.export.compose import compose

        now = self._now
        confirmed = self._confirm(now, self._work(now, None))
        return compose(confirmed, self._source.program, self._engine(now).stats)

    def view(self, stage: Stage) -> Graph | None:
        """The quantized and Edge graphs are those of the latest confirmed result."""
        if stage == "aten":
            return self.graph
        return view(self._shown, stage) if self._shown else None

    def histogram(self, node: str) -> Histogram | None:
        """Of the node's float values over the calibration data. None until it is calibrated."""
        engine: Engine | None = self._now.inputs.made.get("engine")
        return engine.histogram(node) if engine else None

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
        return reproducer(self._engine(now), self._confirm(now, work), finding, work)

    def _load(self, data: DataSource | None, eval_data: DataSource | None) -> _Inputs:
        model = self._model
        if data is None:
            return _Inputs(
                model.data, model.eval_data if eval_data is None else load_data(eval_data, model)
            )
        return _Inputs(
            load_data(data, model), None if eval_data is None else load_data(eval_data, model)
        )

    def _validate(self, plan: Plan) -> Mapping[str, str]:
        registry.adapters(plan)
        return requested_targets(plan, self.graph)

    def _switch(self, plan: Plan) -> None:
        self._now = _Revision(plan, self._validate(plan), self._now.inputs)
        if engine := self._now.inputs.made.get("engine"):
            engine.scheduler.wake()

    def _travel(self, source: list[Plan], destination: list[Plan]) -> bool:
        with self._editing:
            if not source:
                return False
            destination.append(self.plan)
            self._switch(source.pop())
            return True

    def _retire(self, inputs: _Inputs) -> None:
        if engine := inputs.made.get("engine"):
            engine.scheduler.close()

    def _engine(self, now: _Revision) -> Engine:
        made, data = now.inputs.made, now.inputs.data
        with self._making:
            if self._closed:
                raise Superseded("The project is closed.")
            if "engine" not in made:
                example = self._model.example
                self._prepared = self._prepared or Prepared(self._source)
                samples = data.samples if data else [example] if example is not None else []
                made["engine"] = Engine(
                    self._prepared, samples, self._executor or shared_workers(), self._cache
                )
            return made["engine"]

    def _evaluation(self, now: _Revision) -> Evaluation:
        engine, inputs = self._engine(now), now.inputs
        if inputs.eval_data is None:
            return Evaluation(engine.samples, inputs.data.labels if inputs.data else None, False)
        if "evaluation" not in inputs.made:
            samples = engine.prepared.stash(inputs.eval_data.samples)
            held_out = samples.digest != engine.samples.digest
            inputs.made["evaluation"] = Evaluation(samples, inputs.eval_data.labels, held_out)
        return inputs.made["evaluation"]

    def _work(self, now: _Revision, progress: OnProgress) -> Work:
        def report(stage: Any, done: int, total: int) -> None:
            if progress:
                landed = stage == "lowering" and 0 < done < total
                progress(Progress(stage, done, total, self._predicted(now) if landed else None))

        return Work(lambda: now is self._now and not self._closed, report)

    def _require_backends(self, now: _Revision) -> None:
        used = {now.plan.default, *now.requested.values()}
        adapters: Mapping[str, Adapter] = registry.adapters(now.plan)
        for name in sorted(used):
            if missing := adapters[name].kind.missing():
                raise InputError(f"The target {name} needs {missing}.")

    def _preview(self, now: _Revision, nodes: Collection[str]) -> dict[str, Preview]:
        engine, adapters = self._engine(now), registry.adapters(now.plan)
        return {name: engine.preview(adapter, nodes) for name, adapter in adapters.items()}

    def _predicted(self, now: _Revision) -> Result:
        partition, real = self._engine(now).predict(now.plan, now.requested)
        situation = self._situation(now, partition, "confirmed" if real else "predicted")
        return self._result(now, situation)

    def _confirm(self, now: _Revision, work: Work) -> Situation:
        self._require_backends(now)
        if now.inputs.data is None and self._model.example is None:
            raise InputError(f"{self.name} was saved without example inputs, so it needs data.")
        partition = self._engine(now).confirm(now.plan, now.requested, work)
        if now is not self._now:
            raise Superseded("The plan or the data changed before this work was done.")
        for part in partition.parts:
            if part.answer.lowered:
                self._remembered.setdefault(part.region.adapter, {}).update(
                    part.answer.lowered.output_qparams
                )
        return self._situation(now, partition, "confirmed")

    def _link(self, now: _Revision, confirmed: Situation, work: Work) -> Situation:
        partition, handoffs = hand_off(self._engine(now), now.plan, confirmed.partition, work)
        return replace(confirmed, partition=partition, state="verified", linked=handoffs)

    def _situation(self, now: _Revision, partition: Partition, state: State) -> Situation:
        def takers(nodes: Collection[str]) -> list[str]:
            return [
                name for name, seen in self._preview(now, nodes).items() if seen.taken == len(nodes)
            ]

        engine = self._engine(now)
        situation = Situation(
            self.graph,
            engine.model,
            now.plan,
            now.requested,
            partition,
            state,
            self._remembered,
            takers,
            engine.stats,
        )
        if state == "confirmed" and now is self._now:
            self._shown = situation
        return situation

    def _result(self, now: _Revision, situation: Situation, more: Iterable[Finding] = ()) -> Result:
        data, eval_data = now.inputs.data, now.inputs.eval_data
        notes = [*self._model.notes, *(note for d in (data, eval_data) if d for note in d.notes)]
        said = [Finding("info", "input-note", (), note) for note in dict.fromkeys(notes)]
        if data is None and not situation.model.quantized:
            message = (
                "No calibration data was given, so hetq calibrated on the model's example inputs. "
                "Ranges and accuracy will not hold for real inputs: give some with --data."
            )
            said.append(Finding("warning", "no-data", (), message))
        return Result(
            now.plan,
            situation.state,
            situation.placements,
            situation.delegates,
            situation.boundaries,
            findings.find(situation, [*more, *said]),
            situation.quantized_io,
        )

    def _simulate(self, node: str | None) -> Any:
        now = self._now
        work = self._work(now, None)
        confirmed = self._confirm(now, work)
        if confirmed.partition.stranded:
            raise HetqError("Part of the model cannot be lowered, so it cannot be simulated.")
        return simulate(self._engine(now), confirmed, self._evaluation(now), work, node)
