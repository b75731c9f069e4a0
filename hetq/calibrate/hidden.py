"""Grids with room for a mask, even if the calibration data masks nothing."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from hetq.calibrate.guards.masks import ATTENTION, MASKING, PASSING, Masks
from hetq.calibrate.observers import can_pin, pin_range, varying_nodes
from hetq.ir import ops
from hetq.ir.ops import HIDDEN
from hetq.ir.origin import origins
from hetq.ir.program import Program


def make_room(
    prepared: fx.GraphModule, region: Program, masks: Masks, wide: Collection[str]
) -> None:
    """Without it, `scores + mask` would be clipped to the lowest score, and so hide little."""
    if not (masks.hiding or wide):
        return
    graph = prepared.graph
    marked, varying = origins(graph), varying_nodes(graph)
    inputs = dict(zip(graph.find_nodes(op="placeholder"), region.inputs, strict=True))
    masking = {region.by_name[name].origin for name in handling(region, masks, wide)}
    flagging = {step.origin for step in region.steps if step.name in masks.flags}
    holding = {node for node, name in inputs.items() if name in masks.hiding}
    flags = {node for node, name in inputs.items() if name in masks.flags}
    for node in graph.nodes:
        reads_one = not holding.isdisjoint(node.all_input_nodes)
        if node.op == "call_function":
            passes = ops.family_of(node.target) in PASSING | {"mul"}
            if reads_one and passes and marked[node] in masking:
                holding.add(node)
            if marked[node] in flagging:
                flags.add(node)
        elif node.op == "call_module" and can_pin(seen := prepared.get_submodule(node.target)):
            source = node.all_input_nodes[0]
            constant = source not in varying or "full" in str(source.target)
            read = any(marked.get(user) in masking for user in node.users)
            if reads_one or (constant and read and _saw_a_mask(seen)):
                holding.add(node)
                _cover(seen, HIDDEN, 0)
            elif source in flags:
                flags.add(node)
                _cover(seen, -1, 1)


def handling(region: Program, masks: Masks, wide: Collection[str]) -> set[str]:
    """Those of the 16-bit steps that may apply a mask."""
    steps = (step for step in region.steps if step.name in wide)
    return {step.name for step in steps if step.name in masks.hiding or step.base == ATTENTION}


def _saw_a_mask(observer: Any) -> bool:
    return bool(observer.min_val <= MASKING)


def _cover(observer: Any, low: float, high: float) -> None:
    ends = observer.min_val.clamp(max=low), observer.max_val.clamp(min=high)
    pin_range(observer, torch.stack(ends))
