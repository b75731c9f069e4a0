"""Plans: targets, and the rules that put ops on them. Nothing in this package imports torch."""

from hetq.plan.files import PlanSource, load_plan, parse_plan
from hetq.plan.schema import PORTABLE, Plan, Require, Rule, Target

__all__ = [
    "PORTABLE",
    "Plan",
    "PlanSource",
    "Require",
    "Rule",
    "Target",
    "load_plan",
    "parse_plan",
]
