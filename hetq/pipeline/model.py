"""A project's model with the data in force. All that is slow to make is made on first use."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.tally import Evaluation
from hetq.compile.engine import Engine
from hetq.compile.lowerable import LowerableModel
from hetq.errors import InputError, Superseded
from hetq.graph.model import Graph, QParams
from hetq.inputs.data.load import DataSource, load_data
from hetq.inputs.metrics import Metric
from hetq.inputs.values import Model
from hetq.ir import ops
from hetq.ir.float_model import FloatModel, SourceModel
from hetq.ir.methods import SourceMethods, graph_apart
from hetq.ir.stored import Sample
from hetq.jobs import operators
from hetq.jobs.cache import Cache, cache_folder
from hetq.jobs.pool import shared_workers
from hetq.jobs.scheduler import Scheduler
from hetq.partition.settle import Part
from hetq.pipeline.executors import ExecutorSource, cluster_of
from hetq.results.result import UNCALIBRATED, Finding

_SHORT = 16


class OpenModel:
    """The model, and what outlasts a change of data."""

    def __init__(
        self, model: Model, executor: "ExecutorSource | None", metric: Metric | None
    ) -> None:
        self.model = model
        self.metric = metric
        methods = {name: each.program for name, each in model.methods.items()}
        self.source = SourceMethods(methods) if methods else SourceModel(model.program)
        self.graph = self.source.graph()
        if model.language and isinstance(self.source, SourceModel):
            whole = graph_apart(self.source.program, model.language.chunk)
            self.graph = Graph(self.graph.nodes.values(), whole)
        self.closed = False
        self.lock = threading.RLock()
        self._cluster = cluster_of(executor)
        self._executor: Any = self._cluster or executor
        self._cache = Cache(cache_folder() / "results")
        self._lowerable: LowerableModel | None = None

    def engine(self, samples: Sequence[Sample]) -> Engine:
        if not self._lowerable:
            given = {"constants": self.model.constants, "language": self.model.language}
            model = replace(self.source.functional(), **given)  # type: ignore[arg-type]
            self._lowerable = LowerableModel(model, self.source.contents)
        return Engine(
            self._lowerable, samples, Scheduler(self._executor or shared_workers(), self._cache)
        )

    def close(self) -> None:
        with self.lock:
            self.closed, self._lowerable = True, None
        self._cache.flush()
        if self._cluster:
            self._cluster.shutdown()


class ModelWithData:
    def __init__(self, subject: OpenModel, data: DataSource | None, eval_data: DataSource | None):
        model = subject.model
        self.data = model.data if data is None else load_data(data, model)
        # A demo's evaluation data goes only with its own calibration data.
        own = model.eval_data if data is None else None
        self.eval_data = own if eval_data is None else load_data(eval_data, model)
        self._samples = self.data.samples if self.data else model.examples
        self._unseen = self.eval_data.samples if self.eval_data else None
        if model.language:
            self._samples, self._unseen = _divided(self._samples, self._unseen)
        self.started: Engine | None = None
        self.remembered: dict[object, dict[str, QParams]] = {}
        """By adapter, the output qparams that lowerings have found."""
        self.graph = subject.graph
        self._subject = subject
        self._evaluation: Evaluation | None = None

    @property
    def engine(self) -> Engine:
        with self._subject.lock:
            if self._subject.closed:
                raise Superseded("The project is closed.")
            self.started = self.started or self._subject.engine(self._samples)
            return self.started

    @property
    def sources(self) -> tuple[Path, ...]:
        read = (self._subject.model, self._subject.metric, self.data, self.eval_data)
        return *(path for each in read if each for path in each.sources), *operators.files()

    @property
    def calibration(self) -> Evaluation:
        labels = self.data.labels if self.data else None
        return Evaluation(self.engine.samples, labels, False, self._subject.metric)

    @property
    def evaluation(self) -> Evaluation:
        engine = self.engine
        if self._unseen is None:
            return self.calibration
        if self._evaluation is None:
            samples = engine.with_extremes(self._unseen)
            held_out = samples.given != engine.samples.given
            labels = self.eval_data.labels if self.eval_data else None
            self._evaluation = Evaluation(samples, labels, held_out, self._subject.metric)
        return self._evaluation

    def require_samples(self) -> None:
        model = self._subject.model
        if self.data is None and model.example is None:
            raise InputError(f"{model.name} was saved without example inputs, so it needs data.")

    def findings(self, now: PlacedModel) -> Iterator[Finding]:
        sources = (self._subject.model, self.data, self.eval_data)
        for note in dict.fromkeys(note for source in sources if source for note in source.notes):
            yield Finding("info", "input-note", (), note)
        if self.data is None and any(_static(part, now.model) for part in now.partition.parts):
            message = (
                "No calibration data was given, so the ranges are those of the model's example "
                "inputs, and will not hold for real ones. hetq writes no such program: give data, "
                "or say with --data example that the example is all you have."
            )
            yield Finding("warning", UNCALIBRATED, (), message)

    def retire(self) -> None:
        if self.started:
            self.started.jobs.close()


def _divided(
    windows: Sequence[Sample], unseen: Sequence[Sample] | None
) -> tuple[Sequence[Sample], Sequence[Sample] | None]:
    """A text's windows that calibrate, and those that judge: every fourth, unless others are given.

    The first sample is run for each region, so it is a short one.
    """
    own: list[Any] = list(windows)
    if unseen is None and len(own) > 1:
        unseen = own[1::4]
        del own[1::4]
    tokens, position = own[0]
    return [(tokens[:, :_SHORT], position), *own], unseen


def _static(part: Part, model: FloatModel) -> bool:
    """Whether calibration fixes any of its ranges."""
    adapter, lowered = part.region.adapter, part.answer.lowered
    if model.quantized.issuperset(part.region.units):
        return False
    if lowered is None:
        return adapter.scheme in adapter.kind.activations
    return any(
        step.qparams and step.reads and not step.qparams.dynamic
        for step in lowered.quantized.steps
        if step.base in ops.QUANTIZE & ops.PT2E_QDQ
    )
