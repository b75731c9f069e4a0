"""Running a script's program beside its simulation and the float model, in a copy's process."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from hetq.analysis.verify.tally import Evaluation, Tally, compared
from hetq.backends import registry, stock
from hetq.backends.blame import described
from hetq.backends.registry import Adapter
from hetq.calibrate.samples import Samples
from hetq.ir import ops
from hetq.ir.float_model import SourceModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import DELEGATE, Program
from hetq.ir.roles import roles
from hetq.ir.stored import Calls, Sample
from hetq.results import remarks
from hetq.results.result import Finding
from hetq.run.loop import Run, laid_out
from hetq.run.runners import RUNNERS, weakest
from hetq.run.segments import Segmented
from hetq.run.sqnr import Divergence, Power
from hetq.seen.notes import Trail
from hetq.upstream.runtime import has_kernel
from hetq.upstream.torch_names import pytree
from hetq.watching import blame, forks
from hetq.watching.flow import Borrowed, Flow, target_of
from hetq.watching.parties import listening

_LEAST_SECONDS = 0.25
_MOST_NARROWED = 3


@dataclass(frozen=True)
class _Lowered:
    program: Program
    contents: Borrowed

    @staticmethod
    def of(flow: Flow, edge: ExportedProgram) -> "_Lowered":
        held = {getattr(each, "backend_id", "") for each in edge.graph_module.children()}
        for known in filter(None, map(stock.BY_ID.get, held)):
            if known.simulator:
                resolve_name(known.simulator)(edge)
        return _Lowered(flow.capture(edge, contents := Borrowed()), contents)

    @cached_property
    def adapters(self) -> Mapping[str, Adapter | None]:
        """By call. A delegate of a backend that hetq does not know can only be simulated."""
        calls = (step for step in self.program.steps if step.op == DELEGATE)
        targets = {step.name: target_of(self.contents[step.args[0].key]) for step in calls}
        return {
            call: registry.adapter(target) if target.backend in stock.BY_NAME else None
            for call, target in targets.items()
        }

    def segmented(self) -> Segmented:
        known = {call: adapter for call, adapter in self.adapters.items() if adapter}
        return Segmented(self.contents, known, portable_too=False)

    def miscompiled(self, sample: Sample) -> dict[str, Divergence]:
        (segmented := self.segmented()).run(self.program, sample)
        return segmented.miscompiled()

    def ops_in(self, call: str) -> tuple[str, ...]:
        steps = self.program.by_name[call].args[0].body.steps
        return tuple(dict.fromkeys(s.origin for s in steps if s.origin and s.base not in ops.QDQ))


def checked(flow: Flow, trail: Trail, pte: Path, seconds: float) -> dict[str, Any]:
    """The findings and the accuracy, on as many of the samples as that time allows."""
    assert flow.edge
    lowered, source = _Lowered.of(flow, flow.edge), flow.source
    if lacking := tuple(_without_kernels(flow, lowered.program)):
        return {"findings": lacking}
    if not isinstance(source, ExportedProgram) or not (flow.samples or source.example_inputs):
        return {}
    samples = flow.samples or [tuple(pytree.tree_leaves(source.example_inputs))]
    floats = SourceModel(source)
    model = floats.functional()
    reference = Calls(model, model.program, Interpreter(floats.contents))
    if _dtypes(lowered.program.inputs) != _dtypes(model.inputs):
        message = "The program takes other inputs than the model, so hetq has not run it."
        return {"findings": (Finding("info", "input-note", (), message),)}
    adapters = list(lowered.adapters.values())
    runner = weakest(list(filter(None, adapters))) if all(adapters) else RUNNERS[None]
    whole, segmented = runner.whole and pte.exists(), lowered.segmented()
    run: Run = _on_runtime(pte, trail.name, lowered.program) if whole else _in(segmented, lowered)
    tallies, miscompiled, end = [], dict[str, Divergence](), 0.0
    # The simulation starts each call from the first state.
    for number, sample in enumerate(samples[:1] if model.state else samples):
        if number and time.monotonic() > end:
            break
        wanted = reference(sample)
        try:
            got = run(sample)[-len(wanted) :]
        except Exception as error:
            message = "The script's program does not load or run."
            return {
                "findings": (Finding("error", "will-not-run", (), message, None, described(error)),)
            }
        tallies.append(compared(number, roles(model), wanted, got))
        if not number:
            miscompiled, segmented.checking = segmented.miscompiled(), False
            if whole and _strays(
                Interpreter(lowered.contents).run(lowered.program, sample), wanted, got
            ):
                miscompiled = lowered.miscompiled(sample)
            end = time.monotonic() + max(seconds, _LEAST_SECONDS)
    given: Any = samples
    data = Evaluation(Samples(given, given, (), (), ()), None, held_out=False)
    return {
        "accuracy": data.accuracy(model, Tally.sum(tallies), runner.evidence),
        "findings": tuple(_miscompiles(flow, trail, lowered, miscompiled, samples[0])),
    }


def _dtypes(inputs: Mapping[str, Any]) -> list[Any]:
    return [getattr(spec, "dtype", None) for spec in inputs.values()]


def _on_runtime(pte: Path, method: str, program: Program) -> Run:
    loaded = cache(lambda: Runtime.get().load_program(pte))
    return lambda sample: loaded().load_method(method).execute(laid_out(program, sample))


def _in(segmented: Segmented, lowered: _Lowered) -> Run:
    return lambda sample: segmented.run(lowered.program, sample)


def _strays(simulated: Sequence[Any], floats: Sequence[Any], got: Sequence[Any]) -> bool:
    """Whether the program is as far from its simulation as that is from the float model.

    Only then is each delegate run by itself, which takes far longer.
    """
    for own, exact, real in zip(simulated, floats, got, strict=True):
        if torch.is_tensor(own):
            fault = Power.between(own, real)
            if fault.noise > 2 * Power.between(own, exact).noise + 1e-5 * fault.signal:
                return True
    return False


def _without_kernels(flow: Flow, program: Program) -> Iterator[Finding]:
    groups = defaultdict(list)
    for step in program.steps:
        if step.origin and not has_kernel(step.op):
            groups[step.op.removeprefix("edge.")].append(step.origin)
    for op, nodes in groups.items():
        yield remarks.no_kernel(flow.graph, tuple(dict.fromkeys(nodes)), op)


def _miscompiles(
    flow: Flow, trail: Trail, lowered: _Lowered, found: Mapping[str, Divergence], sample: Sample
) -> Iterator[Finding]:
    targets = dict(zip(lowered.adapters, (each.target for each in trail.delegates), strict=True))
    for number, (call, divergence) in enumerate(reversed(found.items())):
        nodes = lowered.ops_in(call)
        turns = [n for n, turn in enumerate(trail.turns) if turn.target == targets[call]]
        if divergence.wrong and turns and number < _MOST_NARROWED:
            nodes = blame.narrowed(nodes, lambda run, n=turns[0]: _is_wrong(flow, n, run, sample))  # type: ignore[misc]
        if nodes:
            yield remarks.miscompile(
                flow.graph, nodes, targets[call], divergence.db, divergence.wrong
            )


def _is_wrong(flow: Flow, turn: int, kept: tuple[str, ...], sample: Sample) -> bool:
    def trial(_: object) -> bool:
        with listening(flow.log):
            lowered = _Lowered.of(flow, blame.lowered_again(flow, turn, kept))
        found = lowered.miscompiled(sample).items()
        return any(each.wrong and set(lowered.ops_in(call)) <= set(kept) for call, each in found)

    return bool(forks.attempt(trial))
