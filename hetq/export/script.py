"""The quantized regions as data, and a script that lowers and links them without hetq."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hetq.compile.job import Lower
from hetq.compile.ports import integer_name, is_exposed, output_names
from hetq.export import regions
from hetq.export.adapters import Spelling, copies, spelling
from hetq.export.built import Built
from hetq.export.text import templates, versions, zipped
from hetq.graph.model import QParams
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Ref, Step
from hetq.ir.stored import StoredModel
from hetq.jobs.job import Job
from hetq.link.splice import ON_MASKS, splice
from hetq.partition.answers import Handoff
from hetq.partition.settle import Part
from hetq.trees import map_leaves


@dataclass(frozen=True)
class _Saved:
    pt2: bytes
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    target: Spelling


@dataclass(frozen=True)
class _SaveRegion(Job):
    lower: Lower

    def __call__(self) -> _Saved:
        region, stored = self.lower.region, self.lower.stored
        contents = stored.contents()
        program = regions.with_sizes(regions.quantized(self.lower, contents))
        gives = output_names(stored.model.region(region.units).returned, region.handoff)
        file = regions.pt2(program, contents)
        return _Saved(file, tuple(program.inputs), gives, spelling(region.adapter))


@dataclass(frozen=True)
class _SaveSignature(Job):
    """The model's inputs, and an empty tensor for each output that a region gives."""

    stored: StoredModel
    ends: Mapping[str, QParams]

    def __call__(self) -> bytes:
        from hetq.upstream.private_names import load_trees

        model = self.stored.model
        bare, names = splice(model, (), self.ends), _outputs(model, self.ends)
        empty = {
            position: Step(f"output_{position}", "aten.empty.memory_format", ([0],), {}, None)
            for position, name in enumerate(names)
            if name
        }
        outputs = (Ref(empty[n].name) if n in empty else out for n, out in enumerate(bare.outputs))
        program = replace(bare, steps=tuple(empty.values()), outputs=tuple(outputs))
        trees = model.trees and load_trees(model.trees)
        return regions.pt2(program, self.stored.contents(), model.state, model.writes, trees)


def script(built: Built, stem: str) -> dict[str, bytes]:
    engine, parts, ends = built.engine, built.linked.partition.parts, built.linked.ends
    trims = list(map(_left_to_linker, parts, built.confirmed.partition.parts))
    jobs: list[Job] = [_SaveSignature(engine.stored, dict(ends))]
    for part, trim in zip(parts, trims, strict=True):
        region = part.region if trim == Handoff() else replace(part.region, handoff=Handoff())
        jobs.append(_SaveRegion(engine.job(region)))
    signature, *saved = engine.jobs.run(jobs, built.work, "linking")

    layout = _layout(engine.model, ends, parts) | {
        "regions": list(map(_wiring, parts, saved, trims))
    }
    data = {"regions.json": json.dumps(layout, indent=1).encode(), "signature.pt2": signature}
    data |= {f"{number}.pt2": one.pt2 for number, one in enumerate(saved)}
    pairs = list(zip(parts, saved, strict=True))
    if copied := [part.region.adapter for part, one in pairs if one.target.needs_adapter]:
        data |= copies(list(dict.fromkeys(copied)))
    text = templates.get_template("build.py.jinja").render(
        versions=versions(),
        archive=(archive := f"{stem}.regions.zip"),
        targets={part.target: one.target for part, one in pairs},
        copied=bool(copied),
        on_masks=sorted(ON_MASKS),
        libraries=engine.stored.libraries,
    )
    return {f"{stem}.py": text.encode(), archive: zipped(data)}


def _left_to_linker(linked: Part, confirmed: Part) -> Handoff:
    """As in a build, q/dq ops outside the delegates are removed only after lowering."""
    handoff = linked.region.handoff
    return handoff if is_exposed(confirmed.lowered, handoff) else Handoff()


def _wiring(part: Part, saved: _Saved, trim: Handoff) -> dict[str, Any]:
    return {
        "target": part.target,
        "ops": part.region.units,
        "takes": saved.takes,
        "gives": saved.gives,
        "skip_quantize": [tensor for tensor, _ in trim.takes],
        "skip_dequantize": trim.gives,
    }


def _layout(
    model: FloatModel, ends: Mapping[str, QParams], parts: Sequence[Part]
) -> dict[str, Any]:
    inputs = {integer_name(n) if n in ends else n: v for n, v in model.program.inputs.items()}
    values = inputs | {name: value for part in parts for name, value in _given(part)}
    return {
        "inputs": list(inputs),
        "state": list(model.state),
        "outputs": _outputs(model, ends),
        "channels_last": [n for n, v in values.items() if getattr(v, "channels_last", False)],
    }


def _given(part: Part) -> Iterator[tuple[str, Any]]:
    edge: Program = part.lowered.edge
    values = map_leaves(edge.outputs, Ref, lambda ref: edge.values[ref.name])
    return zip(part.lowered.gives, values, strict=True)


def _outputs(model: FloatModel, ends: Mapping[str, QParams]) -> list[str | None]:
    """The tensor that a region gives for each output. None for an input or a constant."""
    program, names = model.program, list[str | None]()
    for position, output in enumerate(program.outputs):
        if not isinstance(output, Ref) or output.name in program.inputs:
            names.append(None)
        elif output.name in ends and position >= len(model.writes):
            names.append(integer_name(output.name))
        else:
            names.append(output.name)
    return names
