"""The jobs that give each step of an Edge program its time, from the runtime's own ETDump."""

import math
import platform
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import sympy

from hetq.calibrate.samples import Samples
from hetq.errors import InputError
from hetq.ir import ops
from hetq.ir.interpret import Interpreter
from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Spec
from hetq.ir.stored import StoredModel
from hetq.ir.tensors import Contents
from hetq.jobs.job import Job
from hetq.jobs.worker import checkpoint
from hetq.link.program import Linked
from hetq.partition.settle import Part
from hetq.run.loop import laid_out, region_inputs
from hetq.run.runners import runner_of
from hetq.trees import map_leaves

if TYPE_CHECKING:
    from hetq.upstream.etdump import Instruction

Times = dict[str, float]
"""Seconds, by step."""
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 30, 1.0


@dataclass(frozen=True)
class TimeOnHost(Job):
    """Runs all that this host can of each part, and gives each step's fastest time.

    The parts run in turn as one program, so that a busy spell slows them alike, and none finds
    its weights still in the processor's cache.
    """

    cached = stays_here = True
    stored: StoredModel
    parts: Sequence[Part]
    samples: Samples
    host: str = field(default_factory=platform.node)

    @property
    def timeout(self) -> float:
        return self.stored.timeout(calls=_MOST_RUNS)

    def __call__(self) -> list[Times]:
        from executorch.runtime import Runtime

        from hetq.link.emit import executorch_program
        from hetq.upstream.etdump import runs

        contents = self.stored.with_added(part.lowered.contents.unpack() for part in self.parts)
        pieces = list(self._pieces(contents))
        program = _side_by_side([piece for piece, *_ in pieces])
        times: list[Times] = [dict.fromkeys(names, 0.0) for *_, names in pieces]
        if not program.steps:
            return times
        emitted = executorch_program(program, contents, None, _handles(program))
        loaded = Runtime.get().load_program(emitted.buffer, enable_etdump=True)
        inputs = laid_out(program, [value for _, inputs, _ in pieces for value in inputs])
        end = math.inf
        for count in range(_MOST_RUNS):
            checkpoint()
            if count >= _FEWEST_RUNS and time.monotonic() > end:
                break
            loaded.load_method("forward").execute(inputs)
            end = min(end, time.monotonic() + _SECONDS)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "run.etdump")
            loaded.write_etdump_result_to_file(str(file), str(file.with_suffix(".bin")))
            ticks = _ticks(program, emitted, runs(file.read_bytes()))
        # Equal conversions get one time, so that chance cannot favour one target over another.
        kinds = {
            step.name: repr((step.op, step.value, [program.values[n] for n in step.reads]))
            if step.reads and step.base in ops.QDQ
            else step.name
            for step in program.steps
        }
        fastest: dict[str, float] = defaultdict(lambda: math.inf)
        for name, counts in ticks.items():
            fastest[kinds[name]] = min(fastest[kinds[name]], *counts)
        for name, kind in kinds.items():
            number, _, own = name.removeprefix("p").partition("_")
            times[int(number)][own] = fastest[kind] / 1e9
        return times

    def _pieces(self, contents: Contents) -> Iterator[tuple[Program, list[Any], list[str]]]:
        """Each part without the delegates that cannot run here, its inputs and its steps' names."""
        from hetq.upstream.runtime import lacking_kernels

        for part in self.parts:
            edge = part.lowered.edge
            given = next(region_inputs(self.stored, self.samples, edge, part.region.handoff))
            here = runner_of(part.region.adapter).whole
            away = {step.name for step in edge.steps if step.op == DELEGATE and not here}
            away |= {s.name for s in edge.steps if s.op == GETITEM and s.reads[0] in away}
            piece = edge.extract(edge.by_name.keys() - away - lacking_kernels(edge))
            needed = edge.returning(map(Ref, piece.inputs))
            values = Interpreter(contents).run(needed, given)
            inputs = dict(zip(piece.inputs, values, strict=True))
            yield *_at_these_sizes(piece, inputs), list(piece.by_name)


@dataclass(frozen=True)
class ReadETDump(Job):
    """Gives each step's median number of ticks, from an ETDump of this program."""

    linked: Linked
    etdump: bytes

    def __call__(self) -> Times:
        from hetq.link.emit import executorch_program
        from hetq.upstream.etdump import runs

        program, model = self.linked.program, self.linked.stored.model
        if not (recorded := runs(self.etdump)):
            raise InputError("The ETDump has no timed inference. Record it with profiling on.")
        emitted = executorch_program(program, self.linked.contents(), model, _handles(program))
        _check(emitted, recorded, branches=any(any(s.find(Program)) for s in program.steps))
        return {name: median(ticks) for name, ticks in _ticks(program, emitted, recorded).items()}


def _at_these_sizes(program: Program, inputs: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    """With its tensor inputs alone, as a method cannot take a symbolic size as an input."""
    tensors = {name: spec for name, spec in program.inputs.items() if isinstance(spec, Spec)}
    if len(tensors) < len(inputs):
        known = [(program.inputs[name], inputs[name]) for name in inputs.keys() - tensors.keys()]
        for name, spec in tensors.items():
            known += zip(spec.shape, inputs[name].shape, strict=True)
        sizes = {
            symbol: sympy.solve(extent - size, symbol)[0]
            for extent, size in known
            if isinstance(extent, sympy.Expr) and len(extent.free_symbols) == 1
            for symbol in extent.free_symbols
            if extent.is_polynomial(symbol)
        }

        def fixed(value: Any) -> Any:
            if isinstance(value, Spec):
                return replace(value, shape=map_leaves(value.shape, sympy.Expr, fixed))
            return int(size) if (size := value.xreplace(sizes)).is_Integer else size

        def argument(ref: Ref) -> Any:
            return inputs[ref.name] if ref.name in inputs and ref.name not in tensors else ref

        steps = tuple(
            replace(
                step.mapped(Ref, argument), value=map_leaves(step.value, (Spec, sympy.Expr), fixed)
            )
            for step in program.steps
        )
        outputs = (o for o in program.outputs if isinstance(program.values[o.name], Spec))
        program = replace(program, inputs=map_leaves(tensors, Spec, fixed), steps=steps)
        symbols = {s: bounds for s, bounds in program.symbols.items() if s not in sizes}
        program = replace(program.returning(outputs), symbols=symbols)
    return program, [inputs[name] for name in tensors]


def _side_by_side(programs: Sequence[Program]) -> Program:
    apart = [program.renamed(f"p{n}_{{}}".format) for n, program in enumerate(programs)]
    return Program(
        {name: value for each in apart for name, value in each.inputs.items()},
        tuple(step for each in apart for step in each.steps),
        tuple(output for each in apart for output in each.outputs),
        {symbol: bounds for each in apart for symbol, bounds in each.symbols.items()},
    )


def _handles(program: Program) -> dict[str, list[int]]:
    return {step.name: [number] for number, step in enumerate(program.steps, 1)}


def _ticks(
    program: Program, emitted: Any, runs: Sequence[Sequence["Instruction"]]
) -> dict[str, list[int]]:
    """Each step's ticks in each run."""
    handles = emitted.debug_handle_map["forward"]
    ticks: dict[str, list[int]] = {step.name: [] for step in program.steps}
    for run in runs:
        spent, position = Counter[str](), 0
        for instruction in run:
            if handle := handles.get(instruction.number):
                position = (handle[0] if isinstance(handle, list) else handle) - 1
            else:
                # A body's ops have no handle. They belong to the control flow that comes next.
                later = enumerate(program.steps[position:], position)
                position = next((n for n, step in later if any(step.find(Program))), position)
            spent[program.steps[position].name] += instruction.ticks
        for name, counts in ticks.items():
            counts.append(spent[name])
    return ticks


def _check(emitted: Any, runs: Sequence[Sequence["Instruction"]], branches: bool) -> None:
    """An ETDump does not name its program, so its instructions must be this one's."""
    [method] = emitted.executorch_program.execution_plan
    calls: dict[int, str | None] = {}
    for number, instruction in enumerate(method.chains[0].instructions):
        if hasattr(call := instruction.instr_args, "delegate_index"):
            calls[number] = None
        elif hasattr(call, "op_index"):
            calls[number] = method.operators[call.op_index].name.partition("::")[2]
    for run in runs:
        # A runtime that was built with other kernels may leave theirs unnamed.
        alien = any(
            each.number not in calls
            or (each.kernel is None) != (calls[each.number] is None)
            or (each.kernel and each.kernel.split(".")[0] != calls[each.number])
            for each in run
        )
        if alien or not (branches or len(run) == len(calls)):
            raise InputError(
                f"The ETDump is not of this plan's program: its {len(run)} calls are not the "
                f"plan's {len(calls)}. Record one from the .pte that this plan builds."
            )
