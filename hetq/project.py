"""A model, its data and its plan: the one core behind the GUI, the CLI and Python."""

import copy
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from hetq.analysis import findings, gate
from hetq.analysis.situation import Situation
from hetq.analysis.verify import Verifier, simulate
from hetq.analysis.views import view
from hetq.backends import registry
from hetq.backends.registry import Adapter
from hetq.errors import HetqError, InputError, Superseded
from hetq.export.reproducer import reproducer
from hetq.files import check_output, write_output
from hetq.graph.model import Graph, QParams, Stage
from hetq.inputs import DataSource, Model, ModelSource, load_model
from hetq.ir.describe import describe
from hetq.lowering.linking import hand_off
from hetq.lowering.placement import Partition
from hetq.lowering.scheduler import Work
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
from hetq.workload import Subject, Workload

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
class _Revision:
    """One state of the project. Work on it is dropped when another takes its place."""

    plan: Plan
    requested: Mapping[str, str]
    workload: Workload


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
        self._subject = Subject(model, executor)
        self.graph: Graph = describe(self._subject.source.program)
        self._editing = threading.RLock()
        self._past: list[Plan] = []
        self._future: list[Plan] = []
        self._remembered: dict[object, dict[str, QParams]] = {}
        self._shown: Situation | None = None
        self._now = _Revision(plan, self._validate(plan), Workload(self._subject, data, eval_data))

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
    def data_name(self) -> str | None:
        """None while the example inputs calibrate."""
        data = self._now.workload.data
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
        workload = Workload(self._subject, data, eval_data)
        with self._editing:
            earlier, self._now = self._now.workload, replace(self._now, workload=workload)
            self._remembered = {}
        earlier.retire()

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
            now.workload.engine.probe_for(now.plan, now.requested, self._work(now, None))
        return self._predicted(now)

    def probe(self, on_done: Callable[[], None] | None = None) -> None:
        """Probes every target in the background. `on_done` is called as verdicts land."""
        now = self._now
        usable = [
            adapter
            for adapter in registry.adapters(now.plan).values()
            if not adapter.kind.missing()
        ]
        now.workload.engine.probe(dict.fromkeys(usable), None, on_done)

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
        work, engine = self._work(now, progress), now.workload.engine
        confirmed = self._confirm(now, work)
        if not (result := self._result(now, confirmed)).ok:
            return result
        linked = self._link(now, confirmed, work)
        found = Verifier(engine, confirmed, linked, now.workload.evaluation, work).verify()
        if now is not self._now:
            raise Superseded
        self._shown = linked
        result = self._result(now, linked, [*found.findings, *gate.unmet(linked, found.pte)])
        size = len(found.pte) if found.pte and result.deployable else None
        result = replace(result, accuracy=found.accuracy, pte_bytes=size)
        return replace(result, pte=found.pte) if result.ok and result.deployable else result

    def try_plan(self, plan: PlanSource, progress: OnProgress = None) -> Result:
        """`verify` for another plan. The project keeps its own, and shares the work."""
        other, now = load_plan(plan), self._now
        twin = copy.copy(self)
        twin._now, twin._remembered = _Revision(other, self._validate(other), now.workload), {}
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
        return export(
            kind, Built(now.workload.engine, self._subject.model, confirmed, linked, work), stem
        )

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
        return compose(confirmed, self._subject.source.program, now.workload.engine.stats)

    def view(self, stage: Stage) -> Graph | None:
        """The quantized and Edge graphs are those of the latest confirmed result."""
        if stage == "aten":
            return self.graph
        return view(self._shown, stage) if self._shown else None

    def histogram(self, node: str) -> Histogram | None:
        """Of the node's float values over the calibration data. None until it is calibrated."""
        engine = self._now.workload.started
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
        return reproducer(now.workload.engine, self._confirm(now, work), finding, work)

    def _validate(self, plan: Plan) -> Mapping[str, str]:
        registry.adapters(plan)
        return requested_targets(plan, self.graph)

    def _switch(self, plan: Plan) -> None:
        self._now = _Revision(plan, self._validate(plan), self._now.workload)
        if engine := self._now.workload.started:
            engine.scheduler.wake()

    def _travel(self, source: list[Plan], destination: list[Plan]) -> bool:
        with self._editing:
            if not source:
                return False
            destination.append(self.plan)
            self._switch(source.pop())
            return True

    def _work(self, now: _Revision, progress: OnProgress) -> Work:
        def report(stage: Any, done: int, total: int) -> None:
            if progress:
                landed = stage == "lowering" and 0 < done < total
                progress(Progress(stage, done, total, self._predicted(now) if landed else None))

        return Work(lambda: now is self._now and not self._subject.closed, report)

    def _require_backends(self, now: _Revision) -> None:
        used = {now.plan.default, *now.requested.values()}
        adapters: Mapping[str, Adapter] = registry.adapters(now.plan)
        for name in sorted(used):
            if missing := adapters[name].kind.missing():
                raise InputError(f"The target {name} needs {missing}.")

    def _preview(self, now: _Revision, nodes: Collection[str]) -> dict[str, Preview]:
        engine, adapters = now.workload.engine, registry.adapters(now.plan)
        return {name: engine.preview(adapter, nodes) for name, adapter in adapters.items()}

    def _predicted(self, now: _Revision) -> Result:
        partition, real = now.workload.engine.predict(now.plan, now.requested)
        situation = self._situation(now, partition, "confirmed" if real else "predicted")
        return self._result(now, situation)

    def _confirm(self, now: _Revision, work: Work) -> Situation:
        self._require_backends(now)
        now.workload.require_samples()
        partition = now.workload.engine.confirm(now.plan, now.requested, work)
        if now is not self._now:
            raise Superseded
        for part in partition.parts:
            if part.answer.lowered:
                self._remembered.setdefault(part.region.adapter, {}).update(
                    part.answer.lowered.output_qparams
                )
        return self._situation(now, partition, "confirmed")

    def _link(self, now: _Revision, confirmed: Situation, work: Work) -> Situation:
        partition, handoffs = hand_off(now.workload.engine, now.plan, confirmed.partition, work)
        return replace(confirmed, partition=partition, state="verified", linked=handoffs)

    def _situation(self, now: _Revision, partition: Partition, state: State) -> Situation:
        def takers(nodes: Collection[str]) -> list[str]:
            return [
                name for name, seen in self._preview(now, nodes).items() if seen.taken == len(nodes)
            ]

        engine = now.workload.engine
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
        return Result(
            now.plan,
            situation.state,
            situation.placements,
            situation.delegates,
            situation.boundaries,
            findings.find(situation, [*more, *now.workload.findings()]),
            situation.quantized_io,
        )

    def _simulate(self, node: str | None) -> Any:
        now = self._now
        work = self._work(now, None)
        confirmed = self._confirm(now, work)
        if confirmed.partition.stranded:
            raise HetqError("Part of the model cannot be lowered, so it cannot be simulated.")
        return simulate(now.workload.engine, confirmed, now.workload.evaluation, work, node)
