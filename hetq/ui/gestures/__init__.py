"""What each gesture means. The browser sends `{"do": name, ...arguments}`."""

from hetq.ui.gestures import (
    costing,
    devices,
    language,
    looking,
    opening,
    placing,
    planning,
    seeing,
    selecting,
    targets,
)
from hetq.ui.gestures.registry import perform

__all__ = [
    "costing",
    "devices",
    "language",
    "looking",
    "opening",
    "perform",
    "placing",
    "planning",
    "seeing",
    "selecting",
    "targets",
]
