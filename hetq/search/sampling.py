"""Which samples a search sees, and how much simulating it can afford."""

import random
from dataclasses import dataclass, replace

from hetq.analysis.verify.runs import CHECKED_SAMPLES
from hetq.analysis.verify.tally import Evaluation
from hetq.calibrate.samples import work_of
from hetq.ir.float_model import FloatModel
from hetq.plan import Require

_ENOUGH = 8
"""With fewer samples than this, none are set apart."""


@dataclass(frozen=True)
class Sampling:
    data: Evaluation
    positions: tuple[int, ...]
    """Those on which placements are compared."""
    few: tuple[int, ...]
    """Of those, the ones on which each block is tried alone."""
    patience: int
    """How many placements in a row may fail before the search stops looking for a cheaper one."""


def sampling(
    model: FloatModel, calibration: Evaluation, evaluation: Evaluation, require: Require, seed: int
) -> Sampling:
    """The counts follow from the model's size and not from a clock, so a search can be repeated."""
    if model.language:  # the last windows are the ones that no rounding was fitted to
        last = tuple(reversed(range(calibration.samples.count)))
        return Sampling(calibration, last[:2], last[:1], 3)
    work = work_of(model.program)

    def affordable(budget: float, fewest: int, most: int) -> int:
        return max(fewest, min(most, int(budget / work)))

    top1, by_metric = require.max_top1_drop is not None, require.max_metric_drop is not None
    apart = evaluation.held_out and (calibration.labels or not top1) and not by_metric
    data = calibration if apart else evaluation
    data = data if by_metric else replace(data, metric=None)
    count = data.samples.count
    pool, wanted = list(range(count)), affordable(*((1e11, 16, 256) if top1 else (2e10, 4, 32)))
    if by_metric:  # which may hold its own truth for each sample, so must see them all
        wanted = count
    elif not model.state:  # whose samples are calls, in order
        if not apart and count >= _ENOUGH:
            # A reference model may run only the first few, so those stay unseen.
            pool, wanted = pool[CHECKED_SAMPLES:], min(wanted, count // 2)
        random.Random(seed).shuffle(pool)
    positions = tuple(pool[:wanted])
    few = positions[: affordable(6e9, 2, 8)]
    return Sampling(data, positions, few, affordable(8e10 / len(positions), 3, 24))
