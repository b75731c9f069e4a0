"""Builds a partition that is already decided, in this process. An exported script runs this."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.export import ExportedProgram

from hetq.backends.contract import Backend
from hetq.graph.model import QParams
from hetq.lowering.calibration import Calibrate, Stats, combine
from hetq.lowering.compile import lower_region
from hetq.lowering.jobs import Lower
from hetq.lowering.link import emit
from hetq.lowering.linking import trimmed
from hetq.lowering.model import SourceModel
from hetq.lowering.ports import integer_name, same_grid
from hetq.lowering.snapshot import Snapshot, Stash
from hetq.lowering.splice import splice
from hetq.lowering.values import Handoff, Lowered, Region


@dataclass
class Target:
    """A backend's adapter, with its options and scheme."""

    kind: type[Backend]
    scheme: str
    options: dict[str, Any]

    def create(self) -> Backend:
        return self.kind(self.kind.Options(**self.options), self.scheme)


def rebuild(
    program: ExportedProgram,
    samples: Sequence[Any],
    regions: Sequence[tuple[Region, bool]],
    ends: dict[str, QParams],
) -> bytes:
    """With each region comes whether its hand-off is compiled into its delegates."""
    source = SourceModel(program)
    model = source.functional()
    with TemporaryDirectory() as folder:
        snapshot = Snapshot.write(Path(folder, "model.bin"), model, source.contents)
        stash = Stash.write(Path(folder, "samples.bin"), samples)
        parts = (job() for job in Calibrate.jobs(snapshot, model, stash))
        stats = reduce(combine, parts, dict[str, Stats]())
        lowered = []
        for number, (region, inside) in enumerate(regions):
            asked = region if inside else replace(region, handoff=Handoff())
            answer = lower_region(Lower(str(number), snapshot, asked, (stash, stats), 0))
            if answer.lowered is None:
                why = answer.failure or answer.verdicts
                raise RuntimeError(f"The region from {region.units[0]} does not lower: {why}")
            lowered.append(answer.lowered if inside else trimmed(answer.lowered, region.handoff))
        taken = {name: grid for region, _ in regions for name, grid in region.handoff.takes}
        _check_grids(lowered, taken | ends)
        added = {key: value for one in lowered for key, value in pickle.loads(one.contents).items()}
        edge = splice(model, ((one.edge, one.gives) for one in lowered), ends)
        return emit(edge, snapshot.contents(added), model.state, model.writes, model.trees)


def _check_grids(lowered: Sequence[Lowered], expected: dict[str, QParams]) -> None:
    """A reader of integers has its producer's qparams written in, so these must not have moved."""
    made = {
        name: step.qparams
        for one in lowered
        for name, output in zip(one.gives, one.quantized.outputs, strict=True)
        if (step := one.quantized.by_name.get(getattr(output, "name", "")))
    }
    for tensor, grid in expected.items():
        if (found := made.get(integer_name(tensor))) and not same_grid(found, grid):
            raise RuntimeError(
                f"{tensor} now calibrates to {found}, but its readers expect {grid}. "
                "The weights, the samples or a quantizer have changed: export the script again."
            )
