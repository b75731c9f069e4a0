"""The plotly charts, as JSON. Their greys suit both themes; the style sheet colours the text."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import plotly.graph_objects as go

from hetq.graph.model import QParams
from hetq.results.result import Histogram
from hetq.ui.canvas.colours import GREY, PALETTE

_GRID = "rgba(138,143,152,0.2)"
_ROW = 22
DOWNWARDS: dict[str, Any] = {"autorange": "reversed", "showgrid": False}
LIMIT = {"type": "line", "line": {"color": PALETTE[5], "width": 1.5, "dash": "dot"}}
"""The shape that marks where a range ends, or a floor."""


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    colour: str
    nodes: tuple[str, ...] = ()
    """What a click on the bar shows."""


@lru_cache(maxsize=16)
def histogram(floats: Histogram, clip: QParams | None, quantized: Histogram | None = None) -> str:
    """Counts are on a log scale, as the rare outliers are what sets a range."""
    series = [("float", floats, GREY if quantized else PALETTE[0])]
    series += [("quantized", quantized, PALETTE[1])] if quantized else []
    bars = []
    for name, values, colour in series:
        width = (values.high - values.low) / max(len(values.counts), 1)
        centres = [values.low + (bin + 0.5) * width for bin in range(len(values.counts))]
        counts = [count if count >= 0.5 else None for count in values.counts]
        bars.append(go.Bar(x=centres, y=counts, name=name, marker_color=colour, opacity=0.75))
    limits = clip.range if clip and len(clip.scales) == 1 else ()
    return figure(
        bars,
        150 if quantized else 120,
        yaxis={"type": "log", "nticks": 4, "minorloglabels": "none"},
        shapes=[LIMIT | {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1} for x in limits],
        barmode="overlay",
        bargap=0,
        showlegend=bool(quantized),
    )


@lru_cache(maxsize=16)
def channel_scales(qparams: QParams) -> str:
    line = go.Scatter(
        y=qparams.scales,
        fill="tozeroy",
        line={"color": PALETTE[0], "width": 1, "shape": "hvh"},
        mode="lines",
        hovertemplate=("" if qparams.block else "channel %{x}: ") + "%{y:.3g}<extra></extra>",
    )
    return figure([line], 96, yaxis={"nticks": 3, "exponentformat": "e"})


@lru_cache(maxsize=4)
def shares(measures: tuple[str, ...], rows: tuple[tuple[str, str, tuple[float, ...]], ...]) -> str:
    """One stacked bar for each measure, from rows of (target, colour, share of each measure)."""
    bars = [
        go.Bar(
            name=escape(name),
            y=measures,
            x=values,
            orientation="h",
            marker_color=colour,
            text=[f"{value:.0%}" if value >= 0.06 else "" for value in values],
            textposition="inside",
            insidetextanchor="middle",
            hovertemplate="%{x:.1%}",
        )
        for name, colour, values in rows
    ]
    return figure(
        bars,
        124,
        barmode="stack",
        bargap=0.3,
        showlegend=True,
        xaxis={"visible": False, "range": [0, 1]},
        yaxis=DOWNWARDS,
    )


@lru_cache(maxsize=8)
def ranking(bars: tuple[Bar, ...]) -> str:
    """Labelled horizontal bars, the first on top."""
    trace = go.Bar(
        y=list(range(len(bars))),
        x=[bar.value if math.isfinite(bar.value) else 0 for bar in bars],
        orientation="h",
        marker_color=[bar.colour for bar in bars],
        text=[escape(bar.text) for bar in bars],
        textposition="outside",
        cliponaxis=False,
        customdata=[{"do": "show", "nodes": bar.nodes} for bar in bars],
        hoverinfo="none",
    )
    labels = [bar.label if len(bar.label) < 30 else f"…{bar.label[-28:]}" for bar in bars]
    return figure(
        [trace],
        _ROW * len(bars) + 12,
        bargap=0.4,
        margin={"r": 8 + 6 * max(len(bar.text) for bar in bars)},
        xaxis={"visible": False},
        yaxis=named_ticks(labels) | DOWNWARDS,
    )


@lru_cache(maxsize=4)
def sqnr_along(points: tuple[tuple[str, float, float], ...]) -> str:
    """From (op, dB added, dB so far), in running order. An exact op leaves a gap."""
    names, added, so_far = zip(*points, strict=True)
    traces = [
        go.Scatter(
            name=title,
            y=[db if math.isfinite(db) else None for db in values],
            text=[escape(name) for name in names],
            customdata=[{"do": "show", "nodes": [name]} for name in names],
            mode=mode,
            marker={"color": colour, "size": 4},
            line={"width": 1.5},
            hovertemplate="%{text}: %{y:.1f} dB<extra></extra>",
        )
        for title, values, mode, colour in (
            ("added by the op", added, "markers", PALETTE[1]),
            ("so far", so_far, "lines", PALETTE[0]),
        )
    ]
    return figure(traces, 160, showlegend=True, yaxis={"ticksuffix": " dB", "nticks": 5})


def named_ticks(names: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": list(range(len(names))), "ticktext": list(map(escape, names))}


def figure(traces: Sequence[Any], height: int, **layout: Any) -> str:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True, "fixedrange": True}
    base: Mapping[str, Any] = {
        "template": "none",
        "height": max(height, 40),
        "margin": {"l": 4, "r": 4, "t": 4, "b": 4},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"size": 11, "family": "Inter, system-ui, sans-serif"},
        "showlegend": False,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "xaxis": axis | {"showgrid": False},
        "yaxis": axis | {"ticklabelstandoff": 6},
    }
    return str(go.Figure(traces, base).update_layout(layout).to_json())
