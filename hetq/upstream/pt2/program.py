"""An `ExportedProgram` from the JSON and the tensors of a `.pt2`.

`torch.export.load` runs code from the file, and spends seconds on dataclasses, fake dispatch,
generated source and verification. This reader builds the same program from data alone. It leaves
out the file's guard strings, which are Python source, and the `from_node` and `source_fn_stack`
histories.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._export.verifier import load_verifier
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.export.graph_signature import InputKind, OutputKind

from hetq.upstream.pt2.graph import literal, read_graph
from hetq.upstream.pt2.lookup import read_tree
from hetq.upstream.pt2.subclasses import read_parts_directly
from hetq.upstream.pt2.trust import NeedsCode, attribute_path, identifier, inert
from hetq.upstream.pt2.values import DTYPES, Values
from hetq.upstream.pt2.walk import STATE, Json, value_name, written_path

_ROLES = {
    "parameter": InputKind.PARAMETER,
    "buffer": InputKind.BUFFER,
    "tensor_constant": InputKind.CONSTANT_TENSOR,
}
_NAMED_ARGUMENTS: dict[str, Any] = {
    "as_tensor": specs.TensorArgument,
    "as_sym_int": specs.SymIntArgument,
    "as_sym_float": specs.SymFloatArgument,
    "as_sym_bool": specs.SymBoolArgument,
}


def read_tensor(entry: Json, record: memoryview, storages: dict[Any, Tensor]) -> Tensor:
    """A view of a record's bytes. Tensors that were saved from one storage share it again."""
    meta = entry["tensor_meta"]
    dtype = DTYPES[meta["dtype"]]
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    if 0 in sizes:
        tensor = torch.empty(sizes, dtype=dtype)
    else:
        key = entry["path_name"], dtype
        if key not in storages:
            storages[key] = torch.frombuffer(record, dtype=dtype)
        tensor = storages[key].as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return torch.nn.Parameter(tensor, meta["requires_grad"]) if entry["is_param"] else tensor


def read_program(
    saved: Json, state: dict[str, Tensor], constants: dict[str, Tensor]
) -> ExportedProgram:
    module = saved["graph_module"]
    inputs = [_input_spec(entry) for entry in module["signature"]["input_specs"]]
    outputs = [_output_spec(entry) for entry in module["signature"]["output_specs"]]
    values = Values(saved["range_constraints"])
    named_tuples = module.get("treespec_namedtuple_fields", {})

    # The constructor would generate source for the graph and verify it.
    program = ExportedProgram.__new__(ExportedProgram)
    vars(program).update(
        _graph_module=read_graph(module["graph"], values, [spec.arg.name for spec in inputs]),
        _graph_signature=specs.ExportGraphSignature(inputs, outputs),
        _state_dict={attribute_path(name): tensor for name, tensor in state.items()},
        _constants={attribute_path(name): tensor for name, tensor in constants.items()},
        _range_constraints=values.range_constraints,
        _module_call_graph=_calls(module["module_call_graph"], named_tuples),
        _example_inputs=None,
        _verifiers=[load_verifier("TRAINING" if "TRAINING" in saved["verifiers"] else "ATEN")],
        _guards_code=[],
    )
    read_parts_directly(program)
    _check(program)
    return program


def _input_spec(entry: Json) -> specs.InputSpec:
    ((kind, content),) = entry.items()
    if kind in STATE:
        role, key = _ROLES[kind], STATE[kind]
        argument = specs.TensorArgument(content["arg"]["name"])
        return specs.InputSpec(role, argument, content[key], content.get("persistent"))
    if kind == "user_input":
        return specs.InputSpec(InputKind.USER_INPUT, _argument(content["arg"]), None)
    if kind == "constant_input":
        constant = specs.ConstantArgument(content["name"], inert(literal(content["value"])))
        return specs.InputSpec(InputKind.USER_INPUT, constant, None)
    if kind == "token":
        return specs.InputSpec(InputKind.TOKEN, specs.TokenArgument(content["arg"]["name"]), None)
    raise NeedsCode(f"an input of the kind {kind!r}")


def _output_spec(entry: Json) -> specs.OutputSpec:
    ((kind, content),) = entry.items()
    role = OutputKind[kind.upper()]
    if role == OutputKind.USER_OUTPUT:
        return specs.OutputSpec(role, _argument(content["arg"]), None)
    argument = specs.TokenArgument if role == OutputKind.TOKEN else specs.TensorArgument
    path = written_path(content)
    return specs.OutputSpec(role, argument(content["arg"]["name"]), path and attribute_path(path))


def _argument(entry: Json) -> Any:
    if name := value_name(entry):
        return _NAMED_ARGUMENTS[next(iter(entry))](name)
    return specs.ConstantArgument("", inert(literal(entry)))


def _calls(entries: Sequence[Json], named_tuples: Json) -> list[ModuleCallEntry]:
    """Only the model's own signature is kept: those of its modules serve `unflatten` alone."""
    saved = entries[0]["signature"]
    signature = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=read_tree(saved["in_spec"], named_tuples),
        out_spec=read_tree(saved["out_spec"], named_tuples),
        forward_arg_names=[identifier(x) for x in saved.get("forward_arg_names") or ()] or None,
    )
    args, kwargs = signature.in_spec.children()
    if (args.type, kwargs.type) != (tuple, dict):
        raise ValueError("its inputs are not those of a call")
    for name in kwargs.context:
        identifier(name)
    return [ModuleCallEntry("", signature), *(ModuleCallEntry(e["fqn"]) for e in entries[1:])]


def _check(program: ExportedProgram) -> None:
    """That the graph, its signature and its weights agree, which all later stages assume."""
    signature = program.graph_signature
    tensors = {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        value = node.meta["val"]
        fits = node.name == spec.arg.name
        if isinstance(spec.arg, specs.ConstantArgument):
            fits &= repr(value) == repr(spec.arg.value)
        elif spec.target is not None:
            tensor: Any = tensors[spec.target]
            fits &= (tensor.shape, tensor.dtype) == (value.shape, value.dtype)
        if not fits:
            raise ValueError(f"{spec.target or node.name} is not what the graph expects")
    inputs = sum(spec.kind == InputKind.USER_INPUT for spec in signature.input_specs)
    outputs = sum(spec.kind == OutputKind.USER_OUTPUT for spec in signature.output_specs)
    returned: Any = program.graph.output_node().args[0]
    if (inputs, outputs, len(returned)) != (
        program.call_spec.in_spec.num_leaves,
        program.call_spec.out_spec.num_leaves,
        len(signature.output_specs),
    ):
        raise ValueError("its signature and its graph differ in their inputs or outputs")
