"""What is derived once from a model, whatever the data and the plan."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import psutil

from hetq.calibrate.guards import Guards, float_ops
from hetq.calibrate.samples import Samples, write_samples
from hetq.files import scratch_space
from hetq.inputs import Sample
from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel, SourceModel
from hetq.ir.program import Weight
from hetq.ir.stored import StoredModel
from hetq.partition.probes import Probes


@scratch_space()
def _scratch_folder() -> Path:
    """A killed process cannot remove its own, so the next one does."""
    for folder in Path(tempfile.gettempdir()).glob("hetq-scratch-*-*"):
        owner = folder.name.split("-")[2]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"hetq-scratch-{os.getpid()}-"))


class LowerableModel:
    def __init__(self, source: SourceModel) -> None:
        self._folder = _scratch_folder()
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self.model: FloatModel = source.functional()
        self.contents = source.contents

    @cached_property
    def snapshot(self) -> StoredModel:
        return StoredModel.write(self._new_file(), self.model, self.contents)

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.model)

    @cached_property
    def static_guards(self) -> Guards:
        return float_ops(self.model, self.contents, {})

    def samples(self, given: Sequence[Sample]) -> Samples:
        return write_samples(self._new_file(), given, self.model, self.contents)

    def _new_file(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.bin"

    def timeout(self, units: Sequence[str], samples: int = 1) -> float:
        """Seconds after which a job on these units counts as hung: some 20 times what it needs."""
        if fixed := os.environ.get("HETQ_TIMEOUT"):
            return float(fixed)
        steps = [step for unit in units for step in self.model.steps[unit]]
        weights = sum(self.model.program.nbytes(w.spec) for s in steps for w in s.find(Weight))
        return 60 + 2 * len(steps) + weights / 2e5 + samples * self._macs / 2e8

    @cached_property
    def _macs(self) -> int:
        return sum(macs(self.model.program, step) for step in self.model.program.steps)
