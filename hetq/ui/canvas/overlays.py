"""What the graph can be coloured by. A new overlay is a function and its line in `OVERLAYS`."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, pairwise

from hetq.graph.model import Graph, Node
from hetq.results.costs import Clock, Costs
from hetq.results.result import NodeError, Result
from hetq.ui import text
from hetq.ui.canvas.colours import GREY, PALETTE, RAMP

_DB_STEPS = (40, 30, 20, 10)
_OP_KINDS = {
    "convolution": r"conv",
    "matmul": r"linear|matmul|mm$|einsum|attention",
    "normalization": r"norm|softmax",
    "activation": r"relu|gelu|silu|elu|sigmoid|tanh|hardswish|mish|clamp",
    "pool, reduce": r"pool|mean|sum|^a?(max|min)$|^var|^arg",
    "arithmetic": r"^r?(add|sub|mul|div|pow|neg|sqrt|exp|log|abs|sin|cos|where)",
    "shape, copy": r"view|shape|permute|transpose|flatten|squeeze|cat$|stack|slice|select|expand"
    r"|split|chunk|unbind|contiguous|clone|getitem|pad|dropout|^to$|copy",
}


@dataclass(frozen=True, slots=True)
class Facts:
    graph: Graph
    result: Result | None
    colours: Mapping[str, str]
    """Of each target."""
    errors: Mapping[str, NodeError] | None
    costs: Costs | None = None


@dataclass(frozen=True, eq=False)
class Overlay:
    legend: Mapping[str, str]
    """The colour of each class."""
    classes: Mapping[str, str]
    """The class of each ATen op that has one."""
    notes: Mapping[str, str] | None = None
    """What to write on each op. Left out, its class."""
    ranked: bool = False
    """Whether later classes are more extreme. A group then takes the colour of its extreme."""
    by_target: bool = False
    """Whether the classes are the targets that ops run on."""


@dataclass(frozen=True, slots=True)
class OverlayKind:
    title: str
    make: Callable[[Facts], Overlay]
    needs_errors: bool = False
    needs_costs: bool = False


def weight_bytes(nodes: Iterable[Node]) -> int:
    """A weight that several ops share counts once."""
    return sum({weight.name: weight.nbytes for node in nodes for weight in node.weights}.values())


def _targets(facts: Facts, which: str) -> Overlay:
    if not facts.result:
        return Overlay({}, {})
    classes = {name: getattr(node, which) for name, node in facts.result.nodes.items()}
    return Overlay(facts.colours, classes, by_target=which == "actual")


def _delegate(facts: Facts) -> Overlay:
    delegates = facts.result.delegates if facts.result else ()
    labels = [f"#{number} {each.target}" for number, each in enumerate(delegates, 1)]
    classes = {name: labels[at] for at, each in enumerate(delegates) for name in each.nodes}
    outside = {node.name: "none" for node in facts.graph.ops}
    return Overlay(dict(zip(labels, cycle(PALETTE))) | {"none": GREY}, outside | classes)


def _dtype(facts: Facts) -> Overlay:
    classes = {node.name: node.outputs[0].dtype for node in facts.graph.ops if node.outputs}
    placements = facts.result.nodes.values() if facts.result else ()
    classes |= {node.name: node.qparams.dtype for node in placements if node.qparams}
    names = dict.fromkeys(["int8", "int16", "float32", *Counter(classes.values())])
    return Overlay(dict(zip(names, cycle(PALETTE))), classes)


def _kind(facts: Facts) -> Overlay:
    kinds = {
        op: next((k for k, rule in _OP_KINDS.items() if re.search(rule, text.op_name(op))), "other")
        for op in {node.op for node in facts.graph.ops}
    }
    classes = {node.name: kinds[node.op] for node in facts.graph.ops}
    return Overlay(dict(zip(_OP_KINDS, PALETTE, strict=False)) | {"other": GREY}, classes, {})


def _macs(facts: Facts) -> Overlay:
    return _magnitudes({node.name: node.macs for node in facts.graph.ops}, text.amount)


def _weights(facts: Facts) -> Overlay:
    return _magnitudes({node.name: weight_bytes([node]) for node in facts.graph.ops}, text.size)


def _times(facts: Facts, clock: Clock) -> Overlay:
    """A tilde marks an op's share of a delegate that was timed whole."""
    if not facts.costs or not (seconds := facts.costs.by_node(facts.graph, clock)):
        return Overlay({}, {})
    made = _magnitudes(seconds, text.duration)
    shared = {name for span in facts.costs.spans if len(span.nodes) > 1 for name in span.nodes}
    notes = {name: "~" * (name in shared) + note for name, note in (made.notes or {}).items()}
    return replace(made, notes=notes)


def _magnitudes(values: Mapping[str, float], write: Callable[[float], str]) -> Overlay:
    """Each class reaches three times as far as the one before. Zero has no class."""
    top = max(values.values(), default=0)
    limits = [top / 3**step for step in reversed(range(len(RAMP)))]
    labels = [f"≤ {write(limit)}" for limit in limits]
    present = {name: value for name, value in values.items() if value}
    return Overlay(
        dict(zip(labels, RAMP, strict=True)),
        {name: labels[bisect_right(limits[:-1], value)] for name, value in present.items()},
        {name: write(value) for name, value in present.items()},
        ranked=True,
    )


def sqnr_class(db: float) -> int:
    """An index into `RAMP`. Not a number is as bad as can be."""
    return sum(not db >= step for step in _DB_STEPS)


def _sqnr(facts: Facts, which: str) -> Overlay:
    values = {name: getattr(error, which) for name, error in (facts.errors or {}).items()}
    middle = [f"{low}–{high}" for high, low in pairwise(_DB_STEPS)]
    labels = [f"≥ {_DB_STEPS[0]} dB", *middle, f"< {_DB_STEPS[-1]} dB"]
    return Overlay(
        dict(zip(labels, RAMP, strict=True)),
        {name: labels[sqnr_class(db)] for name, db in values.items()},
        {name: text.decibels(db) for name, db in values.items()},
        ranked=True,
    )


OVERLAYS = {
    "actual": OverlayKind("Actual backend", partial(_targets, which="actual")),
    "requested": OverlayKind("Requested backend", partial(_targets, which="requested")),
    "delegate": OverlayKind("Delegate", _delegate),
    "dtype": OverlayKind("Data type", _dtype),
    "kind": OverlayKind("Op kind", _kind),
    "macs": OverlayKind("MACs", _macs),
    "weights": OverlayKind("Weight bytes", _weights),
    "added": OverlayKind("SQNR: error added", partial(_sqnr, which="added_db"), needs_errors=True),
    "so_far": OverlayKind(
        "SQNR: error so far", partial(_sqnr, which="so_far_db"), needs_errors=True
    ),
    "host_time": OverlayKind("Time on this host", partial(_times, clock="host"), needs_costs=True),
    "device_time": OverlayKind(
        "Time on the device", partial(_times, clock="device"), needs_costs=True
    ),
}
