"""State that a caller feeds back, and that goes out and comes in on different grids."""

from collections.abc import Iterator

from hetq.analysis.placed import PlacedModel
from hetq.compile.ports import same_grid
from hetq.graph.model import QParams
from hetq.results.result import Finding, Fix


def unshared_grids(now: PlacedModel) -> Iterator[Finding]:
    ends, plan = now.ends, now.plan
    for name, position in _likely_state(now).items() if ends else ():
        taken, given = ends.get(name), ends.get(getattr(now.model.outputs[position], "name", ""))
        if not (taken or given) or (taken and given and same_grid(taken, given)):
            continue
        shared = plan.model_copy(update={"feedback": plan.feedback | {name: position}})
        yield Finding(
            "warning",
            "state-grids",
            (),
            f"The input {name} takes {_spelt(taken)}, but output {position}, which has its shape, "
            f"gives {_spelt(given)}. If that output is fed back as it is, the state will be wrong.",
            fixes=(Fix(f"Feed output {position} back into {name}, on one grid", shared),),
        )


def _likely_state(now: PlacedModel) -> dict[str, int]:
    """The first input is taken for the signal. State comes last on both sides, in one order."""
    model, declared, found = now.model, now.plan.feedback, dict[str, int]()
    specs = [model.program.values.get(getattr(output, "name", "")) for output in model.outputs]
    for name in reversed(list(model.inputs)[1:]):
        taken = {*found.values(), *declared.values()}
        alike = [n for n, spec in enumerate(specs) if spec == model.inputs[name] and n not in taken]
        if alike and name not in declared:
            found[name] = alike[-1]
    return found


def _spelt(grid: QParams | None) -> str:
    if grid is None:
        return "floats"
    return f"{grid.dtype} with scale {grid.scales[0]:.4g} and zero point {grid.zero_points[0]}"
