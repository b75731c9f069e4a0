"""The job that lowers a region. Only the worker that runs it imports ExecuTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module

from hetq.calibrate.samples import Samples
from hetq.calibrate.statistics import Stats
from hetq.ir.stored import StoredModel
from hetq.jobs.job import Job, WorkerLost, key_of
from hetq.partition.answers import Answer, Cause, Region, Rejection, Verdicts
from hetq.partition.probes import structure


@dataclass(frozen=True)
class Lower(Job):
    """Without `samples` it is a probe, which stops at the partitioner's verdicts."""

    cached = True
    stored: StoredModel
    region: Region
    samples: Samples | None
    stats: Mapping[str, Stats] = field(default_factory=dict, repr=False)
    uneven: bool = field(default=False, repr=False)
    """Whether the model's residual stream has a few values that are far larger than the rest."""
    background: bool = field(default=False, repr=False)
    repeated: bool = field(default=False, repr=False)
    """Whether other regions of the same structure are lowered with it."""
    shortcuts: bool = field(default=True, repr=False)
    """Off, the job takes upstream's plain path, against which the shortcuts are tested."""

    def __call__(self) -> Answer:
        return import_module("hetq.compile.lower").lower_region(self)

    @property
    def key(self) -> str:
        """A probe's verdicts hold for any weights."""
        if self.samples:
            return key_of(self)
        shape = structure(self.stored.model, self.region.units)
        return key_of(shape, self.region, self.stored.libraries)

    @property
    def timeout(self) -> float:
        calls = len(self.samples.order) if self.samples else 1
        return self.stored.timeout(self.region.units, calls) + self.region.adapter.kind.overhead

    def keeps(self, outcome: Answer) -> bool:
        return outcome.failure is None

    def if_lost(self, lost: WorkerLost, stage: str) -> Answer:
        cause: Cause = "hung" if lost.kind == "hung" else "crashed"
        reason = f"{self.region.adapter.kind.title} {lost.how}"
        return Answer(Verdicts(), failure=Rejection(cause, reason, lost.output or None))
