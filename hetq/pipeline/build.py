"""One plan for one workload, taken from a prediction to a verified program and its costs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hetq.analysis import findings
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify import limits
from hetq.analysis.verify.tally import Evaluation, Text
from hetq.analysis.verify.verifier import Verification, Verifier
from hetq.backends import registry
from hetq.compile.engine import Engine
from hetq.errors import InputError, Superseded, nearest
from hetq.graph.model import Graph
from hetq.jobs.job import Work
from hetq.link.relower import hand_off
from hetq.partition.settle import Partition
from hetq.pipeline.model import ModelWithData
from hetq.plan import Plan
from hetq.plan.rules import requested_targets
from hetq.results.needs import Needs
from hetq.results.result import Finding, Preview, Result, State
from hetq.run.command import Command


@dataclass(frozen=True)
class Verified:
    result: Result
    situation: PlacedModel
    """Linked, unless the confirmed partition already has an error."""
    verification: Verification | None = None


@dataclass(frozen=True, eq=False)
class Build:
    graph: Graph
    plan: Plan
    requested: Mapping[str, str]
    workload: ModelWithData

    @staticmethod
    def of(plan: Plan, workload: ModelWithData) -> "Build":
        """A language model is one graph and one method while the CPU runs its two alike."""
        graph, requested = workload.graph, validated(plan, workload.graph)
        if twins := graph.whole.twins:
            adapters = registry.adapters(plan)
            alike = all(requested[one] == requested[other] for one, other in twins.items())
            if alike and all(adapters[name].kind.on_cpu for name in set(requested.values())):
                requested = {name: requested[name] for name in twins}
            else:
                graph = graph.whole
        return Build(graph, plan, requested, workload)

    @property
    def engine(self) -> Engine:
        engine = self.workload.engine
        return engine.apart if self.graph.twins else engine

    @property
    def evaluation(self) -> Evaluation:
        data, engine = self.workload.evaluation, self.workload.engine
        if not engine.model.language:
            return data
        return replace(data, samples=self.engine.samples, text=Text(engine.stored, data.samples))

    def with_plan(self, plan: Plan) -> "Build":
        return Build.of(plan, self.workload)

    @cached_property
    def fitted(self) -> Plan:
        """The plan that is compiled: the user's, with the options that are implied."""
        return registry.fitted(self.plan, bool(self.engine.model.input_symbols))

    def require_backends(self) -> None:
        adapters = registry.adapters(self.plan)
        for name in sorted({self.plan.default, *self.requested.values()}):
            if missing := adapters[name].kind.missing():
                raise InputError(f"The target {name} needs {missing}.")

    def preview(self, nodes: Collection[str]) -> dict[str, Preview]:
        engine, adapters = self.engine, registry.adapters(self.fitted)
        return {name: engine.preview(adapter, nodes) for name, adapter in adapters.items()}

    def predict(self) -> PlacedModel:
        partition, real = self.engine.predict(self.fitted, self.requested)
        return self._situation(partition, "confirmed" if real else "predicted")

    def confirm(self, work: Work) -> PlacedModel:
        self.require_backends()
        self.workload.require_samples()
        partition = self.engine.confirm(self.fitted, self.requested, work)
        if not work.current():
            raise Superseded
        for part in partition.parts:
            if part.answer.lowered:
                known = self.workload.remembered.setdefault(part.region.adapter, {})
                known.update(part.answer.lowered.output_qparams)
        return self._situation(partition, "confirmed")

    def link(self, confirmed: PlacedModel, work: Work) -> PlacedModel:
        partition, handoffs = hand_off(self.engine, self.plan, confirmed.partition, work)
        return replace(confirmed, partition=partition, state="verified", linked=handoffs)

    def verify(
        self,
        confirmed: PlacedModel,
        work: Work,
        explain: bool = True,
        command: Command | None = None,
        all_samples: bool = False,
    ) -> Verified:
        if self.engine.forget_mended(work):
            confirmed = self.confirm(work)
        if not (result := self.result(confirmed)).ok:
            return Verified(result, confirmed)
        linked = self.link(confirmed, work)
        verifier = Verifier(self.engine, confirmed, linked, self.evaluation, work)
        if (found := verifier.verify(explain, command, all_samples)).moved:
            return self.verify(self.confirm(work), work, explain, command, all_samples)
        if not work.current():
            raise Superseded
        result = self.result(linked, [*found.findings, *limits.unmet(linked, found)], found.needs)
        size = len(found.pte) + len(found.ptd or b"") if found.pte and result.deployable else None
        pte = found.pte if result.ok and not result.withheld else None
        result = replace(
            result, accuracy=found.accuracy, pte_bytes=size, pte=pte, ptd=pte and found.ptd
        )
        return Verified(result, linked, found)

    def result(
        self, situation: PlacedModel, more: Iterable[Finding] = (), needs: Needs | None = None
    ) -> Result:
        return Result(
            self.plan,
            situation.state,
            situation.placements,
            situation.delegates,
            situation.boundaries,
            findings.find(situation, [*more, *self.workload.findings(situation)], needs),
            situation.quantized_io,
            needs=needs,
        )

    def _situation(self, partition: Partition, state: State) -> PlacedModel:
        def takers(nodes: Collection[str]) -> list[str]:
            return [name for name, seen in self.preview(nodes).items() if seen.taken == len(nodes)]

        engine = self.engine
        return PlacedModel(
            self.graph,
            engine.model,
            self.plan,
            self.requested,
            partition,
            state,
            self.workload.remembered,
            takers,
            engine.stats,
        )


def validated(plan: Plan, graph: Graph) -> Mapping[str, str]:
    """The target that the plan asks for, for each op. Refuses a plan that cannot apply."""
    registry.adapters(plan)
    _check_feedback(plan, graph)
    return requested_targets(plan, graph)


def _check_feedback(plan: Plan, graph: Graph) -> None:
    nodes = graph.nodes.values() if plan.feedback else ()
    inputs = {node.name: node.outputs for node in nodes if node.kind == "input"}
    outputs = {node.name.rstrip("_"): node.outputs for node in nodes if node.kind == "output"}
    for name, position in plan.feedback.items():
        place = f"feedback.{name} of the plan"
        if name not in inputs:
            raise InputError(f"{place}: the model has no such input. {nearest(name, inputs)}")
        given = outputs.get(f"output_{position}") or (not position and outputs.get("output"))
        if not given:
            raise InputError(f"{place}: the model has no output {position}. They count from 0.")
        if [(t.shape, t.dtype) for t in given] != [(t.shape, t.dtype) for t in inputs[name]]:
            raise InputError(f"{place}: output {position} has another shape or type than {name}.")
