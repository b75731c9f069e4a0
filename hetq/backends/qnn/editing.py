"""Small edits of an exported program that keep its values and its signature true."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram


def results(graph: fx.Graph) -> list[Any]:
    returned: Any = graph.output_node().args[0]
    return list(returned)


def delegate_calls(program: ExportedProgram) -> dict[fx.Node, ExportedProgram]:
    """Each with the ops that it was compiled from."""
    call, module = torch.ops.higher_order.executorch_call_delegate, program.graph_module
    return {
        node: getattr(module, str(node.all_input_nodes[0].target)).original_module
        for node in program.graph.find_nodes(op="call_function", target=call)
    }


def after(
    node: fx.Node, op: Any, args: Sequence[Any], dtype: torch.dtype, /, **named: Any
) -> fx.Node:
    """A new node, `op(node, *args)`, which has that type and no reader yet."""
    place = node.next
    while place.op == "placeholder":
        place = place.next
    with node.graph.inserting_before(place):
        new = node.graph.call_function(op, (node, *args), named)
    new.meta["val"] = node.meta["val"].to(dtype)
    if node.op == "call_function" and "nn_module_stack" in node.meta:
        new.meta["nn_module_stack"] = node.meta["nn_module_stack"]
    return new


def retyped(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    node.meta["val"] = node.meta["val"].to(dtype)
    node.meta.pop("tensor_meta", None)
    return node


def rename_outputs(program: ExportedProgram) -> None:
    """To be called once the graph has been changed."""
    returned = results(program.graph)
    for spec, node in zip(program.graph_signature.output_specs, returned, strict=True):
        if isinstance(node, fx.Node):
            spec.arg.name = node.name
    values = fx.map_arg(tuple(returned), lambda node: node.meta["val"])
    program.graph.output_node().meta["val"] = values
    program.graph_module.recompile()
