"""Lowering a repeated layer once. This runs in a worker.

Two quantized regions may differ only in their names and their weights' values. A backend that
keeps its weights apart from its code can then put the second's weights into the first's code.
The result is what lowering would have given, and it is checked in the same way.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cachetools
import xxhash

from hetq.backends import Backend, DelegateCode
from hetq.ir.capture import with_qparams
from hetq.ir.program import DELEGATE, Compiled, Program, Ref, Step, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import raw
from hetq.jobs.job import key_of
from hetq.partition.answers import Region, Rejection, Verdicts
from hetq.trees import map_leaves


@dataclass(frozen=True)
class Shape:
    """A quantized region, taken apart into what its repeats share and what is its own."""

    key: str
    names: Sequence[str]
    """Of its units, its steps' origins and its inputs."""
    weights: Sequence[Weight]

    @staticmethod
    def of(region: Region, quantized: Program, repairs: Mapping[str, str]) -> "Shape | None":
        if any(any(step.find(Program)) for step in quantized.steps):
            return None
        origins = (step.origin or "" for step in quantized.steps)
        names = {
            n: i for i, n in enumerate(dict.fromkeys([*region.units, *origins, *quantized.inputs]))
        }
        values = {name: number for number, name in enumerate(quantized.values)}
        weights: list[Weight] = []

        def anonymous(leaf: Ref | Weight) -> object:
            if isinstance(leaf, Ref):
                return values[leaf.name]
            weights.append(leaf)
            return leaf.spec, leaf.parameter

        steps = [(s.op, names[s.origin or ""], s.args, s.kwargs, s.custom) for s in quantized.steps]
        key = key_of(
            replace(region.renamed(lambda unit: str(names[unit])), handoff=type(region.handoff)()),
            [repairs.get(unit) for unit in region.units],
            map_leaves((steps, quantized.outputs), (Ref, Weight), anonymous),
            [(names[name], value) for name, value in quantized.inputs.items()],
            quantized.symbols,
        )
        return Shape(key, list(names), weights)


@dataclass(frozen=True)
class _Template:
    shape: Shape
    verdicts: Verdicts
    edge: Program
    stamps: Mapping[str, Callable[[Mapping[str, Any]], DelegateCode | None]]
    """By the key of each delegate's code."""
    fixed: Mapping[str, str]
    """The digest of each weight that a repeat must share, as it is a part of the code."""
    scalars: Mapping[str, Any]
    """The constants that lowering added."""


_templates = cachetools.LRUCache[str, _Template](32)


def remember(
    shape: Shape, verdicts: Verdicts, edge: Program, contents: Contents, backend: Backend
) -> None:
    own = {weight.key for weight in shape.weights}
    added = {weight.key for weight in _weights(edge)} - own
    if any(contents[key].numel() > 1 for key in added):
        return  # a pass has made it from a weight
    stamps, fixed = {}, {key for key in own if added and contents[key].numel() == 1}
    for compiled in (step.args[0] for step in edge.steps if step.op == DELEGATE):
        weights = {w.key: contents[w.key] for w in _weights(compiled.body) if w.key in own}
        if not (stencil := backend.stencil(contents[compiled.key], weights)):
            return
        stamps[compiled.key] = stencil.stamp
        fixed |= weights.keys() - stencil.weights
    fixed |= own - {weight.key for weight in _weights(edge)}
    digests = {key: _digest(contents[key]) for key in fixed}
    scalars = {key: contents[key] for key in added}
    _templates[shape.key] = _Template(shape, verdicts, edge, stamps, digests, scalars)


def stamped(shape: Shape, contents: Contents, key: str) -> tuple[Verdicts, Program] | None:
    """The region's verdicts and Edge program, if one like it was lowered. `key` is its job's."""
    if not (template := _templates.get(shape.key)):
        return None
    pairs = list(zip(template.shape.weights, shape.weights, strict=True))
    weights = {old.key: new for old, new in pairs}
    tensors = {old: contents[new.key] for old, new in weights.items()}
    if any(weights[old.key].key != new.key for old, new in pairs) or any(
        _digest(tensors[old]) != digest for old, digest in template.fixed.items()
    ):
        return None
    codes = {old: stamp(tensors) for old, stamp in template.stamps.items()}
    if not all(codes.values()):
        return None
    contents.added |= template.scalars
    names = dict(zip(template.shape.names, shape.names, strict=True))
    renamed = {old.name: new.name for old, new in pairs}

    def argument(old: Weight | Compiled) -> Weight | Compiled:
        if isinstance(old, Weight):
            new = weights.get(old.key, old)
            return replace(old, key=new.key, name=renamed.get(old.name, old.name))
        contents.added[name := f"{key}/{len(contents.added)}"] = codes[old.key]
        return replace(old, key=name, body=program(old.body))

    def program(old: Program) -> Program:
        return replace(old, steps=tuple(map(step, old.steps)))

    def step(old: Step) -> Step:
        new = old.mapped((Weight, Compiled), argument)
        new = replace(new, origin=old.origin and names[old.origin])
        return with_qparams(new, contents) if any(new.find(Weight)) else new

    def verdicts(old: Mapping[str, Rejection]) -> dict[str, Rejection]:
        return {names[unit]: why for unit, why in old.items()}

    old = template.verdicts
    needless = tuple(names[unit] for unit in old.needlessly_quantized)
    edge = program(template.edge).with_inputs([names[name] for name in template.edge.inputs])
    return Verdicts(verdicts(old.rejected), verdicts(old.partly), needless), edge


def _weights(program: Program) -> list[Weight]:
    bodies = (step.args[0].body for step in program.steps if step.op == DELEGATE)
    steps = (step for each in (program, *bodies) for step in each.steps)
    return [weight for step in steps for weight in step.find(Weight)]


def _digest(tensor: Any) -> str:
    return xxhash.xxh3_128_hexdigest(raw(tensor))
