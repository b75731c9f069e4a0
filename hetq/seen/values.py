"""What is known of a program that hetq did not build."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hetq.errors import InputError, nearest
from hetq.graph.model import Graph, Stage
from hetq.results.costs import Costs
from hetq.results.needs import Needs
from hetq.results.report import picked, plain
from hetq.results.result import Estimate, Finding, Result

UNPLACED = "unplaced"
"""Stands for the target of an op whose script stopped before that was settled."""


class Call(NamedTuple):
    """An instruction that an ETDump times."""

    kernel: str | None
    """Such as `add`. None for a delegate."""
    nodes: tuple[str, ...]
    """In the Edge graph."""


@dataclass(frozen=True, slots=True)
class Phase:
    """One stage of a script."""

    name: str
    source: str | None
    seconds: float | None = None
    """None if it did not finish."""
    outcome: str = ""
    view: Stage | None = None
    """The graph that it led to."""


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    graph: Graph
    """The ops that the result names: the user's if they are known, or else the program's."""
    views: Mapping[Stage, Graph]
    result: Result
    calls: Mapping[int, Call] = field(default_factory=dict)
    """By the instruction's number."""
    branches: bool = False
    """Whether an inference may leave some of the calls out."""
    estimates: tuple[Estimate, ...] = ()
    """Its compilers', for those of its delegates that have one."""
    kept: Path | None = None
    """The folder with its script's model and samples."""
    program: Path | None = None
    """A copy of the `.pte` that its script emitted."""

    def to_dict(self) -> dict[str, Any]:
        report = {"name": self.name, **self.result.to_dict()}
        for node in report["nodes"]:
            node["source"] = self.graph.nodes[node["name"]].source
        edge = self.views.get("edge")
        outside = [node for node in edge.ops if node.delegate is None] if edge else []
        portable = [picked(node, "name", "op", "kind", "origin", "qparams") for node in outside]
        return report | {"portable": plain(portable)}


def usual(methods: Sequence[Method]) -> int:
    """The one to show first."""
    return next((n for n, method in enumerate(methods) if method.name == "forward"), 0)


@dataclass(frozen=True, eq=False)
class Seen:
    """A program's methods. `graph`, `result`, `view` and `costs` are of the chosen one."""

    name: str
    kind: Literal["program", "record", "script"]
    methods: tuple[Method, ...]
    chosen: int = 0
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The methods that only return a value."""
    needs: Needs | None = None
    """With all methods loaded."""
    stages: tuple[Phase, ...] = ()
    status: int | None = None
    """A script's exit status, or minus the signal that ended it."""

    @property
    def method(self) -> Method:
        return self.methods[self.chosen]

    @property
    def graph(self) -> Graph:
        return self.method.graph

    @property
    def result(self) -> Result:
        return self.method.result

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.result.findings

    def view(self, stage: Stage) -> Graph | None:
        return self.method.views.get(stage)

    def choose(self, method: str) -> Seen:
        if method not in (names := [each.name for each in self.methods]):
            raise InputError(f"{self.name} has no method {method!r}. {nearest(method, names)}")
        return replace(self, chosen=names.index(method))

    def costs(
        self, etdump: str | os.PathLike[str] | bytes | None = None, etdump_mhz: float | None = None
    ) -> Costs | None:
        """The times in an ETDump of this program, whose ticks are by default nanoseconds."""
        if etdump is None:
            return None
        from hetq.seen.timing import costs

        return costs(self, etdump, etdump_mhz)

    def to_dict(self) -> dict[str, Any]:
        """The chosen method's report, with each method's under `methods`."""
        methods = [method.to_dict() for method in self.methods]
        stages = [picked(each, "name", "source", "seconds", "outcome") for each in self.stages]
        return methods[self.chosen] | {
            "name": self.name,
            "ok": all(method.result.ok for method in self.methods),
            "needs": self.needs and self.needs.to_dict(),
            "methods": methods,
            **plain({"constants": dict(self.constants), "stages": stages}),
            "exit_status": self.status,
        }
