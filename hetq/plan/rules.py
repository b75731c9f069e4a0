"""What a plan's rules mean for a graph, and the rules that a selection becomes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from fnmatch import fnmatchcase
from typing import Any

from hetq.errors import InputError, nearest
from hetq.graph.model import Graph
from hetq.plan.pins import impostor, with_pins
from hetq.plan.schema import HandoffMode, Plan, Rule


def requested_targets(plan: Plan, graph: Graph) -> dict[str, str]:
    """The target that the plan asks for, for each op of each method."""
    graph = graph.whole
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
    graph, lost = graph.whole, list[str]()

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
        checks: dict[str, Any] = _SELECTORS | {"nodes": same_nodes}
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
    graph = graph.whole
    given = ((select, getattr(rule, kind)) for kind, select in _SELECTORS.items())
    selections = [select(names, graph) for select, names in given if names]
    selected = set.intersection(*selections)
    if rule.auto and rule.modules:
        # A search names the ops of the model's own `forward` one by one, and only if they move.
        selected = {name for name in selected if graph.nodes[name].scope}
    if not selected:
        raise InputError("no op matches all of its modules, nodes and ops at once.")
    return selected


def _methods(names: Iterable[str], graph: Graph) -> set[str]:
    methods = graph.methods or {"forward": frozenset(node.name for node in graph.ops)}
    for name in names:
        if name not in methods:
            raise InputError(f"the model has no method {name!r}. {nearest(name, methods)}")
    return set().union(*map(methods.__getitem__, names))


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
    return {*names, *(graph.twins[name] for name in names if name in graph.twins)}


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


_SELECTORS: dict[str, Any] = {
    "methods": _methods,
    "modules": _modules,
    "nodes": _nodes,
    "ops": _ops,
}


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
    graph, added = graph.whole, tuple(rules)
    for rule in added:
        plan.target(rule.target)
    covered = set().union(*(matches(rule, graph) for rule in added))
    kept = []
    for rule in plan.rules:
        if not matches(rule, graph) <= covered:
            modules = tuple(m for m in rule.modules if not _modules([m], graph) <= covered)
            nodes = tuple(name for name in rule.nodes if not _nodes([name], graph) <= covered)
            kept.append(rule.model_copy(update={"modules": modules, "nodes": nodes}))
    return with_pins(plan.model_copy(update={"rules": (*kept, *added)}), graph)


def with_selection(plan: Plan, graph: Graph, target: str, selection: Collection[str]) -> Plan:
    """The plan with these ops on `target`, by whole modules wherever they are selected."""
    named, shown, graph = _nodes(selection, graph.whole), graph, graph.whole
    # An op of a graph that stands for several methods alike is that op in each of them.
    left = set(selection) if shown is graph else named
    if left and left <= _placed_by_hand(plan, graph, target):
        return plan
    scopes: dict[tuple[str, ...], Set[str]] = {(): graph.nodes.keys()}
    scopes |= {(name,): ops for name, ops in graph.methods.items()}
    rules = []
    for methods, scope in scopes.items():
        modules = []
        for path, members in graph.modules.items():
            if (own := set(members & scope)) and own <= left:
                modules.append(path)
                left -= own
        rules += [Rule(target=target, methods=methods, modules=tuple(modules))] if modules else []
    for methods, scope in scopes.items():
        nodes = []
        for node in (node for node in graph.ops if node.name in left):
            if (
                node.name in (own := _nodes([name := node.twin or node.name], graph) & scope)
                and own <= left
            ):
                nodes.append(name)
                left -= own
        rules += [Rule(target=target, methods=methods, nodes=tuple(nodes))] if nodes else []
    return with_rules(plan, graph, rules)


def _placed_by_hand(plan: Plan, graph: Graph, target: str) -> set[str]:
    """The ops that the user's own rules put on a target."""
    placed: set[str] = set()
    for rule in plan.rules:
        if rule.target == target and not rule.auto:
            placed |= matches(rule, graph)
        elif placed:
            placed -= matches(rule, graph)
    return placed
