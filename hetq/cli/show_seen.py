"""What is printed of a program that hetq did not build."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from rich import filesize

from hetq.cli import show
from hetq.results.costs import duration

if TYPE_CHECKING:
    from hetq.results.costs import Costs
    from hetq.seen.values import Seen

_SLOWEST = 12


def summary(seen: Seen) -> None:
    size = seen.result.pte_bytes
    show.out.print(seen.name + (f" ({filesize.decimal(size)})" if size else ""), style="bold")
    if seen.stages:
        rows = show.table("Stage", "Line", "Time", "", numbers=["Time"])
        for each in seen.stages:
            time = "failed" if each.seconds is None else duration(each.seconds)
            rows.add_row(each.name, each.source, time, each.outcome)
        show.out.print(rows)
    for method in seen.methods:
        if len(seen.methods) > 1:
            show.out.print(f"\nThe method {method.name}", style="bold")
        show.summary(method.result, everything=True)
        edge = method.views.get("edge")
        if left := Counter(n.op for n in (edge.ops if edge else ()) if n.delegate is None):
            listed = ", ".join(f"{op} ×{times}" for op, times in left.most_common())
            show.out.print(f"Outside the delegates: {listed}")
    for name, value in seen.constants.items():
        show.out.print(f"{name}() returns {value}")


def costs(found: Costs) -> None:
    rows = show.table("Target", "Ops", "Time", numbers=["Time"])
    timed = [(span.device.seconds, span) for span in found.spans if span.device]
    for seconds, span in sorted(timed, key=lambda each: -each[0])[:_SLOWEST]:
        names = span.nodes or (f"q/dq of {span.tensor}",)
        rows.add_row(span.target, ", ".join(names[:3]) + "…" * (len(names) > 3), duration(seconds))
    show.out.print(rows)
    show.out.print(f"One inference takes {found.device}, {'; '.join(found.device.sources)}.")
