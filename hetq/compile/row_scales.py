"""Run-time quantization as a backend's kernels do it, so that a simulation can follow them.

PT2E writes one scale for the whole input of a linear layer. XNNPACK chooses one for each row,
which is far more accurate when a few rows are huge.
"""

from dataclasses import replace

import torch

from hetq.backends import Backend
from hetq.ir import ops
from hetq.ir.program import GETITEM, Program, Spec, Step

_BY_ROW = {
    "choose_qparams": "choose_qparams_per_token_asymmetric",
    "quantize_per_tensor": "quantize_per_token",
    "dequantize_per_tensor": "dequantize_per_token",
}


def as_it_runs(program: Program, backend: Backend) -> Program:
    """To show and to simulate, not to compile."""
    if not backend.scales_rows:
        return program
    changed: dict[str, Step] = {}
    for choice in (step for step in program.steps if step.base == "choose_qparams"):
        parts = program.users[choice.name]
        grid = [user for part in parts for user in program.users[part.name]]
        readers = (
            u for step in grid if step.base in ops.DEQUANTIZE for u in program.users[step.name]
        )
        if not all(reader.base in ops.MATMULS for reader in readers):
            continue
        rows = (*getattr(program.values[choice.reads[0]], "shape", ())[:-1], 1)
        specs = Spec(torch.float64, rows), Spec(torch.int64, rows)
        changed[choice.name] = replace(
            _by_row(choice), args=(choice.args[0], torch.int8), value=specs
        )
        changed |= {p.name: replace(p, value=specs[p.args[1]]) for p in parts if p.op == GETITEM}
        changed |= {step.name: _by_row(step) for step in grid}
    return replace(program, steps=tuple(changed.get(step.name, step) for step in program.steps))


def _by_row(step: Step) -> Step:
    op = step.op.replace(f"{step.base}.tensor", f"{_BY_ROW[step.base]}.default")
    args = (*step.args[:6], torch.float32) if step.base in ops.DEQUANTIZE else step.args
    return replace(step, op=op, args=args, kwargs={}, parameters=())
