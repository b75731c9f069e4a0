"""Which jobs check a linked program, on which samples, and in what order."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from hetq.analysis import fitting
from hetq.analysis.findings.custom import run_in_torch
from hetq.analysis.needs import used_adapters
from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.runs import CHECKED_SAMPLES, Emit, Emitted, RunAndCompare, Trial
from hetq.analysis.verify.tally import Evaluation, Tally, Text
from hetq.analysis.verify.text import FloatLogits, Score, tokens_of
from hetq.backends import registry
from hetq.calibrate.outputs import FloatOutputs, chunks, worth_keeping
from hetq.calibrate.samples import Samples, work_of
from hetq.compile.engine import Engine
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program
from hetq.jobs.blobs import Blob, Parcel
from hetq.jobs.job import Job, Work
from hetq.jobs.scheduler import Flight
from hetq.link.manifest import Manifest
from hetq.link.program import Linked, alone, link
from hetq.link.splice import step_name
from hetq.results.accuracy import Accuracy, Evidence
from hetq.run.loop import OnDisk
from hetq.run.runners import RUNNERS, runner_of, weakest
from hetq.run.segments import half_arithmetic

_REFERENCE_MACS = 6e9
"""A reference model is far slower than the runtime, so it first gets only this much work."""
_REFERENCE_REPEATS = 64
_SHARE = 4e10
"""The work of one job on the runtime, as `work_of` counts it. A figure is shown after each."""
_SLOWER = 100
"""About how many times longer a reference model takes for the same work."""


def _first_calls(model: FloatModel, samples: Samples) -> list[int]:
    """The first few, and the first of each method. A text's calls are all much alike."""
    most = 1 if model.language else CHECKED_SAMPLES
    firsts: dict[str, int] = {}
    for call in range(samples.count if model.methods else 0):
        firsts.setdefault(model.called(samples[call])[0], call)
    return sorted({*range(min(most, samples.count)), *firsts.values()})


class Written(NamedTuple):
    pte: bytes
    ptd: bytes | None
    manifest: Manifest


class Running:
    """`now` is the confirmed placement, and `linked` the same with its integer hand-offs."""

    def __init__(
        self, engine: Engine, now: PlacedModel, linked: PlacedModel, data: Evaluation, work: Work
    ):
        self._engine, self._data, self._work = engine, data, work
        self._now, self._linked = now, linked
        self.adapters = [linked.partition.parts[call[0]].region.adapter for call in linked.calls]
        self._runner = RUNNERS[None] if run_in_torch(now) else weakest(self.adapters)
        profile = registry.profile_of(now.plan)
        by_unit = {
            u: a for a, call in zip(self.adapters, linked.calls, strict=True) for u in call[2]
        }
        self.halves = half_arithmetic(by_unit) if not profile or profile.native_fp16 else {}
        """The units that the device computes in 16-bit floats, and so not as this host does."""
        self._slow_macs = sum(
            now.graph.nodes[unit].macs + 1
            for unit, adapter in by_unit.items()
            if runner_of(adapter).slow or unit in self.halves
        )
        self.checked = _first_calls(engine.model, data.samples)
        """The calls in which each delegate is compared with its simulation."""
        if not engine.model.remembers:
            self.checked += data.samples.one_of_each
        self.speaker: tuple[Linked, OnDisk | None] | None = None

    def accuracy(self, tally: Tally, final: bool = True) -> Accuracy:
        """The user's metric is called only for the `final` one."""
        data = self._data if final else replace(self._data, metric=None)
        evidence: Evidence = "simulated" if self.halves else self._runner.evidence
        found = data.accuracy(self._engine.model, tally, evidence)
        return found if self._data.text else replace(found, available=self._data.samples.count)

    def run(self, all_samples: bool) -> tuple[Written | None, Tally]:
        """With `all_samples`, a reference model too gets every sample."""
        plan, whole, text = self._now.plan, self._runner.whole, self._data.text
        linked = link(self._engine, self._linked.partition.parts, self._linked.ends)
        # This host's runtime has no microcontroller's kernels.
        cpu = None if whole else fitting.microcontroller(plan, used_adapters(self._now))
        emitting = self._start(Emit(linked, cpu, plan.external_weights))
        trials = {part: self._start(job) for part, job in self._trials().items()}
        if not (whole or text):
            how = {"checked": self.checked, "native_fp16": bool(self.halves)}
            ran = self._compare(linked, all_samples, **how)
        if isinstance(emitted := self._wait([emitting], "linking")[0], Tally):
            return None, emitted
        with ThreadPoolExecutor(1) as reader:  # while the workers run it
            reading = reader.submit(emitted.files.read)
            if whole or text:
                ran = self._as_emitted(linked, emitted, all_samples)
            tallies = self._wait(list(trials.values()), "linking")
        checks = [
            replace(one, miscompiled={step_name(part, c): d for c, d in one.miscompiled.items()})
            for part, one in zip(trials, tallies, strict=True)
        ]
        pte, ptd = reading.result()
        return Written(pte, ptd, emitted.manifest), Tally.sum([*checks, *ran])

    def _as_emitted(self, linked: Linked, emitted: Emitted, all_samples: bool) -> list[Tally]:
        bare, files, text = linked, None, self._data.text
        if self._runner.loads_pte:
            bare = replace(linked, program=Program({}, (), ()), extra=())
            files = emitted.files
        ran = self._on_text(text, bare, files) if text else self._compare(bare, False, pte=files)
        if not self.halves or any(tally.error for tally in ran):
            return ran
        if text:
            return self._on_text(text, linked, None)
        return self._compare(linked, all_samples, portable_too=False, native_fp16=True)

    def _start(self, job: Job, then: Callable[[Any], Any] = lambda outcome: None) -> Flight:
        return self._engine.jobs.start(job, self._work, "verifying", then)

    def _wait(self, flights: Sequence[Flight], stage: str = "verifying") -> list[Any]:
        return self._engine.jobs.wait(flights, self._work, stage)

    def _trials(self) -> dict[int, Trial]:
        """The check of each part's delegates, by the part's number.

        A check depends on nothing but its part, so an edit repeats only those of what it changed.
        A reference model's delegates are checked as the program runs, which spares them a run.
        """
        given, parts = (self._data.samples, tuple(self.checked)), self._linked.partition.parts
        return {
            number: Trial(
                alone(self._engine, part.region, part.lowered), *given, part.region.handoff, False
            )
            for number, part in enumerate(parts)
            if part.lowered.delegates and (self._data.text or runner_of(part.region.adapter).whole)
        }

    def _calls(self) -> list[int]:
        """Those of the first answer."""
        samples = self._data.samples
        calls = list(range(len(samples.order)))
        if not self._slow_macs:
            return calls
        most = max(CHECKED_SAMPLES, int(_REFERENCE_MACS / self._slow_macs))
        most = max(most, samples.count) if self._data.metric else most
        if self._engine.model.state:
            most = min(most, samples.count + _REFERENCE_REPEATS)
            return [call for call in calls if call < most or samples.order[call] >= samples.count]
        return sorted({*calls[: min(most, samples.count)], *self.checked})

    def _compare(self, linked: Linked, all_samples: bool, **how: Any) -> list[Tally]:
        data, model, first = self._data, self._engine.model, self._calls()
        rest = sorted(set(range(data.samples.count)) - set(first)) if all_samples else []
        if model.remembers:
            first, rest = sorted([*first, *rest]), []
        work = work_of(model.program) + _SLOWER * self._slow_macs
        size = max(1, min(int(_SHARE / work), -(-len(first) // 2)))
        tallies: list[Tally] = []

        def run(shares: Sequence[tuple[int, ...]], background: bool) -> None:
            floats = self._floats([call for some in shares for call in some])
            jobs = (
                RunAndCompare(
                    *(linked, data.samples, some, data.labels_of(some)),
                    *(self._linked.ends, bool(data.metric)),
                    floats={call: floats[call] for call in some if call in floats},
                    background=background,
                    **how,
                )
                for some in shares
            )
            flights = list(map(self._start, jobs))

            def report(*_: Any) -> None:
                landed = [*tallies, *(flight.outcome for flight in flights if flight.outcome)]
                # The runtime's sums of 16-bit floats say nothing of the device's.
                telling = bool(self.halves) == how.get("native_fp16", False)
                self._so_far(Tally.sum(landed if telling else []), len(first) + len(rest))

            watched = replace(self._work, report=report)
            tallies.extend(self._engine.jobs.wait(flights, watched, "verifying"))

        run(chunks(model, first, size), False)
        # In the background one at a time, which leaves a worker free for the next edit.
        later = chunks(model, rest, size)
        for shares in [[some] for some in later] if self._work.can_wait else [later]:
            if shares and not any(tally.error for tally in tallies):
                run(shares, self._work.can_wait)
        return tallies

    def _so_far(self, tally: Tally, total: int) -> None:
        ran = not tally.error and min(tally.calls, default=total) < self._data.samples.count
        if ran and self._work.so_far and len(tally.calls) < total:
            self._work.so_far(len(tally.calls), total, self.accuracy(tally, final=False))
        elif not self._work.can_wait:
            self._work.report("verifying", len(tally.calls), total)

    def _floats(self, calls: Sequence[int]) -> Mapping[int, tuple[Blob, int]]:
        """For each call, where the float model's outputs are."""
        model, samples = self._engine.model, self._data.samples
        if not worth_keeping(model, samples):
            return {}
        wanted = set(calls)
        shares = chunks(model, calls if model.remembers else range(len(samples.order)))
        shares = [some for some in shares if not wanted.isdisjoint(some)]
        positions = (tuple(samples.order[call] for call in some) for some in shares)
        jobs = (FloatOutputs(self._engine.stored, samples, some) for some in positions)
        flights = [self._start(job, Parcel.unpack) for job in jobs]
        quietly = replace(self._work, report=lambda *_: None)
        parcels = self._engine.jobs.wait(flights, quietly, "running the float model")
        return {
            call: (parcel.unpack(), place)
            for some, parcel in zip(shares, parcels, strict=True)
            for place, call in enumerate(some)
        }

    def _on_text(self, text: Text, linked: Linked, files: OnDisk | None) -> list[Tally]:
        self.speaker, windows = (linked, files), tokens_of(text, self._runner.slow)
        floats = self._wait([self._start(FloatLogits(text.stored, tokens)) for tokens in windows])
        numbered, logits = list(enumerate(windows)), [each.unpack() for each in floats]
        halves = range(min(2, len(windows)))
        jobs = (Score(linked, numbered[n::2], n == halves[-1], logits[n::2], files) for n in halves)
        return self._wait(list(map(self._start, jobs)))
