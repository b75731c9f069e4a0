"""Linking a confirmed partition, and trusting it only as far as it has run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hetq.analysis import fixes
from hetq.analysis.needs import needs_of
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.by_command import OnDevice
from hetq.analysis.verify.floors import Shortfall, shortfalls
from hetq.analysis.verify.running import Running
from hetq.analysis.verify.runs import FirstNaN, Trial
from hetq.analysis.verify.simulation import simulate
from hetq.analysis.verify.tally import Evaluation, Tally
from hetq.compile.engine import Engine
from hetq.errors import InputError
from hetq.ir import ops
from hetq.jobs.job import Work
from hetq.link.program import Linked, alone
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
from hetq.run.runners import runner_of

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


class Verifier:
    """`now` is the confirmed placement, and `linked` the same with its integer hand-offs."""

    def __init__(
        self, engine: Engine, now: PlacedModel, linked: PlacedModel, data: Evaluation, work: Work
    ):
        self._engine, self._data, self._work = engine, data, work
        self._now, self._linked = now, linked
        self._running = Running(engine, now, linked, data, work)
        self._checked = self._running.checked

    def verify(
        self, explain: bool = True, command: Command | None = None, all_samples: bool = False
    ) -> Verification:
        """Without `explain`, a loss of accuracy is not traced to its ops.

        With a `command`, accuracy is that of its outputs, once the program has run here.
        """
        emitted, tally = self._running.run(all_samples)
        if tally.error or not emitted:
            return self._will_not_run(tally)
        accuracy = self._running.accuracy(tally)
        pte, ptd, needs = emitted.pte, emitted.ptd, None
        if all(adapter.kind.deployable for adapter in self._running.adapters):
            needs = needs_of(self._linked, emitted.manifest, len(pte) + len(ptd or b""))
        if command and ptd:
            raise InputError("A command is given only the .pte, so turn external_weights off.")
        if command and needs:
            device = OnDevice(command, self._engine, pte, needs, self._work)
            return replace(self._by_command(device, accuracy, tally, explain), needs=needs)
        found = self._judged(pte, accuracy, tally, explain)
        findings = *found.findings, *self._half_sums()
        return replace(
            found, findings=findings, needs=needs, speaker=self._running.speaker, ptd=ptd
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
        if nodes := tuple(self._running.halves):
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

    def _fail(self, part: Part, runs: Sequence[tuple[str, ...]], calls: list[int]) -> list[bool]:
        """Whether each run of the part's units, lowered by itself, fails or is miscompiled."""
        engine, trials = self._engine, {}
        regions = [part.region.cut_to(run) for run in runs]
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
