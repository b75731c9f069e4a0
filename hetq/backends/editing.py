"""Adding to an FX graph nodes that count as a part of one of the user's ops."""

from typing import Any

import torch
from torch import fx


def insert_op(user: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node before `user`, which counts as a part of it."""
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, args, kwargs)
    values = fx.node.map_arg(args, lambda source: source.meta["val"])
    node.meta = {"val": op(*values, **kwargs), "nn_module_stack": user.meta.get("nn_module_stack")}
    return node


def insert_constant(
    model: fx.GraphModule, user: fx.Node, role: str, tensor: torch.Tensor
) -> fx.Node:
    model.register_buffer(name := f"_{user.name}_{role}", tensor)
    with model.graph.inserting_before(user):
        node = model.graph.get_attr(name)
    node.meta["val"] = user.meta["val"].fake_mode.from_tensor(tensor, static_shapes=True)
    return node
