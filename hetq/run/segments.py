"""Running an Edge program's compiled bytes, and checking each delegate. This runs in a worker."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from hetq.backends.registry import Adapter
from hetq.ir import ops
from hetq.ir.inlining import inlined
from hetq.ir.interpret import Interpreter
from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Spec, Step, Weight, map_leaves
from hetq.ir.tensors import Contents
from hetq.jobs.worker import checkpoint
from hetq.link.emit import emit
from hetq.run.sqnr import Divergence, Power
from hetq.upstream import runtime

Run = Callable[[Sequence[Any]], Sequence[Any]]
_RIGHT_DB = 25.0
"""Integer kernels approximate, with tables and fixed-point factors, but no worse than this."""
_HALF_NOISE = 4e-5
"""As a share of the signal. Kernels sum in float16, where torch sums in float32 and then rounds."""


class _Unrounded(Interpreter):
    """Clips as quantizing does, but does not round. What differs is the noise to be expected."""

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.base in ops.QDQ and step.base.endswith(("per_tensor", "per_token")):
            value, scale, zero, low, high = args[:5]
            if step.base in ops.QUANTIZE:
                return (value / scale + zero).clamp(low, high)
            return ((value.float() - zero) * scale).float()
        if step.base.endswith("quantize_affine") and step.reads and args[0].is_floating_point():
            return args[0]  # on a grid that is chosen at run time, which clips nothing
        return super().call(step, args, kwargs)


class Segmented(Interpreter):
    """Runs each delegate by itself, on the runtime or on its backend's reference model.

    While `checking`, it compares each with a simulation of its own quantization. With
    `portable_too`, the steps between delegates run on the runtime as well, and not in torch.
    """

    def __init__(
        self, contents: Contents, adapters: Mapping[str, Adapter], portable_too: bool
    ) -> None:
        super().__init__(contents)
        self.checking = True
        self._adapters = adapters
        self._portable_too = portable_too
        self._segments: list[tuple[Program, Run]] = []
        self._faults: dict[tuple[str, int], Power] = defaultdict(Power)
        self._expected: dict[tuple[str, int], float] = defaultdict(float)

    def run(self, program: Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
        self._segments = self._segments or self._split(program)
        values = dict(zip(program.inputs, inputs, strict=True))
        for segment, run in self._segments:
            checkpoint()
            given = [values[name] for name in segment.inputs]
            outputs = run(given)
            if self.checking and segment.steps[0].op == DELEGATE:
                self._check(segment, given, outputs)
            values.update(zip(segment.returned, outputs, strict=True))
        outputs = map_leaves(program.outputs, Weight, lambda weight: self.contents[weight.key])
        return map_leaves(outputs, Ref, lambda ref: values[ref.name])

    def miscompiled(self) -> dict[str, Divergence]:
        """The delegates that are further from their own simulation than rounding can excuse.

        Two honest runs round apart, which gives twice the simulation's own noise; allow eight.
        """
        worst_last = sorted(self._faults.items(), key=lambda item: -item[1].db)
        return {
            call: Divergence(
                power.db, wrong=power.db < _RIGHT_DB or not self._expected[call, position]
            )
            for (call, position), power in worst_last
            if power.noise > 8 * self._expected[call, position] + 1e-5 * power.signal
        }

    def _split(self, program: Program) -> list[tuple[Program, Run]]:
        def call_of(step: Step) -> str | None:
            source = program.by_name.get(step.reads[0]) if step.op == GETITEM else step
            return source.name if source and source.op == DELEGATE else None

        results = defaultdict(list)
        for step in program.steps:
            results[call_of(step)].append(step.name)
        heads = (step for step in program.steps if step.op == DELEGATE or not call_of(step))
        segments = [
            program.extract(results[call] if call else [step.name for step in steps])
            for call, steps in groupby(heads, key=call_of)
        ]
        return [(segment, self._runner(segment)) for segment in segments if segment.outputs]

    def _runner(self, segment: Program) -> Run:
        first = segment.steps[0]
        if first.op != DELEGATE and not self._portable_too:
            return lambda inputs: Interpreter(self.contents).run(segment, inputs)
        backend = self._adapters[first.name].create() if first.op == DELEGATE else None
        if backend is None or backend.runs_on == "runtime":
            method = runtime.load(emit(segment, self.contents))
            return lambda inputs: method(_laid_out(segment, inputs))
        if backend.runs_on is None:
            return lambda inputs: _Bodies(self.contents, Interpreter).run(segment, inputs)
        if first.args[0].kernels:
            kernels, _ = inlined(segment)
            return lambda inputs: Interpreter(self.contents).run(
                kernels, _laid_out(segment, inputs)
            )

        alone = _alone(segment)
        code = replace(self.contents[first.args[0].key], pte=lambda: emit(alone, self.contents))

        class OnReference(Interpreter):
            def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if step.op != DELEGATE:
                    return super().call(step, args, kwargs)
                assert backend
                outputs = backend.run(code, _laid_out(alone, args[1:]))
                return [_shaped(out, spec) for out, spec in zip(outputs, step.value, strict=True)]

        return lambda inputs: OnReference(self.contents).run(segment, inputs)

    def _check(self, segment: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        call = segment.steps[0]
        simulated = _Bodies(self.contents, Interpreter).run(segment, inputs)
        unrounded = _Bodies(self.contents, _Unrounded).run(segment, inputs)
        body: Program = call.args[0].body
        for position, name in enumerate(segment.returned):
            result = body.outputs[segment.by_name[name].args[1]]
            last = body.by_name.get(getattr(result, "name", ""))
            zero, step = _grid(last)
            got, wanted = (
                torch.as_tensor(v[position]).double() - zero for v in (outputs, simulated)
            )
            self._faults[call.name, position] += Power.between(wanted, got)
            rounding = Power.between(simulated[position], unrounded[position]).noise
            if any(getattr(s.value, "dtype", None) == torch.float16 for s in body.steps):
                rounding += _HALF_NOISE * wanted.square().sum().item()
            # A fixed-point multiplier may land one step from where float arithmetic does.
            self._expected[call.name, position] += rounding + wanted.numel() * step**2 / 8


class _Bodies(Interpreter):
    """Runs the ops that each delegate was compiled from."""

    def __init__(self, contents: Contents, inner: type[Interpreter]) -> None:
        super().__init__(contents)
        self._inner = inner(contents)

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.op == DELEGATE:
            return self._inner.run(args[0].body, args[1:])
        return super().call(step, args, kwargs)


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


def _grid(last: Step | None) -> tuple[float, float]:
    """The zero of a delegate's output, and the distance between the values that it can take."""
    if last is None or last.qparams is None or last.qparams.dynamic:
        return 0, 0
    if last.base in ops.QUANTIZE:
        return last.qparams.zero_points[0], 1
    return 0, max(last.qparams.scales)


def _shaped(output: torch.Tensor, spec: Spec) -> torch.Tensor:
    static = all(isinstance(size, int) for size in spec.shape)
    return (output.reshape(spec.shape) if static else output).to(spec.dtype)


def _laid_out(program: Program, inputs: Sequence[Any]) -> list[Any]:
    return [
        runtime.laid_out(spec, value)
        for spec, value in zip(program.inputs.values(), inputs, strict=True)
    ]
