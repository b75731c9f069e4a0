"""What `cost` and `auto` print."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import filesize

from hetq.cli import show
from hetq.results.accuracy import EVIDENCE

if TYPE_CHECKING:
    from hetq.results.costs import Costs, Span
    from hetq.results.proposal import Proposal

_MOST_ROWS = 20


def costs(found: Costs) -> None:
    from hetq.results.costs import CLOCKS, total

    def cells(spans: Sequence[Span]) -> list[str]:
        totals = (total(spans, clock) for clock in CLOCKS)
        return [str(each) if each.sources else "–" for each in totals]

    def memory(spans: Sequence[Span]) -> list[str]:
        estimates = [span.estimate for span in spans if span.estimate]
        if not estimates:
            return [""] * 3
        return [
            f"{sum(e.cycles or 0 for e in estimates):,}",
            filesize.decimal(max(e.sram_bytes or 0 for e in estimates)),
            filesize.decimal(sum(e.flash_bytes or 0 for e in estimates)),
        ]

    compiled = any(span.estimate for span in found.spans)
    numbers = (
        "Ops",
        "This host",
        "Device",
        *(("Cycles", "SRAM", "Other memory") if compiled else ()),
    )
    table = show.table("Region", "Target", *numbers, numbers=numbers)
    for number, spans in found.regions.items():
        targets = ", ".join(dict.fromkeys(s.target for s in spans if s.kind != "conversion"))
        count = len({name for span in spans for name in span.nodes})
        extra = memory(spans) if compiled else ()
        table.add_row(str(number + 1), targets, str(count), *cells(spans), *extra)
    show.out.print(table)
    if boundaries := found.boundaries:
        numbers = ("Bytes moved", "This host", "Device")
        table = show.table("Boundary", "Work", *numbers, numbers=numbers)
        for tensor, spans in found.heaviest_boundaries(_MOST_ROWS):
            kinds = ", ".join(dict.fromkeys(span.kind for span in spans))
            table.add_row(tensor, kinds, f"{sum(span.nbytes for span in spans):,}", *cells(spans))
        show.out.print(table)
        if len(boundaries) > _MOST_ROWS:
            show.out.print("The lighter boundaries are in the report (--report).", style="dim")
    if found.fallbacks:
        table = show.table("Falls back", "To", "Ops", "Time", "Which is", numbers=("Ops", "Time"))
        for each in found.fallbacks[:_MOST_ROWS]:
            time = (str(each.time), "; ".join(each.time.sources)) if each.time.sources else ("–",)
            table.add_row(each.op, each.runs_on, str(len(each.nodes)), *time)
        show.out.print(table)
    _totals(found)
    _notes(found.notes)


def proposal(found: Proposal, file: str) -> None:
    from hetq.results.costs import duration

    rules = [rule for rule in found.plan.rules if rule.auto]
    for rule in rules:
        names = ", ".join((*rule.modules, *rule.nodes, *rule.ops))
        show.out.print(f"{rule.target}: {names}")
    timed = found.minimized == "time"
    language = any(each.kl is not None for each in found.candidates)
    numbers = (*(("This host", "Device") if timed else ("Size",)), "KL" if language else "SQNR, dB")
    table = show.table("Plans tried", *numbers, "Accuracy is", "Meets", numbers=numbers)
    near = sorted(found.candidates, key=lambda candidate: not candidate.verified)[:8]
    for candidate in (each for each in found.candidates if each in near):
        host, device = (
            "~" * (not candidate.verified) + duration(seconds) if seconds else "–"
            for seconds in (candidate.host_seconds, candidate.device_seconds)
        )
        times = host, f"{device} +?" if candidate.unpriced_bytes else device
        table.add_row(
            "chosen" if candidate.plan == found.plan else "built" * candidate.verified,
            *(
                times
                if timed
                else ["~" * (not candidate.verified) + filesize.decimal(candidate.nbytes)]
            ),
            candidate.quality.removesuffix(" dB").removeprefix("KL "),
            EVIDENCE[candidate.evidence],
            "yes" if candidate.meets else "no",
        )
    if found.candidates:
        show.out.print(table)
        show.out.print(f"{len(near)} of {len(found.candidates)}. ~ is predicted.", style="dim")
    if found.met:
        verdict = f"Wrote {file}, whose program meets the goal"
    else:
        verdict = f"No plan that was found meets the goal. Wrote the nearest to {file}"
    show.summary(found.result, everything=False)
    if accuracy := found.held_out:
        line = f"On the {accuracy.samples} of those that the search did not see"
        top1 = "" if accuracy.top1 is None else f", top-1 {accuracy.top1:.1%}"
        show.out.print(f"{line}: {accuracy.headline}{top1}")
    if found.costs:
        _totals(found.costs)
    _notes(found.notes)
    show.out.print(f"{verdict}.", style="bold green" if found.met else "bold red", soft_wrap=True)


def _totals(found: Costs) -> None:
    for name, total in (("On this host", found.host), ("On the device", found.device)):
        sources = f" ({'; '.join(total.sources)})" if total.sources else ""
        show.out.print(f"{name}: {total}{sources}", soft_wrap=True)


def _notes(notes: Sequence[str]) -> None:
    for note in notes:
        show.out.print(note, style="yellow", soft_wrap=True)
