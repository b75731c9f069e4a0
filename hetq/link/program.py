"""A partition's regions as one program, with all that a job needs to emit or run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hetq.backends.registry import Adapter
from hetq.compile.engine import Engine
from hetq.graph.model import QParams, Stage
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program
from hetq.ir.stored import StoredModel
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import Blob
from hetq.jobs.job import key_of
from hetq.link.splice import splice, step_name
from hetq.partition.answers import Lowered, Region
from hetq.partition.settle import Part


@dataclass(frozen=True)
class Linked:
    stored: StoredModel
    key: str
    """Of the regions, and of the samples that calibrated them."""
    program: Program = field(repr=False)
    extra: tuple[Blob, ...] = field(repr=False)
    adapters: Mapping[str, Adapter] = field(repr=False)
    """By the name of the step that calls a delegate."""

    def contents(self) -> Contents:
        return self.stored.with_added(self.extra)


def alone(engine: Engine, region: Region, lowered: Lowered) -> Linked:
    """One region as a program by itself."""
    adapters = dict.fromkeys(lowered.delegates, region.adapter)
    key = key_of(engine.samples, region)
    return Linked(engine.stored, key, lowered.edge, (lowered.contents.unpack(),), adapters)


def spliced(
    model: FloatModel, parts: Sequence[Part], ends: Mapping[str, QParams], stage: Stage
) -> Program:
    lowered = (part.answer.lowered for part in parts if part.answer.lowered)
    programs = ((one.edge if stage == "edge" else one.quantized, one.gives) for one in lowered)
    return splice(model, programs, ends)


def link(
    engine: Engine, parts: Sequence[Part], ends: Mapping[str, QParams], stage: Stage = "edge"
) -> Linked:
    adapters = {
        step_name(number, call): part.region.adapter
        for number, part in enumerate(parts)
        for call in part.lowered.delegates
    }
    key = key_of(engine.samples, parts, sorted(ends), stage)
    extra = tuple(part.lowered.contents.unpack() for part in parts)
    return Linked(engine.stored, key, spliced(engine.model, parts, ends, stage), extra, adapters)
