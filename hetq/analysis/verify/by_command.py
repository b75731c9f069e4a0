"""A program's accuracy, and its ETDump, as the user's own command gives them."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from hetq.analysis.verify.tally import Evaluation, Tally, compared
from hetq.calibrate.roles import roles
from hetq.calibrate.samples import Samples
from hetq.compile.engine import Engine
from hetq.errors import InputError
from hetq.graph.model import QParams
from hetq.ir.interpret import Interpreter
from hetq.ir.stored import Calls, Sample, StoredModel
from hetq.jobs.job import Job, Work
from hetq.results.needs import Needs, Port
from hetq.run.command import Command
from hetq.run.loop import dequantized, quantized

_SCALARS = {"int": "<q", "double": "<d", "bool": "?"}


@dataclass(frozen=True)
class OnDevice:
    """One program on its way to the command."""

    command: Command
    engine: Engine
    pte: bytes
    needs: Needs
    work: Work

    def tally(self, data: Evaluation) -> Tally:
        """Raises `CommandFailed`. Each sample is a call of its own, so state starts anew."""
        calls, ports = self._calls(data.samples), self.needs.outputs
        first = len(ports) - len(self.engine.model.outputs)
        if scalar := next((port for port in ports if port.dtype in _SCALARS), None):
            raise InputError(f"A runner writes only tensors, and {scalar.name} is a plain number.")
        sizes = {
            position: None if port.dynamic else port.nbytes
            for position, port in enumerate(ports)
            if position >= first and port.shape is not None
        }
        given, digest = {}, xxhash.xxh3_128()
        with self.command.holding(self.pte, self._timeout, self.work.current) as visit:
            for done, call in enumerate(calls):
                self.work.report("running", done, len(calls))
                outputs = visit.outputs(self._inputs(data.samples[call]), sizes)
                given[call] = [outputs.get(position) for position in range(first, len(ports))]
                digest.update(b"".join(outputs.values()))
        self.work.report("running", len(calls), len(calls))
        labels, keep = data.labels_of(calls), bool(data.metric)
        job = _Compare(
            self.engine.stored, data.samples, ports[first:], labels, keep, digest.hexdigest(), given
        )
        return self.engine.jobs.run([job], self.work, "verifying")[0]

    def etdump(self, samples: Samples, most_bytes: int) -> bytes | None:
        """Of the first sample that the command can take. One that is too long is cut short."""
        inputs = self._inputs(samples[self._calls(samples)[0]])
        with self.command.holding(self.pte, self._timeout, self.work.current) as visit:
            if file := visit.etdump(inputs):
                with file.open("rb") as stream:
                    return stream.read(most_bytes)
        return None

    @property
    def _timeout(self) -> float:
        return self.engine.stored.timeout(calls=8)

    def _calls(self, samples: Samples) -> list[int]:
        """A file of raw bytes has no shape, so a runner takes every input at its largest."""
        largest = [port.shape for port in self.needs.inputs]
        calls = [
            call
            for call in range(samples.count)
            if [tuple(v.shape) if torch.is_tensor(v) else None for v in samples[call]] == largest
        ]
        if not calls:
            shapes = ", ".join(f"{p.name} {list(p.shape)}" for p in self.needs.inputs if p.shape)
            raise InputError(
                f"{self.command.name} can be given inputs only at their largest sizes, and no "
                f"sample has those: {shapes}. Add such samples to the data."
            )
        return calls

    def _inputs(self, sample: Sample) -> list[bytes]:
        return [_raw(port, value) for port, value in zip(self.needs.inputs, sample, strict=True)]


def _raw(port: Port, value: Any) -> bytes:
    if port.shape is not None:
        laid_out = quantized(value, port.qparams).permute(port.dim_order).contiguous()
        return laid_out.flatten().view(torch.uint8).numpy().tobytes()
    if port.dtype not in _SCALARS:
        raise InputError(f"The input {port.name} is no tensor or number, so no file can hold it.")
    return struct.pack(_SCALARS[port.dtype], value)


@dataclass(frozen=True)
class _Compare(Job):
    stored: StoredModel
    samples: Samples
    ports: Sequence[Port]
    labels: Mapping[int, Any]
    keep: bool
    digest: str
    given: Mapping[int, Sequence[bytes | None]] = field(repr=False)
    """The outputs of each call. None stands for a constant that is no tensor."""

    def __call__(self) -> Tally:
        model, contents, tallies = self.stored.model, self.stored.contents(), []
        jobs = roles(model)
        for call, raw in self.given.items():
            wanted = Calls(model, model.program, Interpreter(contents))(self.samples[call])
            got = list(map(_tensor, self.ports, raw, wanted))
            tallies.append(compared(call, jobs, wanted, got, self.labels.get(call), self.keep))
        return Tally.sum(tallies)


def _tensor(port: Port, raw: bytes | None, wanted: Any) -> Any:
    """In the float model's shape. With another number of values it stays flat, and so is wrong."""
    if raw is None:
        return wanted
    dtype: torch.dtype = getattr(torch, port.dtype)
    whole = bytearray(raw[: len(raw) - len(raw) % dtype.itemsize])
    flat = torch.frombuffer(whole, dtype=dtype) if whole else torch.empty(0, dtype=dtype)
    if flat.numel() == wanted.numel():
        order = port.dim_order
        stored = flat.view([wanted.shape[axis] for axis in order])
        flat = stored.permute([order.index(axis) for axis in range(len(order))])
    grid: QParams | None = port.qparams
    return dequantized(flat, grid)
