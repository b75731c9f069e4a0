"""Running an Edge program's compiled bytes, and checking each delegate. This runs in a worker."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch

from hetq.backends.contract.deploying import Deploying
from hetq.backends.registry import Adapter
from hetq.ir import ops
from hetq.ir.interpret import Interpreter
from hetq.ir.language import ATTENTION
from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Step, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.worker import checkpoint
from hetq.run.loop import Run
from hetq.run.runners import on_runtime, runner_of
from hetq.run.sqnr import Divergence, Power
from hetq.trees import map_leaves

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
                return (value / scale).add_(zero).clamp_(low, high)
            return (value.float() - zero).mul_(scale).float()
        if step.base.endswith("quantize_affine") and step.reads and args[0].is_floating_point():
            return args[0]  # on a grid that is chosen at run time, which clips nothing
        return super().call(step, args, kwargs)


def half_arithmetic(adapters: Mapping[str, Adapter]) -> dict[str, type[Interpreter]]:
    """For those of the delegates that a core with native 16-bit floats computes differently."""
    backends = {adapter: adapter.create() for adapter in set(adapters.values())}
    ways = {
        a: each.half_arithmetic() for a, each in backends.items() if isinstance(each, Deploying)
    }
    return {call: way for call, adapter in adapters.items() if (way := ways.get(adapter))}


class Segmented(Interpreter):
    """Runs each delegate by itself, on the runtime or on its backend's reference model.

    While `checking`, it compares each with a simulation of its own quantization. With
    `portable_too`, the steps between delegates run on the runtime as well, and not in torch. With
    `native_fp16`, a delegate's outputs are those of a core that sums in 16-bit floats. With
    `trusts_runtime`, the runtime's delegates are not checked, and run with the steps around them.
    """

    def __init__(
        self,
        contents: Contents,
        adapters: Mapping[str, Adapter],
        portable_too: bool,
        native_fp16: bool = False,
        trusts_runtime: bool = False,
    ) -> None:
        super().__init__(contents)
        self.checking = True
        self._adapters = adapters
        self._portable_too = portable_too
        self._native = half_arithmetic(adapters) if native_fp16 else {}
        self._segments: dict[int, list[tuple[Program, Run]]] = {}
        trusted = (call for call, adapter in adapters.items() if runner_of(adapter).whole)
        self._trusted = set(trusted if trusts_runtime else ()) - self._native.keys()
        self.forget()

    def forget(self) -> None:
        """What its checks have found."""
        self._faults: dict[tuple[str, int], Power] = defaultdict(Power)
        self._expected: dict[tuple[str, int], float] = defaultdict(float)
        self._unweighed: list[tuple[Program, Sequence[Any], Sequence[Any]]] = []
        """Checked calls, with their inputs and simulated outputs, whose rounding is not known."""

    def run(self, program: Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if id(program) not in self._segments:  # there is one for each method
            self._segments[id(program)] = self._split(program)
        values = dict(zip(program.inputs, inputs, strict=True))
        for segment, run in self._segments[id(program)]:
            checkpoint()
            given = [values[name] for name in segment.inputs]
            native = self._native.get((first := segment.steps[0]).name)
            outputs = run(given) if self.checking or not native else ()
            if self.checking and first.op == DELEGATE and first.name not in self._trusted:
                self._check(segment, given, outputs)
            if native:
                outputs = native(self.contents).run(segment, given)
            values.update(zip(segment.returned, outputs, strict=True))
        outputs = map_leaves(program.outputs, Weight, lambda weight: self.contents[weight.key])
        return map_leaves(outputs, Ref, lambda ref: values[ref.name])

    def miscompiled(self) -> dict[str, Divergence]:
        """The delegates that are further from their own simulation than rounding can excuse.

        Two honest runs round apart, which gives twice the simulation's own noise; allow eight.
        """
        # Each call's rounding excuses more, so it is found only while more is to be excused.
        while self._unweighed:
            segment, inputs, simulated = self._unweighed.pop(0)
            outputs = [(segment.steps[0].name, n) for n in range(len(simulated))]
            if not all(map(self._is_excused, outputs)):
                unrounded = _Unrounded(self.contents).run(segment, inputs)
                for output, *both in zip(outputs, simulated, unrounded, strict=True):
                    self._expected[output] += Power.between(*both).noise
        worst_last = sorted(self._faults.items(), key=lambda item: -item[1].db)
        return {
            call: Divergence(
                power.db, wrong=power.db < _RIGHT_DB or not self._expected[call, position]
            )
            for (call, position), power in worst_last
            if not self._is_excused((call, position))
        }

    def _is_excused(self, output: tuple[str, int]) -> bool:
        power = self._faults[output]
        return power.noise <= 8 * self._expected[output] + 1e-5 * power.signal

    def _split(self, program: Program) -> list[tuple[Program, Run]]:
        from hetq.upstream.runtime import lacking_kernels

        def call_of(step: Step) -> str | None:
            source = program.by_name.get(step.reads[0]) if step.op == GETITEM else step
            return source.name if source and source.op == DELEGATE else None

        def kind(step: Step) -> tuple[str | None, bool]:
            """The call that is a segment by itself, and whether torch must run the step."""
            call = call_of(step)
            joins = self._portable_too and call in self._trusted
            return None if joins else call, step.name in custom or step.base == ATTENTION

        results = defaultdict(list)
        for step in program.steps:
            results[call_of(step) or step.name].append(step.name)
        heads = (step for step in program.steps if step.name in results)
        custom = lacking_kernels(program)
        segments = [
            (program.extract([name for step in steps for name in results[step.name]]), *how)
            for how, steps in groupby(heads, kind)
        ]
        return [
            (one, self._runner(one, call, eager)) for one, call, eager in segments if one.outputs
        ]

    def _runner(self, segment: Program, call: str | None, eager: bool) -> Run:
        if adapter := self._adapters.get(call or ""):
            return runner_of(adapter).load(segment, self.contents, adapter)
        if self._portable_too and not eager:
            return on_runtime(segment, self.contents)
        return partial(super().run, segment)  # so that attention keeps its caches

    def _check(self, segment: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        call = segment.steps[0]
        simulated = Interpreter(self.contents).run(segment, inputs)
        self._unweighed.append((segment, inputs, simulated))
        body: Program = call.args[0].body
        for position, name in enumerate(segment.returned):
            result = body.outputs[segment.by_name[name].args[1]]
            last = body.by_name.get(getattr(result, "name", ""))
            zero, step = _grid(last)
            got, wanted = (
                torch.as_tensor(v[position]).double() - zero for v in (outputs, simulated)
            )
            self._faults[call.name, position] += Power.between(wanted, got)
            if any(getattr(s.value, "dtype", None) == torch.float16 for s in body.steps):
                self._expected[call.name, position] += _HALF_NOISE * wanted.square().sum().item()
            # A fixed-point multiplier may land one step from where float arithmetic does.
            self._expected[call.name, position] += wanted.numel() * step**2 / 8


def _grid(last: Step | None) -> tuple[float, float]:
    """The zero of a delegate's output, and the distance between the values that it can take."""
    if last is None or last.qparams is None or last.qparams.dynamic:
        return 0, 0
    if last.base in ops.QUANTIZE:
        return last.qparams.zero_points[0], 1
    return 0, max(last.qparams.scales)
