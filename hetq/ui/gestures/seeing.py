"""The gestures on a program that hetq did not build."""

from hetq.errors import InputError
from hetq.saving import Sources
from hetq.ui.gestures.registry import gesture
from hetq.ui.session import runs
from hetq.ui.session.tab import Tab


@gesture
def choose_method(tab: Tab, value: str) -> None:
    tab.studio.choose(value)


@gesture
def continue_run(tab: Tab) -> None:
    """A second click while the model loads does nothing."""
    if not (seen := tab.now.seen) or tab.studio.now.loading:
        return
    tab.studio.open(runs.go_on(tab.now.sources.model, seen), afresh=True)
    tab.effect("navigate", page="explorer")


@gesture
def back_to_run(tab: Tab) -> None:
    if not (origin := runs.origin_of(tab.now.sources)):
        raise InputError("This project did not come from a script.")
    tab.studio.open(Sources(origin[0]))
