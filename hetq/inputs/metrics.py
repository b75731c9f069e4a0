"""The user's own measure of a model, such as mAP or a word error rate."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetq.errors import InputError
from hetq.inputs.functions import function_in, reported
from hetq.inputs.sources import files_of, runs_code
from hetq.results.accuracy import MetricValue

MetricSource = Callable[..., Any] | str
_OFFERED = ("labels", "inputs", "reference")


@dataclass(frozen=True)
class Metric:
    """`function` takes a list with each sample's outputs, and by name any of `_OFFERED`."""

    name: str
    function: Callable[..., Any]
    wants: tuple[str, ...]
    sources: tuple[Path, ...] = ()

    def of(
        self, outputs: Sequence[Any], inputs: Iterable[Any], labels: Sequence[Any] | None
    ) -> MetricValue:
        """`outputs` has, for each sample, the float model's and the program's."""
        if "labels" in self.wants and not labels:
            raise InputError(f"The metric {self.name} takes labels, but the data has none.")
        exact, own = zip(*outputs, strict=True)
        given = list(inputs) if "inputs" in self.wants else []
        offered = {
            "labels": [[label] for label in labels or ()],
            "inputs": given,
            "reference": exact,
        }

        def score(values: Sequence[Any]) -> float:
            more = {name: _copies(offered[name]) for name in self.wants}
            with reported(f"The metric {self.name}"):
                return float(self.function(_copies(values), **more))

        value, float_value = score(own), score(exact)
        if not math.isfinite(float_value) or not math.isfinite(value):
            raise InputError(
                f"The metric {self.name} gives {float_value} for the float model and {value} for "
                "the program. It must give finite numbers."
            )
        better = getattr(self.function, "higher_is_better", None)
        return MetricValue(self.name, value, float_value, better)


def _copies(samples: Iterable[Sequence[Any]]) -> list[Any]:
    """For each sample its one value, or else a tuple. The function may change them in place."""
    copies = (tuple(v.clone() if hasattr(v, "clone") else v for v in each) for each in samples)
    return [values[0] if len(values) == 1 else values for values in copies]


def load_metric(source: MetricSource) -> Metric:
    if callable(source):
        return _metric(getattr(source, "__name__", type(source).__name__), source, ())
    if not runs_code(source):
        raise InputError(f"The metric {source!r} is not of the form FILE.py:FUNCTION.")
    place, _, name = source.rpartition(":")
    with function_in(place, name) as function:
        return _metric(name, function, files_of(source))


def _metric(name: str, function: Callable[..., Any], sources: tuple[Path, ...]) -> Metric:
    signature = inspect.signature(function)
    wants = tuple(each for each in list(signature.parameters)[1:] if each in _OFFERED)
    try:
        signature.bind(None, **dict.fromkeys(wants))
    except TypeError:
        raise InputError(
            f"The metric {name} takes {signature}. It must take a list of each sample's outputs, "
            f"and may also take {', '.join(_OFFERED)}."
        ) from None
    return Metric(name, function, wants, sources)
