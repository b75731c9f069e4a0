"""The float model's values at a region's inputs. This runs in a worker, which keeps the latest.

Without them, each region of a deep model would run all the layers before it again.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import cachetools

from hetq.calibrate.samples import Samples
from hetq.ir.float_model import FloatModel
from hetq.ir.stored import StoredModel, float_values

_BYTES = 256 << 20


def _size(values: Sequence[Any]) -> int:
    return sum(getattr(value, "nbytes", 0) + 256 for value in values)


_kept = cachetools.LRUCache[tuple[Any, str], Sequence[Any]](_BYTES, _size)
"""By the run and the step, its value in each call."""


def replayed(
    stored: StoredModel, samples: Samples, names: Sequence[str], calls: Sequence[int] | None = None
) -> Iterator[list[Any]]:
    """These tensors in each of the calls, or of all, that is of their method."""
    model = stored.model
    order = tuple(samples.order if calls is None else map(samples.order.__getitem__, calls))
    methods = model.having(names)
    own = (n for n, position in enumerate(order) if model.called(samples[position])[0] in methods)
    if not (model.remembers or model.language):
        for call in own:
            yield from list(_replayed(stored, model, samples, names, order[call : call + 1]))
    # Most callers want only the first, which is kept apart.
    elif (first := next(own, None)) is not None:
        yield from list(_replayed(stored, model, samples, names, order[: first + 1]))
        if first + 1 < len(order):
            yield from islice(_replayed(stored, model, samples, names, order), 1, None)


def _replayed(
    stored: StoredModel,
    model: FloatModel,
    samples: Samples,
    names: Sequence[str],
    order: tuple[int, ...],
) -> Iterator[list[Any]]:
    run = stored, samples.given.digest, order
    known = {name: _kept.get((run, name), ()) for key, name in list(_kept) if key == run}
    if len(order) == 1 and (place := samples.waypoints.get(order[0])):
        known |= {name: [v.permute(axes)] for name, (v, axes) in place[0].mapped(place[1]).items()}
    calls = map(samples.__getitem__, order)
    rows, room = list[list[Any]](), _BYTES // 4
    for row in float_values(model, stored.contents(), names, calls, known, len(order) == 1):
        if (room := room - _size(row)) >= 0:
            rows.append(row)
        yield row
    for name, values in zip(names, zip(*rows, strict=True), strict=False) if room >= 0 else ():
        if name in model.program.by_name:
            _kept[run, name] = values
