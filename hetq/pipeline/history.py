"""What undo and redo move between. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hetq.plan import Plan

if TYPE_CHECKING:
    from hetq.inputs.data.load import DataSource
    from hetq.pipeline.model import ModelWithData


@dataclass(frozen=True, eq=False)
class Datasets:
    """The data as the user gave it. None stands for whatever the model brings."""

    data: "DataSource | None" = None
    eval_data: "DataSource | None" = None
    read: "ModelWithData | None" = None
    """Once it is read, a copy is kept, so undo does not depend on the files."""


@dataclass(frozen=True)
class Version:
    plan: Plan
    datasets: Datasets
    before_fix: Mapping[str, str] = field(default_factory=dict)
    """If a finding's fix led here, the earlier target of each op that it moved."""


class Timeline(NamedTuple):
    """The nearest version is the last, in both directions."""

    past: tuple[Version, ...]
    present: Version
    future: tuple[Version, ...]

    def then(self, version: Version) -> "Timeline":
        return Timeline((*self.past, self.present), version, ())

    def back(self) -> "Timeline":
        return Timeline(self.past[:-1], self.past[-1], (*self.future, self.present))

    def forward(self) -> "Timeline":
        return Timeline((*self.past, self.present), self.future[-1], self.future[:-1])
