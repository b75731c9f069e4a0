"""A plan as one quantizer and a list of partitioners, for ExecuTorch's stock pipeline."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from executorch.exir.backend.partitioner import Partitioner
from torchao.quantization.pt2e.quantizer import ComposableQuantizer, Quantizer

from hetq.analysis.placed import PlacedModel
from hetq.backends import KernelBackend
from hetq.calibrate.statistics import Stats
from hetq.compile.quantize import Hazards
from hetq.errors import HetqError
from hetq.export.compose.partitioners import scoped_partitioners
from hetq.export.compose.quantizers import ScopedQuantizer
from hetq.ir import ops
from hetq.ir.program import Program


class ComposedQuantizer(ComposableQuantizer):
    """One scoped quantizer for each region, in running order."""

    def __init__(self, quantizers: list[ScopedQuantizer], fold_quantize: bool) -> None:
        super().__init__(quantizers)
        self.fold_quantize = fold_quantize
        """What to give `convert_pt2e`."""


class Composed(NamedTuple):
    quantizer: ComposedQuantizer
    partitioners: list[Partitioner]


def compose(now: PlacedModel, source: Program, stats: Mapping[str, Stats]) -> Composed:
    """`now` is a confirmed partition of `source`, the program as the user exported it."""
    if refusal := next(_refusals(now, source), None):
        raise HetqError(
            f"This plan cannot work in one graph: {refusal}. "
            "`hetq build` has no such limit, as it compiles each region by itself."
        )
    model, parts = now.model, now.partition.parts
    quantizers = [
        ScopedQuantizer(
            part.region.adapter,
            source,
            model.region(part.region.units),
            Hazards.of(part.region, model, stats),
        )
        for part in parts
    ]
    targets = {name: now.part_of[unit].target for name, unit in model.owners.items()}
    adapters = {part.target: part.region.adapter for part in parts}
    return Composed(
        ComposedQuantizer(quantizers, False not in _folding(now)),
        scoped_partitioners(adapters, targets),
    )


def _folding(now: PlacedModel) -> dict[bool, str]:
    """For each value of `fold_quantize` that is needed, a target that needs it."""
    return {
        part.region.adapter.kind.folds_weights: part.target
        for part in now.partition.parts
        if part.region.adapter.scheme != "none"
    }


def _refusals(now: PlacedModel, source: Program) -> Iterator[str]:
    if stranded := now.partition.stranded:
        yield f"no target can lower {stranded[0]}"
    if now.model.quantized:
        yield "the model is quantized already"
    if len(folding := _folding(now)) == 2:
        yield (
            f"{folding[False]} needs convert_pt2e(fold_quantize=False), {folding[True]} needs "
            "True, and the setting holds for the whole graph"
        )
    program = now.model.program
    for step in source.steps:
        if any(step.find(Program)):
            yield f"{step.name} has a graph of its own, which prepare_pt2e leaves to its caller"
    for step in program.steps:
        if now.model.writes or step.name not in source.by_name:
            yield "the model writes to a buffer, an input or a view, so its ops cannot be reordered"
        maker = program.by_name.get(step.reads[0]) if step.base in ops.BATCH_NORMS else None
        if maker and maker.base in ops.CONVOLUTIONS | {"linear"}:
            first, second = (now.part_of[now.model.units[s.name]] for s in (maker, step))
            if first is not second and len(program.users[maker.name]) == 1:
                yield (
                    f"{maker.name} is on {first.target} and {step.name} on {second.target}, "
                    "but prepare_pt2e folds them into one op"
                )
    for part in now.partition.parts:
        if issubclass(part.region.adapter.kind, KernelBackend):
            yield f"{part.target} has no partitioner, and its passes would rewrite every region"
        if part.region.adapter.kind.own_steps() - {"after_lowering"}:
            yield f"{part.target} has a flow of its own, whose passes would rewrite every region"
        own = type(part.region.adapter.create().quantizer())
        hook = getattr(own, "prepare_obs_or_fq_callback", Quantizer.prepare_obs_or_fq_callback)
        if hook is not Quantizer.prepare_obs_or_fq_callback:
            yield f"the quantizer of {part.target} edits observers, and would see every region's"
