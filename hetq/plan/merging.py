"""Carries what was found for an earlier plan over to the plan as it has been edited since."""

from hetq.errors import InputError
from hetq.plan.schema import Plan, Require, Rule


def heirs(before: Plan, after: Plan) -> dict[str, str]:
    """The present name of each earlier target that is still there.

    A target was renamed if a new name has its settings or, failing that, its backend and its turn.
    """
    found = {name: name for name in before.targets if name in after.targets}
    in_turn = dict(zip(before.targets, after.targets, strict=False))
    for name, target in before.targets.items():
        new = [n for n in after.targets if n not in before.targets and n not in found.values()]
        same = [n for n in new if after.targets[n] == target]
        alike = [
            n for n in new if n == in_turn.get(name) and after.targets[n].backend == target.backend
        ]
        if name not in found and (same or alike):
            found[name] = [*(n for n in same if n in alike), *same, *alike][0]
    return found


def with_found(plan: Plan, base: Plan, found: Plan, *, keep_rules: bool) -> Plan:
    """`plan` with the rules and the goal of `found`, which a search made from `base`.

    Every rule and requirement that was added or changed since `base` stays.
    """
    names = heirs(base, plan)
    rules = [rule for rule in found.rules if rule.auto]
    if gone := next((rule.target for rule in rules if rule.target not in names), None):
        raise InputError(
            f"That plan uses {gone}, which has been removed. Undo that, or search again."
        )
    replaced = [] if keep_rules else [_renamed(r, names) for r in base.rules if r.target in names]
    own = [r for r in plan.rules if not r.auto and not any(_within(r, old) for old in replaced)]
    goal = {
        key: getattr(found.require, key)
        for key in Require.model_fields.keys() - {"no_fallback"}
        if getattr(plan.require, key) == getattr(base.require, key)
    }
    rules = [*(_renamed(rule, names) for rule in rules), *own]
    require = plan.require.model_copy(update=goal)
    return plan.model_copy(update={"rules": tuple(rules), "require": require})


def _renamed(rule: Rule, names: dict[str, str]) -> Rule:
    return rule.model_copy(update={"target": names[rule.target]})


def _within(rule: Rule, earlier: Rule) -> bool:
    """Whether it is the earlier rule, or what later ones have left of that."""
    kinds = ("methods", "modules", "nodes", "ops")
    narrower = all(set(getattr(rule, kind)) <= set(getattr(earlier, kind)) for kind in kinds)
    return narrower and rule.target == earlier.target
