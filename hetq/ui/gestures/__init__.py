"""What each gesture means. The browser sends `{"do": name, ...arguments}`."""

from hetq.ui.gestures import costing, looking, opening, placing, planning, selecting, targets
from hetq.ui.gestures.registry import perform

__all__ = [
    "costing",
    "looking",
    "opening",
    "perform",
    "placing",
    "planning",
    "selecting",
    "targets",
]
