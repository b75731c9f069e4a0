"""The ops inside a compiled XNNPACK delegate."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from struct import unpack_from
from typing import Any

from hetq.backends.stock import Unpacked
from hetq.graph.model import Graph, Node, NodeKind, QParams, Tensor
from hetq.upstream.formats.flatbuffer import Table, root

_NO_VALUE = 2**32 - 1
_TYPES = {
    "fp32": ("float32", 32),
    "pfp32": ("float32", 32),
    "fp16": ("float16", 16),
    "bf16": ("bfloat16", 16),
    "quint8": ("uint8", 8),
    **dict.fromkeys(("qint8", "qcint8", "qdint8", "qpint8"), ("int8", 8)),
    **dict.fromkeys(("qint32", "qcint32", "int32"), ("int32", 32)),
    **dict.fromkeys(("qcint4", "qbint4"), ("int4", 4)),
}
_SIDE = re.compile(r"_(top|right|bottom|left|height|width)$")
_WORD = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")


def unpack(data: memoryview) -> Unpacked:
    if data[4:8] == b"XH00":  # a header, which says where the flatbuffer lies
        start, size = unpack_from("<II", data, 10)
        data = data[start : start + size]
    graph = root(data, "backends/xnnpack/serialization/schema.fbs")
    keys = frozenset(each.named_key for each in graph.constant_data)
    return Unpacked(Graph(_nodes(graph)), keys)


def _nodes(graph: Table) -> Iterator[Node]:
    values: dict[int, tuple[Table, Table | None]] = {}
    for entry in (each.xvalue_union for each in graph.xvalues):
        plain = entry.kind == "XNNTensorValue"
        value = entry if plain else entry.tensor_value
        values[value.id_out] = value, None if plain else entry.quant_params
    made: dict[int, Node] = {}
    for number in graph.input_ids:
        value, grid = values[number]
        tensor = _tensor(name := str(value.external_id), value)
        made[number] = Node(name, "input", outputs=(tensor,), qparams=_qparams(tensor, grid))
        yield made[number]
    for position, entry in enumerate(graph.xnodes):
        op = entry.xnode_union
        base, fields = _WORD.sub("_", op.kind.removeprefix("XNN")).lower(), op.fields()
        # An optional operand that is left out has the id of no value, or repeats the first.
        ids = {key: n for key, n in fields if key.endswith("_id") and n != _NO_VALUE}
        if base.startswith("concatenate"):
            ids = {k: n for k, n in ids.items() if k == "output_id" or k[5] <= base[-1]}
        results = [n for key, n in ids.items() if key.startswith("output")]
        operands = [n for key, n in ids.items() if not key.startswith("output")]
        name = f"{base}_{position}"
        given = [_tensor(f"constant_{n}", values[n][0]) for n in operands]
        outputs = tuple(_tensor(name, values[n][0]) for n in results)
        if clamp := entry.output_min_max:
            fields.append(("clamp", f"{clamp.output_min:g} to {clamp.output_max:g}"))
        node = Node(
            name,
            "op",
            f"xnn.{base}",
            tuple(dict.fromkeys(made[n].name for n in operands if n in made)),
            outputs,
            tuple(tensor for n, tensor in zip(operands, given, strict=True) if n not in made),
            _arguments(fields),
            macs=_macs(op, given, outputs[0]),
            qparams=_qparams(outputs[0], values[results[0]][1]),
        )
        if op.kind == "XNNConvert":
            node = _conversion(node, _qparams(given[0], values[operands[0]][1]))
        made |= dict.fromkeys(results, node)
        yield node
    for number in graph.output_ids:
        source = (made[number].name,) if number in made else ()
        yield Node(str(values[number][0].external_id), "output", inputs=source)


def _arguments(fields: list[tuple[str, Any]]) -> tuple[tuple[str, str], ...]:
    """`kernel_height` and `kernel_width` are shown as one."""
    groups = defaultdict(list)
    for key, value in fields:
        if not key.endswith("_id") and key != "num_dims" and (key, value) != ("flags", 0):
            groups[_SIDE.sub("", key)].append(str(value))
    return tuple((key, ", ".join(values)) for key, values in groups.items())


def _conversion(node: Node, before: QParams | None) -> Node:
    kind: NodeKind = "quantize" if node.qparams else "dequantize" if before else "op"
    return replace(node, kind=kind, qparams=node.qparams or before)


def _tensor(name: str, value: Table) -> Tensor:
    label = value.datatype.removeprefix("xnn_datatype_")
    dtype, bits = _TYPES.get(label, (label, 8))
    return Tensor.of(name, dtype, value.dims, bits)


def _qparams(tensor: Tensor, grid: Table | None) -> QParams | None:
    """Only weights have a scale for each channel."""
    if grid is None or grid.kind not in ("PerTensorQuant", "PerTokenDynamicQuant"):
        return None
    low = 0 if tensor.dtype == "uint8" else -128
    if grid.kind == "PerTensorQuant":
        return QParams(tensor.dtype, (grid.scale,), (grid.zero_point,), low, low + 255)
    return QParams(tensor.dtype, (), (), low, low + 255)


def _macs(op: Table, given: list[Tensor], output: Tensor) -> int:
    if op.kind in ("XNNFullyConnected", "XNNBatchMatrixMultiply"):
        return output.numel * math.prod(map(int, given[0].shape[-1:]))
    if not hasattr(op, "group_input_channels"):
        return 0
    kernel = op.kernel_height * op.kernel_width
    if op.kind == "XNNConvTranspose2d":
        return int(given[0].numel * kernel * op.group_output_channels)
    return int(output.numel * kernel * op.group_input_channels)
