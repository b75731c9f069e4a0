"""Quantizing a region around the layers that its user has quantized already.

A quantizer is shown only the float steps, so none of its passes or patterns can touch the others.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import networkx as nx

from hetq.ir.program import Program, Ref
from hetq.trees import map_leaves

Quantized = tuple[Program, dict[str, str]]
"""A program with q/dq steps, and what was repaired, by op."""


def around(
    region: Program, fixed: Collection[str], quantize: Callable[[Program], Quantized]
) -> Quantized:
    """`fixed` names the steps that stay as they are."""
    if not fixed:
        return quantize(region)
    if not (floats := region.by_name.keys() - fixed):
        return region, {}
    quantized, repairs = quantize(rest := region.extract(floats))
    # A quantizer names its new steps without knowing those that it was not shown.
    taken = (region.values.keys() - rest.values.keys()) & quantized.by_name.keys()
    quantized = quantized.renamed(lambda name: f"{name}_added" if name in taken else name)
    given = dict(zip(rest.returned, quantized.outputs, strict=True))

    def moved(ref: Ref) -> Ref:
        return given.get(ref.name, ref)

    kept = (step.mapped(Ref, moved) for step in region.steps if step.name in fixed)
    steps = {step.name: step for step in (*quantized.steps, *kept)}
    reads = nx.DiGraph({name: [n for n in s.reads if n in steps] for name, s in steps.items()})
    positions = {step.origin: number for number, step in enumerate(region.steps)}
    order = nx.lexicographical_topological_sort(
        reads.reverse(), lambda name: positions.get(steps[name].origin, 0)
    )
    outputs = map_leaves(region.outputs, Ref, moved)
    return replace(region, steps=tuple(steps[name] for name in order), outputs=outputs), repairs
