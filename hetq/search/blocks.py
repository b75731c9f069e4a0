"""Cutting a model into the blocks that a search moves: runs of ops that follow its modules."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile

from hetq.ir import ops
from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Weight

Units = tuple[str, ...]
MOST_BLOCKS = 48
_MOST_ADDED = 24
_MATTERS = 0.1


def blocks_of(model: FloatModel, pinned: Mapping[str, str]) -> list[Units]:
    """In running order, as fine as `MOST_BLOCKS` allows, and apart where `pinned` differs.

    Each has an op that multiplies or looks up. What follows that op stays with it, since
    quantizers and backends fuse a convolution with its norm and its activation.
    """
    order = list(model.reads)
    heavy, norms = _heavy(model), _norms(model)
    depths = range(max((len(model.steps[unit][0].scope) for unit in order), default=0), 0, -1)
    levels = (_runs(model, order, h, d) for d in (None, *depths) for h in (heavy | norms, heavy))
    runs = next((level for level in levels if len(level) <= MOST_BLOCKS and len(level) > 1), None)
    if runs is None or len(runs) < MOST_BLOCKS // 8 <= len(heavy):
        # The modules are too many or too few to go by.
        finest = _runs(model, order, heavy, None)
        size = -(-len(finest) // MOST_BLOCKS) or 1
        runs = [sum(finest[n : n + size], []) for n in range(0, len(finest), size)]  # noqa: RUF017
    return [tuple(part) for run in runs for _, part in groupby(run, key=pinned.get)]


def opened_up(model: FloatModel, blocks: Sequence[Units], shares: Sequence[float]) -> list[Units]:
    """With the noisiest blocks cut at each product and norm, so that only a part need move.

    `shares` has the most noise that each block can make, as a share of all that is allowed.
    """
    starts, room, finer = _heavy(model) | _norms(model), _MOST_ADDED, {}
    for number in sorted(range(len(blocks)), key=lambda n: -shares[n]) if sum(shares) > 1 else ():
        parts = _runs(model, list(blocks[number]), starts, None)
        if shares[number] > _MATTERS and len(parts) - 1 <= room:
            finer[number], room = list(map(tuple, parts)), room - len(parts) + 1
    return [part for number, units in enumerate(blocks) for part in finer.get(number, [units])]


def _heavy(model: FloatModel) -> set[str]:
    return {
        unit
        for unit, steps in model.steps.items()
        for step in steps
        if macs(model.program, step) or (step.base == "embedding" and any(step.find(Weight)))
    }


def _norms(model: FloatModel) -> set[str]:
    """A norm is cheap but fragile, so it is a block of its own where there is room."""
    return {unit for unit in model.steps if model.operator(unit) in ops.NORMS}


def _runs(
    model: FloatModel, order: list[str], heavy: set[str], depth: int | None
) -> list[list[str]]:
    """By the module call at this depth, or with None one for each heavy op."""
    runs: list[list[str]] = []
    weighty = False
    for _, members in groupby(order, lambda u: model.steps[u][0].scope[:depth] if depth else u):
        run = list(members)
        starts = not heavy.isdisjoint(run)
        if not runs or (starts and weighty):
            runs.append([])
        runs[-1] += run
        weighty |= starts
    return runs


def names_of(model: FloatModel, blocks: Sequence[Units]) -> Iterator[str]:
    """The module that holds each block's main work, or else that op's own name."""
    seen = set[str]()
    for units in blocks:
        steps = [step for unit in units for step in model.steps[unit]]
        main = [step for step in steps if macs(model.program, step)] or steps[:1]
        paths = [step.scope[-1].path.split(".") if step.scope else [] for step in main]
        shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        module, op = ".".join(parts[0] for parts in shared), model.units[main[0].name]
        name = module if module and module not in seen else f"{module} {op}".strip()
        seen.add(name)
        yield name
