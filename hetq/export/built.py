"""What the exports of a linked program are made from."""

from dataclasses import dataclass

from hetq.analysis.placed import PlacedModel
from hetq.compile.engine import Engine
from hetq.inputs.values import Model
from hetq.jobs.job import Work
from hetq.results.result import Result


@dataclass(frozen=True)
class Built:
    """`linked` is `confirmed` with its integer hand-offs."""

    engine: Engine
    model: Model
    confirmed: PlacedModel
    linked: PlacedModel
    work: Work
    result: Result
