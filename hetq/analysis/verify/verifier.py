"""Linking a confirmed partition, and trusting it only as far as it has run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hetq.analysis import fitting, fixes
from hetq.analysis.findings.custom import run_in_torch
from hetq.analysis.needs import needs_of, used_adapters
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.by_command import OnDevice
from hetq.analysis.verify.floors import Shortfall, shortfalls
from hetq.analysis.verify.runs import CHECKED_SAMPLES, Emit, Emitted, FirstNaN, RunAndCompare, Trial
from hetq.analysis.verify.simulation import simulate
from hetq.analysis.verify.tally import Evaluation, Tally, Text
from hetq.analysis.verify.text import FloatLogits, Score, tokens_of
from hetq.backends import registry
from hetq.calibrate.samples import Samples
from hetq.compile.engine import Engine
from hetq.errors import InputError
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program
from hetq.jobs.job import Job, Work
from hetq.link.program import Linked, alone, link
from hetq.link.splice import step_name
from hetq.partition.answers import Rejection
from hetq.partition.bisect import narrow
from hetq.partition.settle import Part
from hetq.results import remarks
from hetq.results.accuracy import Accuracy, decibels
from hetq.results.needs import Needs
from hetq.results.result import Finding, NodeError
from hetq.results.wording import naming
from hetq.run.command import Command, CommandFailed
from hetq.run.loop import OnDisk
from hetq.run.runners import RUNNERS, runner_of, weakest
from hetq.run.segments import half_arithmetic

_REFERENCE_MACS = 4e9
"""A reference model is far slower than the runtime, so it gets only this much work."""
_REFERENCE_REPEATS = 64

_ALIKE_DB = 6
"""How far under hetq's own figure the user's command may come without remark."""


@dataclass(frozen=True)
class Verification:
    pte: bytes | None
    accuracy: Accuracy | None
    findings: tuple[Finding, ...]
    tally: Tally
    moved: bool = False
    """Whether a delegate failed, and its ops are now rejected. The plan must be confirmed again."""
    needs: Needs | None = None
    speaker: tuple[Linked, OnDisk | None] | None = None
    """For a language model, what a `Speaker` needs to run it."""
    ptd: bytes | None = None


def _first_calls(model: FloatModel, samples: Samples) -> list[int]:
    """The first few, and the first of each method. A text's calls are all much alike."""
    most = 1 if model.language else CHECKED_SAMPLES
    firsts: dict[str, int] = {}
    for call in range(samples.count if model.methods else 0):
        firsts.setdefault(model.called(samples[call])[0], call)
    return sorted({*range(min(most, samples.count)), *firsts.values()})


class Verifier:
    """`now` is the confirmed placement, and `linked` the same with its integer hand-offs."""

    def __init__(
        self, engine: Engine, now: PlacedModel, linked: PlacedModel, data: Evaluation, work: Work
    ):
        self._engine, self._data, self._work = engine, data, work
        self._now, self._linked = now, linked
        self._adapters = [linked.partition.parts[call[0]].region.adapter for call in linked.calls]
        self._runner = RUNNERS[None] if run_in_torch(now) else weakest(self._adapters)
        profile = registry.profile_of(now.plan)
        by_unit = {
            u: a for a, call in zip(self._adapters, linked.calls, strict=True) for u in call[2]
        }
        self._halves = half_arithmetic(by_unit) if not profile or profile.native_fp16 else {}
        """The units that the device computes in 16-bit floats, and so not as this host does."""
        self._checked = _first_calls(engine.model, data.samples)
        self._speaker: tuple[Linked, OnDisk | None] | None = None
        if not engine.model.remembers:
            self._checked += data.samples.one_of_each

    def verify(self, explain: bool = True, command: Command | None = None) -> Verification:
        """Without `explain`, a loss of accuracy is not traced to its ops.

        With a `command`, accuracy is that of its outputs, once the program has run here.
        """
        emitted, tally = self._run()
        if tally.error or not emitted:
            return self._will_not_run(tally)
        evidence = "simulated" if self._halves else self._runner.evidence
        accuracy = self._data.accuracy(self._engine.model, tally, evidence)
        pte, needs = emitted.pte, None
        if all(adapter.kind.deployable for adapter in self._adapters):
            needs = needs_of(self._linked, emitted.manifest, len(pte) + len(emitted.ptd or b""))
        if command and emitted.ptd:
            raise InputError("A command is given only the .pte, so turn external_weights off.")
        if command and needs:
            device = OnDevice(command, self._engine, pte, needs, self._work)
            return replace(self._by_command(device, accuracy, tally, explain), needs=needs)
        found = self._judged(pte, accuracy, tally, explain)
        findings = *found.findings, *self._half_sums()
        return replace(
            found, findings=findings, needs=needs, speaker=self._speaker, ptd=emitted.ptd
        )

    def _by_command(
        self, device: OnDevice, expected: Accuracy, here: Tally, explain: bool
    ) -> Verification:
        try:
            tally = replace(device.tally(self._data), miscompiled=here.miscompiled)
        except CommandFailed as error:
            failure = Finding("error", "command-failed", (), error.message, detail=error.output)
            return Verification(device.pte, None, (failure,), here)
        accuracy = self._data.accuracy(self._engine.model, tally, "command")
        accuracy = replace(accuracy, command=device.command.name)
        # Where only the device loses the accuracy, no simulation can name the op.
        apart = accuracy.closeness_db < min(expected.closeness_db, 90) - _ALIKE_DB
        found = self._judged(device.pte, accuracy, tally, explain and not apart)
        if not apart:
            return found
        message = (
            f"The command {accuracy.command} gives {accuracy.headline}, where hetq's own run gives "
            f"{expected.headline} ({expected.source}). The device computes it differently, or the "
            "command does not pass the files on as they are."
        )
        differs = Finding("warning", "device-differs", (), message)
        return replace(found, findings=(*found.findings, differs))

    def _half_sums(self) -> Iterator[Finding]:
        if nodes := tuple(self._halves):
            message = (
                "An Arm core sums 16-bit floats in 16 bits, which loses more than x86 does. The "
                f"accuracy is simulated with such sums in {naming(self._now.graph, nodes)}."
            )
            yield Finding("info", "fp16-sums", nodes, message)

    def _judged(self, pte: bytes, accuracy: Accuracy, tally: Tally, explain: bool) -> Verification:
        short = shortfalls(accuracy, self._now.plan.require)
        # A NaN also sets a delegate apart from its simulation, and is the better explanation.
        if findings := [self._not_finite(s, accuracy) for s in short if s.kind == "not-finite"]:
            return Verification(pte, accuracy, tuple(findings[:1]), tally)
        findings += self._miscompiles(tally)
        if not tally.failed:
            findings += [self._too_inaccurate(each, explain) for each in short]
        return Verification(pte, accuracy, (*findings, *self._untried()), tally)

    def _calls(self) -> list[int]:
        samples = self._data.samples
        calls = list(range(len(samples.order)))
        slow = sum(
            self._now.graph.nodes[unit].macs + 1
            for adapter, call in zip(self._adapters, self._linked.calls, strict=True)
            for unit in call[2]
            if runner_of(adapter).slow or unit in self._halves
        )
        if not slow:
            return calls
        most = max(CHECKED_SAMPLES, int(_REFERENCE_MACS / slow))
        most = max(most, samples.count) if self._data.metric else most
        if self._engine.model.state:
            most = min(most, samples.count + _REFERENCE_REPEATS)
            return [call for call in calls if call < most or samples.order[call] >= samples.count]
        return sorted({*calls[: min(most, samples.count)], *self._checked})

    def _run(self) -> tuple[Emitted | None, Tally]:
        plan, whole, text = self._now.plan, self._runner.whole, self._data.text
        linked = link(self._engine, self._linked.partition.parts, self._linked.ends)
        # This host's runtime has no microcontroller's kernels.
        cpu = None if whole else fitting.microcontroller(plan, used_adapters(self._now))
        emit = Emit(linked, cpu, plan.external_weights)
        if not (whole or text):
            how = {"checked": self._checked, "native_fp16": bool(self._halves)}
            emitted, *tallies = self._wait([emit, *self._comparisons(linked, **how)])
            return (None, emitted) if isinstance(emitted, Tally) else (emitted, Tally.sum(tallies))
        trials = self._trials()
        emitted, *checks = self._wait([emit, *trials.values()], "linking")
        if isinstance(emitted, Tally):
            return None, emitted
        tallies = [
            replace(one, miscompiled={step_name(part, c): d for c, d in one.miscompiled.items()})
            for part, one in zip(trials, checks, strict=True)
        ]
        bare, files = linked, None
        if self._runner.loads_pte:
            bare = replace(linked, program=Program({}, (), ()), extra=())
            files = OnDisk.of(emitted.pte, emitted.ptd)
        ran = (
            self._on_text(text, bare, files)
            if text
            else self._wait(self._comparisons(bare, pte=files))
        )
        if self._halves and not any(tally.error for tally in ran):
            simulated = self._comparisons(linked, portable_too=False, native_fp16=True)
            ran = self._on_text(text, linked, None) if text else self._wait(simulated)
        return emitted, Tally.sum([*tallies, *ran])

    def _wait(self, jobs: Sequence[Job], stage: str = "verifying") -> list[Any]:
        return self._engine.jobs.run(jobs, self._work, stage)

    def _comparisons(self, linked: Linked, **how: Any) -> list[RunAndCompare]:
        data, ends, calls = self._data, self._linked.ends, self._calls()
        # State passes from call to call, so such a model cannot be run in shares.
        size = len(calls) if self._engine.model.state else -(-len(calls) // 2)
        return [
            RunAndCompare(
                linked, data.samples, some, data.labels_of(some), ends, bool(data.metric), **how
            )
            for some in (calls[start : start + size] for start in range(0, len(calls), size))
        ]

    def _trials(self) -> dict[int, Trial]:
        """The check of each part's delegates, by the part's number.

        A check depends on nothing but its part, so an edit repeats only those of what it changed.
        """
        given, parts = (self._data.samples, tuple(self._checked)), self._linked.partition.parts
        return {
            number: Trial(
                alone(self._engine, part.region, part.lowered), *given, part.region.handoff, False
            )
            for number, part in enumerate(parts)
            if part.lowered.delegates
        }

    def _on_text(self, text: Text, linked: Linked, files: OnDisk | None) -> list[Tally]:
        self._speaker, windows = (linked, files), tokens_of(text, self._runner.slow)
        floats = self._wait([FloatLogits(text.stored, tokens) for tokens in windows])
        numbered, logits = list(enumerate(windows)), [each.unpack() for each in floats]
        halves = range(min(2, len(windows)))
        return self._wait(
            [Score(linked, numbered[n::2], n == halves[-1], logits[n::2], files) for n in halves]
        )

    def _fail(self, part: Part, runs: Sequence[tuple[str, ...]], calls: list[int]) -> list[bool]:
        """Whether each run of the part's units, lowered by itself, fails or is miscompiled."""
        engine, trials = self._engine, {}
        regions = [engine.trial(part.region, run) for run in runs]
        for region, answer in engine.lower(regions, self._work, "narrowing").items():
            if one := answer.lowered:
                trials[region] = Trial(alone(engine, region, one), self._data.samples, calls)
        tallies = engine.jobs.run(list(trials.values()), self._work, "narrowing")
        failed = {region for region, tally in zip(trials, tallies, strict=True) if tally.failed}
        return [region in failed for region in regions]

    def _blame(self, part: Part, units: tuple[str, ...], calls: list[int]) -> tuple[str, ...]:
        fail = partial(self._fail, part, calls=calls)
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
        held = {unit for units in part.lowered.delegates.values() for unit in units}
        delegated: Collection[str] = [unit for unit in nodes if unit in held]
        lesser = [unit for unit in delegated if self._now.model.operator(unit) not in ops.HEAVY]
        if delegated:
            kind = part.region.adapter.kind
            where = (
                "" if runner_of(part.region.adapter).whole else " on the host, so cannot be checked"
            )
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
            told = remarks.miscompile(self._now.graph, nodes, part.target, found.db, found.wrong)
            yield replace(told, fixes=self._escapes(nodes), reproducible=bool(culprits))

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
        job = FirstNaN(self._engine.stored, self._data.samples, call)
        [first] = self._engine.jobs.run([job], self._work, "narrowing")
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
