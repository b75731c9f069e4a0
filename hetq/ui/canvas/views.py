"""The three views of a model, each as a hierarchy that is linked to the ATen graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hetq.errors import HetqError
from hetq.graph.bodies import SEPARATOR, unfold_bodies
from hetq.graph.folding import QDQ, adopt_qdq, fold_qdq
from hetq.graph.hierarchy import Hierarchy
from hetq.graph.model import Graph, ModuleCall, Node, Stage
from hetq.plan import PORTABLE
from hetq.result import Result

if TYPE_CHECKING:
    from hetq.project import Project

STAGES: Mapping[Stage, str] = {"aten": "ATen", "quantized": "Quantized", "edge": "Edge"}


@dataclass(frozen=True, eq=False)
class View:
    stage: Stage
    tree: Hierarchy
    origins: tuple[str | None, ...]
    """For each node, the ATen node that it stands for. A q/dq node of hetq's stands for none."""
    homes: tuple[str | None, ...] | None = None
    """For each op of the Edge graph, its target: the parts of one ATen op may run apart."""

    def parts(self, name: str) -> range:
        """The indices of a node and of the nodes of its bodies, which come just before it."""
        first = last = self.tree.index[name]
        while first and self.tree.nodes[first - 1].name.startswith(name + SEPARATOR):
            first -= 1
        return range(first, last + 1)


def aten_view(graph: Graph) -> View:
    graph = unfold_bodies(adopt_qdq(graph))
    origins = (name.partition(SEPARATOR)[0] for name in graph.nodes)
    return View("aten", Hierarchy(graph), tuple(origins))


def lowered_view(project: "Project", stage: Stage, result: Result | None) -> View:
    graph = project.view(stage)
    if graph is None or result is None:
        raise HetqError(f"There is no {STAGES[stage]} graph, as lowering failed. See Debug.")

    def home(node: Node) -> str:
        return PORTABLE if node.delegate is None else result.delegates[node.delegate].target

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
        if stage == "edge" and node.delegate is None:
            scope = ()
        elif stage == "edge" and node.delegate is not None:
            scope = (ModuleCall(f"delegate {node.delegate + 1}", home(node)), *scope)
        return replace(node, scope=scope)

    regrouped = Graph(regroup(node) for node in fold_qdq(graph, crosses).nodes.values())
    nodes = list(unfold_bodies(regrouped).nodes.values())
    origins = [None if node.kind in QDQ else node.origin or node.name for node in nodes]
    homes = [home(node) if node.kind == "op" else None for node in nodes]
    return View(
        stage,
        Hierarchy(Graph(nodes), keep_outermost=stage == "edge"),
        tuple(name if name in project.graph.nodes else None for name in origins),
        tuple(homes) if stage == "edge" else None,
    )
