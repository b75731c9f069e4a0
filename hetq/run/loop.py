"""Calling a compiled program as its user would: floats in, floats out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hetq.calibrate.replay import replayed
from hetq.calibrate.samples import Samples
from hetq.compile.ports import integer_name
from hetq.graph.model import QParams
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Spec
from hetq.ir.stored import StoredModel
from hetq.jobs.blobs import Blob
from hetq.partition.answers import Handoff

Run = Callable[[Any], Sequence[Any]]


class OnDisk(NamedTuple):
    """An emitted program as files, which workers map and so need not be sent."""

    pte: Blob
    ptd: Blob | None

    def read(self) -> tuple[bytes, bytes | None]:
        return self.pte.read_bytes(0), self.ptd.read_bytes(0) if self.ptd else None


def on_runtime(model: FloatModel, files: OnDisk) -> Run:
    """The linked program as a function from a sample to the outputs that the user sees."""
    from hetq.upstream.runtime import load, load_language_kernels

    if model.fused:
        load_language_kernels()
    program = load(files.pte.path, list(model.each), files.ptd.path if files.ptd else None)

    def run(sample: Any) -> Sequence[Any]:
        method, inputs = model.called(sample)
        own = model.each[method]
        outputs = program(list(map(_laid_out, own.inputs.values(), inputs)), method)
        # Inputs that the model writes to come back first.
        return model.among_all(method, outputs[len(outputs) - len(own.outputs) :])

    return run


def in_floats(model: FloatModel, run: Run, ends: Mapping[str, QParams]) -> Run:
    """Converts at those of the program's ends that are integers."""
    gives = [ends.get(getattr(output, "name", "")) for output in model.outputs]

    def converted(sample: Any) -> Sequence[Any]:
        method, inputs = model.called(sample)
        given = map(quantized, inputs, map(ends.get, model.each[method].inputs))
        return list(map(dequantized, run([*sample[: len(sample) - len(inputs)], *given]), gives))

    return converted


def region_inputs(
    stored: StoredModel,
    samples: Samples,
    region: Program,
    handoff: Handoff,
    calls: Sequence[int] | None = None,
) -> Iterator[list[Any]]:
    """What the float model gives a lowered region in each call, as integers if it takes those."""
    names = [name.removesuffix(integer_name("")) for name in region.inputs]
    grids = list(map(dict(handoff.takes).get, names))
    for values in replayed(stored, samples, names, calls):
        yield list(map(quantized, values, grids))


def quantized(value: Any, grid: QParams | None) -> Any:
    if grid is None:
        return value
    integers = (value / grid.scales[0]).round() + grid.zero_points[0]
    return integers.clamp(grid.qmin, grid.qmax).to(getattr(torch, grid.dtype))


def dequantized(value: Any, grid: QParams | None) -> Any:
    return (
        value
        if grid is None or value is None
        else (value.float() - grid.zero_points[0]) * grid.scales[0]
    )


def laid_out(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """With exactly the strides that the runtime expects."""
    return list(map(_laid_out, program.inputs.values(), inputs))


def _laid_out(spec: Any, value: Any) -> Any:
    if not isinstance(spec, Spec):
        return value
    layout = torch.channels_last if spec.channels_last else torch.contiguous_format
    return value.clone(memory_format=layout)
