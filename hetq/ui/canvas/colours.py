"""The palette, and the colour that each target keeps."""

from collections.abc import Mapping
from itertools import chain, count, cycle

from hetq.plan import PORTABLE, Plan
from hetq.plan.merging import heirs
from hetq.seen.values import UNPLACED, Seen

# Mostly the hues of Okabe and Ito, which stay apart under colour blindness, at a lightness that
# reads on white and on near-black.
PALETTE = ("#3b8eea", "#e69f00", "#10a37f", "#cc79a7", "#9b4fd6", "#d55e00", "#a3b824", "#6fd8d0")
GREY = "#8a8f98"
RAMP = ("#8fa3bf", "#5b8fd9", "#8d6bd1", "#d1569a", "#f2762e")
"""From unremarkable to extreme."""


def numbered(known: Mapping[str, int], before: Plan, after: Plan) -> dict[str, int]:
    """Each target's place in the palette. One that has gone is remembered, for when it is back."""
    numbers = {new: known[old] for old, new in heirs(before, after).items() if old in known}
    for name in (name for name in after.targets if name not in numbers):
        wishes = chain([known.get(name, 0)], count())
        numbers[name] = next(n for n in wishes if n not in numbers.values())
    return {**known, **numbers}


def target_colours(
    known: Mapping[str, int], plan: Plan, other: Plan | None = None
) -> dict[str, str]:
    """Another plan's targets have the colours of their namesakes in the plan."""
    both = plan.model_copy(update={"targets": plan.targets | (other.targets if other else {})})
    numbers = numbered(known, plan, both)
    return {name: PALETTE[numbers[name] % len(PALETTE)] for name in both.targets} | {PORTABLE: GREY}


def colours_of(seen: Seen) -> dict[str, str]:
    """The same in each of its methods, and in a project that goes on from it."""
    results = [method.result for method in seen.methods]
    names = (name for result in results for name in result.plan.targets)
    held = (delegate.target for result in results for delegate in result.delegates)
    asked = (node.requested for node in seen.result.nodes.values())
    plain = dict.fromkeys([PORTABLE, UNPLACED], GREY)
    targets = (name for name in dict.fromkeys(chain(names, held, asked)) if name not in plain)
    return dict(zip(targets, cycle(PALETTE))) | plain
