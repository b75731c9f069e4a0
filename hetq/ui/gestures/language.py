"""The gestures of a model with methods, and of one that takes a prompt."""

from hetq.errors import InputError
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Tab


@gesture
def show_method(tab: Tab, value: str) -> None:
    tab.method = value if value in tab.methods else None
    tab.select(())


@gesture
def prompt(tab: Tab, fields: dict[str, str]) -> None:
    if not fields["prompt"].strip():
        raise InputError("Type a prompt first.")
    tab.prompt = fields["prompt"], "chat" in fields
