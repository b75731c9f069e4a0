"""What a way to win back accuracy gains for one plan."""

from dataclasses import dataclass
from typing import Any

from hetq.results.accuracy import Accuracy
from hetq.results.report import picked, plain
from hetq.results.result import Fix


@dataclass(frozen=True)
class Recovery:
    option: str
    title: str
    targets: tuple[str, ...]
    on: bool
    """In the plan as it is."""
    with_it: Accuracy
    without_it: Accuracy
    fix: Fix | None
    """Turns it on or off, if that is the more accurate."""

    @property
    def gain_db(self) -> float:
        both = self.with_it.closeness_db, self.without_it.closeness_db
        return 0.0 if both[0] == both[1] else both[0] - both[1]

    @property
    def gain(self) -> str:
        return f"{self.gain_db:+.1f} dB"

    def to_dict(self) -> dict[str, Any]:
        both = {"with": self.with_it.to_dict(), "without": self.without_it.to_dict()}
        return plain(picked(self, "option", "targets", "on", "gain_db")) | both
