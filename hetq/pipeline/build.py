"""One plan for one workload, taken from a prediction to a verified program and its costs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from hetq.analysis import findings
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify import limits
from hetq.analysis.verify.verifier import Verification, Verifier
from hetq.backends import registry
from hetq.errors import InputError, Superseded
from hetq.graph.model import Graph
from hetq.jobs.job import Work
from hetq.link.relower import hand_off
from hetq.partition.settle import Partition
from hetq.pipeline.model import ModelWithData
from hetq.plan import Plan
from hetq.plan.rules import requested_targets
from hetq.results.result import Finding, Preview, Result, State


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
    def of(graph: Graph, plan: Plan, workload: ModelWithData) -> "Build":
        return Build(graph, plan, validated(plan, graph), workload)

    def with_plan(self, plan: Plan) -> "Build":
        return Build.of(self.graph, plan, self.workload)

    def require_backends(self) -> None:
        adapters = registry.adapters(self.plan)
        for name in sorted({self.plan.default, *self.requested.values()}):
            if missing := adapters[name].kind.missing():
                raise InputError(f"The target {name} needs {missing}.")

    def preview(self, nodes: Collection[str]) -> dict[str, Preview]:
        engine, adapters = self.workload.engine, registry.adapters(self.plan)
        return {name: engine.preview(adapter, nodes) for name, adapter in adapters.items()}

    def predict(self) -> PlacedModel:
        partition, real = self.workload.engine.predict(self.plan, self.requested)
        return self._situation(partition, "confirmed" if real else "predicted")

    def confirm(self, work: Work) -> PlacedModel:
        self.require_backends()
        self.workload.require_samples()
        partition = self.workload.engine.confirm(self.plan, self.requested, work)
        if not work.current():
            raise Superseded
        for part in partition.parts:
            if part.answer.lowered:
                known = self.workload.remembered.setdefault(part.region.adapter, {})
                known.update(part.answer.lowered.output_qparams)
        return self._situation(partition, "confirmed")

    def link(self, confirmed: PlacedModel, work: Work) -> PlacedModel:
        partition, handoffs = hand_off(self.workload.engine, self.plan, confirmed.partition, work)
        return replace(confirmed, partition=partition, state="verified", linked=handoffs)

    def verify(self, confirmed: PlacedModel, work: Work, explain: bool = True) -> Verified:
        workload = self.workload
        if workload.engine.forget_mended(work):
            confirmed = self.confirm(work)
        if not (result := self.result(confirmed)).ok:
            return Verified(result, confirmed)
        linked = self.link(confirmed, work)
        verifier = Verifier(workload.engine, confirmed, linked, workload.evaluation, work)
        if (found := verifier.verify(explain)).moved:
            return self.verify(self.confirm(work), work, explain)
        if not work.current():
            raise Superseded
        result = self.result(linked, [*found.findings, *limits.unmet(linked, found)])
        size = len(found.pte) if found.pte and result.deployable else None
        pte = found.pte if result.ok and not result.withheld else None
        result = replace(result, accuracy=found.accuracy, pte_bytes=size, pte=pte)
        return Verified(result, linked, found)

    def result(self, situation: PlacedModel, more: Iterable[Finding] = ()) -> Result:
        return Result(
            self.plan,
            situation.state,
            situation.placements,
            situation.delegates,
            situation.boundaries,
            findings.find(situation, [*more, *self.workload.findings(situation)]),
            situation.quantized_io,
        )

    def _situation(self, partition: Partition, state: State) -> PlacedModel:
        def takers(nodes: Collection[str]) -> list[str]:
            return [name for name, seen in self.preview(nodes).items() if seen.taken == len(nodes)]

        engine = self.workload.engine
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
    return requested_targets(plan, graph)
