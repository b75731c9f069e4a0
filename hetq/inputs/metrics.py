"""The user's own measure of a model, such as mAP or a word error rate."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetq.errors import InputError
from hetq.inputs.factories import function_in
from hetq.inputs.sources import files_of, runs_code

MetricSource = Callable[..., Any] | str


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any]
    sources: tuple[Path, ...] = ()


def load_metric(source: MetricSource) -> Metric:
    if callable(source):
        return Metric(getattr(source, "__name__", type(source).__name__), source)
    if not runs_code(source):
        raise InputError(f"The metric {source!r} is not of the form FILE.py:FUNCTION.")
    place, _, name = source.rpartition(":")
    with function_in(place, name) as function:
        return Metric(name, function, files_of(source))
