"""Linking a confirmed partition, and trusting it only as far as it has run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hetq.accuracy import Accuracy, Evidence
from hetq.analysis import fixes
from hetq.analysis.jobs import CHECKED_SAMPLES, Emit, Linked, Measure, Tally, Trial
from hetq.analysis.simulation import Simulate
from hetq.analysis.situation import Situation
from hetq.analysis.words import naming
from hetq.graph.model import Stage
from hetq.lowering.calibration import call_order
from hetq.lowering.engine import Engine
from hetq.lowering.narrowing import narrow
from hetq.lowering.placement import Part
from hetq.lowering.scheduler import Work, intact
from hetq.lowering.snapshot import Stash
from hetq.lowering.splice import splice, step_name
from hetq.lowering.workers import WorkerLost
from hetq.result import Finding, NodeError

LEAST_SQNR_DB = 10.0
"""Below this a program is wrong, whatever the plan allows."""
_REFERENCE_MACS = 4e9
"""A reference model is far slower than the runtime, so it gets only this much work."""
_CHUNK = 8


@dataclass(frozen=True)
class Evaluation:
    samples: Stash
    labels: Sequence[Any] | None
    held_out: bool


@dataclass(frozen=True)
class Verification:
    pte: bytes | None
    accuracy: Accuracy | None
    findings: tuple[Finding, ...]
    tally: Tally


def link(engine: Engine, now: Situation, stage: Stage) -> Linked:
    parts = now.partition.parts
    lowered = [part.answer.lowered for part in parts if part.answer.lowered]
    programs = ((one.edge if stage == "edge" else one.quantized, one.gives) for one in lowered)
    adapters = {
        step_name(number, call): parts[number].region.adapter
        for number, one in enumerate(lowered)
        for call in one.delegates
    }
    extra = tuple(one.contents for one in lowered)
    return Linked(
        engine.prepared.snapshot,
        splice(engine.model, programs, now.ends),
        extra,
        adapters,
    )


def simulate(
    engine: Engine, now: Situation, data: Evaluation, work: Work, node: str | None = None
) -> Any:
    parts = now.partition.parts
    key = engine.key("simulate", [part.region for part in parts], data.samples.digest, node)
    if (found := engine.cache.get(key)) is None:
        job = Simulate(link(engine, now, "quantized"), data.samples, node)
        [found] = intact(engine.scheduler.run({key: job}, work, "verifying"), "simulating")
        engine.cache.put(key, found)
    return found


class Verifier:
    """`now` is the confirmed situation, and `linked` the same with its integer hand-offs."""

    def __init__(
        self, engine: Engine, now: Situation, linked: Situation, data: Evaluation, work: Work
    ):
        self._engine, self._now, self._linked, self._data, self._work = (
            engine,
            now,
            linked,
            data,
            work,
        )
        self._timeout = engine.prepared.timeout(list(engine.model.reads), _CHUNK) * 4
        parts = linked.partition.parts
        self._kinds = [parts[number].region.adapter.kind for number, *_ in linked.calls]
        labels = data.labels and [label.tolist() for label in data.labels]
        self._key = engine.key(
            "verify",
            [part.region for part in parts],
            sorted(linked.ends),
            data.samples.digest,
            labels,
        )

    def verify(self) -> Verification:
        cache = self._engine.cache
        known = cache.get(self._key)
        pte, tally = known or self._run()
        if tally.error:
            return Verification(None, None, (self._will_not_run(tally.error),), tally)
        if not known:
            cache.put(self._key, (pte, tally))
        accuracy = tally.accuracy(self._evidence, self._data.held_out, bool(self._data.labels))
        findings = (
            *self._miscompiles(tally),
            *(() if tally.failed else self._too_inaccurate(accuracy)),
        )
        return Verification(pte, accuracy, findings, tally)

    @property
    def _evidence(self) -> Evidence:
        ways = {kind.runs_on for kind in self._kinds}
        return "simulated" if None in ways else "reference" if "reference" in ways else "runtime"

    def _positions(self) -> list[int]:
        positions = call_order(self._engine.model, self._data.samples)
        slow = sum(
            self._now.graph.nodes[unit].macs
            for kind, call in zip(self._kinds, self._linked.calls, strict=True)
            for unit in call[2]
            if kind.runs_on == "reference"
        )
        return positions[: max(CHECKED_SAMPLES, int(_REFERENCE_MACS / max(slow, 1)))]

    def _run(self) -> tuple[bytes | None, Tally]:
        linked = link(self._engine, self._linked, "edge")
        positions, data, whole = self._positions(), self._data, self._evidence == "runtime"

        ends = self._linked.ends

        def measure(source: Any, chunk: Sequence[int], **options: bool) -> Measure:
            labels = {n: data.labels[n] for n in chunk} if data.labels else {}
            return Measure(source, data.samples, chunk, labels, ends, self._timeout, **options)

        # State passes from call to call, so such a model cannot be run in shares.
        size = len(positions) if self._engine.model.state else -(-len(positions) // 2)
        chunks = [positions[start : start + size] for start in range(0, len(positions), size)]
        jobs: list[Any] = [Emit(linked, self._timeout)]
        if whole:
            jobs.append(
                measure(linked, positions[:CHECKED_SAMPLES], check=True, portable_too=False)
            )
        else:
            jobs += [measure(linked, chunk, check=chunk is chunks[0]) for chunk in chunks]
        pte, *tallies = self._results(jobs, "linking" if whole else "verifying")
        if isinstance(pte, Tally):
            return None, pte
        if whole:
            jobs = [measure((linked.snapshot, pte), chunk) for chunk in chunks]
            checked = Tally(miscompiled=tallies[0].miscompiled, error=tallies[0].error)
            tallies = [checked, *self._results(jobs, "verifying")]
        return pte, sum(tallies, Tally())

    def _results(self, jobs: Sequence[Any], stage: str, key: object = None) -> list[Any]:
        keyed = {self._engine.key(self._key, stage, key, n): job for n, job in enumerate(jobs)}
        return [
            Tally(error=f"The process {outcome.how}. {outcome.output}")
            if isinstance(outcome, WorkerLost)
            else outcome
            for outcome in self._engine.scheduler.run(keyed, self._work, stage)
        ]

    def _fail(self, part: Part, runs: Sequence[tuple[str, ...]]) -> list[bool]:
        """Whether each run of the part's units, lowered by itself, fails or is miscompiled."""
        engine = self._engine
        regions = [engine.trial(part.region, run) for run in runs]
        answers = engine.lower(regions, self._work, "narrowing")
        trials = {
            region: Trial(
                Linked(
                    engine.prepared.snapshot,
                    one.edge,
                    (one.contents,),
                    dict.fromkeys(one.delegates, region.adapter),
                ),
                self._data.samples,
                self._timeout,
            )
            for region in regions
            if (one := answers[region].lowered)
        }
        tallies = dict(
            zip(trials, self._results(list(trials.values()), "narrowing", regions), strict=True)
        )
        return [r in tallies and tallies[r].failed for r in regions]

    def _blame(self, part: Part, units: tuple[str, ...]) -> tuple[str, ...] | None:
        if not units or not self._fail(part, [units])[0]:
            return None
        return narrow(units, lambda runs: self._fail(part, runs))

    def _will_not_run(self, error: str) -> Finding:
        for part in self._now.partition.parts:
            if nodes := self._blame(part, part.region.units):
                return Finding(
                    "error",
                    "will-not-run",
                    nodes,
                    "The program does not load or run: it fails at "
                    f"{naming(self._now.graph, nodes)} on {self._now.actual(nodes[0])}.",
                    detail=error,
                    fixes=self._escapes(nodes),
                    reproducible=True,
                )
        message = "The linked program does not load or run, although each region does by itself."
        return Finding("error", "will-not-run", (), message, detail=error)

    def _miscompiles(self, tally: Tally) -> Iterator[Finding]:
        narrowed = 0
        for number, call, units, _ in self._linked.calls:
            if not (found := tally.miscompiled.get(step_name(number, call))):
                continue
            part = self._now.partition.parts[number]
            # A repeated block repeats its fault; narrowing the first few is enough to act on.
            narrowed += found.wrong
            culprits = self._blame(part, units) if found.wrong and narrowed <= 3 else None
            nodes = culprits or units or part.region.units
            verb = "miscompiles" if found.wrong else "loses precision in"
            yield Finding(
                "error" if found.wrong else "warning",
                "miscompile" if found.wrong else "imprecise",
                nodes,
                f"{part.target} {verb} {naming(self._now.graph, nodes)}: the compiled delegate is "
                f"{found.db:.1f} dB from a simulation of its own quantization, which rounding "
                "cannot explain.",
                fixes=self._escapes(nodes),
                reproducible=bool(culprits),
            )

    def _escapes(self, nodes: Sequence[str]) -> tuple[Any, ...]:
        now = self._now
        return (
            *fixes.move(now, nodes, now.plan.default),
            *fixes.keep_in_float(now, nodes),
            *fixes.run_on_portable(now, nodes),
        )

    def _too_inaccurate(self, accuracy: Accuracy) -> Iterator[Finding]:
        now, asked = self._now, self._now.plan.require.min_sqnr_db
        floor = max(LEAST_SQNR_DB, asked or 0)
        if accuracy.sqnr_db >= floor:
            return
        errors: dict[str, NodeError] = simulate(self._engine, now, self._data, self._work)
        ranked = sorted(errors, key=lambda name: errors[name].added_db)
        nodes = tuple(n for n in ranked[:8] if errors[n].added_db <= errors[ranked[0]].added_db + 3)
        bar = (
            "the plan's require.min_sqnr_db" if floor == asked else "the least that hetq will write"
        )
        message = f"The SQNR is {accuracy.sqnr_db:.1f} dB, under {floor:g} dB, {bar}."
        if not nodes:
            yield Finding("error", "low-accuracy", (), message)
            return
        worst = errors[nodes[0]].added_db
        yield Finding(
            "error",
            "low-accuracy",
            nodes,
            f"{message} Most is lost at {naming(now.graph, nodes)}, "
            f"which alone gives {worst:.1f} dB (simulated).",
            fixes=(
                *fixes.keep_in_float(now, nodes),
                *fixes.widen(now, nodes, now.placements[nodes[0]].actual),
            ),
        )
