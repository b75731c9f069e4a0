"""Measuring each recovery: the plan is built and run once more, with that one switched."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hetq.backends import registry
from hetq.errors import HetqError
from hetq.jobs.job import Work
from hetq.pipeline.build import Build
from hetq.plan import Plan
from hetq.results.recovery import Recovery
from hetq.results.result import Fix, Result

_KINDS: dict[str, tuple[str, dict[bool, str | bool]]] = {
    "rounding": ("Compensated rounding", {True: "compensated", False: "nearest"}),
    "equalize": ("Equalized channels", {True: True, False: False}),
}
"""By option: its title, and the values that turn it on and off."""
_WORTH_A_FIX_DB = 0.2


class Switch(NamedTuple):
    option: str
    on: bool
    targets: tuple[str, ...]

    def flipped(self, plan: Plan) -> Plan:
        value = {self.option: _KINDS[self.option][1][not self.on]}
        changed = {
            name: target.model_copy(update={"options": target.options | value})
            for name, target in plan.targets.items()
            if name in self.targets
        }
        return plan.model_copy(update={"targets": plan.targets | changed})


def switches(result: Result) -> Iterator[Switch]:
    """Those of the targets that run something."""
    used, found = {node.actual for node in result.nodes.values()}, defaultdict(list)
    for name, adapter in registry.adapters(result.plan).items():
        for state in adapter.create().recoveries.items() if name in used else ():
            found[state].append(name)
    return (Switch(option, on, tuple(names)) for (option, on), names in found.items())


def recoveries(now: Build, work: Work) -> tuple[Recovery, ...]:
    def run(plan: Plan) -> Result:
        build = now.with_plan(plan)
        return build.verify(build.confirm(work), work, explain=False).result

    if not (present := (result := run(now.plan)).accuracy):
        raise HetqError(f"The plan gives no program to measure. {result.obstacle.message}")
    found = []
    for switch in switches(result):
        if other := (tried := run(switch.flipped(now.plan))).accuracy:
            title, on = _KINDS[switch.option][0], switch.on
            both = (present, other) if on else (other, present)
            each = Recovery(switch.option, title, switch.targets, on, *both, None)
            better = (-each.gain_db if on else each.gain_db) >= _WORTH_A_FIX_DB
            if better and (tried.ok or not result.ok):
                label = f"Turn {'off' if on else 'on'} {title.lower()}"
                each = replace(each, fix=Fix(f"{label} ({', '.join(switch.targets)})", tried.plan))
            found.append(each)
    return tuple(found)
