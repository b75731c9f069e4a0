"""The fewest names that put each op on its target: whole modules, then their exceptions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from hetq.graph.model import Graph
from hetq.plan.pins import with_pins
from hetq.plan.rules import requested_targets
from hetq.plan.schema import Plan, Rule


def with_placement(
    plan: Plan, graph: Graph, wanted: Mapping[str, str], kept: Sequence[Rule]
) -> Plan:
    """The plan with rules, marked `auto`, for the ops in `wanted`. The `kept` rules come last."""
    own: dict[str, list[str]] = defaultdict(list)
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for node in graph.ops:
        if node.name in wanted:
            own[path := node.module].append(wanted[node.name])
            while path:
                children[parent := path.rpartition(".")[0]][path] = None
                path = parent
    targets = list(dict.fromkeys(wanted.values()))

    @cache
    def names(path: str, target: str) -> int:
        """How many are needed below a module that is on this target."""
        strays = sum(other != target for other in own[path])
        # A node's name is longer to read than a module's, and needs a pin.
        return 2 * strays + sum(best(child, target)[0] for child in children[path])

    def best(path: str, inherited: str) -> tuple[int, str]:
        choices = ((names(path, t) + (t != inherited), t) for t in (inherited, *targets))
        return min(choices, key=lambda choice: choice[0])

    layers: dict[tuple[int, str], list[str]] = defaultdict(list)

    def descend(path: str, inherited: str, depth: int) -> None:
        for child in children[path]:
            if (target := best(child, inherited)[1]) != inherited:
                layers[depth, target].append(child)
            descend(child, target, depth + (target != inherited))

    def worded(everything: str) -> list[Rule]:
        layers.clear()
        descend("", everything, 0)
        rules = [] if everything == plan.default else [_everything(graph, everything)]
        for (_, target), modules in sorted(layers.items(), key=lambda layer: layer[0][0]):
            rules.append(Rule(target=target, modules=tuple(modules), auto=True))
        placed = requested_targets(bare.model_copy(update={"rules": tuple(rules)}), graph)
        for target in targets:
            if nodes := [n for n, t in wanted.items() if t == target and placed[n] != target]:
                rules.append(Rule(target=target, nodes=tuple(nodes), auto=True))
        return rules

    def length(rules: list[Rule]) -> int:
        return sum(1 + len(rule.modules) + 2 * len(rule.nodes) + len(rule.ops) for rule in rules)

    bare = plan.model_copy(update={"boundaries": {}, "pins": {}})
    bases = [plan.default, *targets] if graph.modules or len(targets) == 1 else [plan.default]
    rules = min(map(worded, dict.fromkeys(bases)), key=length)
    return with_pins(plan.model_copy(update={"rules": (*rules, *kept)}), graph)


def _everything(graph: Graph, target: str) -> Rule:
    """No module holds the ops of the model's own `forward`, which are named one by one later."""
    if graph.modules:
        return Rule(target=target, modules=("*",), auto=True)
    return Rule(target=target, ops=tuple(dict.fromkeys(node.op for node in graph.ops)), auto=True)
