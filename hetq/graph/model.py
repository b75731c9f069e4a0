"""A framework-neutral graph: what the canvas draws and what a plan's rules match."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import networkx as nx

Stage = Literal["aten", "quantized", "edge"]
NodeKind = Literal["input", "op", "quantize", "dequantize", "output"]


@dataclass(frozen=True, slots=True)
class Packed(Sequence[Any]):
    """Numbers as bytes. A large model has millions of scales, which as floats would outweigh it."""

    data: bytes = field(repr=False)
    code: Any
    """Their type, as `struct` spells it."""

    def __len__(self) -> int:
        return len(memoryview(self.data).cast(self.code))

    def __getitem__(self, index: Any) -> Any:
        found: Any = memoryview(self.data).cast(self.code)[index]
        return tuple(found) if isinstance(index, slice) else found

    def __iter__(self) -> Iterator[Any]:
        return iter(memoryview(self.data).cast(self.code))


@dataclass(frozen=True, slots=True)
class QParams:
    """How integers stand for reals: `real = scale * (integer - zero_point)`.

    There is one scale, or one for each slice along `axis`, or one for each `block` in row-major
    order, or none if the runtime chooses it.
    """

    dtype: str
    scales: Sequence[float]
    zero_points: Sequence[int]
    qmin: int
    qmax: int
    axis: int | None = None
    block: tuple[int, ...] | None = None
    """The shape of the values that share a scale, such as `(1, 32)`."""

    @property
    def dynamic(self) -> bool:
        return not self.scales

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest real that the first scale can stand for."""
        scale, zero_point = self.scales[0], self.zero_points[0]
        return scale * (self.qmin - zero_point), scale * (self.qmax - zero_point)


@dataclass(frozen=True, slots=True)
class Tensor:
    """A dynamic size is a string such as `"s0"`; `nbytes` counts it at the example's size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    nbytes: int

    @staticmethod
    def of(name: str, dtype: str, shape: tuple[int, ...], bits: int) -> "Tensor":
        """From what a file says, which may be anything."""
        if len(shape) > 64 or not 0 <= math.prod(shape) < 2**63:
            raise ValueError("a shape is too large")
        return Tensor(name, dtype, shape, math.prod(shape) * bits // 8)

    @property
    def numel(self) -> int:
        """A dynamic size counts as 1."""
        return math.prod(size for size in self.shape if isinstance(size, int))


@dataclass(frozen=True, slots=True)
class ModuleCall:
    """A module that was running when an op was traced. A reused module has several calls."""

    path: str
    type: str
    call: int = 0


@dataclass(frozen=True, slots=True)
class Node:
    """One op, input or output. Weights are not nodes: they are listed on the ops that read them."""

    name: str
    kind: NodeKind
    op: str = ""
    inputs: tuple[str, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    weights: tuple[Tensor, ...] = ()
    arguments: tuple[tuple[str, str], ...] = ()
    """The arguments that are not tensors, as (name, text)."""
    scope: tuple[ModuleCall, ...] = ()
    """Outermost first, without the model itself."""
    source: str | None = None
    """`file.py:line`, without folders."""
    macs: int = 0
    origin: str | None = None
    """The ATen node that this one came from. For q/dq nodes, the one that made their tensor."""
    qparams: QParams | None = None
    """Set on q/dq nodes."""
    delegate: int | None = None
    """In the Edge graph, the index in `Result.delegates` of the delegate that holds the node."""
    bodies: tuple[tuple[str, "Graph"], ...] = ()
    """A control flow op's sub-graphs, as (role, graph). They are placed with it, as one op."""
    method: str = ""
    """Empty if the model has only one, or for what all its methods share."""
    twin: str | None = None
    """The same node in another method. Rules know both by that one's name."""

    @property
    def module(self) -> str:
        return self.scope[-1].path if self.scope else ""


class Graph:
    """Nodes by name, each after the nodes that it reads."""

    def __init__(self, nodes: Iterable[Node], whole: "Graph | None" = None) -> None:
        self.nodes: Mapping[str, Node] = {node.name: node for node in nodes}
        self._whole = whole

    @property
    def whole(self) -> "Graph":
        """What rules match: the graph with each method, if this one stands for several alike."""
        return self._whole or self

    @cached_property
    def methods(self) -> Mapping[str, frozenset[str]]:
        """The ops of each. Empty if there is only one."""
        names = dict.fromkeys(node.method for node in self.nodes.values() if node.method)
        return {name: frozenset(n.name for n in self.ops if n.method == name) for name in names}

    @cached_property
    def twins(self) -> Mapping[str, str]:
        """For a node that another is the twin of, that other."""
        return {node.twin: node.name for node in self.ops if node.twin}

    @cached_property
    def ops(self) -> tuple[Node, ...]:
        """The nodes that a plan places: all but inputs and outputs."""
        return tuple(node for node in self.nodes.values() if node.kind not in ("input", "output"))

    @cached_property
    def modules(self) -> Mapping[str, frozenset[str]]:
        """For each module path, the ops in that module and below it."""
        members: dict[str, set[str]] = {}
        for node in self.ops:
            for path in {path for call in node.scope for path in _lineage(call.path)}:
                members.setdefault(path, set()).add(node.name)
        return {path: frozenset(members[path]) for path in sorted(members)}

    @cached_property
    def dag(self) -> "nx.DiGraph":
        import networkx as nx  # slow to import, and the first picture does without it

        dag = nx.DiGraph()
        dag.add_nodes_from(self.nodes)
        dag.add_edges_from((src, node.name) for node in self.nodes.values() for src in node.inputs)
        return dag


def _lineage(path: str) -> list[str]:
    """A path and its parents. A `ModuleList` is never called, so no scope names it."""
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
