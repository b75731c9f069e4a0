"""What an op is, apart from its name. Export numbers ops in order, so names shift with a change."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256

from hetq.graph.model import Graph, Node
from hetq.plan.schema import Plan


@lru_cache(maxsize=2)
def _kin(graph: Graph) -> Mapping[tuple[str, str, str], Mapping[str, int]]:
    """The ops of each operator in each module, numbered."""
    kin: dict[tuple[str, str, str], dict[str, int]] = defaultdict(dict)
    for node in graph.ops:
        members = kin[node.method, node.module, node.op]
        members[node.name] = len(members) + 1
    return kin


def pin(graph: Graph, node: Node) -> str:
    """Its module and operator. Where those leave doubt, also its turn and its neighbours."""
    graph = graph.whole
    kin = _kin(graph)[graph.nodes[node.name].method, node.module, node.op]
    what = f"{node.op} in {node.module or 'the model'}"
    if node.module and len(kin) == 1:
        return what
    around = [
        [(graph.nodes[name].module, graph.nodes[name].op) for name in names]
        for names in (node.inputs, graph.dag.successors(node.name))
    ]
    digest = sha256(repr((around, [weight.name for weight in node.weights])).encode())
    return f"{what}, {kin[node.name]} of {len(kin)}, {digest.hexdigest()[:6]}"


def with_pins(plan: Plan, graph: Graph) -> Plan:
    """The plan with a pin for each op that it names, and no others."""
    named = plan.named_nodes
    pins = {node.name: pin(graph, node) for node in graph.whole.ops if node.name in named}
    return plan.model_copy(update={"pins": pins})


def impostor(plan: Plan, graph: Graph, name: str) -> str | None:
    """Says so if the op of this name is not the one that the plan meant."""
    meant = plan.pins.get(name)
    if meant is None or (found := pin(graph, graph.nodes[name])) == meant:
        return None
    heirs = (node.name for node in graph.ops if meant.startswith(f"{node.op} in {node.module}"))
    heir = next((each for each in heirs if pin(graph, graph.nodes[each]) == meant), None)
    cure = f"That op is now {heir!r}." if heir else "If it is the same op, delete its pin."
    return f"{name!r} was {meant}, but is now {found}. {cure}"
