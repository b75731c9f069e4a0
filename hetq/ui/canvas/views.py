"""The three views of a model, each as a hierarchy that is linked to the ATen graph."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from hetq.errors import HetqError
from hetq.graph.bodies import SEPARATOR, unfold_bodies
from hetq.graph.folding import QDQ, adopt_qdq, fold_qdq, hosts
from hetq.graph.hierarchy import Hierarchy
from hetq.graph.model import Graph, ModuleCall, Node, Stage
from hetq.graph.selection import search
from hetq.plan import PORTABLE
from hetq.results.result import Result
from hetq.seen.values import UNPLACED

if TYPE_CHECKING:
    from hetq.project import Project
    from hetq.seen.values import Seen

STAGES: Mapping[Stage, str] = {"aten": "ATen", "quantized": "Quantized", "edge": "Edge"}


@dataclass(frozen=True, eq=False)
class View:
    stage: Stage
    tree: Hierarchy
    origins: tuple[str | None, ...]
    """For each node, the ATen node that it stands for. A q/dq node of hetq's stands for none."""
    homes: tuple[str | None, ...] | None = None
    """For each op of the Edge graph, its target: the parts of one ATen op may run apart."""
    hosts: Mapping[str, str] = field(default_factory=dict)
    """For each of the user's ops with no node here, such as a folded norm, the op that has it."""
    basis: tuple[Graph, str | None] | None = None
    """For an ATen view, the graph and the method that it was made from."""

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The name by which each node is marked."""
        return tuple(o or node.name for o, node in zip(self.origins, self.tree.nodes, strict=True))

    def with_guests(self, names: Iterable[str | None]) -> set[str]:
        """All of the user's nodes that nodes with these origins stand for."""
        own = set(filter(None, names))
        return own | {guest for guest, host in self.hosts.items() if host in own}

    def with_hosts(self, names: Set[str]) -> Set[str]:
        shown = {host for guest, host in self.hosts.items() if guest in names}
        return shown | set(names) if shown else names

    def twin(self, node: Node) -> Node | None:
        """What a node of an earlier view has become. Its name changes with its region's number."""
        kin = [n for n in self.tree.nodes if (n.origin, n.op) == (node.origin, node.op)]
        return next((each for each in kin if each.name == node.name), kin[0] if kin else None)

    def parts(self, name: str) -> range:
        """The indices of a node and of the nodes of its bodies, which come just before it."""
        first = last = self.tree.index[name]
        while first and self.tree.nodes[first - 1].name.startswith(name + SEPARATOR):
            first -= 1
        return range(first, last + 1)


def aten_view(graph: Graph, method: str | None = None) -> View:
    shown = unfold_bodies(adopt_qdq(_of_method(graph, method)))
    origins = (name.partition(SEPARATOR)[0] for name in shown.nodes)
    tree = Hierarchy(shown, keep_outermost=bool(graph.methods) and not method)
    return View("aten", tree, tuple(origins), basis=(graph, method))


def _of_method(graph: Graph, method: str | None) -> Graph:
    """One method's nodes, or each method as a group of its own."""
    if not graph.methods:
        return graph
    nodes = graph.nodes.values()
    if method:
        own = [node for node in nodes if node.method == method]
        shared = {name for node in own for name in node.inputs} - {node.name for node in own}
        return Graph([*(node for node in nodes if node.name in shared), *own])
    return Graph(
        replace(node, scope=(ModuleCall(node.method, "method"), *node.scope))
        if node.method and node.kind not in ("input", "output")
        else node
        for node in nodes
    )


@lru_cache(maxsize=4)
def found_in(graph: Graph, views: tuple[View, ...], query: str) -> frozenset[str]:
    """The keys of what matches in the user's graph, or by the words that a view has for it."""
    found = set(search(graph, query))
    for view in views if query.strip() else ():
        hits = search(view.tree.graph, query)
        found.update(view.keys[view.tree.index[name]] for name in hits)
    return frozenset(found)


def lowered_view(
    project: "Project | Seen", stage: Stage, result: Result | None, method: str | None = None
) -> View:
    graph = project.view(stage)
    if graph is None or result is None:
        raise HetqError(f"There is no {STAGES[stage]} graph, as lowering failed. See Debug.")

    stopped = any(each.actual == UNPLACED for each in result.nodes.values())
    outside = UNPLACED if stopped else PORTABLE

    def home(node: Node) -> str:
        return outside if node.delegate is None else result.delegates[node.delegate].target

    crossings = {(each.tensor, reader) for each in result.boundaries for reader in each.consumers}

    def crosses(maker: Node, reader: Node) -> bool:
        if stage == "edge":
            return maker.delegate is None or maker.delegate != reader.delegate
        return (
            maker.kind != "op" or reader.kind != "op" or (maker.origin, reader.origin) in crossings
        )

    def regroup(node: Node) -> Node:
        """A boundary's q/dq nodes leave their modules, so no closed group hides them."""
        scope = () if node.kind in QDQ else node.scope
        if stage == "edge":
            held = node.delegate
            scope = () if held is None else (ModuleCall(f"delegate {held + 1}", home(node)), *scope)
        # The quantize step after a float op is its reader's, and says nothing of the op.
        placement = result.nodes.get(node.origin or "")
        in_float = node.kind == "op" and placement is not None and placement.qparams is None
        return replace(node, scope=scope, qparams=None if in_float else node.qparams)

    regrouped = Graph(regroup(node) for node in fold_qdq(graph, crosses).nodes.values())
    regrouped = _of_method(regrouped, method) if method else regrouped
    nodes = list(unfold_bodies(regrouped).nodes.values())
    # The q/dq nodes in a body go with the op that runs it.
    origins = [
        None if node.kind in QDQ and SEPARATOR not in node.name else node.origin or node.name
        for node in nodes
    ]
    targets = {name: placement.actual for name, placement in result.nodes.items()}
    homes = [home(node) if node.kind == "op" else None for node in nodes]
    return View(
        stage,
        Hierarchy(Graph(nodes), keep_outermost=stage == "edge"),
        tuple(name if name in project.graph.nodes else None for name in origins),
        tuple(homes) if stage == "edge" else None,
        hosts(project.graph, set(filter(None, origins)), targets),
    )
