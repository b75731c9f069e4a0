"""Targets that are only simulated."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.analysis.placed import PlacedModel
from hetq.results.result import NOT_DEPLOYABLE, Finding


def not_deployable(now: PlacedModel) -> Iterator[Finding]:
    nodes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for part in now.partition.parts:
        if not (kind := part.region.adapter.kind).deployable:
            nodes[part.target, kind.note] += part.region.units
    for (target, note), names in nodes.items():
        yield Finding(
            "warning",
            NOT_DEPLOYABLE,
            tuple(names),
            f"{target} is not deployable: its accuracy is simulated, and hetq writes no .pte "
            f"while ops are on it. {note}".strip(),
        )
