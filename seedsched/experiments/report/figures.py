"""The report's charts."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb, qualitative

from seedsched.experiments.report.data import RunData
from seedsched.experiments.statistics import mean_interval

Series = Callable[[RunData], tuple[Any, Any]]
_LAYOUT = {
    "template": "plotly_white",
    "height": 320,
    "margin": {"l": 60, "r": 20, "t": 10, "b": 45},
    "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
    "xaxis_title": "environment steps",
}


def _text(name: str) -> str:
    """Plotly reads tags in labels."""
    return html.escape(name, quote=False)


def curves(
    groups: dict[str, list[RunData]], series: Series, title: str, percent: bool = False
) -> go.Figure | None:
    """A line for each run; for several seeds of one strategy, also their mean and its interval."""
    figure, resumes = go.Figure(), []
    for number, (label, runs) in enumerate(groups.items()):
        colour = qualitative.D3[number % len(qualitative.D3)]
        lines: list[Any] = [(run, *map(np.asarray, series(run))) for run in runs]
        lines = [line for line in lines if len(line[1])]
        style = {"legendgroup": str(number), "line_color": colour}
        for run, x, y in lines:
            alone = len(lines) == 1
            figure.add_scatter(
                x=x,
                y=y,
                name=_text(label if alone else run.name),
                mode="lines+markers" if alone and len(x) < 30 else "lines",
                opacity=1 if alone else 0.25,
                showlegend=alone,
                **style,
            )
            resumes += [
                (steps, np.interp(steps, x, y), _text(run.name)) for steps in run.resumed_at
            ]
        if len(lines) > 1:
            _add_band(
                figure, [line[1:] for line in lines], f"{_text(label)} ({len(lines)} runs)", style
            )
    if not figure.data:
        return None
    if resumes:
        at, height, names = zip(*resumes, strict=True)
        marker = {"symbol": "line-ns-open", "size": 22, "color": "black", "line_width": 2}
        figure.add_scatter(
            x=at, y=height, hovertext=names, name="resumed", mode="markers", marker=marker
        )
    return figure.update_layout(
        **_LAYOUT, yaxis_title=title, yaxis_tickformat=".0%" if percent else None
    )


def _add_band(figure: go.Figure, lines: list[Any], name: str, style: dict[str, Any]) -> None:
    """Over the steps that every run reached."""
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    grid = np.linspace(min(start, end), end, min(len(x) for x, _ in lines))
    values = np.array([np.interp(grid, x, y) for x, y in lines])
    low, high = np.array([mean_interval(column) for column in values.T]).T
    figure.add_scatter(
        x=np.r_[grid, grid[::-1]],
        y=np.r_[high, low[::-1]],
        name="95% interval",
        mode="lines",
        fill="toself",
        fillcolor="rgba({}, {}, {}, 0.15)".format(*hex_to_rgb(style["line_color"])),
        line_width=0 if len(grid) > 1 else 2,
        hoverinfo="skip",
        showlegend=False,
        **style,
    )
    mode = "lines+markers" if len(grid) < 30 else "lines"
    figure.add_scatter(x=grid, y=values.mean(axis=0), name=name, mode=mode, line_width=3, **style)


def heat_map(run: RunData) -> go.Figure | None:
    if run.heat.empty:
        return None
    shares = run.heat.to_numpy(np.float32)
    # Shares span orders of magnitude, and a linear scale would show the top level alone.
    stops = [0, 0.01, 0.04, 0.16, 0.5, 1]
    colours = ["#ffffff", "#dbe9f6", "#89bedc", "#2b7bba", "#0b4083", "#03132b"]
    heat = go.Heatmap(
        z=shares,
        x=run.heat.columns,
        y=list(map(_text, run.heat.index)),
        zmin=0,
        colorscale=list(zip(stops, colours, strict=True)),
        colorbar={"tickformat": ".0%", "title": "share"},
        hovertemplate="%{y}<br>%{z:.1%} of the episodes up to step %{x}<extra></extra>",
    )
    height = min(640, 160 + 12 * len(shares))
    return go.Figure(heat).update_layout(
        _LAYOUT, height=height, yaxis={"autorange": "reversed", "type": "category"}
    )
