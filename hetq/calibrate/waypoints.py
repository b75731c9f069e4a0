"""A few tensors that calibration keeps for every sample, so that a replay need not start afresh."""

from itertools import accumulate

from torch import Tensor

from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, is_float

_MOST = 12
_MOST_BYTES = 128 << 20
_LEAST_MACS = 5e8
"""Between two of them. Less work is as soon done again."""


def waypoints(model: FloatModel, calls: int) -> list[str]:
    """Each is the only float tensor that later steps need, and they divide the work evenly."""
    if model.remembers or model.language or model.methods or model.input_symbols:
        return []
    program = model.program
    work = dict(
        zip(program.by_name, accumulate(macs(program, s) for s in program.steps), strict=True)
    )
    total, narrows = max(work.values(), default=0), _narrows(program)
    for parts in range(min(_MOST + 1, int(total / _LEAST_MACS)), 1, -1) if narrows else ():
        aims = (total * number / parts for number in range(1, parts))
        # Of two that are as near, the later has less before it to do again.
        nearest = (min(narrows[::-1], key=lambda name: abs(work[name] - aim)) for aim in aims)
        chosen = list(dict.fromkeys(nearest))
        if calls * program.nbytes([program.values[name] for name in chosen]) <= _MOST_BYTES:
            return chosen
    return []


def folded(value: Tensor) -> tuple[Tensor, list[int]]:
    """As it lies in memory, with the `permute` that undoes that. Kernels round by its layout."""
    order = sorted(range(value.dim()), key=value.stride().__getitem__, reverse=True)
    return value.permute(order), [order.index(axis) for axis in range(value.dim())]


def _narrows(program: Program) -> list[str]:
    varying, live, found = set(program.inputs), set[str](), []
    for step in program.steps:
        if varying.isdisjoint(step.reads):
            continue
        varying.add(step.name)
        live -= {name for name in step.reads if program.users[name][-1] is step}
        if is_float(step.value) and program.users[step.name]:
            live.add(step.name)
            # One that several steps read is the start of a block, where users cut.
            if len(live) == 1 and len(program.users[step.name]) > 1:
                found.append(step.name)
    return found
