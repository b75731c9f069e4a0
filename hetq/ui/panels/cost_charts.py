"""The charts of the Cost and Auto pages."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from xml.sax.saxutils import escape

import plotly.graph_objects as go

from hetq.results.costs import Clock, Span, duration, unit_of
from hetq.results.proposal import Candidate, Proposal, Sensitivity
from hetq.ui import text
from hetq.ui.canvas.colours import GREY, PALETTE, RAMP
from hetq.ui.panels.charts import DOWNWARDS, LIMIT, figure, named_ticks

_EXACT_DB = 100
"""From here up a plan is as good as float, and is drawn just above the others."""
_ON_DEVICE = "Time on the device"
_CROSSING = "boundaries"


@lru_cache(maxsize=4)
def timeline(spans: tuple[Span, ...], clock: Clock, colours: tuple[tuple[str, str], ...]) -> str:
    """A lane for each target. What has no figure on this clock takes no room."""
    timed = [(span, found) for span in spans if (found := span.on(clock))]
    unit, size = unit_of(sum(found.seconds for _, found in timed))
    bars, start = [], 0.0
    for lane, members in groupby(timed, key=lambda each: _lane(each[0])):
        run = list(members)
        seconds = sum(found.seconds for _, found in run)
        names = [name for span, _ in run for name in (*span.nodes, span.tensor) if name]
        what = escape(", ".join(dict.fromkeys(names[:3])) + "…" * (len(names) > 3))
        hint = f"{what}<br>{duration(seconds)}, {escape(run[0][1].source)}"
        bars.append((lane, start / size, seconds / size, hint, {"do": "show", "nodes": names}))
        start += seconds
    lanes, bases, lengths, hints, clicks = zip(*bars, strict=True)
    order, colour = list(dict.fromkeys(lanes)), dict(colours)
    trace = go.Bar(
        y=[order.index(lane) for lane in lanes],
        base=bases,
        x=lengths,
        orientation="h",
        marker={"color": [colour.get(lane, PALETTE[5]) for lane in lanes], "line": {"width": 0}},
        hovertext=hints,
        hoverinfo="text",
        customdata=clicks,
    )
    return figure(
        [trace],
        44 + 22 * len(order),
        bargap=0.35,
        xaxis={"ticksuffix": f" {unit}", "showgrid": True, "nticks": 6},
        yaxis=named_ticks([lane[:24] for lane in order]) | DOWNWARDS,
        margin={"r": 20, "b": 22},
    )


def _lane(span: Span) -> str:
    return _CROSSING if span.kind in ("conversion", "transfer") else span.target


def trade_off(proposal: Proposal, chosen: int | None, applied: int | None) -> str:
    """Accuracy against the cost that the search weighed first. A click applies a plan."""
    candidates, floor = proposal.candidates, proposal.plan.require.min_sqnr_db
    language = any(each.kl is not None for each in candidates)
    if language and (most := proposal.plan.require.max_kl):
        floor = -10 * math.log10(most)
    title, suffix, cost = _axis(candidates, proposal.minimized != "time")
    lossy = [each.sqnr_db for each in candidates if each.sqnr_db < _EXACT_DB]
    top = 5 * (max([*lossy, floor or 0]) // 5 + 2)
    kinds: dict[str, tuple[Callable[[int, Candidate], bool], dict[str, object]]] = {
        "misses": (lambda _, c: not c.meets, {"color": GREY, "symbol": "x-thin", "size": 6}),
        "meets": (lambda _, c: c.meets and not c.verified, {"color": PALETTE[0], "size": 7}),
        "built": (
            lambda n, c: c.meets and c.verified and n != chosen,
            {"color": PALETTE[2], "symbol": "diamond", "size": 9},
        ),
        "chosen": (lambda n, _: n == chosen, {"color": PALETTE[1], "symbol": "star", "size": 14}),
        "in use": (
            lambda n, _: n == applied,
            {"color": PALETTE[7], "symbol": "circle-open", "size": 20},
        ),
    }
    # Work with no cost would make a plan look the cheapest, so such plans are left off.
    least = candidates[chosen].unpriced_bytes if chosen is not None else math.inf
    alike = {
        n for n, c in enumerate(candidates) if c.unpriced_bytes <= least or title != _ON_DEVICE
    }
    traces = []
    for name, (belongs, marker) in kinds.items():
        if points := [
            (n, each) for n, each in enumerate(candidates) if n in alike and belongs(n, each)
        ]:
            traces.append(
                go.Scatter(
                    name=name,
                    mode="markers",
                    x=[cost(each) for _, each in points],
                    y=[min(each.sqnr_db, top) for _, each in points],
                    marker=marker | {"line": {"color": marker["color"], "width": 1.5}},
                    hovertext=[_hint(each) for _, each in points],
                    hoverinfo="text",
                    customdata=[{"do": "apply_candidate", "index": n} for n, _ in points],
                )
            )
    line = LIMIT | {"xref": "paper", "x0": 0, "x1": 1, "y0": floor, "y1": floor}
    bottom = min([*lossy, floor or top])
    ticks = range(
        int(top), int(bottom) - 5, -(2 if language else 5) * (1 + int(top - bottom) // 30)
    )
    exact = len(lossy) < len(candidates)
    return figure(
        traces,
        230,
        showlegend=True,
        hovermode="closest",
        shapes=[] if floor is None else [line],
        xaxis={
            "title": {"text": title, "standoff": 6, "font": {"size": 11}},
            "ticksuffix": suffix,
            "nticks": 6,
        },
        yaxis={
            "tickvals": list(ticks),
            "ticktext": ["float" if exact and t == top else _level(t, language) for t in ticks],
        },
        margin={"r": 12},
    )


def _level(db: float, language: bool) -> str:
    return f"KL {10 ** (-db / 10):.2g}" if language else f"{db} dB"


def _axis(
    candidates: tuple[Candidate, ...], by_size: bool
) -> tuple[str, str, Callable[[Candidate], float]]:
    if by_size:
        unit, size = ("MB", 1e6) if max(each.nbytes for each in candidates) > 1e6 else ("kB", 1e3)
        return "Size of the .pte", f" {unit}", lambda each: each.nbytes / size
    if most := max(each.host_seconds for each in candidates):
        unit, size = unit_of(most)
        return "CPU time on this host", f" {unit}", lambda each: each.host_seconds / size
    if most := max(each.device_seconds for each in candidates):
        unit, size = unit_of(most)
        return _ON_DEVICE, f" {unit}", lambda each: each.device_seconds / size
    return "Bytes read and written", " kB", lambda each: each.unpriced_bytes / 1e3


def _hint(candidate: Candidate) -> str:
    times = (("this host", candidate.host_seconds), ("the device", candidate.device_seconds))
    lines = [f"{duration(seconds)} on {where}" for where, seconds in times if seconds]
    if candidate.unpriced_bytes:
        lines.append(f"{text.size(candidate.unpriced_bytes)} of work with no cost")
    how = "built and run" if candidate.verified else "cost predicted, accuracy simulated"
    quality = _decibels(candidate.sqnr_db) if candidate.kl is None else candidate.quality
    return "<br>".join([quality, *lines, text.size(candidate.nbytes), how])


def heat_map(found: Sensitivity) -> str:
    columns = {name: db for name, db in found.sqnr_db.items() if any(v is not None for v in db)}
    rows = list(zip(*columns.values(), strict=True))
    lossy = [db for row in rows for db in row if db is not None and db < _EXACT_DB] or [0.0]
    worst, best = min(lossy), max(min(max(lossy), min(lossy) + 30), min(lossy) + 10)
    scale = [(n / (len(RAMP) - 1), colour) for n, colour in enumerate(reversed(RAMP))]
    trace = go.Heatmap(
        z=[[db if db is None else min(db, best) for db in row] for row in rows],
        text=[["" if db is None else _decibels(db) for db in row] for row in rows],
        texttemplate="%{text}",
        textfont={"color": "#101114", "size": 10},
        customdata=[[{"do": "show", "nodes": b.nodes}] * len(columns) for b in found.blocks],
        colorscale=scale,
        zmin=worst,
        zmax=best,
        showscale=False,
        hoverinfo="none",
        xgap=2,
        ygap=2,
    )
    names = [
        block.name if len(block.name) < 28 else f"…{block.name[-26:]}" for block in found.blocks
    ]
    return figure(
        [trace],
        30 + 19 * len(rows),
        xaxis=named_ticks([name[:14] for name in columns]) | {"side": "top"},
        yaxis=named_ticks(names) | DOWNWARDS,
    )


def _decibels(db: float) -> str:
    return "as float" if db >= _EXACT_DB else text.decibels(db)
