"""Where accuracy is lost: the quantized graph beside the float model, op by op, in torch."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.tally import Evaluation
from hetq.calibrate.guards.masks import masks_of
from hetq.calibrate.outputs import chunks
from hetq.calibrate.samples import Samples
from hetq.calibrate.statistics import HUGE
from hetq.compile.engine import Engine
from hetq.ir import ops
from hetq.ir.interpret import Interpreter, Watcher
from hetq.ir.ops import HIDDEN
from hetq.ir.program import Program, Step, is_float
from hetq.ir.stored import Calls
from hetq.jobs.job import Job, Work
from hetq.link.program import Linked, link
from hetq.results.result import Histogram, NodeError
from hetq.run.sqnr import Power

_SAMPLES = 4
_BINS = 96
_Key = tuple[str, ...]


@dataclass(frozen=True)
class _Pair:
    """The tensor of the float model that a step of the quantized graph stands for."""

    tensor: str
    ops: tuple[str, ...]
    rounding: Step | None
    """The quantize step that follows."""
    least: float
    """All lower values are the same to the ops that read it, so losing them is no error."""


def _pairs(
    float_program: Program, quantized: Program, masking: Collection[str]
) -> dict[str, _Pair]:
    last = {s.origin: s for s in quantized.steps if is_float(s.value) and s.base not in ops.QDQ}
    present = {step.origin for step in quantized.steps}
    pairs = {}
    for tensor in {s.origin: s for s in float_program.steps if is_float(s.value)}.values():
        if step := last.get(tensor.origin):
            chain = [tensor]
            while (
                len(users := float_program.users[chain[-1].name]) == 1
                and users[0].origin not in present
            ):
                chain.append(users[0])  # folded into it
            rounding = next(
                (u for u in quantized.users[step.name] if u.base == "quantize_per_tensor"), None
            )
            if chain[-1].value == step.value:
                static = rounding if rounding and rounding.op.endswith(".default") else None
                readers = {user.base for user in float_program.users[chain[-1].name]}
                unseen = readers == {"gelu"} and chain[-1].name not in float_program.returned
                origins = tuple(s.origin or "" for s in chain)
                least = ops.GELU_IS_ZERO if unseen else -math.inf
                least = HIDDEN if chain[-1].name in masking else least
                pairs[step.name] = _Pair(chain[-1].name, origins, static, least)
    return pairs


def _rounded(value: torch.Tensor, rounding: Step | None) -> torch.Tensor:
    if rounding is None:
        return value
    scale, zero, low, high = rounding.args[1:5]
    return (value / scale).round_().clamp_(low - zero, high - zero).mul_(scale)


def simulate(
    engine: Engine, now: PlacedModel, data: Evaluation, work: Work, node: str | None = None
) -> Any:
    """Each op's error, or with `node` that op's float and quantized histograms."""
    linked, model = link(engine, now.partition.parts, now.ends, "quantized"), engine.model
    most = 2 if model.language and not model.methods else _SAMPLES
    calls = range(min(data.samples.count, most))
    shares = chunks(model, calls, len(calls) if node else -(-len(calls) // 2))
    jobs = [Simulate(linked, data.samples, some, node) for some in shares]
    found = engine.jobs.run(jobs, work, "verifying")
    if node:
        return found[0]

    def db(group: _Key, alone: bool) -> float:
        return sum((powers.get((group, alone), Power()) for powers in found), Power()).db

    groups = dict.fromkeys(group for powers in found for group, _ in powers)
    return {name: NodeError(db(g, True), db(g, False)) for g in groups for name in g}


@dataclass(frozen=True)
class Simulate(Job):
    """Gives the powers of each op, alone and not, or with `node` that op's histograms."""

    cached = True
    linked: Linked
    samples: Samples
    positions: tuple[int, ...]
    node: str | None = None

    def __call__(self) -> dict[tuple[_Key, bool], Power] | tuple[Histogram, Histogram] | None:
        model, contents = self.linked.stored.model, self.linked.contents()
        pairs = _pairs(model.program, self.linked.program, masks_of(model.program, contents).hiding)
        pairs = {name: pair for name, pair in pairs.items() if self.node in (None, *pair.ops)}
        wanted = {pair.tensor for pair in pairs.values()}
        floats: dict[str, torch.Tensor] = {}
        powers: dict[tuple[_Key, bool], Power] = defaultdict(Power)
        seen: list[torch.Tensor] = []

        def keep(step: Step, value: Any) -> None:
            if step.name in wanted:
                floats[step.name] = value

        class Beside(Interpreter):
            """With `reset`, each op starts again from the float model's values."""

            def __init__(self, reset: bool) -> None:
                super().__init__(contents)
                self._reset = reset

            def call(inner, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                value = super().call(step, args, kwargs)
                if (pair := pairs.get(step.name)) is None:
                    return value
                exact, rounded = floats[pair.tensor], _rounded(value, pair.rounding)
                both = (
                    x if pair.least == -math.inf else x.clamp(pair.least) for x in (exact, rounded)
                )
                powers[pair.ops, inner._reset] += Power.between(*both)
                if self.node:
                    seen.append(torch.stack([exact.flatten(), rounded.flatten()]).float())
                return exact if inner._reset else value

        runs = [Calls(model, model.program, Watcher(contents, keep))]
        runs += [
            Calls(model, self.linked.program, Beside(r))
            for r in (False, True)[: 1 if self.node else 2]
        ]
        for position in self.positions:
            for run in runs:
                run(self.samples[position])
        if self.node:
            return _histograms(torch.cat(seen, dim=1)) if seen else None
        return dict(powers)


def _histograms(values: torch.Tensor) -> tuple[Histogram, Histogram] | None:
    values = values[:, (values.abs() < HUGE).all(0)]
    if not values.numel():
        return None
    low, high = map(float, torch.aminmax(values))
    exact, rounded = (
        Histogram(low, high, tuple(torch.histc(v, _BINS, low, high).tolist())) for v in values
    )
    return exact, rounded
