"""Putting ops on targets, taking that back, and asking for the program."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from hetq.errors import InputError
from hetq.inputs.sources import EXAMPLE
from hetq.plan import Plan
from hetq.ui import text
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Tab

if TYPE_CHECKING:
    from hetq.project import Project

Download = Literal["pte", "script.zip", "etrecord", "firmware.zip"]


@gesture
def hover(tab: Tab, target: str | None) -> None:
    tab.hovered = target


@gesture
def drop(tab: Tab, target: str | None) -> None:
    tab.dragging, tab.hovered, tab.previews = False, None, {}
    if target is not None:
        place(tab, target)


@gesture
def place(tab: Tab, target: str) -> None:
    _place(tab, lambda plan: target)


@gesture
def place_by_number(tab: Tab, number: Annotated[int, Field(ge=1)]) -> None:
    _place(tab, lambda plan: dict(enumerate(plan.targets, 1)).get(number))


@gesture
def undo(tab: Tab, revision: int | None = None) -> None:
    """With a `revision`, only the change that led to that one."""

    def back(project: "Project") -> None:
        if revision not in (None, tab.studio.now.revision):
            raise InputError("There has been another edit since, so nothing was undone.")
        project.undo()

    tab.once_open(lambda: tab.studio.act("Undo", back))


@gesture
def redo(tab: Tab) -> None:
    tab.once_open(lambda: tab.studio.act("Redo", lambda project: project.redo()))


@gesture
def build(tab: Tab, download: Download = "pte") -> None:
    tab.awaited = tab.now.revision, download


@gesture
def build_on_example(tab: Tab, download: Download) -> None:
    eval_data = tab.now.sources.eval_data
    tab.studio.act("Calibrate on the example inputs", lambda p: p.set_data(EXAMPLE, eval_data))
    tab.dialog, tab.awaited = None, (tab.studio.now.revision, download)


@gesture
def fix(tab: Tab, key: str, label: str) -> None:
    finding = tab.now.finding(key)

    def fixed(plan: Plan) -> Plan:
        chosen = next((each for each in finding.fixes if each.label == label), None)
        if not chosen or plan != tab.now.plan:
            raise InputError("That fix is out of date: the plan has changed since.")
        return chosen.plan

    tab.studio.edit(label, fixed)
    tab.select(finding.nodes, reveal=True)


def _place(tab: Tab, choose: Callable[[Plan], str | None]) -> None:
    """The target is chosen once there is a plan, but the ops are those selected now."""
    ops, method = tab.selected_ops, tab.method
    if not ops:
        raise InputError("Select some ops first. Inputs, outputs and q/dq nodes cannot be placed.")

    def act() -> None:
        if (target := choose(tab.studio.now.plan)) is not None:
            label = f"Place {text.count(len(ops), 'op')} on {target}" + (
                f" in {method}" if method else ""
            )
            tab.studio.act(label, lambda project: project.place_selection(target, ops, method))

    tab.once_open(act)
