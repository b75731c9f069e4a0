"""What is written down while a script runs. It is on disk at once, as the script may abort."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hetq.graph.model import Graph
from hetq.plan import PORTABLE, Target
from hetq.results.accuracy import Accuracy
from hetq.results.result import Delegate, Estimate, Finding
from hetq.seen.placing import Placed
from hetq.seen.values import UNPLACED, Phase

NOTES, AFTERWORDS = "notes", "afterwords"
MODEL, SAMPLES, PROGRAM = "model.pt2", "samples.pt", "script.pte"


@dataclass(frozen=True, slots=True)
class Party:
    """A quantizer or a partitioner."""

    title: str
    sdk: str
    """The package that it belongs to."""


@dataclass(frozen=True, slots=True)
class Sharing:
    """One observer."""

    title: str
    tensors: tuple[str, ...]
    ops: tuple[str, ...]
    """Those that are quantized by it."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """Of an op, or of a part of it."""

    reason: str
    """A clause that can follow "because"."""
    detail: str | None


@dataclass(frozen=True, slots=True)
class Turn:
    """What one partitioner made of the ops that were left to it."""

    party: Party
    target: str
    refusals: Mapping[str, Refusal] = field(default_factory=dict)


@dataclass(frozen=True)
class Trail:
    """The way of one exported program through the script. Ops go by their names in `graph`."""

    graph: Graph
    name: str = "forward"
    quantizers: Mapping[str, Party] = field(default_factory=dict)
    observers: tuple[Sharing, ...] = ()
    quantized: Graph | None = None
    edge: Graph | None = None
    turns: tuple[Turn, ...] = ()
    targets: Mapping[str, Target] = field(default_factory=dict)
    delegates: tuple[Delegate, ...] = ()
    estimates: tuple[Estimate, ...] = ()
    lowered: bool = False
    """Whether every partitioner so far has finished."""

    def placed(self) -> Placed:
        """As far as the script has come."""
        furthest = self.edge or self.quantized or self.graph
        outside = PORTABLE if self.lowered else UNPLACED
        return Placed(self.graph, furthest, self.delegates, self.quantized, outside)


@dataclass(frozen=True, slots=True)
class Failure:
    what: str
    """Such as "raised ValueError: no"."""
    stage: int | None
    source: str | None
    detail: str | None = None
    trail: int | None = None
    nodes: tuple[str, ...] = ()
    fatal: bool = True
    """False if the script caught it and went on."""


@dataclass(frozen=True)
class Notes:
    trails: tuple[Trail, ...] = ()
    stages: tuple[tuple[Phase, tuple[int, ...]], ...] = ()
    """Each with its trails."""
    failure: Failure | None = None
    faults: tuple[str, ...] = ()
    """hetq's own exceptions."""


@dataclass(frozen=True)
class Afterword:
    """What a copy of the script's process found out about one trail."""

    culprits: tuple[str, ...] = ()
    """The ops that make a failed partitioner fail."""
    alone: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """By turn, the ops that its partitioner would take if it came first."""
    wanted_whole: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """By turn, the ops that its partitioner asks not to have decomposed."""
    findings: tuple[Finding, ...] = ()
    accuracy: Accuracy | None = None
    doing: str | None = None
    """What the copy was at when it last wrote. None once it has finished."""


class Journal:
    """Keeps the latest of some frozen values. What they share is written only once."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._pickler = pickle.Pickler(self._file, pickle.HIGHEST_PROTOCOL)

    def write(self, value: object) -> None:
        self._pickler.dump(value)

    def close(self) -> None:
        self._file.close()


def latest(path: Path, value: Any) -> Any:
    """Only for a journal that this very command had written, in a private folder."""
    with suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        unpickler = pickle.Unpickler(file)
        while True:
            value = unpickler.load()
    return value
