"""The jobs that lower a region, as values. Only the worker that runs one imports ExecuTorch."""

from collections.abc import Mapping
from dataclasses import dataclass

from hetq.calibrate.samples import Samples
from hetq.calibrate.statistics import Stats
from hetq.ir.stored import StoredModel
from hetq.partition.answers import Answer, Region


@dataclass(frozen=True)
class Lower:
    """Without `calibration` it is a probe, which stops at the partitioner's verdicts."""

    key: str
    snapshot: StoredModel
    region: Region
    calibration: tuple[Samples, Mapping[str, Stats]] | None
    timeout: float
    background: bool = False
    shortcuts: bool = True
    """Off, the job takes upstream's plain path, against which the shortcuts are tested."""

    def __call__(self) -> Answer:
        from hetq.compile.lower import lower_region

        return lower_region(self)
