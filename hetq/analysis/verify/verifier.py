"""Linking a confirmed partition, and trusting it only as far as it has run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hetq.analysis import fixes
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.floors import Shortfall, shortfalls
from hetq.analysis.verify.runs import CHECKED_SAMPLES, Emit, FirstNaN, Measure, Trial
from hetq.analysis.verify.simulation import Simulate
from hetq.analysis.verify.tally import Tally
from hetq.calibrate.samples import Samples
from hetq.compile.engine import Engine
from hetq.graph.model import Stage
from hetq.inputs.metrics import Metric
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.roles import roles
from hetq.jobs.job import Work, WorkerLost
from hetq.jobs.scheduler import intact
from hetq.link.program import Linked
from hetq.link.splice import splice, step_name
from hetq.partition.answers import Rejection
from hetq.partition.bisect import narrow
from hetq.partition.settle import Part
from hetq.results.accuracy import Accuracy, Evidence, decibels
from hetq.results.result import Finding, NodeError
from hetq.results.wording import naming

_REFERENCE_MACS = 4e9
"""A reference model is far slower than the runtime, so it gets only this much work."""
_REFERENCE_REPEATS = 64
_CHUNK = 8
LEAST_SQNR_DB = 10.0


@dataclass(frozen=True)
class Evaluation:
    """What accuracy is measured on, and by."""

    samples: Samples
    labels: Sequence[Any] | None
    held_out: bool
    metric: Metric | None = None

    def accuracy(self, model: FloatModel, tally: Tally, evidence: Evidence) -> Accuracy:
        samples, labelled = self.samples, bool(self.labels)
        found = tally.accuracy(
            roles(model), evidence, self.held_out, labelled, samples.count, samples.extremes
        )
        kept = [call.values for _, call in sorted(tally.calls.items()) if call.values]
        if not self.metric or len(kept) < samples.count:
            return found
        inputs = (samples[position] for position in range(samples.count))
        return replace(found, metric=self.metric.of(kept, inputs, self.labels))


@dataclass(frozen=True)
class Verification:
    pte: bytes | None
    accuracy: Accuracy | None
    findings: tuple[Finding, ...]
    tally: Tally
    moved: bool = False
    """Whether a delegate failed, and its ops are now rejected. The plan must be confirmed again."""


def link(engine: Engine, now: PlacedModel, stage: Stage) -> Linked:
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
    engine: Engine, now: PlacedModel, data: Evaluation, work: Work, node: str | None = None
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
        self, engine: Engine, now: PlacedModel, linked: PlacedModel, data: Evaluation, work: Work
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
            bool(data.metric),
        )
        self._checked = [*range(min(CHECKED_SAMPLES, data.samples.count))]
        if not engine.model.state:
            self._checked += data.samples.one_of_each

    def verify(self, explain: bool = True) -> Verification:
        """Without `explain`, a loss of accuracy is not traced to its ops."""
        cache = self._engine.cache
        known = cache.get(self._key)
        pte, tally = known or self._run()
        if tally.error:
            return self._will_not_run(tally)
        if not known and not tally.failed:
            cache.put(self._key, (pte, tally))
        accuracy = self._data.accuracy(self._engine.model, tally, self._evidence)
        short = shortfalls(accuracy, self._now.plan.require)
        # A NaN also sets a delegate apart from its simulation, and is the better explanation.
        if findings := [self._not_finite(s, accuracy) for s in short if s.kind == "not-finite"]:
            return Verification(pte, accuracy, tuple(findings[:1]), tally)
        findings += self._miscompiles(tally)
        if not tally.failed:
            findings += [self._too_inaccurate(each, explain) for each in short]
        return Verification(pte, accuracy, (*findings, *self._untried()), tally)

    @property
    def _evidence(self) -> Evidence:
        ways = {kind.runs_on for kind in self._kinds}
        return "simulated" if None in ways else "reference" if "reference" in ways else "runtime"

    def _calls(self) -> list[int]:
        samples = self._data.samples
        calls = list(range(len(samples.order)))
        slow = sum(
            self._now.graph.nodes[unit].macs + 1
            for kind, call in zip(self._kinds, self._linked.calls, strict=True)
            for unit in call[2]
            if kind.runs_on == "reference"
        )
        if not slow:
            return calls
        most = max(CHECKED_SAMPLES, int(_REFERENCE_MACS / slow))
        most = max(most, samples.count) if self._data.metric else most
        if self._engine.model.state:
            return calls[: min(most, samples.count + _REFERENCE_REPEATS)]
        return calls[: min(most, samples.count)] + samples.one_of_each

    def _run(self) -> tuple[bytes | None, Tally]:
        linked = link(self._engine, self._linked, "edge")
        calls, data, whole = self._calls(), self._data, self._evidence == "runtime"
        labels = dict(enumerate(data.labels or ()))

        def measure(source: Any, chunk: Sequence[int], **options: Any) -> Measure:
            own = {call: labels[call] for call in chunk if call in labels}
            timeout = self._timeout * max(1, len(chunk) / _CHUNK / 4)
            return Measure(source, data.samples, chunk, own, self._linked.ends, timeout, **options)

        # State passes from call to call, so such a model cannot be run in shares.
        size = len(calls) if self._engine.model.state else -(-len(calls) // 2)
        chunks = [calls[start : start + size] for start in range(0, len(calls), size)]
        checked, keep = self._checked, bool(data.metric)
        jobs: list[Any] = [Emit(linked, self._timeout)]
        if whole:
            jobs.append(measure(linked, checked, checked=checked, portable_too=False))
        else:
            jobs += [measure(linked, chunk, checked=checked, keep=keep) for chunk in chunks]
        pte, *tallies = self._results(jobs, "linking" if whole else "verifying")
        if isinstance(pte, Tally):
            return None, pte
        if whole:
            jobs = [measure((linked.snapshot, pte), chunk, keep=keep) for chunk in chunks]
            tallies = [replace(tallies[0], calls={}, slices={}), *self._results(jobs, "verifying")]
        return pte, Tally.sum(tallies)

    def _results(self, jobs: Sequence[Any], stage: str, key: object = None) -> list[Any]:
        keyed = {self._engine.key(self._key, stage, key, n): job for n, job in enumerate(jobs)}
        return [
            Tally(error=f"The process {lost.how}. {lost.output}", repeatable=lost.kind == "crashed")
            if isinstance(lost, WorkerLost)
            else lost
            for lost in self._engine.scheduler.run(keyed, self._work, stage)
        ]

    def _trials(self, part: Part, runs: Sequence[tuple[str, ...]], calls: list[int]) -> list[Tally]:
        """How each run of the part's units does when it is lowered by itself."""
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
                calls,
                self._timeout,
            )
            for region in regions
            if (one := answers[region].lowered)
        }
        tallies = self._results(list(trials.values()), "narrowing", (regions, calls))
        return [dict(zip(trials, tallies, strict=True)).get(r, Tally()) for r in regions]

    def _blame(self, part: Part, units: tuple[str, ...], calls: list[int]) -> tuple[str, ...]:
        def fail(runs: Sequence[tuple[str, ...]]) -> list[bool]:
            return [tally.failed for tally in self._trials(part, runs, calls)]

        return narrow(units, fail) if units and fail([units])[0] else ()

    def _will_not_run(self, tally: Tally) -> Verification:
        call, samples = tally.failed_in, self._data.samples
        calls = self._checked if call is None else [call]
        when = f" {samples.extremes[call]}" if call and samples.extremes[call] else ""
        message = f"The linked program does not load or run{when}, although each region does."
        finding = Finding("error", "will-not-run", (), message, detail=tally.error)
        if not tally.repeatable:
            message = "The program could not be checked, for lack of memory, disk or time."
            return Verification(None, None, (replace(finding, message=message),), tally)
        for part in self._now.partition.parts:
            if nodes := self._blame(part, part.region.units, calls):
                if self._fall_back(part, nodes, when, tally.error):
                    return Verification(None, None, (), tally, moved=True)
                message = (
                    f"The program does not load or run{when}: it fails at "
                    f"{naming(self._now.graph, nodes)} on {self._now.actual(nodes[0])}."
                )
                escapes = self._escapes(nodes)
                finding = replace(
                    finding, nodes=nodes, message=message, fixes=escapes, reproducible=True
                )
                break
        return Verification(None, None, (finding,), tally)

    def _fall_back(self, part: Part, nodes: tuple[str, ...], when: str, error: str | None) -> bool:
        """Has the target reject those of the ops that are in a delegate, the lesser ones first."""
        lowered = part.answer.lowered
        held = {unit for units in lowered.delegates.values() for unit in units} if lowered else ()
        delegated: Collection[str] = [unit for unit in nodes if unit in held]
        lesser = [unit for unit in delegated if self._now.model.operator(unit) not in ops.HEAVY]
        if delegated:
            kind = part.region.adapter.kind
            where = "" if kind.runs_on == "runtime" else " on the host, so cannot be checked"
            reason = f"{kind.title} makes a delegate that does not run{when}{where}"
            why = Rejection("unrunnable", reason, error, nodes)
            self._engine.condemn(part.region, why, lesser or delegated)
        return bool(delegated)

    def _miscompiles(self, tally: Tally) -> Iterator[Finding]:
        narrowed = 0
        for number, call, units, _ in self._linked.calls:
            if not (found := tally.miscompiled.get(step_name(number, call))):
                continue
            part = self._now.partition.parts[number]
            # A repeated block repeats its fault; narrowing the first few is enough to act on.
            narrowed += found.wrong
            worth_it = found.wrong and narrowed <= 3
            culprits = self._blame(part, units, self._checked) if worth_it else ()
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

    def _not_finite(self, short: Shortfall, accuracy: Accuracy) -> Finding:
        outputs = (*accuracy.outputs, *(o for each in accuracy.extremes for o in each.outputs))
        call = min(o.not_finite_in for o in outputs if o.not_finite_in is not None)
        job = FirstNaN(self._engine.prepared.snapshot, self._data.samples, call)
        [first] = self._results([job], "narrowing", "NaN")
        if not isinstance(first, tuple):
            return self._too_inaccurate(short, explain=True)
        unit, weight = first
        cause = f", whose weight {weight} is not finite" if weight else ""
        message = f"The float model has it too, first at {naming(self._now.graph, [unit])}{cause}."
        return Finding("error", short.kind, (unit,), f"{short.message} {message}")

    def _too_inaccurate(self, short: Shortfall, explain: bool) -> Finding:
        now, finding = self._now, Finding("error", short.kind, (), short.message)
        if not explain or short.kind in ("no-labels", "no-metric"):
            return finding
        errors: dict[str, NodeError] = simulate(self._engine, now, self._data, self._work)
        ranked = sorted(
            (n for n in errors if errors[n].added_db < 90), key=lambda n: errors[n].added_db
        )
        if not ranked:
            return finding
        worst = errors[ranked[0]].added_db
        nodes = tuple(name for name in ranked[:8] if errors[name].added_db <= worst + 3)
        return replace(
            finding,
            nodes=nodes,
            message=f"{short.message} Most is lost at {naming(now.graph, nodes)}, "
            f"which alone gives {decibels(worst)} (simulated).",
            fixes=(
                *fixes.keep_in_float(now, nodes),
                *fixes.widen(now, nodes, now.placements[nodes[0]].actual),
            ),
        )

    def _untried(self) -> Iterator[Finding]:
        for what in self._data.samples.untried:
            message = (
                f"The program was not run {what}. To check it there, bring samples of that size."
            )
            yield Finding("warning", "size-not-checked", (), message)
