"""A saved model's graph, from its JSON alone: seconds before torch could have opened it."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hetq.graph.model import Graph
from hetq.inputs.limits import MAX_GRAPH_BYTES, check_bytes, check_ops
from hetq.inputs.pt2.archive import Pt2, collector_paused
from hetq.inputs.pt2.files import open_pt2
from hetq.inputs.sources import demo_folder, parse_source
from hetq.ir.describe import describe
from hetq.ir.program import Program
from hetq.upstream.pt2.constants import DTYPES
from hetq.upstream.pt2.sketch import sketch_program
from hetq.upstream.pt2.trust import pickled_object
from hetq.upstream.pt2.walk import Json


@dataclass(frozen=True, slots=True)
class Sketch:
    """The name and the graph that the model's project will have."""

    name: str
    graph: Graph


def sketch_model(source: str) -> Sketch | None:
    """None unless the source is a `.pt2` or a demo. Only loading it proves that it is usable."""
    match parse_source(source):
        case "file", name:
            return Sketch(Path(name).stem, _graph(Path(name)))
        case "demo", name:
            return Sketch(name, _graph(demo_folder(name) / "model.pt2"))
    return None


def _graph(path: Path) -> Graph:
    with open_pt2(path) as pt2, collector_paused():
        saved = pt2.program()
        tensors = pt2.tensors("weights") | pt2.tensors("constants")
        if pickled := [name for name, (entry, _) in tensors.items() if entry["use_pickle"]]:
            raise pickled_object(pickled[0])  # only loading finds the parts of a tensor subclass
        elements = cache(lambda key: _elements(pt2, *tensors[key]))
        program = sketch_program(saved, lambda weight: elements(weight.key))
        check_ops(_count_steps(program), path.stem)
        return describe(program)


def _count_steps(program: Program) -> int:
    flow = (step for step in program.steps if step.op.startswith("higher_order."))
    return len(program.steps) + sum(_count_steps(b) for step in flow for b in step.find(Program))


def _elements(pt2: Pt2, entry: Json, member: str) -> tuple[Any, ...]:
    """A tensor of scales or zero points."""
    import numpy as np  # only a model that is quantized per channel needs it

    meta = entry["tensor_meta"]
    dtype = DTYPES[meta["dtype"]]
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    nbytes = pt2.archive.getinfo(member).file_size
    check_bytes(nbytes, MAX_GRAPH_BYTES, f"A tensor of scales in {pt2.path.name}")
    if math.prod(sizes) * dtype.itemsize > nbytes:
        raise ValueError(f"{member} has fewer values than its tensor")
    offset = meta["storage_offset"]["as_int"] * dtype.itemsize
    steps = [stride * dtype.itemsize for stride in strides]
    array: Any = np.ndarray(sizes, dtype.name, pt2.archive.read(member), offset, steps)
    return tuple(array.flatten().tolist())
