"""The gestures of the Plan and Boundaries pages."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from hetq.backends import registry
from hetq.errors import InputError
from hetq.plan import Plan, load_plan, parse_plan
from hetq.plan.pins import with_pins
from hetq.plan.rules import requested_targets, with_handoff
from hetq.plan.schema import HandoffMode
from hetq.saving import Keeper, PlanFileChanged
from hetq.ui.gestures.forms import (
    errors_in_dialog,
    typed_path,
)
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Dialog, Tab

if TYPE_CHECKING:
    from hetq.project import Project


@gesture
def show_boundary(tab: Tab, tensor: str, reveal: bool = False) -> None:
    crossings = [b for b in tab.result.boundaries if b.tensor == tensor] if tab.result else []
    tab.select([tensor, *(name for b in crossings for name in b.consumers)], reveal=reveal)
    tab.dialog = Dialog("boundary", {"tensor": tensor})


@gesture
def set_handoff(tab: Tab, tensor: str, mode: HandoffMode | None) -> None:
    tab.studio.edit(
        f"Hand off {tensor}: {mode or 'default'}",
        lambda plan: with_handoff(plan, tab.now.graph, tensor, mode),
    )


@gesture
def default_handoff(tab: Tab, mode: HandoffMode) -> None:
    _set(tab, f"Hand-off: {mode}", handoff=mode)


@gesture
def quantized_io(tab: Tab, on: bool) -> None:
    _set(tab, f"{'Integer' if on else 'Float'} inputs and outputs", quantized_io=on)


@gesture
def edit_plan(tab: Tab, fields: dict[str, str]) -> None:
    tab.drafts.note("plan", "text", fields["text"])
    try:
        _with_typed_plan(tab, lambda plan: None)
    except InputError as error:
        tab.plan_error = tab.now.revision, str(error)


@gesture
def save_again(tab: Tab) -> None:
    tab.studio.keep(lambda _: None)
    if problem := tab.now.kept.problem:
        tab.say(problem, "error")


@gesture
def dismiss_notes(tab: Tab) -> None:
    tab.studio.keep(lambda keeper: keeper.notes.clear())


@gesture
def write_plan(tab: Tab, fields: dict[str, str], overwrite: bool = False) -> None:
    if not (path := typed_path(fields["path"])):
        raise InputError("Give the path of the file to write.")
    try:
        write = partial(tab.now.kept.write_plan_file, path, overwrite=overwrite)
        _with_typed_plan(tab, write, plan=path)
    except PlanFileChanged as error:
        tab.dialog = Dialog("conflict", {"path": path, "reason": str(error)})
    else:
        tab.dialog = None
        tab.drafts.drop("file")
        tab.say(f"Wrote {path}.")


@gesture
def read_plan(tab: Tab, path: str) -> None:
    def read(project: "Project") -> None:
        project.edit(load_plan(path))
        tab.now.kept.note_plan_file(path)

    with errors_in_dialog(tab):
        tab.studio.act("Read the plan file", read, plan=path)
        tab.drafts.drop("plan")
        tab.dialog = None


@gesture
def keep_variant(tab: Tab, fields: dict[str, str]) -> None:
    def add(plan: Plan) -> None:
        keeper = tab.now.kept
        if not (name := fields["name"].strip()):
            raise InputError("Give the variant a name.")
        if name in keeper.variants:
            raise InputError(f"There is already a variant named {name!r}.")
        keeper.variants = keeper.variants | {name: plan}

    _with_typed_plan(tab, add)
    tab.drafts.drop("variant")


@gesture
def use_variant(tab: Tab, name: str) -> None:
    if plan := tab.now.kept.variants.get(name):
        tab.studio.edit(f"Use {name}", lambda _: plan)


@gesture
def delete_variant(tab: Tab, name: str, sure: bool = False) -> None:
    def delete(keeper: Keeper) -> None:
        keeper.variants = {key: plan for key, plan in keeper.variants.items() if key != name}

    tab.dialog = None if sure else Dialog("delete", {"name": name})
    if sure:
        tab.studio.keep(delete)


@gesture
def compare_with(tab: Tab, name: str | None) -> None:
    tab.compare(name)


def _set(tab: Tab, label: str, **changes: object) -> None:
    tab.studio.edit(label, lambda plan: plan.model_copy(update=changes))


def _with_typed_plan(tab: Tab, use: Callable[[Plan], object], **sources: str) -> None:
    """Uses the plan that the page shows. If it was typed, it is applied too, or neither is."""

    def act(project: "Project") -> None:
        plan = project.plan
        if (typed := tab.drafts.of("plan").get("text")) is not None:
            registry.adapters(plan := parse_plan(typed))
            requested_targets(
                plan, project.graph
            )  # old pins must hold before new ones replace them
            plan = with_pins(plan, project.graph)
        use(plan)
        project.edit(plan)

    tab.studio.act("Edit the plan", act, **sources)
    tab.drafts.drop("plan")
    tab.plan_error = None
