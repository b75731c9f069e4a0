"""Qualcomm's partitioner with a reason for each rejection, and a stand-in for it."""

import ctypes
import logging.handlers
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from executorch.backends.qualcomm.partition import qnn_partitioner
from torch import fx
from torch.export import ExportedProgram

from hetq.backends import Log
from hetq.backends.op_lists import OpListPartitioner, op_name
from hetq.trees import leaves
from hetq.upstream.reasons import of_qualcomm

_PLAIN = {
    "No node visitor": "Hexagon has no {op} operator",
    "can be supported": "Hexagon has no {op} operator",
    "unsupported dtype": "Hexagon cannot take {op} on {types} tensors",
}
"""For what the partitioner logs."""
_NOISE = re.compile(r"^(\[[^\]]*\]:?\s*|QnnDsp\s*|<\w>\s*)+")
"""What comes before the words in a line that the builders or the libraries print."""


class ExplainingPartitioner(qnn_partitioner.QnnPartitioner):
    def __init__(self, specs: Any) -> None:
        super().__init__(specs)
        self.rejections: list[tuple[fx.Node, str]] = []

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Any]:
        nodes = [node for node in edge_program.graph.nodes if node.op == "call_function"]
        # Such an op would be compiled for the example's size alone.
        self.skip_node_id_set = {node.name for node in nodes if _is_dynamic(node)}
        partitions = super().generate_partitions(edge_program)
        taken = {node for partition in partitions for node in partition.nodes}
        self.rejections += [(node, self._why_not(node)) for node in nodes if node not in taken]
        return partitions

    def _why_not(self, node: fx.Node) -> str:
        """Asks again, and listens."""
        op = op_name(node).lstrip("_")
        if node.name in self.skip_node_id_set:
            return f"Hexagon cannot take {op} with a dynamic shape"
        supported, said = _overheard(lambda: self.op_support_checker.is_node_supported(None, node))
        if supported:
            return f"{op} would be in a delegate that reads only constants, which Hexagon refuses"
        return _plainly(node, said)


def overhearing(log: Log) -> AbstractContextManager[None]:
    """For Qualcomm's own partitioner, in a script whose output must stay as it is."""

    def heard(node: fx.Node, skipped: bool, said: list[str]) -> None:
        wish = f"the script tells Hexagon's partitioner to skip {op_name(node)}"
        log.rejections.append((node, wish if skipped else _plainly(node, said)))

    return of_qualcomm(heard)


def _plainly(node: fx.Node, said: list[str]) -> str:
    op = op_name(node).lstrip("_")
    types = " and ".join(sorted({str(t.dtype).removeprefix("torch.") for t in _tensors(node)}))
    for words, plain in _PLAIN.items():
        if any(words in line for line in said):
            return plain.format(op=op, types=types)
    # The partitioner's own lines have a bar before a bare verdict.
    told = (_NOISE.sub("", line).strip(" .") for line in said if " | " not in line)
    if cause := next(filter(None, told), None):
        return f"Hexagon turns down {op}: {re.sub('^has ', 'a tensor has ', cause)}"
    return f"Hexagon turns down {op} on these {types} tensors, and gives no reason"


def _tensors(node: fx.Node) -> list[Any]:
    values = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _is_dynamic(node: fx.Node) -> bool:
    sizes = (size for tensor in _tensors(node) for size in tensor.shape)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _overheard(ask: Callable[[], bool]) -> tuple[bool, list[str]]:
    """With what was warned of, what native code printed, and what was logged."""
    handler, flush = logging.handlers.BufferingHandler(100), ctypes.CDLL(None).fflush
    flush(None)
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile() as file, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        qnn_partitioner.logger.addHandler(handler)
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            answer = ask()
        finally:
            flush(None)
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
            qnn_partitioner.logger.removeHandler(handler)
        file.seek(0)
        printed = file.read().decode(errors="replace").splitlines()
    logged = (record.getMessage() for record in handler.buffer)
    return answer, [*(str(each.message) for each in warned), *printed, *logged]


class FloatOpsPartitioner(OpListPartitioner):
    """Takes the ATen operators in `known`, with no quantization."""

    def __init__(self, backend: Any, known: Collection[Any]) -> None:
        super().__init__(backend)
        self._known = known

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        for node in filter(op_name, program.graph.nodes):
            known = node.target in self._known or op_name(node) in ("getitem", "dropout")
            why = "" if known else f"Qualcomm's quantizer knows no {op_name(node)} operator"
            node.meta["custom"] = {**node.meta.get("custom", {}), self._key: why}
        return program
