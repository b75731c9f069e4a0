"""Boundaries that cost more than they should."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import filterfalse

from hetq.analysis import fixes
from hetq.analysis.placed import PlacedModel
from hetq.ir import ops
from hetq.results import remarks
from hetq.results.result import Finding, Fix
from hetq.results.wording import count, naming

_FUSES_INTO = dict.fromkeys(ops.BATCH_NORMS, ops.CONVOLUTIONS) | dict.fromkeys(
    ops.CLAMPS, ops.CONVOLUTIONS | ops.BATCH_NORMS | {"linear"}
)
NEEDLESS_CUTS = ("fused-cut", "island")
"""The kinds of finding whose fixes a prediction can judge in full."""
_ISLAND_OPS = 4


def fused_patterns(now: PlacedModel) -> Iterator[Finding]:
    for boundary in now.boundaries:
        first, second = now.model.owners[boundary.tensor], boundary.consumers[0]
        # A cut between ops that are asked to be together is a fallback, with a finding of its own.
        if _fuses(now, boundary.tensor, second) and now.requested[first] != now.requested[second]:
            yield Finding(
                "warning",
                "fused-cut",
                (first, second),
                f"The boundary between {boundary.source} and {boundary.destination} separates "
                f"{naming(now.graph, (first, second))}, which would be fused into one op.",
                fixes=(
                    *_take(now, _fused_after(now, second), boundary.source),
                    *_take(now, _fused_before(now, first), boundary.destination),
                ),
            )


def _fuses(now: PlacedModel, first: str, second: str) -> bool:
    owners = now.model.owners
    if first not in owners or second not in owners or now.graph.dag.out_degree(first) != 1:
        return False
    maker, reader = (now.model.operator(owners[name]) for name in (first, second))
    return maker in _FUSES_INTO.get(reader, ())


def _fused_after(now: PlacedModel, name: str) -> list[str]:
    """Moving an op without those that fuse with it would only move the cut."""
    reader = next(now.graph.dag.successors(name), "")
    return [name, *_fused_after(now, reader)] if _fuses(now, name, reader) else [name]


def _fused_before(now: PlacedModel, name: str) -> list[str]:
    maker = next(iter(now.graph.nodes[name].inputs), "")
    return [*_fused_before(now, maker), name] if _fuses(now, maker, name) else [name]


def _take(now: PlacedModel, nodes: list[str], target: str) -> Iterator[Fix]:
    return fixes.move(now, nodes, target, f"Take {' and '.join(nodes)} into {target}")


def islands(now: PlacedModel) -> Iterator[Finding]:
    traffic: Counter[int] = Counter()
    before: dict[int, str] = {}
    for boundary in now.boundaries:
        source, destination = (
            now.part_of[now.model.owners[name]] for name in (boundary.tensor, boundary.consumers[0])
        )
        traffic.update({id(source): boundary.nbytes, id(destination): boundary.nbytes})
        if source.target != destination.target:
            before[id(destination)] = source.target
            before.setdefault(id(source), destination.target)
    groups: dict[tuple[str, str], list[tuple[str, ...]]] = defaultdict(list)
    for part in now.partition.parts:
        units = part.region.units
        chosen = part.target != now.plan.default and now.requested[units[0]] == part.target
        small = chosen and len(units) <= _ISLAND_OPS and id(part) in before
        if small and sum(now.graph.nodes[unit].macs for unit in units) < traffic[id(part)]:
            groups[part.target, before[id(part)]].append(units)
    for (target, neighbour), found in groups.items():
        nodes = tuple(unit for units in found for unit in units)
        yield Finding(
            "warning",
            "island",
            nodes,
            f"{target} has {count(len(found), 'tiny region')} ({naming(now.graph, nodes)}) with "
            "less arithmetic than bytes to carry across the boundaries.",
            fixes=tuple(fixes.move(now, nodes, neighbour)),
        )


def split_regions(now: PlacedModel) -> Iterator[Finding]:
    """A target's ops in many delegates, and the ops that were asked for there but come between."""
    delegates = Counter(delegate.target for delegate in now.delegates)
    gaps: dict[str, list[str]] = defaultdict(list)
    for unit in filterfalse(now.model.fused.__contains__, now.model.reads):
        target, part = now.requested.get(unit, ""), now.part_of.get(unit)
        if now.actual(unit) != target or (part and unit in part.answer.verdicts.partly):
            gaps[target].append(unit)
    for target, nodes in gaps.items():
        if delegates[target] >= remarks.MANY_DELEGATES + 2 * len(now.model.fused):
            operators = map(now.model.operator, nodes)
            yield remarks.split_region(target, delegates[target], tuple(nodes), operators)


def mismatched_qparams(now: PlacedModel) -> Iterator[Finding]:
    yield from _not_direct(now)
    groups: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
    for boundary in (each for each in now.boundaries if not each.not_direct):
        given, taken = boundary.source_qparams, boundary.destination_qparams
        if given and taken and given.dtype != taken.dtype and boundary.kind == "requantize":
            groups[boundary.source, given.dtype, boundary.destination, taken.dtype].append(
                boundary.tensor
            )
    for (source, given_type, destination, taken_type), tensors in groups.items():
        nodes = tuple(dict.fromkeys(tensors))
        yield Finding(
            "info",
            "qparams-mismatch",
            nodes,
            f"{source} makes {naming(now.graph, nodes)} as {given_type}, and {destination} takes "
            f"only {taken_type}, so it is converted at the boundary.",
        )


def _not_direct(now: PlacedModel) -> Iterator[Finding]:
    groups: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for boundary in now.boundaries:
        if boundary.not_direct:
            groups[boundary.kind, boundary.not_direct][boundary.tensor] = None
    for (kind, reason), tensors in groups.items():
        yield Finding(
            "warning",
            "not-direct",
            nodes := tuple(tensors),
            f"The plan asks for a direct hand-off of {naming(now.graph, nodes)}, but it is "
            f"{kind}, because {reason}.",
        )
