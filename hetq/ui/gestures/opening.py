"""The Open dialog: another model, other data or another plan."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from hetq.errors import InputError
from hetq.inputs.sources import runs_code
from hetq.plan import load_plan
from hetq.saving import Sources, is_uploaded, recent
from hetq.ui.gestures.forms import (
    errors_in_dialog,
    typed_path,
)
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Dialog, Tab

if TYPE_CHECKING:
    from hetq.project import Project


_ROLES = ("model", "data", "plan", "eval_data")


@gesture
def open_dialog(tab: Tab) -> None:
    current = tab.now.sources.absolute().model if tab.now.model else None
    others = [
        (
            saved,
            {
                role: "" if not name or is_uploaded(name) else name
                for role, name in asdict(saved.sources).items()
            },
        )
        for saved in recent()
        if saved.sources.model != current and not is_uploaded(saved.sources.model)
    ]
    tab.drafts.drop("open")
    tab.dialog = Dialog("open", {"sources": tab.now.sources, "recent": others})


@gesture
def open_files(tab: Tab, fields: dict[str, str], whole: bool = False) -> None:
    """`whole` fields come from a button, and not from the form."""
    given = {role: typed_path(fields.get(role, "")) for role in _ROLES}
    if whole:
        tab.drafts.drop("open")
    else:
        given = tab.files_meant(given)
    model = given.pop("model") or ""
    sources = Sources(model, **given)
    tab.dialog = Dialog("open", {"sources": sources})
    with errors_in_dialog(tab):
        if not model:
            raise InputError("Give the path of a model, or upload one.")
        if runs_code(model) and model not in tab.studio.trusted:
            if fields.get("trust") != model:
                tab.dialog = Dialog("open", {"sources": sources, "confirm": True})
                return
            tab.studio.trusted.add(model)
        if _must_load(tab, sources):
            tab.studio.open(sources)
            tab.dialog = Dialog("open", {"sources": sources, "submitted": True})
        else:
            _change_files(tab, sources)
            tab.dialog = None


@gesture
def reopen(tab: Tab) -> None:
    tab.studio.open(tab.now.sources, afresh=True)
    tab.drafts.drop("open")
    tab.dialog = Dialog("open", {"sources": tab.now.sources, "submitted": True})


def _must_load(tab: Tab, sources: Sources) -> bool:
    """A factory may read any file, so opening it with nothing else changed runs it again."""
    old = tab.now.sources
    if not tab.now.project or sources.model != old.model:
        return True
    return not tab.studio.stamps.fresh(old.model) or (runs_code(old.model) and sources == old)


def _change_files(tab: Tab, new: Sources) -> None:
    """Gives the open model other data, another plan or both, as one edit."""
    studio, old = tab.studio, tab.now.sources
    names = new.data, new.eval_data
    same_data = names == (old.data, old.eval_data) and studio.stamps.fresh(*names)
    path = new.plan if new.plan != old.plan or tab.now.kept.plan_file_changed else None

    def change(project: "Project") -> None:
        plan = load_plan(path) if path else project.plan
        project.edit(plan, None if same_data else project.read_data(*names))
        studio.stamps.take(*names)
        if path:
            studio.now.kept.note_plan_file(path)

    label = "Open a plan" if same_data else "Open a plan and data" if path else "Change the data"
    studio.act(label, change, plan=new.plan)
