"""The float model's outputs. Every plan is judged by them, so they are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

from hetq.calibrate.samples import Samples
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Ref
from hetq.ir.stored import Calls, StoredModel
from hetq.jobs.blobs import Parcel
from hetq.jobs.job import Job

CHUNK = 8
"""Samples in one job. It is fixed, so that statistics do not depend on the number of workers."""
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class FloatOutputs(Job):
    """Those of each of these samples, which are run in this order."""

    cached = True
    stored: StoredModel
    samples: Samples
    positions: tuple[int, ...]

    def __call__(self) -> Parcel:
        model = self.stored.model
        calls = Calls(model, model.program, Interpreter(self.stored.contents()))
        return Parcel.of(calls(self.samples[position]) for position in self.positions)


def worth_keeping(model: FloatModel, samples: Samples) -> bool:
    values = [model.program.values[out.name] for out in model.outputs if isinstance(out, Ref)]
    return not model.language and model.program.nbytes(values) * len(samples.order) <= _MOST_BYTES


def chunks(model: FloatModel, calls: Sequence[int], size: int = CHUNK) -> list[tuple[int, ...]]:
    """State passes from call to call, so such a model cannot be run in shares."""
    size = len(calls) if model.remembers else size
    return [tuple(calls[start : start + size]) for start in range(0, len(calls), size or 1)]
