"""From a program, or a module and its example inputs, to a `Model`."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from hetq.errors import InputError
from hetq.inputs.values import Model


def as_model(value: object, name: str) -> Model:
    program = value if isinstance(value, ExportedProgram) else _export(*value)
    example = None
    if program.example_inputs is not None:
        leaves = pytree.tree_leaves(program.example_inputs)
        example = tuple(x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves)
    return Model(name, program, example)


def _export(module: torch.nn.Module, inputs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    module = copy.deepcopy(module, {id(p): p for p in module.parameters()}).eval()
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise InputError(f"torch.export cannot export the model: {error}") from error
