"""The search for the cheapest plan that meets a floor.

Blocks are priced and tried alone. A solver proposes placements as if their errors added, a
simulation judges each, and only the best are really lowered and run.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hetq.analysis import cost
from hetq.analysis.verify.floors import OF_ACCURACY
from hetq.analysis.verify.tally import Tally
from hetq.backends import registry
from hetq.errors import HetqError, InputError, Superseded
from hetq.ir.program import is_float
from hetq.jobs.job import Job, Work
from hetq.pipeline.build import Build, Verified
from hetq.plan import Plan, Require
from hetq.plan.rules import matches
from hetq.plan.wording import with_placement
from hetq.results.accuracy import Accuracy
from hetq.results.costs import Costs
from hetq.results.proposal import Block, Candidate, Goal, Proposal, Sensitivity
from hetq.search.blocks import Units, blocks_of, names_of
from hetq.search.judging import Judge
from hetq.search.prices import (
    BYTES,
    DELEGATES,
    DEVICE,
    HOST,
    TIERS,
    UNPRICED,
    Price,
    Stopwatch,
    cheaper,
    price_of,
    prices,
)
from hetq.search.proposing import Proposer, bounded, clears, floor_of, has_own_measure, power
from hetq.search.sampling import Sampling, sampling
from hetq.search.solver import Assignment, Solver
from hetq.search.survey import Choice, Lowering, survey

_MOST_BUILDS = 6
_WORTH_A_BUILD = 0.97
"""A placement is built only if it is predicted to cost under this share of the best so far."""


def sensitivity(now: Build, work: Work) -> Sensitivity:
    try:
        return _Survey(now, {}, _sampling(now, Require(), 0), work).sensitivity
    finally:
        now.workload.engine.jobs.release(work)


def _sampling(now: Build, require: Require, seed: int) -> Sampling:
    workload = now.workload
    now.require_backends()
    workload.require_samples()
    if not workload.engine.model.reads:
        raise InputError("The model has no op to place.")
    if now.engine.model.methods:
        raise InputError(
            "The search places one method, or a language model's two alike on the CPU."
        )
    if workload.engine.model.wholly_quantized:
        raise InputError("The model is quantized already, so there is no precision to choose.")
    if require.max_metric_drop is not None and not workload.evaluation.metric:
        raise InputError("A floor on your metric needs the metric: give --metric or metric=.")
    return sampling(workload.engine.model, workload.calibration, workload.evaluation, require, seed)


class _Survey:
    """Every block on every target that is open to it: lowered, quantized and simulated."""

    def __init__(self, now: Build, pinned: Mapping[str, str], data: Sampling, work: Work):
        engine = now.workload.engine
        self.blocks: list[Units] = blocks_of(engine.model, pinned)
        self.choices: dict[Choice, Lowering] = survey(engine, now.plan, self.blocks, pinned, work)
        self.judge = Judge(engine, self.blocks, self.choices, data.data, work)
        self.alone = self.judge.each_alone(list(self.choices), data.few)
        db = {choice: accuracy.closeness_db for choice, accuracy in self.alone.items()}
        followers, numbers = now.predict().followers, range(len(self.blocks))
        nodes = (tuple(n for u in units for n in followers.get(u, ())) for units in self.blocks)
        self.sensitivity = Sensitivity(
            tuple(map(Block, names_of(engine.model, self.blocks), nodes)),
            {target: tuple(db.get((n, target)) for n in numbers) for target in now.plan.targets},
            len(data.few),
        )


@dataclass(frozen=True)
class _Built:
    """A placement that was really lowered, and run if it could be."""

    revision: Build
    verified: Verified
    held_out: Accuracy | None
    costs: Costs | None
    meets: bool

    @property
    def accuracies(self) -> list[Accuracy]:
        return [each for each in (self.verified.result.accuracy, self.held_out) if each]

    @property
    def sqnr_db(self) -> float:
        return min((each.closeness_db for each in self.accuracies), default=-math.inf)

    @property
    def price(self) -> Price:
        return price_of(self.costs.spans if self.costs else ())


class Search:
    def __init__(self, now: Build, goal: Goal, work: Work) -> None:
        self._require: Require = goal.require(now.plan)
        self._now, self._work, self._engine = now, work, now.workload.engine
        deadline = time.monotonic() + goal.seconds
        self._timed = replace(work, current=lambda: work.current() and time.monotonic() < deadline)
        self._given = now.plan.model_copy(update={"require": self._require})
        self._kept = [rule for rule in now.plan.rules if goal.keep_rules and not rule.auto]
        self._pinned = {name: r.target for r in self._kept for name in matches(r, now.graph)}
        self._top1 = self._require.max_top1_drop is not None
        self._data = _sampling(now, self._require, goal.seed)
        if self._top1 and not now.workload.evaluation.labels:
            raise InputError("A floor on top-1 needs labels on the data that measures accuracy.")
        self._stopwatch = Stopwatch(self._engine, goal.timings)
        self._floor = floor_of(self._require)
        self._built: dict[Assignment, _Built] = {}
        self._notes = [
            f"{name} was left out: it needs {missing}."
            for name, adapter in registry.adapters(now.plan).items()
            if (missing := adapter.kind.missing())
        ]

    def run(self) -> Proposal:
        try:
            self._search_until_the_deadline()
            if not hasattr(self, "_proposer"):
                return self._unsearched()
            if not any(built.meets for built in self._built.values()):
                self._last_resort()
            return self._proposal()
        finally:
            for work in (self._timed, self._work):
                self._engine.jobs.release(work)

    def _search_until_the_deadline(self) -> None:
        try:
            self._prepare()
            self._look()
        except Superseded:
            if not self._work.current() or self._timed.current():
                raise
            self._notes.append(
                "Time ran out, so a cheaper plan may exist. Finished work is cached: "
                "run the search again, or allow it longer."
            )

    def _prepare(self) -> None:
        now, require = self._now, self._require
        self._survey = found = _Survey(now, self._pinned, self._data, self._timed)
        if self._top1 and any(a.top1_drop is None for a in found.alone.values()):
            raise InputError("A floor on top-1 needs a model whose first output is class scores.")
        for number, block in enumerate(found.sensitivity.blocks):
            if all(choice[0] != number for choice in found.choices):
                raise HetqError(f"No target can lower {block.name}. Run hetq diagnose to see why.")
        self._prices = prices(
            self._engine, now.plan, found.blocks, found.choices, self._stopwatch, self._timed
        )
        noise = {choice: power(alone.closeness_db) for choice, alone in found.alone.items()}
        solver = Solver(self._prices, noise, self._in_a_worker)
        limits = {BYTES: require.max_pte_bytes, DELEGATES: require.max_delegates}
        solver.limits = {entry: most for entry, most in limits.items() if most is not None}
        solver.banned = {
            choice
            for choice, lowering in found.choices.items()
            if (lowering.falls_back and choice[1] in require.no_fallback)
            or self._sram(choice) > (require.max_sram_bytes or math.inf)
            or self._changes_interface(choice)
        }
        self._solver = solver
        self._proposer = Proposer(
            solver, self._prices, found.judge, self._data, require, self._timed
        )

    def _in_a_worker(self, job: Job) -> Any:
        return self._engine.jobs.run([job], Work(self._work.current), "searching")[0]

    def _changes_interface(self, choice: Choice) -> bool:
        """With `quantized_io`, the blocks at the model's ends decide the types that it handles."""
        now, model, units = self._now, self._engine.model, self._survey.blocks[choice[0]]
        if not now.plan.quantized_io:
            return False
        block, whole = model.region(units), model.program
        ends = (block.inputs.keys() & whole.inputs.keys()) | {*block.returned} & {*whole.returned}
        adapters = registry.adapters(now.plan)
        before, after = (
            adapters[target].kind.activations.get(adapters[target].scheme)
            for target in (now.requested.get(units[0], now.plan.default), choice[1])
        )
        return before != after and any(is_float(whole.values[name]) for name in ends)

    def _sram(self, choice: Choice) -> int:
        estimates = (span.estimate for span in self._prices.spans[choice] if span.estimate)
        return max((estimate.sram_bytes or 0 for estimate in estimates), default=0)

    def _look(self) -> None:
        """Builds the best proposal, learns from it, and proposes again while that could pay."""
        proposer, predicted, uniform = self._proposer, self._prices.of, self._uniform()
        for each in uniform:
            proposer.passes(each)
        while len(self._built) < _MOST_BUILDS and (placement := proposer.propose()):
            best = self._best()
            gains = not best or cheaper(predicted(placement), predicted(best), _WORTH_A_BUILD)
            if placement in self._built or not gains:
                break
            self._learn(placement, self._build(placement, self._timed))
        # A prediction may flatter a mixed placement, so a close one-target rival is built too.
        if (best := self._best()) and (rival := proposer.best(uniform)) not in (None, *self._built):
            dearest = np.maximum(predicted(best), self._built[best].price)
            if rival and cheaper(predicted(rival), 1.1 * dearest):
                self._build(rival, self._timed)

    def _uniform(self) -> list[Assignment]:
        """For each target, all blocks on it, but for those that are pinned or cannot go there."""
        open_to: dict[int, list[str]] = {}
        for number, target in self._survey.choices:
            open_to.setdefault(number, []).append(target)
        default = self._now.plan.default
        placements = (
            tuple(
                (number, next((t for t in (target, default) if t in targets), targets[0]))
                for number, targets in open_to.items()
            )
            for target in self._now.plan.targets
        )
        return list(dict.fromkeys(placements))

    def _clears(self, accuracy: Accuracy) -> bool:
        return clears(accuracy, self._floor, self._require)

    def _plan(self, placement: Assignment) -> Plan:
        blocks = self._survey.sensitivity.blocks
        wanted = {
            name: target
            for number, target in placement
            for name in blocks[number].nodes
            if name not in self._pinned
        }
        return with_placement(self._given, self._now.graph, wanted, self._kept)

    def _build(self, placement: Assignment, work: Work) -> _Built:
        built = self._built[placement] = self._check(self._plan(placement), work)
        return built

    def _check(self, plan: Plan, work: Work) -> _Built:
        # Explaining a missed floor takes long, and only the plan that is given back needs it.
        lenient = plan.require.model_copy(update={"min_sqnr_db": None})
        revision = self._now.with_plan(plan.model_copy(update={"require": lenient}))
        verified = revision.verify(revision.confirm(work), work, explain=False)
        accuracy, held_out, costs = verified.result.accuracy, None, None
        if accuracy and verified.verification:
            held_out = self._held_out(accuracy, verified.verification.tally)
            parts = verified.situation.partition.parts
            costs = cost.priced(verified.situation, self._stopwatch.times(plan, parts, work))
        built = _Built(self._now.with_plan(plan), verified, held_out, costs, False)
        meets = verified.result.ok and all(map(self._clears, built.accuracies))
        return replace(built, meets=meets)

    def _held_out(self, accuracy: Accuracy, tally: Tally) -> Accuracy | None:
        evaluation = self._now.workload.evaluation
        seen = self._data.positions if self._data.data.samples == evaluation.samples else ()
        unseen = {number for number in range(accuracy.samples) if number not in seen}
        if not unseen or self._engine.model.state:
            return None
        found = evaluation.accuracy(self._engine.model, tally.only(unseen), accuracy.measured_on)
        return replace(found, held_out=True)

    def _learn(self, placement: Assignment, built: _Built) -> None:
        """Corrects what the solver and the simulation assume by what the build showed."""
        result, require, solver = built.verified.result, self._require, self._solver
        proposer, predicted = self._proposer, self._prices.of(placement)
        simulated = bounded(proposer.simulated[placement].closeness_db)
        if not built.meets:
            proposer.failed.add(placement)
        if built.accuracies and not all(map(self._clears, built.accuracies)):
            # Each miss asks for a wider margin, so that the builds end with one that passes.
            short = self._floor - built.sqnr_db if built.sqnr_db < self._floor else 1.0
            proposer.bar = max(proposer.bar, simulated + short + 0.1 * 2 ** len(self._built))
        elif (
            built.meets
            and not has_own_measure(require)
            and all(b.meets for b in self._built.values())
        ):
            proposer.bar = self._floor - min(max(built.sqnr_db - simulated, 0), 3)
        for entry, real, most in (
            (BYTES, result.pte_bytes, require.max_pte_bytes),
            (DELEGATES, len(result.delegates), require.max_delegates),
        ):
            if real is not None and most is not None and real > most:
                solver.limits[entry] = min(solver.limits[entry], predicted[entry] - (real - most))
        blocks = self._survey.sensitivity.blocks
        for finding in result.findings:
            if finding.severity == "error" and finding.kind not in OF_ACCURACY:
                guilty = [c for c in placement if set(finding.nodes) & set(blocks[c[0]].nodes)]
                too_big = guilty and finding.kind == "too-much-sram"
                solver.banned.update([max(guilty, key=self._sram)] if too_big else guilty)

    def _best(self) -> Assignment | None:
        """Of those that were built and meet the goal, by their real costs."""
        best = None
        for placement, built in self._built.items():
            if built.meets and (best is None or cheaper(built.price, self._built[best].price)):
                best = placement
        return best

    def _last_resort(self) -> None:
        """The best so far, then the most accurate within the limits, or else without them."""
        unit = self._proposer.unit
        hope, nearest = self._proposer.best(), self._solver.quietest(unit)
        nearest = nearest or self._solver.relaxed().quietest(unit)
        for placement in filter(None, (hope, nearest)):
            if placement not in self._built and self._build(placement, self._work).meets:
                return

    def _unsearched(self) -> Proposal:
        """With no time to survey the blocks, there is only the plan that was given."""
        self._notes.append("No placement was searched: this is the plan that was given.")
        return self._conclude(self._check(self._given, self._work), (), None)

    def _proposal(self) -> Proposal:
        def nearness(placement: Assignment) -> tuple[int, float]:
            built = self._built[placement]
            errors = (f for f in built.verified.result.findings if f.severity == "error")
            return -sum(f.kind not in OF_ACCURACY for f in errors), built.sqnr_db

        chosen = self._built[self._best() or max(self._built, key=nearness)]
        spans = [span for each in self._prices.spans.values() for span in each]
        price = price_of(spans)
        if price[HOST] and (price[DEVICE] or price[UNPRICED]):
            self._notes.append(
                "Time on this host cannot be weighed against time on the device. So the search "
                "took as much work off the CPU as it could, and only then compared the NPUs."
            )
        if price[UNPRICED] and price[DEVICE]:
            self._notes.append(
                "A target with no cost got only what the targets with one could not take."
            )
        if price[DEVICE] or price[UNPRICED]:
            self._notes += cost.unknowns(spans)
        return self._conclude(chosen, tuple(self._candidates()), self._survey.sensitivity)

    def _conclude(
        self, built: _Built, candidates: Sequence[Candidate], sensitivity: Sensitivity | None
    ) -> Proposal:
        revision, work = built.revision, self._work
        result = revision.verify(revision.confirm(work), work).result
        if result.ok and not built.meets:
            self._notes.append("It misses the floor on the samples that the search did not see.")
        return Proposal(
            revision.plan,
            result,
            built.costs,
            built.held_out,
            built.meets,
            tuple(candidates),
            sensitivity,
            tuple(self._notes),
        )

    def _candidates(self) -> list[Candidate]:
        found = []
        for placement in dict.fromkeys([*self._built, *self._proposer.simulated]):
            built = self._built.get(placement)
            if built and (accuracy := built.verified.result.accuracy):
                price, meets = built.price, built.meets
            elif not built:
                price, accuracy = self._prices.of(placement), self._proposer.simulated[placement]
                meets = self._clears(accuracy) and self._proposer.allowed(placement)
            else:
                continue
            host, unpriced, device = (max(0.0, float(price[tier])) for tier in TIERS)
            plan, figures = self._plan(placement), (accuracy.closeness_db, accuracy.measured_on)
            found.append(Candidate(plan, host, device, unpriced, *figures, bool(built), meets))
        return sorted(found, key=lambda c: (c.host_seconds, c.unpriced_bytes, c.device_seconds))
