"""Sums over many ops, which would otherwise be worked out again for every gesture."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hetq.graph.model import Node
from hetq.results.result import Placement, Result
from hetq.ui.canvas.overlays import weight_bytes


@dataclass(frozen=True, eq=False)
class Totals:
    ops: Sequence[Node]
    result: Result | None

    @cached_property
    def macs(self) -> int:
        return sum(node.macs for node in self.ops)

    @cached_property
    def weights(self) -> int:
        return weight_bytes(self.ops)

    @cached_property
    def targets(self) -> Counter[str]:
        """How many of the ops run on each."""
        return Counter(placement.actual for placement in self._placements)

    @cached_property
    def moved(self) -> dict[str, str]:
        """The reason of each op that is not where it was asked to be."""
        return {each.name: each.reason or "" for each in self._placements if each.fell_back}

    @cached_property
    def _placements(self) -> list[Placement]:
        return [self.result.nodes[node.name] for node in self.ops] if self.result else []
