"""Weights that are tensor subclasses, as torchao's `quantize_` leaves them, made plain.

Tracing has already turned what a subclass does into ops on the tensors that it holds:

    qdata = access_subclass_inner_tensor(weight, "qdata")  ->  qdata, a weight named "weight.qdata"
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, TensorArgument
from torch.fx._lazy_graph_module import _LazyGraphModule

from hetq.errors import InputError
from hetq.upstream.pt2.pickled import DEEPEST
from hetq.upstream.pt2.trust import LIBRARIES
from hetq.upstream.torch_names import is_tensor_subclass


def with_plain_weights(program: ExportedProgram) -> ExportedProgram:
    """The program itself if it has no subclass, or else a copy that shares its tensors."""
    if not any(map(is_tensor_subclass, {**program.state_dict, **program.constants}.values())):
        return program
    graph = fx.Graph()
    nodes: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
        nodes[node].name = node.name  # which a copy changes if it is a built-in's, as `input` is
    plain = copy.copy(program)
    vars(plain).update(
        _graph_module=_LazyGraphModule(program.graph_module, graph),
        _state_dict=_taken_apart(program.state_dict),
        _constants=_taken_apart(program.constants),
    )
    read_parts_directly(plain)
    return plain


def _taken_apart(tensors: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for path, tensor in tensors.items():
        if is_tensor_subclass(tensor):
            names, _ = tensor.__tensor_flatten__()
            plain |= _taken_apart({f"{path}.{name}": getattr(tensor, name) for name in names})
        else:
            plain[path] = tensor
    return plain


def read_parts_directly(program: ExportedProgram) -> None:
    """Changes the graph of a program whose weights have the parts of each subclass in its place."""
    import_module(LIBRARIES["export"])
    access = torch.ops.export.access_subclass_inner_tensor.default
    graph, signature = program.graph, program.graph_signature
    tensors = {**program.constants, **program.state_dict}
    holders = {path.rsplit(".", depth)[0] for path in tensors for depth in range(DEEPEST + 1)}
    inputs = graph.find_nodes(op="placeholder")
    specs = dict(zip(inputs, signature.input_specs, strict=True))

    def take_apart(node: fx.Node) -> None:
        spec = specs[node]
        if spec.target in tensors or spec.target not in holders:
            return
        for user in list(node.users):
            if user.target is not access:
                raise InputError(
                    f"{user.name} computes with the tensor subclass {spec.target} itself, and hetq "
                    "reads only the plain tensors in one. Call run_decompositions({}) on the "
                    "exported program, and bring its result."
                )
            with graph.inserting_before(node):
                part = graph.placeholder(f"{node.name}_part")
            part.target, part.meta["val"] = part.name, user.meta["val"]
            path = f"{spec.target}.{user.args[1]}"
            specs[part] = replace(spec, arg=TensorArgument(part.name), target=path)
            user.replace_all_uses_with(part)
            graph.erase_node(user)
            take_apart(part)
        graph.erase_node(node)

    for node in inputs:
        take_apart(node)
    if graph.find_nodes(op="call_function", target=access):
        raise InputError("An input of the model is a tensor subclass. Export it on plain tensors.")
    ordered = [specs[node] for node in graph.find_nodes(op="placeholder")]
    vars(program)["_graph_signature"] = ExportGraphSignature(ordered, signature.output_specs)
    for spec in ordered:
        held: Tensor | None = program.state_dict.get(spec.target or "")
        if spec.kind.name == "PARAMETER" and type(held) is Tensor:
            program.state_dict[spec.target] = torch.nn.Parameter(held, requires_grad=False)
