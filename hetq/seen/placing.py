"""Where each op runs and what passes between regions, read off a flat Edge graph."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from hetq.graph.folding import QDQ
from hetq.graph.model import Graph, Node, QParams
from hetq.ir import ops
from hetq.plan import PORTABLE, Plan, Target
from hetq.results.result import (
    Boundary,
    BoundaryKind,
    Delegate,
    Finding,
    Placement,
    Result,
    Severity,
)


def base_of(node: Node) -> str:
    """`add` for `aten.add.out`."""
    return ops.family([*node.op.split("."), node.op][1])


@dataclass(frozen=True)
class Placed:
    """Each node of `edge` has its `origin` in `graph`, and its `delegate` in `held`."""

    graph: Graph
    edge: Graph
    held: Sequence[Delegate]
    """Without their nodes."""
    quantized: Graph | None = None
    """The graph to take qparams from, if a backend's passes may have hidden them in `edge`."""
    outside: str = PORTABLE
    """Where an op runs that is in no delegate."""

    def home(self, node: Node) -> str:
        return self.outside if node.delegate is None else self.held[node.delegate].target

    @cached_property
    def pieces(self) -> Mapping[str, list[Node]]:
        """What each op became, with its main work first."""
        pieces = defaultdict(list)
        for node in self.edge.ops:
            origin = self.graph.nodes.get(node.origin or "")
            if origin and origin.kind == node.kind:
                pieces[origin.name].append(node)
        for found in pieces.values():
            found.sort(key=lambda node: (-node.macs, base_of(node) in ops.MOVES))
        return dict(pieces)

    @cached_property
    def leaders(self) -> Mapping[str, Node]:
        """The node that stands for each op. One that was folded away goes with a neighbour."""
        found = {name: pieces[0] for name, pieces in self.pieces.items()}
        for node in self.graph.ops:
            if near := next(filter(None, map(found.get, node.inputs)), None):
                found.setdefault(node.name, near)
        for node in reversed(self.graph.ops):
            for source in node.inputs if node.name in found else ():
                if self.graph.nodes[source].kind != "input":
                    found.setdefault(source, found[node.name])
        return found

    @cached_property
    def placements(self) -> dict[str, Placement]:
        outputs, inputs = _qparams(self.graph, self.quantized or self.edge)
        placements = {}
        for node in self.graph.ops:
            leader = self.leaders.get(name := node.name)
            target = self.home(leader) if leader else self.outside
            delegate = leader.delegate if leader else None
            # Portable kernels compute in float, whatever becomes of their results.
            grids = None if target == PORTABLE else outputs.get(name), inputs.get(name, {})
            placements[name] = Placement(
                name, node.module, node.op, target, target, None, True, delegate, *grids
            )
        return placements

    @cached_property
    def delegates(self) -> tuple[Delegate, ...]:
        members = defaultdict(list)
        for placement in self.placements.values():
            members[placement.delegate].append(placement.name)
        return tuple(replace(each, nodes=tuple(members[n])) for n, each in enumerate(self.held))

    def route(self, reader: Node, source: str) -> list[Node]:
        """From the op that makes an operand, through its q/dq nodes, to the reader."""
        return [*_through_qdq(self.edge, source), reader]

    @cached_property
    def boundaries(self) -> tuple[Boundary, ...]:
        found: dict[tuple[str, int | None], Boundary] = {}
        for reader in (node for node in self.edge.ops if node.kind == "op"):
            for source in reader.inputs:
                maker = (route := self.route(reader, source))[0]
                ends = {maker.origin, reader.origin} & self.pieces.keys()
                if maker.delegate != reader.delegate and len(ends) == 2 and maker.outputs:
                    new = self._boundary(route)
                    old = found.get(key := (new.tensor, reader.delegate), new)
                    readers = tuple(dict.fromkeys(old.consumers + new.consumers))
                    found[key] = replace(old, consumers=readers)
        return tuple(found.values())

    def _boundary(self, route: list[Node]) -> Boundary:
        maker, reader = route[0], route[-1]
        # The conversions in a delegate are its own, and those on portable kernels lie between.
        leaving = [n for n in route[:-1] if n is maker or together(n, maker)][-1]
        entering = [n for n in route[:-1] if not together(n, reader)][-1]
        given, taken = (_integers(node) for node in (leaving, entering))
        kind: BoundaryKind = "float"
        if given and taken:
            kind = "direct" if leaving is entering else "requantize"
        grids = [node.qparams for node in route[:-1] if node.qparams]
        sides = (
            given or (maker.delegate is not None and leaving.kind == "dequantize"),
            taken or (reader.delegate is not None and route[-2] is not entering),
        )
        own = leaving if not given else None, None if taken else route[route.index(entering) + 1]
        converters = (n for n in route[1:-1] if n in own or not together(n, maker, reader))
        return Boundary(
            maker.origin or "",
            self.home(maker),
            self.home(reader),
            (reader.origin or "",),
            kind,
            sum(tensor.nbytes for tensor in entering.outputs[:1]),
            grids[0] if grids and sides[0] else None,
            grids[-1] if grids and sides[1] else None,
            tuple(dict.fromkeys(map(self.home, converters))),
            quantized=sides,
        )

    def result(self, plan: Plan, findings: Sequence[Finding]) -> Result:
        sourced = (
            replace(each, source=self.graph.nodes[each.nodes[0]].source) if each.nodes else each
            for each in worst_first(findings)
        )
        parts = self.placements, self.delegates, self.boundaries
        return Result(plan, "confirmed", *parts, tuple(sourced))


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def bare_plan(targets: Mapping[str, Target]) -> Plan:
    """It only names the targets."""
    return Plan(targets={**targets, PORTABLE: Target(backend=PORTABLE)}, default=PORTABLE)


def together(node: Node, *others: Node) -> bool:
    return node.delegate is not None and node.delegate in (other.delegate for other in others)


def _integers(node: Node) -> bool:
    return bool(node.outputs) and "int" in node.outputs[0].dtype


def _through_qdq(graph: Graph, name: str) -> list[Node]:
    """The node, after the q/dq nodes before it and what they began with."""
    route = [graph.nodes[name]]
    while route[-1].kind in QDQ and route[-1].inputs:
        route.append(graph.nodes[route[-1].inputs[0]])
    return route[::-1]


def _qparams(
    user: Graph, graph: Graph
) -> tuple[dict[str, QParams], Mapping[str, dict[str, QParams]]]:
    """By op: those of its output, and of each op or weight that it reads."""
    outputs: dict[str, QParams] = {}
    inputs: dict[str, dict[str, QParams]] = defaultdict(dict)
    for node in graph.ops:
        maker = graph.nodes[node.inputs[0]] if node.kind == "quantize" and node.inputs else node
        if node.qparams and node.qparams.scales and maker.kind == "op" and maker.origin:
            outputs[maker.origin] = node.qparams
        if node.kind == "op" and (origin := user.nodes.get(node.origin or "")):
            inputs[origin.name] |= dict(_operand_grids(graph, node, origin))
    return outputs, inputs


def _operand_grids(graph: Graph, node: Node, origin: Node) -> Iterator[tuple[str, QParams]]:
    """Converting renames a weight, so it is known by its shape."""
    for route in (_through_qdq(graph, name) for name in node.inputs):
        first, grid = route[0], route[-1].qparams
        if grid and first.kind in QDQ and first.weights:
            alike = (w.name for w in origin.weights if w.shape == first.weights[0].shape)
            yield next(alike, first.weights[0].name), grid
        elif grid and first.origin and first.origin != origin.name:
            yield first.origin, grid
