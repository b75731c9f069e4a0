"""The gestures of the Cost, Auto and Accuracy pages."""

from hetq.errors import InputError
from hetq.plan import Plan
from hetq.plan.pins import with_pins
from hetq.plan.schema import Device, Speed, Transfers
from hetq.results.proposal import Goal
from hetq.ui.gestures.forms import (
    typed_figures,
    typed_numbers,
    typed_path,
)
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.snapshot import RECOVERIES, Step
from hetq.ui.session.tab import Tab, Trace


@gesture
def save_device(tab: Tab, fields: dict[str, str]) -> None:
    cpu, times = typed_figures(Speed, fields, "cpu:"), typed_figures(Device, fields, "device:")
    if cpu and times:
        raise InputError(
            "Give the CPU's own figures or how many times this host it takes, not both."
        )
    free = "shared" in fields
    transfers = Transfers() if free else typed_figures(Transfers, fields, "transfers:")
    figures = {"cpu": cpu, "cpu_times_host": times and times.cpu_times_host, "transfers": transfers}
    tab.studio.edit(
        "Change the device's figures",
        lambda p: p.model_copy(update={"device": p.device.model_copy(update=figures)}),
    )
    tab.drafts.drop("device")


@gesture
def load_etdump(tab: Tab, fields: dict[str, str]) -> None:
    if not (path := typed_path(fields["etdump"])):
        raise InputError("Give the path of an ETDump, or upload one.")
    mhz = typed_numbers(fields, "clock:").get("mhz")
    tab.trace, tab.overlay_name = Trace(tab.program, path, mhz), "device_time"


@gesture
def forget_etdump(tab: Tab) -> None:
    tab.trace = None
    tab.drafts.drop("etdump")


@gesture
def find_plan(tab: Tab, fields: dict[str, str]) -> None:
    figures = typed_figures(Goal, fields, "goal:") or Goal()
    chosen = {"keep_rules": "keep_rules" in fields, "minimize": fields.get("minimize", "time")}
    goal = Goal.of(dict(figures) | chosen)
    goal.require(tab.now.plan)
    typed = {"keep_rules": ""} | fields
    tab.studio.searcher.search(tab.now.subject, tab.now.opened, goal, typed)


@gesture
def measure_sensitivity(tab: Tab) -> None:
    tab.studio.searcher.measure(tab.now.subject, tab.now.opened)


@gesture
def cancel_search(tab: Tab) -> None:
    tab.studio.searcher.cancel()


@gesture
def apply_candidate(tab: Tab, index: int) -> None:
    found = tab.studio.searcher.about(tab.now.subject)
    tab.studio.edit(
        "Apply a plan that was found",
        lambda plan: with_pins(found.applied_to(plan, index), tab.now.graph),
    )


@gesture
def measure_recoveries(tab: Tab) -> None:
    tab.studio.ask(tab.now, RECOVERIES, lambda project: project.recoveries(), Step.CHECKED)


@gesture
def recover(tab: Tab, label: str) -> None:
    seen, fixes = tab.now.plan, (each.fix for each in tab.now.answers.get(RECOVERIES, ()))
    fix = next((fix for fix in fixes if fix and fix.label == label), None)

    def fixed(plan: Plan) -> Plan:
        if not fix or plan != seen:
            raise InputError("That gain is out of date: the plan has changed since.")
        return fix.plan

    tab.studio.edit(label, fixed)
