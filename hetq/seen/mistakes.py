"""The mistakes of a flow that is put together by hand from several backends' parts."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.backends import stock
from hetq.plan import PORTABLE
from hetq.results.result import Finding
from hetq.results.wording import count, naming
from hetq.seen.notes import Afterword, Party, Trail, Turn
from hetq.seen.placing import Placed, base_of


def of_flow(now: Placed, trail: Trail, after: Afterword) -> Iterator[Finding]:
    yield from _starved(now, trail, after)
    yield from _foreign_quantizers(now, trail)
    yield from _decomposed(now, trail, after)
    yield from _shared_observers(now, trail)


def sdk_of(turn: Turn) -> str:
    """By its backend, as the user's own partitioner may wrap that backend's."""
    return stock.BY_NAME.get(turn.target, turn.party).sdk


def meant_for(trail: Trail, op: str) -> Turn | None:
    """The first partitioner of the backend whose quantizer annotated the op."""
    party = trail.quantizers.get(op)
    return next((turn for turn in trail.turns if party and sdk_of(turn) == party.sdk), None)


def may_be_starved(trail: Trail, number: int) -> bool:
    """Whether that turn's backend got nothing, or not all that its own quantizer annotated."""
    turn, now = trail.turns[number], trail.placed()
    own = {name for name, each in now.placements.items() if each.actual == turn.target}
    return not own or any(meant_for(trail, op) is turn for op in trail.quantizers.keys() - own)


def _starved(now: Placed, trail: Trail, after: Afterword) -> Iterator[Finding]:
    for number, alone in after.alone.items():
        turn, placements = trail.turns[number], now.placements
        gets = sum(each.actual == turn.target for each in placements.values())
        lost = tuple(
            name
            for name, each in placements.items()
            if name in alone and each.actual != turn.target
            if not gets or meant_for(trail, name) is turn
        )
        if not lost:
            continue
        takers = {placements[name].actual for name in lost}
        earlier = [each for each in trail.turns[:number] if each.target in takers]
        first = " and ".join(each.party.title for each in earlier or trail.turns[:number])
        what = "them" if PORTABLE not in takers else "them, or the nodes around them"
        # A CPU backend that comes last is there for whatever the others leave.
        spare = turn.target in stock.BY_NAME and stock.BY_NAME[turn.target].backend().on_cpu
        spare = spare and not any(meant_for(trail, name) is turn for name in lost)
        yield Finding(
            "info" if spare else "warning",
            "starved-partitioner",
            lost,
            f"{turn.party.title} is starved, and gets {count(gets, 'op') if gets else 'nothing'}. "
            f"By itself it would take {naming(now.graph, lost)}, but {first} came first and took "
            f"{what}. Put it first, or limit the earlier one to its own ops.",
        )


def _foreign_quantizers(now: Placed, trail: Trail) -> Iterator[Finding]:
    """A backend that hetq does not know may well borrow another's quantizer."""
    groups: dict[tuple[Party, str], list[str]] = defaultdict(list)
    turns = {turn.target: turn for turn in reversed(trail.turns)}
    sdks = {party.sdk for party in trail.quantizers.values()}
    known = {each.sdk for each in stock.BY_ID.values()}
    for name, placement in now.placements.items():
        party, turn = trail.quantizers.get(name), turns.get(placement.actual)
        if not (party and turn) or (sdk := sdk_of(turn)) == party.sdk:
            continue
        if sdk in sdks or {sdk, party.sdk} <= known:
            groups[party, turn.target].append(name)
    for (party, target), nodes in groups.items():
        yield Finding(
            "warning",
            "foreign-quantizer",
            tuple(nodes),
            f"{naming(now.graph, nodes)}: quantized by {party.title}, but taken by "
            f"{turns[target].party.title}. So {target} runs with ranges and fused patterns that "
            "were chosen for another backend. Give each op to the quantizer of the backend that "
            "runs it.",
        )


def _decomposed(now: Placed, trail: Trail, after: Afterword) -> Iterator[Finding]:
    """Before any partitioner runs, each decomposes all the ops that it does not itself keep."""
    for number, wanted in after.wanted_whole.items():
        turn, groups = trail.turns[number], defaultdict(list)
        for name in (name for name in now.pieces if name in wanted):
            pieces, own = now.pieces[name], base_of(now.graph.nodes[name])
            homes = {now.home(piece) for piece in pieces}
            others = [n for n, kept in after.wanted_whole.items() if name not in kept]
            hurt = PORTABLE in homes or (meant_for(trail, name) is turn and homes != {turn.target})
            if others and hurt and own not in map(base_of, pieces):
                groups[trail.turns[others[0]].party.title, own].append(name)
        for (other, own), nodes in groups.items():
            parts = dict.fromkeys(base_of(piece) for piece in now.pieces[nodes[0]])
            yield Finding(
                "warning",
                "decomposition-conflict",
                tuple(nodes),
                f"{turn.party.title} is starved of {naming(now.graph, nodes)}: it asks to keep "
                f"{own} whole, but {other} does not, so that was decomposed into "
                f"{', '.join(parts)} before either ran. Lower the two backends' ops apart.",
            )


def _shared_observers(now: Placed, trail: Trail) -> Iterator[Finding]:
    """The ops at the two ends of one tensor share its observer wherever their specs agree."""
    groups: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    for shared in trail.observers:
        ops = [op for op in shared.ops if op in now.placements]
        sides = {party.sdk: party.title for op in ops if (party := trail.quantizers.get(op))}
        if len(sides) < 2:
            homes = (now.placements[op] for op in ops)
            sides = {each.actual: each.actual for each in homes if each.delegate is not None}
        if len(sides) > 1:
            groups[" and ".join(sides.values()), len(shared.tensors) > 1] |= dict.fromkeys(ops)
    for (sides_named, pooled), members in groups.items():
        effect = (
            "It pools the ranges of several tensors, so each side's values set the other's grid."
            if pooled
            else "The tensor between them has one grid, as the first of the two specified it."
        )
        yield Finding(
            "warning" if pooled else "info",
            "shared-observer",
            nodes := tuple(members),
            f"{naming(now.graph, nodes)} share an observer across {sides_named}. {effect}",
        )
