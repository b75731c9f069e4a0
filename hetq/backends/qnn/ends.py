"""Integer inputs and outputs, for passes that know only float ones.

    the region:         x:uint8 → dq → conv → q → y:uint8
    what they see:      x:float → q → dq → conv → q → dq → y:float, with x and y tagged
    what is compiled:   x:uint8 → delegate → y:uint8

A tag keeps Qualcomm's compiler from converting at that end.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from hetq.backends.qnn.editing import after, delegate_calls, rename_outputs, results, retyped

_QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


@dataclass(frozen=True)
class Ends:
    inputs: Mapping[int, torch.dtype]
    """By position from the last, since tracing renames inputs and puts constants before them."""
    outputs: Mapping[int, torch.dtype]
    """By position."""

    def integer_type(self, node: fx.Node) -> torch.dtype | None:
        if node.op == "placeholder":
            return self.inputs.get(_inputs(node.graph).index(node))
        if not any(user.op == "output" for user in node.users):
            return None
        return self.outputs.get(results(node.graph).index(node))

    def retype(self, program: ExportedProgram) -> None:
        """Gives the lowered program its integer ends, once its delegates' bodies have theirs."""
        calls = delegate_calls(program)
        inputs = _inputs(program.graph)
        changed = [retyped(inputs[position], dtype) for position, dtype in self.inputs.items()]
        for call, body in calls.items():
            types = [result.meta["val"].dtype for result in results(body.graph)]
            call.meta["val"] = tuple(map(torch.Tensor.to, call.meta["val"], types))
            for item in call.users:
                index: Any = item.args[1]
                if item.target is operator.getitem and item.meta["val"].dtype != types[index]:
                    changed.append(retyped(item, types[index]))
        outputs = results(program.graph)
        given = {n: node.meta["val"].dtype for n, node in enumerate(outputs) if node in changed}
        users = {user for node in changed for user in node.users if user.op != "output"}
        if given != self.outputs or not users <= calls.keys():
            raise ValueError("an integer input or output would be needed as float too")


def made_float(program: ExportedProgram) -> Ends:
    """Changes the program in place, and returns the ends that were integers."""
    graph, inputs, outputs = program.graph, {}, {}
    for position, node in enumerate(_inputs(graph)):
        readers = list(node.users)
        quantized = readers and all(reader.target == _DEQUANTIZE for reader in readers)
        if quantized and node.name in program.graph_signature.user_inputs:
            inputs[position] = _narrow(node)
            quantize = after(node, _QUANTIZE, readers[0].args[1:], inputs[position])
            quantize.meta = readers[0].meta | {"val": quantize.meta["val"]}
            retyped(node, torch.float32)
            for reader in readers:
                reader.replace_input_with(node, quantize)
    returned = results(graph)
    for position, node in enumerate(returned):
        if getattr(node, "target", None) == _QUANTIZE:
            outputs[position] = _narrow(node)
            if any(user in returned for user in node.users):
                raise ValueError("a delegate cannot give one tensor both as integers and as floats")
            returned[position] = after(node, _DEQUANTIZE, node.args[1:], torch.float32)
    graph.output_node().args = (tuple(returned),)
    rename_outputs(program)
    return Ends(inputs, outputs)


def _inputs(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="placeholder")[::-1]


def _narrow(node: fx.Node) -> torch.dtype:
    if (dtype := node.meta["val"].dtype) not in (torch.int8, torch.uint8):
        raise ValueError(f"only 8-bit integers can enter or leave a delegate, and not {dtype}")
    return dtype
