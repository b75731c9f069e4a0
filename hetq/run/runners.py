"""The ways in which this host can run a delegate. A backend names one in its `runs_on`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hetq.backends.registry import Adapter
from hetq.ir.float_model import FORWARD
from hetq.ir.inlining import inlined, kernels_of
from hetq.ir.interpret import Interpreter
from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.results.accuracy import Evidence
from hetq.run.loop import Run, laid_out
from hetq.trees import map_leaves


@dataclass(frozen=True)
class Runner:
    evidence: Evidence
    load: Callable[[Program, Contents, Any], Run]
    """Takes a program of one delegate call with its results, and the delegate's `Adapter`."""
    whole: bool = False
    """Whether it is the runtime itself, so that a whole `.pte` can be run, and timed, on it."""
    loads_pte: bool = False
    """Whether the runtime can load its delegates, if only over an emulator."""
    slow: bool = False
    """Whether it is so much slower than torch that it gets only a few samples."""


def on_runtime(segment: Program, contents: Contents, adapter: Adapter | None = None) -> Run:
    from hetq.link.emit import emit
    from hetq.upstream.runtime import load

    name = contents[segment.steps[0].args[0].key].method if adapter else FORWARD
    method = load(emit(segment, contents, name), [name])
    return lambda inputs: method(laid_out(segment, inputs))


def on_emulator(segment: Program, contents: Contents, adapter: Adapter) -> Run:
    adapter.create().load_emulator()
    return on_runtime(segment, contents, adapter)


def in_torch(segment: Program, contents: Contents, adapter: Adapter | None = None) -> Run:
    return lambda inputs: Interpreter(contents).run(segment, inputs)


def on_reference(segment: Program, contents: Contents, adapter: Adapter) -> Run:
    from hetq.link.emit import emit

    compiled = segment.steps[0].args[0]
    if compiled.kernels:
        run = in_torch(inlined(segment, kernels_of)[0], contents)
        return lambda inputs: run(laid_out(segment, inputs))
    backend, alone = adapter.create(), _alone(segment)
    code = replace(contents[compiled.key], pte=lambda: emit(alone, contents))

    class OnReference(Interpreter):
        def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if step.op != DELEGATE:
                return super().call(step, args, kwargs)
            outputs = backend.run(code, laid_out(alone, args[1:]))
            return [_shaped(out, spec) for out, spec in zip(outputs, step.value, strict=True)]

    return lambda inputs: OnReference(contents).run(segment, inputs)


RUNNERS = {
    "runtime": Runner("runtime", on_runtime, whole=True, loads_pte=True),
    # Not `whole`: an emulator's time says nothing of the device's, or of the host's.
    "emulator": Runner("reference", on_emulator, loads_pte=True, slow=True),
    "reference": Runner("reference", on_reference, slow=True),
    None: Runner("simulated", in_torch),
}
"""By `runs_on`, the most trustworthy first."""


def runner_of(adapter: Adapter) -> Runner:
    return RUNNERS[adapter.kind.runs_on]


def weakest(adapters: Sequence[Adapter]) -> Runner:
    """The one whose evidence a program with delegates of all of these has."""
    return max([RUNNERS["runtime"], *map(runner_of, adapters)], key=list(RUNNERS.values()).index)


def _alone(segment: Program) -> Program:
    """A segment's delegate, with an input for each argument and an output for each result."""
    call = segment.steps[0]
    specs = map_leaves(call.args[1:], Ref, lambda ref: segment.inputs[ref.name])
    specs = map_leaves(specs, Weight, lambda weight: weight.spec)
    inputs = {f"argument_{position}": spec for position, spec in enumerate(specs)}
    results = [
        Step(f"result_{position}", GETITEM, (Ref(call.name), position), {}, spec)
        for position, spec in enumerate(call.value)
    ]
    steps = replace(call, args=(call.args[0], *map(Ref, inputs))), *results
    return Program(inputs, steps, tuple(Ref(step.name) for step in results), segment.symbols)


def _shaped(output: torch.Tensor, spec: Spec) -> torch.Tensor:
    static = all(isinstance(size, int) for size in spec.shape)
    return (output.reshape(spec.shape) if static else output).to(spec.dtype)
