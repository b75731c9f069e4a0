"""From a program, or a module and its example inputs, to a `Model`."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from hetq.errors import InputError
from hetq.inputs.functions import describe
from hetq.inputs.limits import check_ops
from hetq.inputs.signature import Signature
from hetq.inputs.values import Model
from hetq.ir import ops
from hetq.ir.float_model import FORWARD
from hetq.ir.stored import Sample
from hetq.upstream.pt2.subclasses import with_plain_weights
from hetq.upstream.torch_names import pytree


def as_model(value: object, name: str, origin: str = "The model", copies: Any = None) -> Model:
    """`origin` says where the value came from, for messages. `copies` is `deepcopy`'s memo."""
    match value:
        case Mapping() if copies is None and any(map(_is_method, value.values())):
            return _with_methods(value, name)
        case ExportedProgram():
            inputs = value.example_inputs
            return from_program(value, name, lambda: inputs and pytree.tree_leaves(inputs))
        case [nn.Module() as module, inputs, *shapes] if len(shapes) <= 1:
            model = as_model(
                _export(module, name, {} if copies is None else copies, inputs, *shapes), name
            )
            if any(part.training for part in module.modules()):
                note = "The module was in training mode, so a copy was exported in eval mode."
                return replace(model, notes=(note, *model.notes))
            return model
    kind = type(value).__name__
    if isinstance(value, nn.Module):
        kind = "a module without example inputs"
    elif isinstance(value, tuple | list):
        kind = f"({', '.join(type(part).__name__ for part in value[:4])})"
    raise InputError(
        f"{origin} is {kind}. hetq needs an ExportedProgram, (module, example_inputs) or "
        "(module, example_inputs, dynamic_shapes), or a dict of those by the method's name."
    )


def _is_method(value: object) -> bool:
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, ExportedProgram | nn.Module)


def _with_methods(given: Mapping[Any, Any], name: str) -> Model:
    """The modules are copied together, so that what they share stays shared."""
    methods, constants, copies = {}, {}, dict[int, Any]()
    for method, value in given.items():
        if not (isinstance(method, str) and method.isascii() and method.isidentifier()):
            raise InputError(f"{method!r} cannot name a method. Use letters, digits and _.")
        if _is_method(value):
            methods[method] = as_model(value, f"{name}.{method}", f"The method {method}", copies)
        elif all(
            isinstance(leaf, int | float | str | Tensor) for leaf in pytree.tree_leaves(value)
        ):
            constants[method] = value
        else:
            raise InputError(
                f"The method {method} is {type(value).__name__}. A constant method returns "
                "numbers, text or tensors, and any other is (module, example_inputs)."
            )
    notes = tuple(dict.fromkeys(note for each in methods.values() for note in each.notes))
    first = replace(next(iter(methods.values())), name=name, notes=notes, constants=constants)
    if list(methods) == [FORWARD]:
        return first
    calls = [
        (method, *each.example) for method, each in methods.items() if each.example is not None
    ]
    example = calls[0] if len(calls) == len(methods) else None
    return replace(first, example=example, more_examples=tuple(calls[1:]), methods=methods)


def from_program(program: ExportedProgram, name: str, example: Callable[[], Any]) -> Model:
    """`example` gives the flat example inputs or None. A model opens even if they are unusable."""
    program = with_plain_weights(program)
    calls = list(_calls(program))
    check_ops(len(calls), name)
    if node := next(filter(_trains, calls), None):
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
        raise InputError(
            f"{name} was exported in training mode: {node.name}{path and f' in {path}'} would "
            "drop values or use the statistics of each batch. Call module.eval() and export it "
            "again."
        )
    signature, notes, sample = Signature(program), list(_precision_notes(program)), None
    try:
        sample = _own_sample(example(), signature)
    except InputError as error:
        notes.append(f"The example inputs are not used: {error}")
    return Model(name, program, sample, notes=tuple(notes))


def _precision_notes(program: ExportedProgram) -> Iterator[str]:
    dtypes = {tensor.dtype for tensor in program.state_dict.values()}
    for dtype in sorted(map(str, dtypes & {torch.float16, torch.bfloat16})):
        yield (
            f"The model has {dtype.removeprefix('torch.')} weights, and the backends' quantizers "
            "need float32. To quantize it, call module.float() and export it again."
        )


def _own_sample(leaves: list[Any] | None, signature: Signature) -> Sample | None:
    if leaves is None:
        return None
    values = signature.convert(signature.flatten(leaves))
    if problem := signature.misfit(values):
        raise InputError(problem)
    return tuple(x.clone() if isinstance(x, Tensor) else x for x in values)


def _export(
    module: nn.Module, name: str, copies: dict[int, Any], inputs: Any, shapes: Any = None
) -> ExportedProgram:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"{name} is a TorchScript module. Bring the module that it was made from.")
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    try:
        # An input that is passed twice would be traced as one, and the other ignored.
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
        with warnings.catch_warnings():
            # torch's own recurrent layers set this off, and their user can do nothing about it.
            warnings.filterwarnings("ignore", r"The tensor attributes .*\._flat_weights")
            return torch.export.export(
                _eval_copy(module, copies), args, kwargs, dynamic_shapes=shapes
            )
    except Exception as error:
        raise InputError(
            f"Cannot export {name}: {describe(error)}\n"
            "Make torch.export.export(module, example_inputs) work; torch.export.draft_export "
            "lists all that stands in its way."
        ) from error


def _eval_copy(module: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """Tracing runs `forward`, which may change the module, so it gets a copy."""
    # `deepcopy` refuses computed tensors, such as those that weight norm leaves on a module.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    copies |= computed | copies
    copied = copy.deepcopy(module, copies)
    # The module of an exported program has no modes, and says so.
    with suppress(NotImplementedError):
        copied.eval()
    return copied


def _calls(program: ExportedProgram) -> Iterator[Node]:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def _trains(node: Node) -> bool:
    names = ops.parameters_of(node.target)
    if {"train", "training", "dropout_p"}.isdisjoint(names):
        return False
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    if "dropout_p" in names:
        return bool(given.get("dropout_p"))
    # Without running statistics, or with nothing dropped, both modes compute the same.
    effect = next((given[key] for key in ("running_mean", "p", "dropout") if key in given), None)
    return bool(effect and any(given.get(key) for key in ("train", "training")))
