"""Dynamic sizes that a runtime cannot plan memory for."""

from collections.abc import Iterator

from hetq.analysis.placed import PlacedModel
from hetq.results.result import Finding


def unbounded(now: PlacedModel) -> Iterator[Finding]:
    model = now.model
    for symbol in model.unbounded:
        name, axis = model.input_symbols[symbol]
        if axis is not None:
            yield Finding(
                "error",
                "unbounded-size",
                (),
                f"Axis {axis} of the input {name} is dynamic, but has no maximum. ExecuTorch plans "
                "its memory ahead, so the program would refuse any size over the example's "
                f"{model.program.symbols[symbol].example}. Export it with Dim(..., max=...).",
            )
