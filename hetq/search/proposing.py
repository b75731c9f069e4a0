"""The cheapest placement that passes in simulation. The solver suggests, and the judge decides."""

import math
from collections.abc import Iterable

from hetq.analysis.verify.floors import LEAST_SQNR_DB, MOST_KL, shortfalls, sqnr_floor
from hetq.errors import Superseded
from hetq.jobs.job import Work
from hetq.plan import Require
from hetq.results.accuracy import Accuracy
from hetq.search.judging import Judge
from hetq.search.prices import Prices
from hetq.search.sampling import Sampling
from hetq.search.solver import Assignment, Solver

_BISECTIONS = 5
_NEAR_MISS_DB = 0.05
"""For each try that can be afforded."""
_HOPELESS = 3
"""Errors add closely enough that this many times the noise that is allowed cannot pass."""


def power(db: float) -> float:
    """Of the noise at this SQNR, as a share of the signal's."""
    return 10 ** (-db / 10)


def clears(accuracy: Accuracy, floor: float, require: Require) -> bool:
    """`floor` stands for the plan's least SQNR."""
    others = (each for each in shortfalls(accuracy, require) if each.kind != "low-accuracy")
    return accuracy.closeness_db >= floor and not any(others)


def floor_of(require: Require, language: bool) -> float:
    """On `Accuracy.closeness_db`."""
    if language:
        return -10 * math.log10(require.max_kl or MOST_KL)
    return max(sqnr_floor(require), -30)


def has_own_measure(require: Require) -> bool:
    """Whether what decides is something else than the SQNR, which the solver works with."""
    return (require.max_top1_drop, require.max_metric_drop, require.min_agreement) != (None,) * 3


def bounded(db: float) -> float:
    """An exact result, as a number that can be subtracted."""
    return min(db, 200)


class Proposer:
    def __init__(
        self,
        solver: Solver,
        prices: Prices,
        judge: Judge,
        data: Sampling,
        require: Require,
        floor: float,
        work: Work,
    ) -> None:
        self._solver, self._prices, self._judge = solver, prices, judge
        self._data, self._work = data, work
        self._require, self._by_sqnr = require, not has_own_measure(require)
        self.bar = floor
        """The SQNR that a simulation must give."""
        self.simulated: dict[Assignment, Accuracy] = {}
        self.failed: set[Assignment] = set()
        """Those that passed here, and then failed when they were built."""

    @property
    def unit(self) -> float:
        """About as much noise as matters."""
        return power(self.bar if self._by_sqnr else max(self.bar, LEAST_SQNR_DB))

    def passes(self, placement: Assignment) -> bool:
        if not self._work.current():
            raise Superseded
        if placement not in self.simulated:
            self.simulated[placement] = self._judge.together(placement, self._data.positions)
            done = len(self.simulated)
            self._work.report("searching", done, done + self._data.patience)
        return clears(self.simulated[placement], self.bar, self._require)

    def allowed(self, placement: Assignment) -> bool:
        price, solver = self._prices.of(placement), self._solver
        within = all(price[entry] <= most for entry, most in solver.limits.items())
        return within and solver.banned.isdisjoint(placement) and placement not in self.failed

    def best(self, among: Iterable[Assignment] | None = None) -> Assignment | None:
        best, prices = None, self._prices
        for placement in self.simulated if among is None else among:
            accuracy = self.simulated[placement]
            good = clears(accuracy, self.bar, self._require) and self.allowed(placement)
            if good and (not best or prices.cheaper(prices.of(placement), prices.of(best))):
                best = placement
        return best

    def propose(self) -> Assignment | None:
        cheapest = self._solver.cheapest(math.inf, self.failed)
        if cheapest is None or self.passes(cheapest):
            return cheapest
        self._bisect(self._solver.noise(cheapest))
        if not self.best() and (safe := self._solver.quietest(self.unit, but=self.failed)):
            self.passes(safe)
        for tier in self._prices.tiers:
            self._undercut(tier)
        return self.best()

    def most_accurate(self) -> Assignment | None:
        """Within the limits. Errors add only roughly, so the solver's next best are tried too."""
        unit = self.unit
        for _ in range(self._data.patience):
            if not (placement := self._solver.quietest(unit, but=self.simulated)):
                break
            self.passes(placement)
            unit = self._solver.noise(placement) or unit
        allowed = filter(self.allowed, self.simulated)
        return max(allowed, key=lambda each: self.simulated[each].closeness_db, default=None)

    def _bisect(self, too_much: float) -> None:
        """Seeks the most noise that the solver may be allowed, for its answer still to pass."""
        low, high = 0.0, too_much
        allowance = min(self.unit, high / 2)
        for _ in range(_BISECTIONS):
            placement = self._solver.cheapest(allowance, self.failed)
            if placement is None or self.passes(placement):
                low = allowance
            else:
                high = min(allowance, self._solver.noise(placement))
            allowance = min(math.sqrt(low * high), 2 * low) if low else high / 4
            if placement and self._by_sqnr:
                # The sum of errors is off by a nearly constant factor, which this one shows.
                aim = self._solver.noise(placement) / power(self._margin(placement))
                if aim <= 1.05 * low or high <= 1.05 * low:
                    return
                allowance = aim if aim < high else allowance

    def _margin(self, placement: Assignment) -> float:
        """In dB over the bar."""
        return bounded(self.simulated[placement].closeness_db) - self.bar

    def _undercut(self, tier: int) -> None:
        """Tries the most accurate placements that are cheaper than the best so far."""
        misses = 0
        while misses < self._data.patience and (best := self.best()):
            if (price := self._prices.of(best))[tier] <= 0:
                return
            allowance = self._solver.noise(best)
            if self._by_sqnr or allowance < 1e-12:
                allowance = max(allowance, self.unit)
            rival = self._solver.quietest(allowance, (price, tier), self.simulated)
            if rival is None or self._solver.noise(rival) > _HOPELESS * allowance:
                return
            misses = 0 if self.passes(rival) else misses + 1
            # They come quietest first, so after a clear miss the rest will miss too.
            if self._margin(rival) < -_NEAR_MISS_DB * self._data.patience:
                return
