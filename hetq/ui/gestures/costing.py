"""The gestures of the Cost and Auto pages."""

from hetq.errors import InputError
from hetq.plan import load_plan
from hetq.plan.pins import with_pins
from hetq.proposal import Goal
from hetq.ui.gestures.forms import typed_numbers, typed_path
from hetq.ui.session.tab import Tab, Trace


def save_device(tab: Tab, fields: dict[str, str]) -> None:
    device: dict[str, object] = dict(typed_numbers(fields, "device:"))
    if cpu := typed_numbers(fields, "cpu:"):
        device["cpu"] = cpu
    if (transfers := typed_numbers(fields, "transfers:")) or "shared" in fields:
        device["transfers"] = transfers
    plan = load_plan(tab.now.plan.to_dict() | {"device": device})
    tab.studio.edit("Change the device's figures", lambda project: project.edit(plan))


def load_etdump(tab: Tab, fields: dict[str, str]) -> None:
    if not (path := typed_path(fields["etdump"])):
        raise InputError("Give the path of an ETDump, or upload one.")
    mhz = typed_numbers(fields, "clock:").get("mhz", 1000)
    tab.trace, tab.overlay_name = Trace(tab.now.revision, path, mhz), "device_time"


def forget_etdump(tab: Tab) -> None:
    tab.trace = None


def find_plan(tab: Tab, fields: dict[str, str]) -> None:
    goal = Goal.of(typed_numbers(fields, "goal:") | {"keep_rules": "keep_rules" in fields})
    goal.require(tab.now.plan)
    tab.studio.searcher.search(tab.now.subject, tab.now.opened, goal, fields)


def measure_sensitivity(tab: Tab) -> None:
    tab.studio.searcher.measure(tab.now.subject, tab.now.opened)


def cancel_search(tab: Tab) -> None:
    tab.studio.searcher.cancel()


def apply_candidate(tab: Tab, index: int) -> None:
    """Only the search's own rules change, so whatever was edited since it began is kept."""
    found = tab.studio.searcher.about(tab.now.subject)
    if not (found.proposal and found.goal and index in range(len(found.proposal.candidates))):
        raise InputError("That plan is out of date: search again.")
    chosen, plan = found.proposal.candidates[index].plan, tab.now.plan
    own = [rule for rule in plan.rules if found.goal.keep_rules and not rule.auto]
    rules = [*(rule for rule in chosen.rules if rule.auto), *own]
    merged = load_plan(plan.to_dict() | {"rules": rules, "require": chosen.require})
    tab.studio.edit(
        "Apply a plan that was found",
        lambda project: project.edit(with_pins(merged, project.graph)),
    )


GESTURES = (
    save_device,
    load_etdump,
    forget_etdump,
    find_plan,
    measure_sensitivity,
    cancel_search,
    apply_candidate,
)
