"""The ops inside a TOSA delegate."""

import math
from collections.abc import Iterator

from hetq.backends.stock import Unpacked
from hetq.graph.model import Graph, Node, Tensor
from hetq.upstream.formats.flatbuffer import Table, root

_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BITS = {"int4": 4, "int16": 16, "int32": 32, "int48": 48, "int64": 64, "fp32": 32}
_BITS |= {"fp16": 16, "bf16": 16}
_SUMS = {
    "conv2d": (1, slice(1, None)),
    "conv3d": (1, slice(1, None)),
    "depthwise_conv2d": (1, slice(2)),
    "matmul": (0, slice(-1, None)),
}
"""The operand, and the axes of it, over which each output is summed."""


def unpack(data: memoryview) -> Unpacked:
    """Only the main block: a control flow op stands for its bodies."""
    graph = root(data, "backends/arm/tosa/schemas/tosa_1.1.fbs")
    return Unpacked(Graph(_nodes(graph.regions[0].blocks[0])))


def _nodes(block: Table) -> Iterator[Node]:
    tensors = {tensor.name: tensor for tensor in map(_tensor, block.tensors)}
    makers = {name: str(position) for position, name in enumerate(block.inputs)}
    first_output = len(block.inputs)
    for name, label in makers.items():
        yield Node(label, "input", outputs=(tensors[name],))
    calls = (call for call in block.operators if call.op not in ("CONST", "CONST_SHAPE"))
    for position, call in enumerate(calls):
        base, operands, results = call.op.lower(), call.inputs, call.outputs
        outputs = tuple(tensors[name] for name in results if name in tensors)
        attributes = call.attribute.fields() if call.attribute else ()
        macs = 0
        if base in _SUMS:
            operand, axes = _SUMS[base]
            macs = outputs[0].numel * math.prod(map(int, tensors[operands[operand]].shape[axes]))
        yield Node(
            name := f"{base}_{position}",
            "op",
            f"tosa.{base}",
            tuple(dict.fromkeys(makers[each] for each in operands if each in makers)),
            outputs,
            tuple(tensors[each] for each in operands if each in tensors and each not in makers),
            tuple((key, str(v)) for key, v in attributes if not isinstance(v, memoryview)),
            macs=macs,
        )
        makers |= dict.fromkeys(results, name)
    for position, name in enumerate(block.outputs, first_output):
        yield Node(str(position), "output", inputs=(makers[name],) if name in makers else ())


def _tensor(saved: Table) -> Tensor:
    label = saved.type.lower()
    return Tensor.of(saved.name, _FLOATS.get(label, label), saved.shape, _BITS.get(label, 8))
