"""What a copy of the script's process works out once the script has ended or died."""

import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from hetq.backends.blame import described
from hetq.results.result import Finding
from hetq.seen.notes import (
    AFTERWORDS,
    MODEL,
    PROGRAM,
    SAMPLES,
    Afterword,
    Journal,
    Notes,
    Trail,
)
from hetq.seen.run import shown_trails
from hetq.watching import blame, forks
from hetq.watching.flow import Flow

_SHARE = 0.05
"""Of the script's own time, for measuring accuracy."""


def write(
    folder: Path,
    flows: Sequence[Flow],
    notes: Notes,
    replay: bool,
    seconds: float,
    keep: bool,
) -> None:
    """Each step is written before the next begins, since any may crash.

    With `replay`, a partitioner that did not finish is run again, to find the op to blame.
    """
    journal, shown = Journal(folder / AFTERWORDS), shown_trails(notes)
    words = {number: Afterword() for number in shown}
    for number in shown:
        flow, trail, own = flows[number], notes.trails[number], folder / str(number)
        own.mkdir(exist_ok=True)
        for doing, step in _steps(flow, trail, own, replay, seconds * _SHARE / len(shown), keep):
            journal.write(words := words | {number: replace(words[number], doing=doing)})
            signal.alarm(forks.patience())
            try:
                news = step() or {}
            except Exception as error:
                message = f"hetq raised while {doing}, so that is missing here."
                fault = Finding("warning", "hetq-fault", (), message, detail=described(error))
                news = {"findings": (fault,)}
            news["findings"] = (*words[number].findings, *news.get("findings", ()))
            journal.write(words := words | {number: replace(words[number], **news, doing=None)})


def _steps(
    flow: Flow, trail: Trail, folder: Path, replay: bool, seconds: float, keep: bool
) -> Iterator[tuple[str, Callable[[], dict[str, Any] | None]]]:
    def write_program() -> None:
        with (folder / PROGRAM).open("wb") as file:
            flow.emitted.write_to_file(file)

    def check() -> dict[str, Any]:
        from hetq.watching.checking import checked

        return checked(flow, trail, folder / PROGRAM, seconds)

    if flow.emitted:
        yield "writing the program", write_program
    if keep and isinstance(flow.source, ExportedProgram):
        yield "saving the model and its samples", lambda: _save(flow, folder)
    if replay and flow.turns and not trail.lowered:
        yield "looking for the op to blame", lambda: {"culprits": blame.replay(flow)}
    if len(flow.turns) > 1:
        yield "asking each partitioner by itself", lambda: _asked_again(flow, trail)
    if trail.lowered:
        yield "running the program", check


def _save(flow: Flow, folder: Path) -> None:
    assert isinstance(flow.source, ExportedProgram)
    torch.export.save(flow.source, draft := folder / f"draft-{MODEL}")
    if flow.samples:
        torch.save(flow.samples, folder / SAMPLES)
    draft.replace(folder / MODEL)


def _asked_again(flow: Flow, trail: Trail) -> dict[str, Any]:
    """Partitioning takes long, so only one that seems to have lost ops is asked what it takes."""
    from hetq.seen.mistakes import may_be_starved

    alone, whole, first = {}, {}, flow.turns[0][1]
    for turn, (partitioner, _) in enumerate(flow.turns):
        if flow.aten:
            kept, wanted = partitioner.ops_to_not_decompose(flow.aten)
            nodes = [node for node in flow.aten.graph.nodes if node.target in kept]
            whole[turn] = frozenset(flow.origin(n) or "" for n in nodes if not wanted or wanted(n))
        if turn and trail.lowered and may_be_starved(trail, turn):
            taken = forks.attempt(lambda _, each=partitioner: blame.takes(flow, each, first))  # type: ignore[misc]
            alone[turn] = frozenset(taken or ())
    return {"alone": alone, "wanted_whole": whole}
