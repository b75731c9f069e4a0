"""The findings that need only the program, and not the model or the flow that made it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from hetq.graph.folding import QDQ
from hetq.graph.model import Node
from hetq.ir import ops
from hetq.results import remarks
from hetq.results.needs import Needs
from hetq.results.result import Finding
from hetq.results.wording import count, naming
from hetq.seen.placing import Placed, base_of, together

_MOST_KINDS = 8
_FREE = "getitem", "et_view", "sym_size"


def of_program(now: Placed) -> Iterator[Finding]:
    for finder in (_dangling_qdq, _quantized_on_portable, _split_regions):
        yield from finder(now)


def left_on_portable(now: Placed) -> Iterator[Finding]:
    """For a program whose partitioners' reasons are lost. The most work comes first."""
    groups = defaultdict(list)
    for node in _portable(now):
        groups[base_of(node)].append(node)
    work = {
        op: sum(node.macs + sum(t.nbytes for t in node.outputs) for node in nodes)
        for op, nodes in groups.items()
    }
    for op in sorted(filter(work.get, work), key=lambda op: -work[op])[:_MOST_KINDS]:
        if nodes := _origins(now, groups[op]):
            written = sum(tensor.nbytes for node in groups[op] for tensor in node.outputs)
            # An operator from outside ATen is there because its kernel was wanted.
            minor = op in ops.RESHAPES or not groups[op][0].op.startswith("aten.")
            yield Finding(
                "info" if minor else "warning",
                "on-portable",
                nodes,
                f"{count(len(groups[op]), f'{op} op')} in no delegate: {naming(now.graph, nodes)}. "
                f"In each inference that writes up to {written:,} bytes.",
            )


def no_device(needs: Needs) -> Iterator[Finding]:
    if not needs.devices:
        message = f"The program needs {needs.linked}. {needs.verdict}"
        yield Finding("warning", "no-device", (), message)


def _portable(now: Placed) -> list[Node]:
    outside = (node for node in now.edge.ops if node.delegate is None)
    return [node for node in outside if node.kind == "op" and base_of(node) not in _FREE]


def _origins(now: Placed, nodes: list[Node]) -> tuple[str, ...]:
    names = (node.origin or "" for node in nodes)
    return tuple(dict.fromkeys(name for name in names if name in now.placements))


def _dangling_qdq(now: Placed) -> Iterator[Finding]:
    """Those that are in the delegate neither of their tensor's maker nor of a reader.

    A later partitioner may sweep up what an earlier one left. Those at the program's own ends are
    how any integer backend takes and gives floats.
    """
    readers = (node for node in now.edge.ops if node.kind == "op")
    routes = [now.route(reader, source) for reader in readers for source in reader.inputs]
    at_home = {
        node.name
        for route in routes
        for node in route
        if together(node, *(end for end in (route[0], route[-1]) if end.kind == "op"))
    }
    loose: dict[tuple[str, bool], set[str]] = defaultdict(set)
    beside: dict[tuple[str, bool], list[Node]] = defaultdict(list)
    for route in routes:
        sides = now.home(maker := route[0]), now.home(route[-1])
        between = maker.kind == "op" and sides[0] != sides[1]
        where = f", on the boundary from {sides[0]} to {sides[1]}," if between else ""
        for node in route if maker.kind != "input" else ():
            if node.kind in QDQ and node.name not in at_home:
                loose[key := (where, node.delegate is None)].add(node.name)
                beside[key] += [maker, route[-1]]
    for (where, portable), names in loose.items():
        if nodes := _origins(now, beside[where, portable]):
            yield remarks.dangling_qdq(now.graph, nodes, len(names), where, portable)


def _quantized_on_portable(now: Placed) -> Iterator[Finding]:
    """A conversion inside a delegate is that delegate's way to take or give floats."""
    loose = [node for node in now.edge.ops if node.kind in QDQ and node.delegate is None]
    floats = {node.name for node in loose if node.kind == "dequantize"}
    rounded = {node.inputs[0] for node in loose if node.kind == "quantize" and node.inputs}
    found = [
        node
        for node in _portable(now)
        if node.name in rounded and floats.intersection(node.inputs)
        if base_of(node) not in ops.MOVES
    ]
    if nodes := _origins(now, found):
        yield remarks.quantized_on_portable(now.graph, nodes)


def _split_regions(now: Placed) -> Iterator[Finding]:
    order = {name: position for position, name in enumerate(now.edge.nodes)}
    for target, delegates in Counter(each.target for each in now.held).items():
        if delegates >= remarks.MANY_DELEGATES:
            own = [order[node.name] for node in now.edge.ops if now.home(node) == target] or [0]
            gaps = [node for node in _portable(now) if own[0] < order[node.name] < own[-1]]
            if nodes := _origins(now, gaps):
                yield remarks.split_region(target, delegates, nodes, map(base_of, gaps))
