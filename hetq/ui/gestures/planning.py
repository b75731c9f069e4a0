"""The gestures of the Plan and Boundaries pages."""

from hetq.errors import InputError
from hetq.plan import parse_plan
from hetq.plan.pins import with_pins
from hetq.plan.rules import requested_targets, with_handoff
from hetq.plan.schema import HandoffMode
from hetq.saving import Keeper, PlanFileChanged
from hetq.ui.gestures.forms import errors_in_dialog, typed_path
from hetq.ui.session.tab import Dialog, Tab


def show_boundary(tab: Tab, tensor: str, reveal: bool = False) -> None:
    crossings = [b for b in tab.result.boundaries if b.tensor == tensor] if tab.result else []
    tab.select([tensor, *(name for b in crossings for name in b.consumers)], reveal=reveal)
    tab.dialog = Dialog("boundary", {"tensor": tensor})


def set_handoff(tab: Tab, tensor: str, mode: HandoffMode | None) -> None:
    tab.studio.edit(
        f"Hand off {tensor}: {mode or 'default'}",
        lambda project: project.edit(with_handoff(project.plan, project.graph, tensor, mode)),
    )


def default_handoff(tab: Tab, mode: HandoffMode) -> None:
    _set(tab, f"Hand-off: {mode}", handoff=mode)


def quantized_io(tab: Tab, on: bool) -> None:
    _set(tab, f"{'Integer' if on else 'Float'} inputs and outputs", quantized_io=on)


def edit_plan(tab: Tab, fields: dict[str, str]) -> None:
    try:
        plan, graph = parse_plan(fields["text"]), tab.now.opened.graph
        requested_targets(plan, graph)  # the old pins must hold before new ones replace them
        tab.studio.edit("Edit the plan", lambda project: project.edit(with_pins(plan, graph)))
        tab.plan_error = None
    except InputError as error:
        tab.plan_error = tab.now.revision, str(error)


def save_again(tab: Tab) -> None:
    tab.studio.keep(lambda _: None)
    if problem := tab.now.kept.problem:
        tab.say(problem, "error")


def dismiss_notes(tab: Tab) -> None:
    tab.studio.keep(lambda keeper: keeper.notes.clear())


def write_plan(tab: Tab, fields: dict[str, str], overwrite: bool = False) -> None:
    if not (path := typed_path(fields["path"])):
        raise InputError("Give the path of the file to write.")
    try:
        tab.studio.keep(lambda keeper: keeper.write_plan_file(path, overwrite=overwrite), plan=path)
    except PlanFileChanged as error:
        tab.dialog = Dialog("conflict", {"path": path, "reason": str(error)})
    else:
        tab.dialog = None
        tab.say(f"Wrote {path}.")


def read_plan(tab: Tab, path: str) -> None:
    with errors_in_dialog(tab):
        tab.studio.edit(
            "Read the plan file", lambda _: tab.now.kept.read_plan_file(path), plan=path
        )
        tab.dialog = None


def keep_variant(tab: Tab, fields: dict[str, str]) -> None:
    def add(keeper: Keeper) -> None:
        if not (name := fields["name"].strip()):
            raise InputError("Give the variant a name.")
        if name in keeper.variants:
            raise InputError(f"There is already a variant named {name!r}.")
        keeper.variants = keeper.variants | {name: tab.now.opened.plan}

    tab.studio.keep(add)


def use_variant(tab: Tab, name: str) -> None:
    if plan := tab.now.kept.variants.get(name):
        tab.studio.edit(f"Use {name}", lambda project: project.edit(plan))


def delete_variant(tab: Tab, name: str, sure: bool = False) -> None:
    def delete(keeper: Keeper) -> None:
        keeper.variants = {key: plan for key, plan in keeper.variants.items() if key != name}

    tab.dialog = None if sure else Dialog("delete", {"name": name})
    if sure:
        tab.studio.keep(delete)


def compare_with(tab: Tab, name: str | None) -> None:
    tab.compare(name)


def _set(tab: Tab, label: str, **changes: object) -> None:
    tab.studio.edit(label, lambda project: project.edit(project.plan.model_copy(update=changes)))


GESTURES = (
    show_boundary,
    set_handoff,
    default_handoff,
    quantized_io,
    edit_plan,
    save_again,
    dismiss_notes,
    write_plan,
    read_plan,
    keep_variant,
    use_variant,
    delete_variant,
    compare_with,
)
