"""From the notes on a script to what it made of each method."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hetq.graph.model import Graph, Stage
from hetq.plan import PORTABLE
from hetq.results.result import Finding, Placement
from hetq.results.wording import naming
from hetq.seen import findings, mistakes
from hetq.seen.continuing import plan_of
from hetq.seen.notes import (
    AFTERWORDS,
    MODEL,
    NOTES,
    PROGRAM,
    Afterword,
    Failure,
    Notes,
    Refusal,
    Trail,
    Turn,
    latest,
)
from hetq.seen.placing import Placed, worst_first
from hetq.seen.values import UNPLACED, Method, Seen

Refusals = list[tuple[str, Refusal]]


def shown_trails(notes: Notes) -> list[int]:
    """Backends export small modules of their own, so a bare export counts only if all are bare."""
    busy = [n for n, trail in enumerate(notes.trails) if trail.quantizers or trail.edge]
    busy += [n for phase, own in notes.stages for n in own if phase.seconds is None]
    return sorted(set(busy)) or list(range(len(notes.trails)))[-1:]


def read_run(folder: Path, name: str, status: int | None) -> Seen:
    notes: Notes = latest(folder / NOTES, Notes())
    words: Mapping[int, Afterword] = latest(folder / AFTERWORDS, {})
    shown, failure = shown_trails(notes), _failure(notes, status)
    if failure and failure.trail is None:
        own = notes.stages[failure.stage][1] if failure.stage is not None else ()
        blamed = [number for number in own if words.get(number, Afterword()).culprits]
        failure = replace(failure, trail=[-1, *shown, *own[:1], *blamed][-1])
    methods, names = [], Counter[str]()
    for number in shown or [-1]:
        trail = notes.trails[number] if shown else Trail(Graph(()))
        after, kept = words.get(number, Afterword()), folder / str(number)
        found = list(_notices(notes, after, bool(shown or failure)))
        if failure and failure.trail == number:
            found.insert(0, _failed(notes, trail.graph, failure, failure.nodes or after.culprits))
        method = _with_program(_method(trail, after, found), kept / PROGRAM)
        names[trail.name] += 1
        title = trail.name + f" ({names[trail.name]})" * (names[trail.name] > 1)
        methods.append(replace(method, name=title, kept=kept if (kept / MODEL).exists() else None))
    chosen = min(reversed(range(len(methods))), key=lambda n: methods[n].result.ok)
    sources = [notes.trails[number].graph for number in shown]
    stages = tuple(
        phase
        for phase, own in notes.stages
        if not own or any(notes.trails[n].graph is graph for n in own for graph in sources)
    )
    needs = methods[chosen].result.needs
    return Seen(name, "script", tuple(methods), chosen, {}, needs, stages, status)


def _failure(notes: Notes, status: int | None) -> Failure | None:
    """A script that died wrote nothing about it."""
    if not status:
        return notes.failure
    what = f"exited with {status}" if status > 0 else f"died of {signal.Signals(-status).name}"
    last = len(notes.stages) - 1
    if notes.failure and notes.failure.fatal and notes.failure.stage in (None, last):
        return notes.failure
    under_way = last >= 0 and notes.stages[last][0].seconds is None
    return Failure(what, last if under_way else None, None)


def _failed(notes: Notes, graph: Graph, failure: Failure, nodes: tuple[str, ...]) -> Finding:
    phase = None if failure.stage is None else notes.stages[failure.stage][0]
    source = failure.source or (phase.source if phase else None)
    stage, place = f" in {phase.name}" if phase else "", f" ({source})" if source else ""
    on = f", on {naming(graph, nodes)}" if nodes else ""
    went_on = "" if failure.fatal else " It caught that, and went on."
    return Finding(
        "error" if failure.fatal else "warning",
        "script-failed",
        nodes,
        f"The script failed{stage}{place}{on}: it {failure.what}.{went_on}",
        source,
        failure.detail,
    )


def _notices(notes: Notes, after: Afterword, anything: bool) -> Iterator[Finding]:
    if not anything:
        message = "The script exported no model in its own process, so there is nothing to show."
        yield Finding("warning", "input-note", (), message)
    for fault in dict.fromkeys(notes.faults):
        message = (
            "hetq itself raised while it watched, so a stage may be missing. Please report it."
        )
        yield Finding("warning", "hetq-fault", (), message, detail=fault)
    if after.doing:
        message = f"A copy of the script's process crashed or hung while {after.doing}."
        yield Finding("warning", "not-checked", (), message)


def _method(trail: Trail, after: Afterword, found: list[Finding]) -> Method:
    now = trail.placed()
    refusals = {name: list(_refusals(now, trail, after, name)) for name in now.placements}
    found = [*found, *after.findings, *mistakes.of_flow(now, trail, after)]
    found += _turned_down(now, refusals)
    if trail.lowered:
        found += findings.of_program(now)
    errors = {name: f.message for f in found if f.severity == "error" for name in f.nodes}
    nodes = {
        name: _explained(now, trail, each, refusals[name], errors.get(name))
        for name, each in now.placements.items()
    }
    result = now.result(plan_of(trail, nodes), found)
    state = "verified" if after.accuracy else result.state
    result = replace(result, state=state, nodes=nodes, accuracy=after.accuracy)
    graphs: dict[Stage, Graph | None] = {
        "aten": trail.graph,
        "quantized": trail.quantized,
        "edge": trail.edge,
    }
    views = {stage: graph for stage, graph in graphs.items() if graph}
    return Method(trail.name, trail.graph, views, result, estimates=trail.estimates)


def _asked(trail: Trail, op: str) -> Turn | None:
    """The partitioner that the op was quantized for, or else the first."""
    return mistakes.meant_for(trail, op) or next(iter(trail.turns), None)


def _refusals(
    now: Placed, trail: Trail, after: Afterword, op: str
) -> Iterator[tuple[str, Refusal]]:
    """Of each target, from the one that was asked to the one that has the op."""
    asked, actual = _asked(trail, op), now.placements[op].actual
    left = any(piece.delegate is None for piece in now.pieces.get(op, ()))
    for number, turn in list(enumerate(trail.turns))[trail.turns.index(asked) if asked else 0 :]:
        if (why := turn.refusals.get(op)) and (left or turn.target != actual):
            if op in after.alone.get(number, ()):
                why = replace(why, reason="an earlier partitioner took the nodes that it needs")
            yield turn.target, why
        if turn.target == actual:
            return


def _explained(
    now: Placed, trail: Trail, placement: Placement, refusals: Refusals, error: str | None
) -> Placement:
    asked, requested = _asked(trail, placement.name), placement.actual
    said = [
        f"{'Partly on portable kernels' if target == placement.actual else f'Not on {target}'}, "
        f"because {why.reason}."
        for target, why in refusals
    ]
    if asked and placement.name in now.pieces and placement.actual != UNPLACED:
        requested = asked.target
        if requested != placement.actual and not said:
            taken = placement.delegate is not None
            why = "another partitioner took it" if taken else "its partitioner left it"
            said = [f"Not on {requested}, because {why}."]
    reason = " ".join(filter(None, [error, *said])) or None
    return replace(placement, requested=requested, reason=reason)


def _turned_down(now: Placed, refusals: Mapping[str, Refusals]) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str], dict[str, Refusal]] = defaultdict(dict)
    for name, own in refusals.items():
        for target, why in own:
            groups[target, why.reason, now.placements[name].actual][name] = why
    outcomes = {PORTABLE: " Left on portable kernels.", UNPLACED: ""}
    for (target, reason, actual), members in sorted(groups.items(), key=lambda g: -len(g[1])):
        nodes = tuple(members)
        kind, does = "rejected", "does not run"
        outcome = outcomes.get(actual, f" Taken by {actual}.")
        if actual == target:
            kind, does = "partly-delegated", "runs only part of"
            outcome = " The rest runs on portable kernels."
        message = f"{target} {does} {naming(now.graph, nodes)}, because {reason}.{outcome}"
        yield Finding("warning", kind, nodes, message, detail=members[nodes[0]].detail)


def _with_program(method: Method, pte: Path) -> Method:
    """With what only the emitted program says."""
    if not (emitted := _emitted(pte)):
        return method
    own = emitted.choose(method.name).result
    lacking = (finding for finding in own.findings if finding.kind == "no-device")
    found = tuple(worst_first([*method.result.findings, *lacking]))
    result = replace(method.result, findings=found, pte_bytes=own.pte_bytes, needs=own.needs)
    return replace(method, result=result, program=pte)


def _emitted(pte: Path) -> Seen | None:
    from hetq.seen.pte import read_pte

    with suppress(Exception):  # the copy that wrote it may have died meanwhile
        return read_pte(pte)
    return None
