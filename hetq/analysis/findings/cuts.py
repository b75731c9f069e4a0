"""Boundaries that cost more than they should."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from hetq.analysis import fixes
from hetq.analysis.situation import Situation
from hetq.analysis.words import count, naming
from hetq.ir import ops
from hetq.result import Finding

_FUSES_INTO = dict.fromkeys(ops.BATCH_NORMS, ops.CONVOLUTIONS) | dict.fromkeys(
    ops.CLAMPS, ops.CONVOLUTIONS | ops.BATCH_NORMS | {"linear"}
)
_ISLAND_OPS = 4
_MANY_DELEGATES = 3


def fused_patterns(now: Situation) -> Iterator[Finding]:
    def base(name: str) -> str:
        return now.model.operator(now.model.owners[name])

    for boundary in now.boundaries:
        first, second = now.model.owners[boundary.tensor], boundary.consumers[0]
        alone = now.graph.dag.out_degree(boundary.tensor) == 1
        if alone and base(first) in _FUSES_INTO.get(base(second), ()):
            if now.requested[first] == now.requested[second]:
                continue  # the cut is a fallback, which has its own finding
            yield Finding(
                "warning",
                "fused-cut",
                (first, second),
                f"The boundary between {boundary.source} and {boundary.destination} separates "
                f"{naming(now.graph, (first, second))}, which would be fused into one op.",
                fixes=(
                    *fixes.move(
                        now, [second], boundary.source, f"Take {second} into {boundary.source}"
                    ),
                    *fixes.move(
                        now,
                        [first],
                        boundary.destination,
                        f"Take {first} into {boundary.destination}",
                    ),
                ),
            )


def islands(now: Situation) -> Iterator[Finding]:
    traffic: Counter[int] = Counter()
    before: dict[int, str] = {}
    for boundary in now.boundaries:
        source, destination = (
            id(now.part_of[now.model.owners[name]])
            for name in (boundary.tensor, boundary.consumers[0])
        )
        traffic.update({source: boundary.nbytes, destination: boundary.nbytes})
        before[destination] = boundary.source
        before.setdefault(source, boundary.destination)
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
            fixes=tuple(fixes.move(now, nodes, neighbour) if neighbour in now.plan.targets else ()),
        )


def split_regions(now: Situation) -> Iterator[Finding]:
    """A target's ops in many delegates, and the ops that were asked for there but come between."""
    delegates = Counter(delegate.target for delegate in now.delegates)
    gaps: dict[str, list[str]] = defaultdict(list)
    for unit in now.model.reads:
        target, part = now.requested.get(unit, ""), now.part_of.get(unit)
        if now.actual(unit) != target or (part and unit in part.answer.verdicts.partly):
            gaps[target].append(unit)
    for target, nodes in gaps.items():
        if delegates[target] >= _MANY_DELEGATES:
            kinds = Counter(now.model.operator(unit) for unit in nodes).most_common(4)
            yield Finding(
                "warning",
                "split-region",
                tuple(nodes),
                f"{target} is split into {delegates[target]} delegates by ops that it does not "
                f"take: {', '.join(f'{op} ×{times}' for op, times in kinds)}.",
            )


def mismatched_qparams(now: Situation) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
    for boundary in now.boundaries:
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
