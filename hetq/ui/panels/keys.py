"""The keyboard. The same entries make the context menu and the `?` sheet."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Shortcut(NamedTuple):
    key: str
    """`Mod` is Ctrl, or Command on a Mac."""
    label: str
    command: Mapping[str, Any]
    """Where its `pane` is None, the browser fills in the one that was used last."""


GROWTHS = (
    Shortcut("G", "Enclosing group", {"do": "grow", "how": "enclosing"}),
    Shortcut("B", "All between", {"do": "grow", "how": "between"}),
    Shortcut("U", "Upstream", {"do": "grow", "how": "upstream"}),
    Shortcut("D", "Downstream", {"do": "grow", "how": "downstream"}),
    Shortcut("T", "Same op type", {"do": "grow", "how": "same_op"}),
    Shortcut("R", "Same place in repeats", {"do": "grow", "how": "same_place"}),
)

SHORTCUTS: Mapping[str, tuple[Shortcut, ...]] = {
    "Select": (
        *GROWTHS,
        Shortcut("Mod+A", "Everything", {"do": "select_all"}),
        Shortcut("Escape", "Nothing", {"do": "escape"}),
        Shortcut("/", "Search", {"do": "focusSearch"}),
    ),
    "View": (
        Shortcut("F", "Fit, or zoom to the selection", {"do": "fit", "pane": None}),
        Shortcut("0", "Back to the overview", {"do": "depth", "depth": "overview", "pane": None}),
        Shortcut("E", "Expand all", {"do": "depth", "depth": "all", "pane": None}),
        Shortcut("C", "Collapse all", {"do": "depth", "depth": "none", "pane": None}),
        Shortcut("=", "Zoom in", {"do": "zoom", "factor": 1.25}),
        Shortcut("-", "Zoom out", {"do": "zoom", "factor": 0.8}),
        Shortcut("S", "Two views side by side", {"do": "split"}),
    ),
    "Edit": (
        Shortcut("Mod+Z", "Undo", {"do": "undo"}),
        Shortcut("Mod+Shift+Z", "Redo", {"do": "redo"}),
        Shortcut("V", "Box tool", {"do": "tool", "tool": "box"}),
        Shortcut("L", "Lasso tool", {"do": "tool", "tool": "lasso"}),
        Shortcut("H", "Hand tool", {"do": "tool", "tool": "hand"}),
        Shortcut("O", "Open a model", {"do": "open_dialog"}),
        Shortcut("?", "This sheet", {"do": "help"}),
    ),
}

KEYMAP: Mapping[str, Mapping[str, Any]] = {
    **{shortcut.key: shortcut.command for group in SHORTCUTS.values() for shortcut in group},
    **{str(number): {"do": "place_by_number", "number": number} for number in range(1, 10)},
    "+": {"do": "zoom", "factor": 1.25},
    "Mod+Y": {"do": "redo"},
}
