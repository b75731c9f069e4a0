"""By how much scores win. Calibration records it, to tell whether a grid would change a winner."""

import torch

from hetq.calibrate.roles import roles
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Ref, is_float

MARGIN = " margin"
"""After a tensor's name, the key of the statistics of its margins."""
DRIFT = " drift"
"""After a buffer's name, the key of the statistics of its largest change in a call."""
RANKS = {"argmax", "argmin", "topk", "sort", "argsort", "max", "min"}


def rankings(model: FloatModel) -> dict[str, tuple[int | None, bool]]:
    """The tensors that a winner is picked from, each with the axis and whether the largest wins."""
    program = model.program
    found: dict[str, tuple[int | None, bool]] = {
        output.name: (role.axis, True)
        for output, role in zip(model.outputs, roles(model), strict=True)
        if role and role.kind == "scores"
    }
    for step in program.steps:
        if step.base not in RANKS or not isinstance(scores := step.args[0], Ref):
            continue
        # Of `max` and the like, only the index matters here.
        results = program.users[step.name] if isinstance(step.value, tuple) else [step]
        if is_float(program.values[scores.name]) and not all(is_float(r.value) for r in results):
            given = step.arguments
            axis = given.get("dim", None if step.base.endswith(("max", "min")) else -1)
            found[scores.name] = axis, "min" not in step.base and given.get("largest", True)
    return found


def margins(scores: torch.Tensor, ranking: tuple[int | None, bool]) -> torch.Tensor:
    """The logarithm of each winner's lead, so that a histogram can tell small ones apart."""
    axis, largest = ranking
    rows = scores.flatten()[None] if axis is None or not scores.dim() else scores.movedim(axis, -1)
    if rows.shape[-1] < 2:
        return torch.empty(0)
    best, second = rows.float().topk(2, largest=largest).values.unbind(-1)
    lead = (best - second).abs()
    # An exact tie stays one on any grid.
    return lead.where(lead > 0, 1e30).clamp(1e-30, 1e30).log10()
