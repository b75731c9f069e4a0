"""The jobs that emit a linked program and run it beside the float model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hetq.analysis.verify.tally import Tally, compared
from hetq.backends.blame import described
from hetq.backends.contract.deploying import Deploying
from hetq.backends.registry import Adapter
from hetq.calibrate.roles import roles
from hetq.calibrate.samples import Samples
from hetq.graph.model import QParams
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter, Watcher
from hetq.ir.program import Step, Weight
from hetq.ir.stored import Calls, StoredModel
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import Blob, Parcel
from hetq.jobs.job import Job, WorkerLost
from hetq.jobs.worker import held, let_go
from hetq.link.manifest import Manifest, manifest
from hetq.link.program import Linked
from hetq.partition.answers import Handoff
from hetq.run.loop import OnDisk, Run, in_floats, on_runtime, region_inputs
from hetq.run.segments import Segmented
from hetq.trees import leaves

CHECKED_SAMPLES = 2
"""On how many samples each delegate is compared with its simulation."""


@dataclass(frozen=True)
class OnProgram(Job):
    """Whatever goes wrong with the program, the outcome is a `Tally` with the error."""

    cached = True
    linked: Linked

    @property
    def timeout(self) -> float:
        return 4 * self.linked.stored.timeout(calls=max(8, len(getattr(self, "calls", ())) // 4))

    def keeps(self, outcome: Any) -> bool:
        return not (isinstance(outcome, Tally) and outcome.failed)

    def if_lost(self, lost: WorkerLost, stage: str) -> Tally:
        error = f"The process {lost.how}. {lost.output}"
        return Tally(error=error, repeatable=lost.kind == "crashed")


def failed(error: Exception, call: int | None = None) -> Tally:
    machine = isinstance(error, (OSError, MemoryError))
    return Tally(error=described(error), failed_in=call, repeatable=not machine)


@dataclass(frozen=True)
class Emitted:
    pte: Parcel
    manifest: Manifest
    ptd: Parcel | None

    @property
    def files(self) -> OnDisk:
        return OnDisk(self.pte.unpack(), self.ptd.unpack() if self.ptd else None)


@dataclass(frozen=True)
class Emit(OnProgram):
    converter: Adapter | None = None
    """The backend whose own kernels run the q/dq steps outside the delegates."""
    external: bool = False

    def __call__(self) -> Emitted | Tally:
        from hetq.link.emit import executorch_program, weights_file
        from hetq.upstream.segments import with_shared_constants

        program, model = self.linked.program, self.linked.stored.model
        try:
            if self.converter and isinstance(backend := self.converter.create(), Deploying):
                program = replace(program, steps=tuple(map(backend.conversion, program.steps)))
            contents = self.linked.contents()
            made = executorch_program(program, contents, model, external=self.external)
            pte, ptd = with_shared_constants(made.buffer), weights_file(made)
            listed = manifest(made.executorch_program, model.each)
        except Exception as error:
            return failed(error)
        weights = Parcel.of([memoryview(ptd)]) if ptd else None
        return Emitted(Parcel.of([memoryview(pte)]), listed, weights)


@dataclass(frozen=True)
class RunAndCompare(OnProgram):
    """Compares the compiled program with the float model.

    Given a `pte`, it runs that. Otherwise it runs the program in segments.
    """

    samples: Samples
    calls: Sequence[int]
    labels: Mapping[int, Any]
    ends: Mapping[str, QParams]
    keep: bool
    """Whether to give the outputs themselves too."""
    checked: Collection[int] = ()
    """The calls in which each delegate that the runtime lacks is compared with its simulation."""
    portable_too: bool = True
    native_fp16: bool = False
    pte: OnDisk | None = None
    floats: Mapping[int, tuple[Blob, int]] = field(default_factory=dict, repr=False)
    """Where the float model's outputs are, for the calls whose outputs were kept."""
    background: bool = field(default=False, repr=False)

    def __call__(self) -> Tally:
        linked, samples = self.linked, self.samples
        key = linked.key, self.pte, self.portable_too, self.native_fp16
        model, contents, segmented, run = held(key, self._loaded)
        if model.remembers:
            let_go()  # as its next calls would not start from its first state
        segmented.forget()
        compiled = in_floats(model, run, self.ends)
        reference, jobs = Calls(model, model.program, Interpreter(contents)), roles(model)
        tallies = []
        for call in self.calls:
            segmented.checking = call in self.checked
            sample, kept = samples[samples.order[call]], self.floats.get(call)
            wanted = kept[0][kept[1]] if kept else reference(sample)
            try:
                got = compiled(sample)
            except Exception as error:
                let_go()
                return failed(error, call)
            own = call < samples.count
            one = compared(call, jobs, wanted, got, self.labels.get(call), self.keep and own)
            tallies.append(one if own else Tally(one.calls))
        return Tally.sum([*tallies, Tally(miscompiled=segmented.miscompiled())])

    def _loaded(self) -> tuple[FloatModel, Contents, Segmented, Run]:
        linked, model, contents = self.linked, self.linked.stored.model, self.linked.contents()
        how = self.portable_too, self.native_fp16
        segmented = Segmented(contents, linked.adapters, *how, trusts_runtime=True)
        run = on_runtime(model, self.pte) if self.pte else Calls(model, linked.program, segmented)
        return model, contents, segmented, run


@dataclass(frozen=True)
class Trial(OnProgram):
    """Runs one region by itself on the float model's values, to see whether it shows a fault."""

    samples: Samples
    calls: Sequence[int]
    handoff: Handoff = field(default_factory=Handoff)
    portable_too: bool = True

    def __call__(self) -> Tally:
        linked = self.linked
        segmented = Segmented(linked.contents(), linked.adapters, self.portable_too)
        given = linked.stored, self.samples, linked.program, self.handoff, self.calls
        for inputs in region_inputs(*given):
            try:
                segmented.run(linked.program, inputs)
            except Exception as error:
                return failed(error)
        return Tally(miscompiled=segmented.miscompiled())


@dataclass(frozen=True)
class FirstNaN(Job):
    """Gives the float model's first op to make a NaN in a call, and any weight to blame."""

    stored: StoredModel
    samples: Samples
    call: int

    def __call__(self) -> tuple[str, str | None] | None:
        model, contents, found = self.stored.model, self.stored.contents(), list[Step]()

        def watch(step: Step, value: Any) -> None:
            if not found and any(torch.is_tensor(v) and v.isnan().any() for v in leaves(value)):
                found.append(step)

        floats = Calls(model, model.program, Watcher(contents, watch))
        for position in self.samples.order[0 if model.remembers else self.call : self.call + 1]:
            floats(self.samples[position])
        if not found:
            return None
        weights = (w.name for w in found[0].find(Weight) if not contents[w.key].isfinite().all())
        return model.units[found[0].name], next(weights, None)
