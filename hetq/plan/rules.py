"""What a plan's rules mean for a graph, and the rules that a selection becomes."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from hetq.errors import InputError, nearest
from hetq.graph.model import Graph
from hetq.plan.schema import Plan, Rule


def requested_targets(plan: Plan, graph: Graph) -> dict[str, str]:
    """The target that the plan asks for, for each op."""
    targets = dict.fromkeys((node.name for node in graph.ops), plan.default)
    for index, rule in enumerate(plan.rules):
        try:
            targets.update(dict.fromkeys(matches(rule, graph), rule.target))
        except InputError as error:
            raise InputError(f"rules[{index}] of the plan: {error}") from None
    try:
        _nodes(plan.boundaries, graph)
    except InputError as error:
        raise InputError(f"boundaries of the plan: {error}") from None
    return targets


def matches(rule: Rule, graph: Graph) -> set[str]:
    """The ops that a rule selects. Each of its names must match something."""
    selections = [
        select(names, graph)
        for select, names in ((_modules, rule.modules), (_nodes, rule.nodes), (_ops, rule.ops))
        if names
    ]
    selected = set.intersection(*selections)
    if not selected:
        raise InputError("no op matches all of its modules, nodes and ops at once.")
    return selected


def _modules(patterns: Iterable[str], graph: Graph) -> set[str]:
    selected: set[str] = set()
    for pattern in patterns:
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
    return plan.model_copy(update={"rules": (*kept, *added)})


def with_selection(plan: Plan, graph: Graph, target: str, selection: Collection[str]) -> Plan:
    """The plan with these ops on `target`, by whole modules wherever they are selected."""
    left = _nodes(selection, graph)
    modules = []
    for path, members in graph.modules.items():
        if members <= left:
            modules.append(path)
            left -= members
    nodes = tuple(node.name for node in graph.ops if node.name in left)
    rules = [Rule(target=target, modules=tuple(modules))] if modules else []
    return with_rules(plan, graph, [*rules, Rule(target=target, nodes=nodes)] if nodes else rules)
