"""What a plan's rules mean for a graph, and the rules that a selection becomes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from hetq.errors import InputError, nearest
from hetq.graph.model import Graph
from hetq.plan.pins import impostor, with_pins
from hetq.plan.schema import HandoffMode, Plan, Rule


def requested_targets(plan: Plan, graph: Graph) -> dict[str, str]:
    """The target that the plan asks for, for each op."""
    targets = dict.fromkeys((node.name for node in graph.ops), plan.default)
    try:
        for rule in plan.rules:
            targets.update(dict.fromkeys(matches(rule, graph), rule.target))
        _nodes(plan.boundaries, graph)
        if not any(impostor(plan, graph, name) for name in plan.named_nodes):
            return targets
    except InputError:
        pass  # the first mismatch is one of a list
    raise InputError("\n".join(carry_over(plan, graph)[1]))


def carry_over(plan: Plan, graph: Graph) -> tuple[Plan, list[str]]:
    """The part of a plan that applies to this graph, and a line on each thing that does not."""
    lost: list[str] = []

    def same_nodes(names: Collection[str], graph: Graph) -> None:
        for name in _nodes(names, graph):
            if why := impostor(plan, graph, name):
                raise InputError(why)

    def fits(place: str, check: Callable[[Any, Graph], object], what: object) -> bool:
        try:
            check(what, graph)
        except InputError as error:
            lost.append(f"{place} of the plan: {error}")
            return False
        return True

    rules = []
    for index, rule in enumerate(plan.rules):
        place = f"rules[{index}]"
        checks: dict[str, Any] = {"modules": _modules, "nodes": same_nodes, "ops": _ops}
        kept = {
            kind: tuple(name for name in names if fits(place, check, [name]))
            for kind, check in checks.items()
            if (names := getattr(rule, kind))
        }
        # Without one of its selectors, a rule would match more than it did.
        if all(kept.values()) and fits(place, matches, rest := rule.model_copy(update=kept)):
            rules.append(rest)
    boundaries = {
        n: way for n, way in plan.boundaries.items() if fits("boundaries", same_nodes, [n])
    }
    if not lost:
        return plan, lost
    fitting = plan.model_copy(update={"rules": tuple(rules), "boundaries": boundaries})
    return with_pins(fitting, graph), lost


def with_handoff(plan: Plan, graph: Graph, tensor: str, mode: HandoffMode | None) -> Plan:
    """The plan with one tensor's hand-off set or, given None, left to the plan's default."""
    _nodes([tensor], graph)
    modes = {**plan.boundaries, tensor: mode}
    ordered = {name: modes[name] for name in graph.nodes if modes.get(name)}
    return with_pins(plan.model_copy(update={"boundaries": ordered}), graph)


def matches(rule: Rule, graph: Graph) -> set[str]:
    """The ops that a rule selects. Each of its names must match something."""
    selections = [
        select(names, graph)
        for select, names in ((_modules, rule.modules), (_nodes, rule.nodes), (_ops, rule.ops))
        if names
    ]
    selected = set.intersection(*selections)
    if rule.auto and rule.modules:
        # A search names the ops of the model's own `forward` one by one, and only if they move.
        selected = {name for name in selected if graph.nodes[name].scope}
    if not selected:
        raise InputError("no op matches all of its modules, nodes and ops at once.")
    return selected


def _modules(patterns: Iterable[str], graph: Graph) -> set[str]:
    selected: set[str] = set()
    for pattern in patterns:
        if fnmatchcase("", pattern) and pattern:
            selected.update(node.name for node in graph.ops)  # the model's own path is empty
            continue
        if pattern in graph.modules:
            paths = [pattern]
        else:
            paths = [path for path in graph.modules if fnmatchcase(path, pattern)]
        if not paths:
            raise InputError(f"no module matches {pattern!r}. {nearest(pattern, graph.modules)}")
        selected.update(*(graph.modules[path] for path in paths))
    return selected


def _nodes(names: Collection[str], graph: Graph) -> set[str]:
    for name in names:
        if name not in graph.nodes or graph.nodes[name].kind in ("input", "output"):
            known = (node.name for node in graph.ops)
            raise InputError(f"no op is named {name!r}. {nearest(name, known)}")
    return set(names)


def _ops(names: Iterable[str], graph: Graph) -> set[str]:
    spelt = {op: set(_spellings(op)) for op in dict.fromkeys(node.op for node in graph.ops)}
    selected: set[str] = set()
    for name in names:
        found = {op for op, spellings in spelt.items() if name in spellings}
        if not found:
            known = sorted(set().union(*spelt.values()))
            raise InputError(f"the model has no operator {name!r}. {nearest(name, known)}")
        selected |= found
    return {node.name for node in graph.ops if node.op in selected}


def _spellings(op: str) -> Iterator[str]:
    """`aten.relu_.default` answers to `relu_`, `aten.relu` and so on: in place or not."""
    yield op
    namespace, _, rest = op.partition(".")
    name, _, overload = rest.partition(".")
    for base in (name, name.removesuffix("_")):
        yield from (base, f"{namespace}.{base}", f"{base}.{overload}")
        yield f"{namespace}.{base}.{overload}"


def with_rules(plan: Plan, graph: Graph, rules: Iterable[Rule]) -> Plan:
    """The plan with `rules` last, and without the earlier rules that they wholly override."""
    added = tuple(rules)
    for rule in added:
        plan.target(rule.target)
    covered = set().union(*(matches(rule, graph) for rule in added))
    kept = []
    for rule in plan.rules:
        if not matches(rule, graph) <= covered:
            modules = tuple(m for m in rule.modules if not _modules([m], graph) <= covered)
            nodes = tuple(name for name in rule.nodes if name not in covered)
            kept.append(rule.model_copy(update={"modules": modules, "nodes": nodes}))
    return with_pins(plan.model_copy(update={"rules": (*kept, *added)}), graph)


def with_selection(plan: Plan, graph: Graph, target: str, selection: Collection[str]) -> Plan:
    """The plan with these ops on `target`, by whole modules wherever they are selected."""
    left = _nodes(selection, graph)
    if left and left <= _placed_by_hand(plan, graph, target):
        return plan
    modules = []
    for path, members in graph.modules.items():
        if members <= left:
            modules.append(path)
            left -= members
    nodes = tuple(node.name for node in graph.ops if node.name in left)
    rules = [Rule(target=target, modules=tuple(modules))] if modules else []
    return with_rules(plan, graph, [*rules, Rule(target=target, nodes=nodes)] if nodes else rules)


def _placed_by_hand(plan: Plan, graph: Graph, target: str) -> set[str]:
    """The ops that the user's own rules put on a target."""
    placed: set[str] = set()
    for rule in plan.rules:
        if rule.target == target and not rule.auto:
            placed |= matches(rule, graph)
        elif placed:
            placed -= matches(rule, graph)
    return placed
