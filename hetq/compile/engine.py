"""Getting regions lowered: from the cache if possible, else by workers, and never twice."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from hetq.backends.registry import Adapter
from hetq.calibrate.guards import Guards, float_ops
from hetq.calibrate.guards.ranges import has_uneven_stream
from hetq.calibrate.outputs import FloatOutputs
from hetq.calibrate.samples import Samples, with_extremes
from hetq.calibrate.statistics import Calibrate, Stats, combine
from hetq.compile.job import Lower
from hetq.compile.lowerable import LowerableModel
from hetq.errors import HetqError, Superseded
from hetq.ir.program import Weight
from hetq.ir.stored import Sample, StoredModel
from hetq.jobs.blobs import release_pages
from hetq.jobs.job import ALWAYS, Work, key_of
from hetq.jobs.scheduler import Flight, Scheduler
from hetq.lazy import once
from hetq.partition.answers import Answer, Region, Rejection, Verdicts
from hetq.partition.bisect import narrow
from hetq.partition.probes import structure
from hetq.partition.settle import Partition, settle
from hetq.plan import Plan
from hetq.results.result import Histogram, Preview

_MENDABLE = ("raised", "crashed", "misfit")
"""By a change to the machine, and quick to try again."""
_FEW = 4
_BYTES_AS_A_UNIT = 1 << 20
"""Of weights, which take about as long to lower as one op does."""


@dataclass(frozen=True)
class Calibration:
    stats: Mapping[str, Stats]
    guards: Guards
    uneven: bool


class Engine:
    """Lowers one model, calibrated on one set of samples."""

    def __init__(self, lowerable: LowerableModel, samples: Sequence[Sample], jobs: Scheduler):
        self.model, self.jobs = lowerable.model, jobs
        self.calibration: Calibration | None = None
        self._lowerable, self._samples = lowerable, samples
        self._answers: dict[Region, Answer] = {}
        """Those of the latest plans, and those that are small."""
        self._observed: tuple[int, dict[str, Stats]] = 0, {}
        self._observing: dict[int, Flight] = {}
        self._blamed_in: Work | None = None
        self._lock = threading.Lock()

    @once
    def samples(self) -> Samples:
        return self.with_extremes(self._samples)

    @once
    def apart(self) -> "Engine":
        """For a language model as two methods, on the calls that take in the same text."""
        language = self.model.language
        assert language
        texts: Any = self._samples
        calls = [call for text, _ in texts for call in language.calls(text[0].tolist(), 0, True)]
        return Engine(self._lowerable.apart, calls, self.jobs)

    def with_extremes(self, given: Sequence[Sample]) -> Samples:
        return with_extremes(given, self.model, self._lowerable.contents)

    @property
    def stored(self) -> StoredModel:
        return self._lowerable.stored

    @property
    def guards(self) -> Guards:
        return self.calibration.guards if self.calibration else self._lowerable.static_guards

    @property
    def stats(self) -> Mapping[str, Stats]:
        return self.calibration.stats if self.calibration else {}

    def calibrate(self, work: Work) -> Calibration:
        if self.calibration is None:
            stats = self.jobs.cache.get(key := key_of(self.stored, self.samples))
            if stats is None:
                self.jobs.cache.put(key, stats := self._observe(work))
            guards = float_ops(self.model, self._lowerable.contents, stats)
            uneven = has_uneven_stream(self.model.program, stats)
            self.calibration = Calibration(stats, guards, uneven)
            if self.model.language:
                release_pages()  # of the weights, which the guards have read
        return self.calibration

    def _observe(self, work: Work) -> dict[str, Stats]:
        """Keeps what has landed if an edit interrupts it, as statistics hold for every plan."""
        jobs = Calibrate.jobs(self.stored, self.samples)
        # A few at a time, so that memory does not grow with the number of samples.
        while (start := self._observed[0]) < len(jobs):
            batch = range(start, min(start + 8, len(jobs)))
            for index in batch:
                if index not in self._observing:
                    landed = partial(self._keep_values, jobs[index])
                    flight = self.jobs.start(jobs[index], ALWAYS, "calibrating", landed)
                    self._observing[index] = flight
            flights = [self._observing[index] for index in batch]
            counted = replace(
                work, report=lambda stage, done, _: work.report(stage, start + done, len(jobs))
            )
            try:
                parts = [stats for stats, *_ in self.jobs.wait(flights, counted, "calibrating")]
            except Superseded:
                raise
            except HetqError:
                self._observing = {}
                raise
            with self._lock:
                if self._observed[0] == start:
                    self._observed = batch.stop, reduce(combine, parts, self._observed[1])
                    self._observing = {}
        return self._observed[1]

    def _keep_values(self, job: Calibrate, outcome: tuple[Any, Any, Any]) -> None:
        _, outputs, passed = outcome
        if outputs:
            key = FloatOutputs(job.stored, job.samples, job.positions).key
            self.jobs.cache.put(key, outputs, wait=False)
        if passed:
            places = {position: (passed.unpack(), n) for n, position in enumerate(job.positions)}
            with self._lock:
                self.samples = replace(self.samples, waypoints={**self.samples.waypoints, **places})

    def predict(self, plan: Plan, requested: Mapping[str, str]) -> tuple[Partition, bool]:
        """The partition as far as it is known, and whether real lowerings vouch for all of it."""
        real = True

        def answer(regions: Sequence[Region]) -> dict[Region, Answer]:
            nonlocal real
            known = {r: found for r in regions if (found := self._known(r, disk=False))}
            answers = {r: known.get(r) or Answer(self._lowerable.probes.guess(r)) for r in regions}
            first = [r for r in regions if not r.keeps_rejects]
            moving = any(not answers[r].verdicts.settled(r) for r in first)
            real = real and all(r in known for r in (first if moving else regions))
            return answers

        return settle(self.model, self.model.reads, plan, requested, self.guards, answer), real

    def confirm(self, plan: Plan, requested: Mapping[str, str], work: Work) -> Partition:
        partition = self.place(self.model.reads, plan, requested, work)
        with self._lock:
            current = {part.region for part in partition.parts}
            self._answers = {
                region: found
                for region, found in self._answers.items()
                if region in current or found.lowered is None
            }
        return partition

    def place(
        self, units: Collection[str], plan: Plan, requested: Mapping[str, str], work: Work
    ) -> Partition:
        """Settles these units by real lowerings, as if they were the whole model."""
        guards, chosen = self.calibrate(work).guards, set(units)

        def answer(regions: Sequence[Region]) -> dict[Region, Answer]:
            first = [region for region in regions if not region.keeps_rejects]
            # All start at once, but the default target's are waited for only if no op moves to it.
            answers = self._settle(first, work, also=regions)
            if all(answers[region].verdicts.settled(region) for region in first):
                answers = self._settle(regions, work, also=())
            return answers

        reads = {unit: [s for s in self.model.reads[unit] if s in chosen] for unit in units}
        return settle(self.model, reads, plan, requested, guards, answer)

    def preview(self, adapter: Adapter, nodes: Collection[str]) -> Preview:
        owners, probes = self.model.owners, self._lowerable.probes
        chosen = {owners[name] for name in nodes if name in owners}
        units = tuple(unit for unit in self.model.reads if unit in chosen)
        reasons = {
            u: why.reason for u, why in probes.guess(Region(adapter, units)).rejected.items()
        }
        if not adapter.kind.takes_float:
            guards = self.guards.on(adapter)
            reasons |= {u: f"it must stay in float: {guards[u]}" for u in units if u in guards}
        rejected = {name: reasons[owners[name]] for name in nodes if owners.get(name) in reasons}
        unknown = sum(
            name in owners and name not in rejected and probes.unknown(adapter, owners[name])
            for name in nodes
        )
        return Preview(len(nodes) - len(rejected) - unknown, unknown, rejected)

    def histogram(self, node: str) -> Histogram | None:
        stats = self.stats
        steps = self.model.steps.get(self.model.owners.get(node, ""), ())
        names = [step.name for step in reversed(steps) if step.origin == node] or [node]
        return next((stats[name].histogram() for name in names if name in stats), None)

    def probe_for(self, plan: Plan, requested: Mapping[str, str], work: Work) -> None:
        """Waits for the verdicts that predicting this plan and its fallbacks needs."""
        probes = self._lowerable.probes
        while True:
            partition, real = self.predict(plan, requested)
            wanted: dict[Adapter, list[str]] = {}
            for part in partition.parts:
                adapter = part.region.adapter
                if unknown := [unit for unit in part.region.units if probes.unknown(adapter, unit)]:
                    wanted.setdefault(adapter, []).extend(unknown)
            if real or not wanted:
                return
            self.probe(wanted, work)

    def probe(
        self,
        wanted: Mapping[Adapter, Sequence[str] | None],
        work: Work | None,
        on_done: Callable[[], None] | None = None,
    ) -> None:
        """Probes these units, or all, on each adapter. Without `work` it does not wait."""
        probes, flights = self._lowerable.probes, []

        def landed(adapter: Adapter, shape: str, answer: Answer) -> None:
            probes.learn(adapter, shape, answer.verdicts)
            if on_done:
                on_done()

        for adapter, units in wanted.items():
            for shape, region in probes.wanted(adapter, units, self.guards).items():
                job = Lower(self.stored, region, None, background=work is None)
                flights.append(
                    self.jobs.start(job, ALWAYS, "probing", partial(landed, adapter, shape))
                )
        if work:
            self.jobs.wait(flights, work, "probing")
        elif on_done:
            on_done()

    def lower(
        self, regions: Sequence[Region], work: Work, stage: str, also: Sequence[Region] = ()
    ) -> dict[Region, Answer]:
        """Each region's answer, failures included. Those in `also` are started but not awaited."""
        self.calibrate(work)
        answers: dict[Region, Answer] = {}
        flights: dict[Region, Flight] = {}
        wanted, due, every = set(regions), [], dict.fromkeys([*regions, *also])
        # The longest jobs first. Many go in running order, in which workers replay the least.
        effort = self._effort if len(every) <= _FEW else lambda region: len(region.units) // 32
        for region in sorted(every, key=lambda r: (r not in wanted, -effort(r))):
            if found := self._known(region, disk=True, failures=True):
                answers[region] = found
            else:
                due.append(region)
        kinds = Counter((region.adapter, len(region.units)) for region in due)
        for region in due:
            job = replace(self.job(region), repeated=kinds[region.adapter, len(region.units)] > 2)
            flights[region] = self._start(job, work)
        self.jobs.release(work, but=flights.values())
        awaited = [region for region in regions if region in flights]
        landings = self.jobs.wait([flights[region] for region in awaited], work, stage)
        return answers | dict(zip(awaited, landings, strict=True))

    def _effort(self, region: Region) -> int:
        steps = (step for unit in region.units for step in self.model.steps[unit])
        weights = [weight.spec for step in steps for weight in step.find(Weight)]
        return len(region.units) + self.model.program.nbytes(weights) // _BYTES_AS_A_UNIT

    def _start(self, job: Lower, work: Work) -> Flight:
        def landed(answer: Answer) -> None:
            if answer.lowered:
                answer.lowered.contents.unpack()
            with self._lock:
                self._answers[job.region] = answer

        return self.jobs.start(job, work, "lowering", landed)

    def job(self, region: Region) -> Lower:
        """The engine must be calibrated."""
        assert self.calibration
        names = self.model.region(region.units).values
        own = {name: self.stats[name] for name in names if name in self.stats}
        return Lower(self.stored, region, self.samples, own, self.calibration.uneven)

    def _settle(
        self, regions: Sequence[Region], work: Work, also: Sequence[Region]
    ) -> dict[Region, Answer]:
        answers = self.lower(regions, work, "lowering", also)
        for region in regions:
            if answers[region].failure:
                answers[region] = self._blame(region, answers[region], work)
        return {region: answers[region] for region in regions}

    def _blame(self, region: Region, failed: Answer, work: Work) -> Answer:
        """Turns a region's failure into the rejection of the fewest ops that reproduce it."""
        if failed.verdicts.rejected:
            return failed
        assert failed.failure
        self._blamed_in = work
        if failed.failure.cause == "crashed":  # a job that raises has tried this itself
            plain = self._start(replace(self.job(region), shortcuts=False), work)
            if not (again := self.jobs.wait([plain], work, "narrowing")[0]).failure:
                return again
        failures = {region.units: failed.failure}

        def fail(runs: Sequence[tuple[str, ...]]) -> list[bool]:
            trials = [region.cut_to(run) for run in runs]
            answers = self.lower(trials, work, "narrowing")
            failures.update({t.units: why for t in trials if (why := answers[t].failure)})
            return [run in failures for run in runs]

        culprits = narrow(region.units, fail)
        return self.condemn(region, replace(failures[culprits], culprits=culprits), culprits)

    def condemn(self, region: Region, why: Rejection, leaving: Collection[str]) -> Answer:
        """From now on the region rejects `leaving`, which are among the culprits of `why`."""
        # A repeated block repeats its fault, and need not be searched again.
        shape, units, size = structure(self.model, why.culprits), region.units, len(why.culprits)
        runs = (units[start : start + size] for start in range(len(units) - size + 1))
        alike = [
            unit
            for run in (why.culprits, *runs)
            if structure(self.model, run) == shape
            for unit, twin in zip(run, why.culprits, strict=True)
            if twin in leaving
        ]
        answer = Answer(Verdicts(dict.fromkeys(alike, why)), failure=why)
        with self._lock:
            self._answers[region] = answer
        return answer

    def forget_mended(self, work: Work) -> bool:
        """Tries each backend's last failure again. If one is gone, all are forgotten."""
        if work is self._blamed_in:
            return False
        with self._lock:
            latest = {
                region.adapter: region.cut_to(why.culprits)
                for region, answer in self._answers.items()
                if (why := answer.failure) and why.culprits and why.cause in _MENDABLE
            }
        jobs = [self.job(trial) for trial in latest.values()]
        if mended := any(not one.failure for one in self.jobs.run(jobs, work, "narrowing")):
            with self._lock:
                self._answers = {r: one for r, one in self._answers.items() if not one.failure}
        return mended

    def _known(self, region: Region, disk: bool, failures: bool = False) -> Answer | None:
        """Without `failures`, one that has not been narrowed down yet is not an answer."""
        if self.calibration is None:
            return None
        answer = self._answers.get(region) or self.jobs.cache.get(
            Lower(self.stored, region, self.samples).key, disk=disk
        )
        if answer and answer.failure and not answer.verdicts.rejected and not failures:
            return None
        return answer
