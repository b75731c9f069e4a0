"""What each gesture means. The browser sends `{"do": name, ...arguments}`."""

from hetq.ui.gestures import (
    costing,
    devices,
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
    "looking",
    "opening",
    "perform",
    "placing",
    "planning",
    "seeing",
    "selecting",
    "targets",
]
