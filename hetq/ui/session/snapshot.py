"""All that tabs show of the project, at one moment."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from hetq.errors import InputError
from hetq.graph.model import Graph
from hetq.inputs.pt2.sketch import Sketch
from hetq.pipeline.history import Version
from hetq.plan import Plan
from hetq.results.result import Finding, Progress, Result
from hetq.saving import Keeper, Sources
from hetq.seen.values import Seen
from hetq.ui.canvas.colours import colours_of, target_colours

if TYPE_CHECKING:
    from hetq.project import Project

T = TypeVar("T")

BUILD = "build"
ERRORS = "errors"
RECOVERIES = "recoveries"
"""The keys of the work on the program itself, on the error of each node, and on the recoveries."""
MORE_SAMPLES = "more samples"


class Phase(Enum):
    EMPTY = auto()
    SKETCHED = auto()
    """A model's graph is drawn, and its project is loading."""
    OPEN = auto()
    SEEN = auto()
    """A program that hetq did not build is shown, and cannot be edited."""


class Step(IntEnum):
    """How far the program of one revision has come. Errors leave the later steps nothing to do."""

    PREDICTED = auto()
    LOWERED = auto()
    LINKED = auto()
    CHECKED = auto()


@dataclass(frozen=True, slots=True)
class Change:
    """The latest edit, and the result that it is compared with."""

    label: str
    before: Result | None
    prediction: Result
    undoable: bool
    """Whether an undo would take back this very change."""


@dataclass(frozen=True)
class Snapshot:
    sources: Sources
    project: "Project | None" = None
    keeper: Keeper | None = None
    version: Version | None = None
    """The project's plan and data at this revision."""
    numbers: Mapping[str, int] = field(default_factory=dict)
    """Each target's place in the palette."""
    sketch: Sketch | None = None
    """Stands in for the project while that loads."""
    opening: object = None
    """The same for a sketch and for the project that takes over from it."""
    loading: str | None = None
    load_error: str | None = None
    revision: int = 0
    """Counts edits."""
    step: Step = Step.PREDICTED
    result: Result | None = None
    change: Change | None = None
    progress: Progress | None = None
    program: object = field(default_factory=object)
    """What the answers are about. It is new with each revision, and if verifying moves ops."""
    asked: frozenset[Hashable] = frozenset()
    answers: Mapping[Hashable, Any] = field(default_factory=dict)
    failures: Mapping[Hashable, str] = field(default_factory=dict)
    seen: Seen | None = None
    own_graph: Graph | None = None
    """The project's at this revision. A language model's changes as its methods part."""

    @property
    def phase(self) -> Phase:
        if self.seen:
            return Phase.SEEN
        return Phase.OPEN if self.project else Phase.SKETCHED if self.sketch else Phase.EMPTY

    @property
    def model(self) -> "Project | Sketch | Seen | None":
        return self.project or self.sketch or self.seen

    @property
    def graph(self) -> Graph:
        return self.own_graph or self._needed(self.model).graph

    @property
    def opened(self) -> "Project":
        return self._needed(self.project)

    @property
    def kept(self) -> Keeper:
        return self._needed(self.keeper)

    def _needed(self, part: T | None) -> T:
        if part is None and self.seen:
            way = "Continue in hetq" if self.seen.method.kept else "Open its model"
            raise InputError(f"hetq did not build this program, so it is read-only. {way} to edit.")
        if part is None:
            raise InputError(
                "The model is still loading." if self.sketch else "Open a model first."
            )
        return part

    @property
    def plan(self) -> Plan:
        return self._needed(self.version).plan

    def colours(self, other: Plan | None = None) -> dict[str, str]:
        if self.seen:
            return colours_of(self.seen)
        return target_colours(self.numbers, self.plan, other) if self.project else {}

    @property
    def subject(self) -> object:
        """Stays the same while only the plan changes."""
        return self.opening, self.version and self.version.datasets

    @property
    def linked(self) -> bool:
        """Whether the result's hand-offs, qparams and rescales are final."""
        return self.step >= Step.LINKED

    @property
    def checked(self) -> bool:
        return self.step is Step.CHECKED

    @property
    def passed(self) -> bool:
        return self.checked and self.result is not None and self.result.ok

    @property
    def failure(self) -> str | None:
        """Why lowering, linking or verifying could not finish."""
        return self.failures.get(BUILD)

    @property
    def findings(self) -> dict[str, Finding]:
        return {finding_key(each): each for each in (self.result.findings if self.result else ())}

    def finding(self, key: str) -> Finding:
        if finding := self.findings.get(key):
            return finding
        raise InputError("That finding is out of date: the plan has changed since.")


def finding_key(finding: Finding) -> str:
    """Names a finding by content, as its place in the list changes while results land."""
    return xxhash.xxh64_hexdigest(repr((finding.kind, finding.nodes, finding.message)).encode())
