"""Running a script's program beside its simulation and the float model, in a copy's process."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from hetq.analysis.verify.floors import shortfalls
from hetq.analysis.verify.tally import Evaluation, Tally, compared
from hetq.backends import registry, stock
from hetq.backends.blame import described
from hetq.calibrate.roles import roles
from hetq.calibrate.samples import Samples
from hetq.ir import ops
from hetq.ir.float_model import SourceModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Compiled, Program
from hetq.ir.stored import Calls, Sample
from hetq.plan import Require
from hetq.results import remarks
from hetq.results.result import Finding
from hetq.run.loop import Run, laid_out
from hetq.run.runners import RUNNERS, weakest
from hetq.run.segments import Segmented
from hetq.run.sqnr import Divergence, Power
from hetq.seen.notes import Trail
from hetq.upstream.pt2.subclasses import with_plain_weights
from hetq.upstream.runtime import has_kernel
from hetq.upstream.torch_names import pytree
from hetq.watching import blame, forks
from hetq.watching.flow import Captured, Flow
from hetq.watching.parties import listening

_LEAST_SECONDS = 0.25
_MOST_NARROWED = 3


class _Runnable:
    """A lowered program, each of whose delegates has its simulation in it."""

    def __init__(self, flow: Flow, edge: Captured) -> None:
        self.targets, self.contents, self.program = edge.targets, edge.contents, edge.program
        known = {call: stock.BY_NAME.get(each.backend) for call, each in edge.targets.items()}
        # A delegate of a backend that hetq does not know can only be simulated.
        self._adapters = {c: registry.adapter(edge.targets[c]) for c in known if known[c]}
        self.runner = RUNNERS[None]
        if all(known.values()):
            self.runner = weakest(list(self._adapters.values()))
        for simulator in {each.simulator for each in known.values() if each and each.simulator}:
            resolve_name(simulator)(edge.original)

            def anew(code: Compiled) -> Any:
                return flow.compiled(edge.contents, edge.contents.modules[code.key])

            steps = tuple(step.mapped(Compiled, anew) for step in edge.program.steps)
            self.program = replace(edge.program, steps=steps)

    def segmented(self) -> Segmented:
        return Segmented(self.contents, self._adapters, portable_too=False)

    def miscompiled(self, sample: Sample) -> dict[str, Divergence]:
        (segmented := self.segmented()).run(self.program, sample)
        return segmented.miscompiled()

    def ops_in(self, call: str) -> tuple[str, ...]:
        steps = self.program.by_name[call].args[0].body.steps
        return tuple(dict.fromkeys(s.origin for s in steps if s.origin and s.base not in ops.QDQ))


def checked(flow: Flow, trail: Trail, pte: Path, seconds: float) -> dict[str, Any]:
    """The findings and the accuracy, on as many of the samples as that time allows."""
    assert flow.edge
    if lacking := tuple(_without_kernels(flow, flow.edge.program)):
        return {"findings": lacking}
    source = flow.source
    if not isinstance(source, ExportedProgram) or not (flow.samples or source.example_inputs):
        return {}
    samples = flow.samples or [tuple(pytree.tree_leaves(source.example_inputs))]
    floats = SourceModel(with_plain_weights(source))
    model, lowered = floats.functional(), _Runnable(flow, flow.edge)
    if _dtypes(lowered.program.inputs) != _dtypes(model.inputs):
        message = "The program takes other inputs than the model, so hetq has not run it."
        return {"findings": (Finding("info", "not-checked", (), message),)}
    reference, segmented = (
        Calls(model, model.program, Interpreter(floats.contents)),
        lowered.segmented(),
    )
    run: Run = partial(segmented.run, lowered.program)
    if whole := lowered.runner.whole and pte.exists():
        run = _on_runtime(pte, trail.name, lowered.program)
    first = reference(samples[0])
    try:
        got = run(samples[0])[-len(first) :]
    except Exception as error:
        message = "The script's program does not load or run."
        return {
            "findings": (Finding("error", "will-not-run", (), message, None, described(error)),)
        }
    miscompiled, segmented.checking = segmented.miscompiled(), False
    simulation = Interpreter(lowered.contents)
    if whole and _strays(simulation.run(lowered.program, samples[0]), first, got):
        miscompiled = lowered.miscompiled(samples[0])
    tallies, end = (
        [compared(0, roles(model), first, got)],
        time.monotonic() + max(seconds, _LEAST_SECONDS),
    )
    # Run in segments, a program would start each call from its first state.
    for number, sample in enumerate([] if model.state and not whole else samples[1:], 1):
        if time.monotonic() < end:
            tallies.append(
                compared(number, roles(model), reference(sample), run(sample)[-len(first) :])
            )
    given: Any = samples
    data = Evaluation(Samples(given, given, (), (), ()), None, held_out=False)
    accuracy = data.accuracy(model, Tally.sum(tallies), lowered.runner.evidence)
    found = list(_miscompiles(flow, trail, lowered, miscompiled, samples[0]))
    if not any(each.severity == "error" for each in found):
        found += (Finding("error", s.kind, (), s.message) for s in shortfalls(accuracy, Require()))
    return {"accuracy": accuracy, "findings": tuple(found)}


def _dtypes(inputs: Mapping[str, Any]) -> list[Any]:
    return [getattr(spec, "dtype", None) for spec in inputs.values()]


def _on_runtime(pte: Path, method: str, program: Program) -> Run:
    loaded = cache(lambda: Runtime.get().load_program(pte))
    return lambda sample: loaded().load_method(method).execute(laid_out(program, sample))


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
    flow: Flow, trail: Trail, lowered: _Runnable, found: Mapping[str, Divergence], sample: Sample
) -> Iterator[Finding]:
    targets = {call: target.backend for call, target in lowered.targets.items()}
    for number, (call, divergence) in enumerate(sorted(found.items(), key=lambda each: each[1].db)):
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
            lowered = _Runnable(flow, flow.capture(blame.lowered_again(flow, turn, kept)))
        found = lowered.miscompiled(sample).items()
        return any(each.wrong and set(lowered.ops_in(call)) <= set(kept) for call, each in found)

    return bool(forks.attempt(trial))
