"""Choosing a target for each block, as a mixed-integer program that HiGHS solves.

A variable for each choice says whether it is made. One for each saving may be no greater than
either of its two choices, and is worth raising, so it needs no integrality of its own.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID, uuid4

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import lil_array

from hetq.jobs.job import Job
from hetq.search.prices import TIES, Price, Prices
from hetq.search.survey import Choice

Assignment = tuple[Choice, ...]
"""One choice for each block, in order."""
_Row = tuple[np.ndarray, float]
"""Weights on the variables, and the most that their sum may be."""
_SECONDS = 20


@dataclass(frozen=True)
class Solve(Job):
    """In a worker, as HiGHS prints whatever its options say, and cannot be interrupted."""

    problem: Callable[[], Any] = field(repr=False)
    number: UUID = field(default_factory=uuid4)

    def __call__(self) -> Any:
        return self.problem()


class Solver:
    """`noise` is the power of each choice's error, as a share of the output's. Powers add."""

    def __init__(
        self, prices: Prices, noise: Mapping[Choice, float], run: Callable[[Solve], Any]
    ) -> None:
        self._run = run
        self._choices = list(prices.alone)
        self._index = {choice: number for number, choice in enumerate(self._choices)}
        self._prices = np.array([*prices.alone.values(), *(-p for p in prices.saved.values())])
        self._noise = np.array([*map(noise.__getitem__, self._choices), *(0 for _ in prices.saved)])
        self._tiers = [t for t in prices.tiers if self._prices[:, t].any()] or [prices.tiers[0]]
        self._scale = np.array([most or 1 for most in np.abs(self._prices).max(axis=0)])
        self._prices = self._prices / self._scale
        self.limits: dict[int, float] = {}
        """The most that each entry of the price may be."""
        self.banned: set[Choice] = set()

        blocks, sharing = defaultdict(list), defaultdict(list)
        for choice, number in self._index.items():
            blocks[choice[0]].append(number)
        for number, (first, second) in enumerate(prices.saved, len(self._choices)):
            sharing[first, second[0]].append(number)
            sharing[second, first[0]].append(number)
        matrix = lil_array((len(blocks) + len(sharing), len(self._prices)))
        for row, members in enumerate(blocks.values()):
            matrix[row, members] = 1
        for row, ((choice, _), members) in enumerate(sharing.items(), len(blocks)):
            matrix[row, members] = 1
            matrix[row, self._index[choice]] = -1
        low = [1.0] * len(blocks) + [-math.inf] * len(sharing)
        high = [1.0] * len(blocks) + [0.0] * len(sharing)
        self._structure = LinearConstraint(matrix.tocsr(), low, high)

    def noise(self, placement: Assignment) -> float:
        return float(sum(self._noise[self._index[choice]] for choice in placement))

    def cheapest(self, noise: float, but: Collection[Assignment] = ()) -> Assignment | None:
        """Within this much noise: the least on the first clock that has figures, then the next."""
        rows = [(np.minimum(self._noise / noise, 2), 1.0)] if noise < math.inf else []
        placement = None
        for tier in self._tiers:
            weights = self._prices[:, tier]
            if not (found := self._solve(weights, rows, but)):
                break
            placement, least = found
            rows.append((weights, least + TIES[tier] * abs(least) + 1e-7))
        return placement

    def quietest(
        self, unit: float, under: tuple[Price, int] | None = None, but: Collection[Assignment] = ()
    ) -> Assignment | None:
        """The least noise, of which `unit` is about as much as matters.

        With `under`, it must cost less than that price on that tier, and no more on those before.
        """
        rows = []
        if under:
            price, last = under
            for tier in (tier for tier in self._tiers if tier <= last):
                most = price[tier] * (0.98 if tier == last else 1 + TIES[tier])
                rows.append(self._at_most(tier, most))
        # Among placements that lose nothing, such as float ones, it takes a cheap one.
        cost = self._prices[:, self._tiers] @ 0.1 ** np.arange(len(self._tiers))
        found = self._solve(np.minimum(self._noise / unit, 1e5) + 1e-4 * cost, rows, but)
        return found and found[0]

    def relaxed(self) -> "Solver":
        """With no ban, and each limit no tighter than the least that can be had."""
        other = copy.copy(self)
        other.banned, other.limits = set(), {}
        for entry, most in self.limits.items():
            if found := other._solve(self._prices[:, entry], [], ()):
                other.limits[entry] = max(most, found[1] * self._scale[entry] * 1.001)
        return other

    def _solve(
        self, weights: np.ndarray, rows: Sequence[_Row], but: Collection[Assignment]
    ) -> tuple[Assignment, float] | None:
        rows = [*rows, *(self._at_most(entry, most) for entry, most in self.limits.items())]
        rows += [(self._marks(placement), len(placement) - 1) for placement in but]
        problem = partial(
            milp,
            weights,
            constraints=[self._structure, *(LinearConstraint(row, ub=most) for row, most in rows)],
            integrality=self._marks(self._choices),
            bounds=Bounds(0, 1 - self._marks(self.banned)),
            options={"mip_rel_gap": 1e-3, "time_limit": _SECONDS},
        )
        if (found := self._run(Solve(problem))).x is None:
            return None
        made = (c for c, value in zip(self._choices, found.x, strict=False) if value > 0.5)
        return tuple(made), found.fun

    def _at_most(self, entry: int, most: float) -> _Row:
        return self._prices[:, entry], most / self._scale[entry]

    def _marks(self, choices: Collection[Choice]) -> np.ndarray:
        marks = np.zeros(len(self._prices))
        marks[[self._index[choice] for choice in choices]] = 1
        return marks
