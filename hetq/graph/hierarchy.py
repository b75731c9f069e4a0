"""A graph as a tree of groups that can be collapsed.

Every group is a run of consecutive nodes. Nodes come after what they read, so collapsing any
set of groups leaves the graph acyclic, and a module that is called twice makes two groups.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from hetq.graph.bodies import BODY, CONTROL_FLOW
from hetq.graph.model import Graph

MAX_CHILDREN = 72
"""More than this in one group are split into runs: layout time grows faster than linearly."""
RUN_LENGTH = 24
WIDE_FAN_OUT = 10
"""A tensor with more readers than this, such as a mask, is wired only to the first of them."""
WIDE_FAN_IN = 16
"""A node with more inputs than this, such as a decoder's output, is wired only to the nearest."""
WRAPPER_SHARE = 0.85
CONSTANTS = "constants"
"""The type of a run of ops that depend on no input, such as those that build a mask."""
_FEWEST_CONSTANTS = 4
_MOST_TERMINALS = 256
_FAR, _MOST_FAR_WIRES = 200, 2000
"""Thousands of wires that each pass hundreds of nodes show nothing, so they become stubs."""


class Item(NamedTuple):
    """A node, or a group of the nodes `start:end`."""

    id: str
    start: int
    end: int
    path: str = ""
    """The module's path. Empty for nodes, and for runs that are no module."""
    type: str = ""
    children: tuple["Item", ...] = ()

    @property
    def size(self) -> int:
        return self.end - self.start


class Ports(NamedTuple):
    """The tensors that cross an item's border, by the index of the node that makes them."""

    entries: tuple[int, ...]
    exits: tuple[int, ...]
    stubs: tuple[int, ...]
    """Tensors that are read here without a wire."""


class Hierarchy:
    """Boxes that say nothing are dissolved: around one op, or around nearly the whole model.

    `keep_outermost` spares the outermost groups, for a graph whose scopes begin with delegates.
    """

    def __init__(self, graph: Graph, *, keep_outermost: bool = False) -> None:
        self.graph = graph
        self.nodes = tuple(graph.nodes.values())
        self.index = {name: index for index, name in enumerate(graph.nodes)}
        self.items: dict[str, Item] = {}
        self._calls: Counter[str] = Counter()
        self._ports: dict[str, Ports] = {}
        self._wire()
        self._varies = self._fed_by_inputs()
        top = self._modules(0, len(self.nodes), 0, keep_outermost)
        while not keep_outermost and (wrapper := self._wrapper(top)):
            at = top.index(wrapper)
            top[at : at + 1] = wrapper.children
        self.root = Item("", 0, len(self.nodes), children=self._top_level(top))
        self._register(self.root)

    def ports(self, item: Item) -> Ports:
        if item.id not in self._ports:
            start, end = item.start, item.end
            self._ports[item.id] = Ports(
                tuple(sorted({i for row in self._wired[start:end] for i in row if i < start})),
                tuple(i for i in range(start, end) if self._last_use[i] >= end),
                tuple(sorted({i for row in self._stubs[start:end] for i in row if i < start})),
            )
        return self._ports[item.id]

    def lineage(self, index: int) -> Iterator[Item]:
        """The groups around a node, outermost first, and then the node's own item."""
        item = self.root
        while item.children:
            item = item.children[bisect_right(item.children, index, key=lambda c: c.start) - 1]
            yield item

    @cached_property
    def groups(self) -> tuple[Item, ...]:
        return tuple(item for item in self.items.values() if item.children and item.id)

    @cached_property
    def repeats(self) -> Mapping[str, tuple[Item, ...]]:
        """For each group, all groups of its type with the same ops, in order, itself included."""
        ops = [node.op for node in self.nodes]
        families = defaultdict(list)
        for group in self.groups:
            families[group.type, tuple(ops[group.start : group.end])].append(group)
        return {group.id: family for family in map(tuple, families.values()) for group in family}

    def _wire(self) -> None:
        reads = [[self.index[name] for name in node.inputs] for node in self.nodes]
        readers = Counter(source for row in reads for source in row)
        wide = {source for source, count in readers.items() if count > WIDE_FAN_OUT}
        tangled = sum(at - i > _FAR for at, row in enumerate(reads) for i in row) > _MOST_FAR_WIRES
        self._wired = reads
        self._stubs: list[Sequence[int]] = [()] * len(reads)
        self._last_use = [-1] * len(reads)
        for reader, row in enumerate(reads):
            if not wide.isdisjoint(row):
                self._stubs[reader] = [i for i in row if i in wide and self._last_use[i] >= 0]
                row[:] = [i for i in row if i not in self._stubs[reader]]
            far = sorted(row)[:-2] if len(row) > WIDE_FAN_IN else []
            if tangled:
                far = [i for i in row if reader - i > _FAR or i in far]
            if far:
                self._stubs[reader] = [*self._stubs[reader], *far]
                row[:] = [i for i in row if i not in far]
            for source in row:
                self._last_use[source] = reader

    def _modules(self, start: int, end: int, depth: int, keep: bool = False) -> list[Item]:
        items = []
        calls = [n.scope[depth] if depth < len(n.scope) else None for n in self.nodes[start:end]]
        for call, run in groupby(calls):
            stop = start + len(list(run))
            if call is None or (stop - start == 1 and not keep and call.type != BODY):
                items += self._loose(start, stop)
            else:
                children = self._modules(start, stop, depth + 1)
                if len(children) == 1 and children[0].children:
                    children = list(children[0].children)
                self._calls[call.path] += 1
                name = f"{call.path}#{self._calls[call.path]}"
                items.append(Item(name, start, stop, call.path, call.type, self._runs(children)))
            start = stop
        return items

    def _loose(self, start: int, end: int) -> list[Item]:
        items = []
        for varies, run in groupby(range(start, end), self._varies.__getitem__):
            nodes = [Item(self.nodes[i].name, i, i + 1) for i in run]
            if varies or len(nodes) < _FEWEST_CONSTANTS:
                items += nodes
            else:
                first, last = nodes[0].start, nodes[-1].end
                items.append(Item(f"#{first}", first, last, "", CONSTANTS, self._runs(nodes)))
        return items

    def _fed_by_inputs(self) -> list[bool]:
        fed: set[str] = set()
        for node in self.nodes:
            if node.kind != "op" or not fed.isdisjoint(node.inputs):
                fed.add(node.name)
        return [not fed or node.name in fed for node in self.nodes]

    def _wrapper(self, items: Sequence[Item]) -> Item | None:
        least = WRAPPER_SHARE * len(self.graph.ops)
        modules = (item for item in items if item.path and item.type != CONTROL_FLOW)
        return next((item for item in modules if item.size >= least), None)

    def _top_level(self, items: list[Item]) -> tuple[Item, ...]:
        """The model's inputs and outputs stay in sight, unless they are very many."""
        inner = [
            at
            for at, item in enumerate(items)
            if item.children or self.nodes[item.start].kind not in ("input", "output")
        ]
        first, last = (inner[0], inner[-1] + 1) if inner else (0, 0)
        inputs, outputs = (
            self._runs(part) if len(part) > _MOST_TERMINALS else part
            for part in (items[:first], items[last:])
        )
        return (*inputs, *self._runs(items[first:last]), *outputs)

    def _runs(self, items: list[Item]) -> tuple[Item, ...]:
        """Splits a long list where the fewest tensors are alive, which is between blocks."""
        while len(items) > MAX_CHILDREN:
            # A short run of blocks opens at a readable zoom; a run of ops should hold a block.
            shortest = 6 if any(item.children for item in items) else 16
            length = min(RUN_LENGTH, max(shortest, len(items) // 48))
            cuts = [0]
            while len(items) - cuts[-1] > length * 3 // 2 + 1:
                window = range(cuts[-1] + length // 2 + 1, cuts[-1] + length * 3 // 2 + 1)
                ideal = cuts[-1] + length
                costs = [(self._alive[items[at].start], abs(at - ideal), at) for at in window]
                cuts.append(min(costs)[2])
            runs = [tuple(items[a:b]) for a, b in pairwise([*cuts, len(items)])]
            items = [
                Item(f"#{run[0].start}-{run[-1].end}", run[0].start, run[-1].end, children=run)
                for run in runs
            ]
        return tuple(items)

    @cached_property
    def _alive(self) -> list[int]:
        """How many tensors are made before each node and read at it or later."""
        change = [0] * (len(self.nodes) + 1)
        for source, last in enumerate(self._last_use):
            if last >= 0:
                change[source + 1] += 1
                change[last + 1] -= 1
        return list(accumulate(change))

    def _register(self, item: Item) -> None:
        self.items[item.id] = item
        for child in item.children:
            self._register(child)
