"""The report's charts."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from seedsched.experiments.curves import Curve, mean_curve
from seedsched.experiments.report.data import GROUPS, RunCurves, RunData
from seedsched.experiments.summary import possible_returns


class Arm(NamedTuple):
    """The seeds of one strategy in one experiment."""

    colour: str  # the strategy's
    experiment: int  # its number within the game
    runs: list[RunCurves]


Strategies = dict[str, Arm]
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_LINES = 5  # seeds of one strategy that are drawn beside their mean
_GROUP_COLOURS = ("#c8553d", "#f0b84a", "#3b8ea5")
_LAYOUT = {
    "template": "plotly_white",
    "height": 320,
    "margin": {"l": 60, "r": 20, "t": 10, "b": 45},
    "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
    "xaxis_title": "environment steps",
}


def _text(name: str) -> str:
    """Escape a label, since Plotly reads tags in it."""
    return html.escape(name, quote=False)


def held_out_return(strategies: Strategies) -> go.Figure | None:
    def line(run: RunCurves) -> Curve:
        known = run.held_out.dropna(subset="mean")
        found = Curve.of(known, "mean", possible_returns(run.config))
        return found._replace(intervals=known[["low", "high"]].to_numpy().clip(*found.bounds))

    return _curves(strategies, line, _return_title(strategies))


def training_return(strategies: Strategies) -> go.Figure | None:
    return _curves(
        strategies,
        lambda r: Curve.of(r.curve, "train_return", possible_returns(r.config)),
        _return_title(strategies),
    )


def _return_title(strategies: Strategies) -> str:
    mixed = {run.levels.return_bounds is not None for x in strategies.values() for run in x.runs}
    if mixed == {True, False}:
        return "return, normalised in runs of several games"
    return "normalised return" if True in mixed else "mean return"


def coverage(strategies: Strategies) -> go.Figure | None:
    figure = _curves(
        strategies, lambda r: Curve.of(r.curve, "coverage", (0, 1)), "levels played so far"
    )
    return figure and figure.update_yaxes(tickformat=".0%", range=[0, 1.02])


def effective_levels(strategies: Strategies) -> go.Figure | None:
    figure = _curves(
        strategies, lambda r: Curve.of(r.progress, "effective_levels", (1, r.levels_ever)), "levels"
    )
    return figure and figure.update_yaxes(rangemode="tozero")


def _curves(
    strategies: Strategies, line_of: Callable[[RunCurves], Curve], title: str
) -> go.Figure | None:
    """Draw a line for each run, and for several seeds of a strategy their mean and its interval."""
    figure, resumes = go.Figure(), []
    for number, (label, (colour, experiment, runs)) in enumerate(strategies.items()):
        lines = [(run, line) for run in runs if len((line := line_of(run)).steps)]
        style, alone = {"legendgroup": str(number), "line_color": colour}, len(lines) == 1
        style["line_dash"] = _DASHES[experiment % len(_DASHES)]
        drawn = lines if len(lines) <= _MOST_LINES else []
        for run, line in drawn:
            figure.add_scatter(
                x=line.steps,
                y=line.values,
                error_y=_error_bars(line) if alone else None,
                name=_text(label if alone else run.name),
                mode="lines+markers" if alone and len(line.steps) < 30 else "lines",
                opacity=1 if alone else 0.25,
                showlegend=alone,
                **style,
            )
            resumes += [
                (steps, np.interp(steps, line.steps, line.values), _text(run.name))
                for steps in run.resumed_at
            ]
        if len(lines) > 1:
            name = f"{_text(label)} ({len(lines)} runs)"
            _add_band(figure, [line for _, line in lines], name, style)
    if not figure.data:
        return None
    if resumes:
        at, height, names = zip(*resumes, strict=True)
        marker = {"symbol": "line-ns-open", "size": 22, "color": "black", "line_width": 2}
        figure.add_scatter(
            x=at, y=height, hovertext=names, name="resumed", mode="markers", marker=marker
        )
    return figure.update_layout(**_LAYOUT, yaxis_title=title)


def _error_bars(line: Curve) -> dict[str, object] | None:
    if line.intervals is None:
        return None
    low, high = line.intervals.T
    return {"arrayminus": line.values - low, "array": high - line.values, "thickness": 1}


def _add_band(figure: go.Figure, lines: list[Curve], name: str, style: dict[str, Any]) -> None:
    grid, means, _, intervals = mean_curve(lines)
    assert intervals is not None
    low, high = intervals.T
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
    figure.add_scatter(x=grid, y=means, name=name, mode=mode, line_width=3, **style)


def groups_over_time(run: RunData, pool: int | None = None) -> go.Figure | None:
    """Draw one pool's groups, or all. The blank above them is the levels not yet played."""
    groups, pools = run.groups, run.pools
    if pool is not None:
        groups, pools = groups[groups.index.get_level_values("pool") == pool], pools.loc[[pool]]
    if groups.empty:
        return None
    counts, figure = groups.groupby("bin").sum(), go.Figure()
    for name, colour in reversed([*zip(GROUPS, _GROUP_COLOURS, strict=True)]):
        figure.add_scatter(
            x=run.curve["env_steps"][counts.index],
            y=counts[name],
            name=name,
            mode="lines" if len(counts) > 1 else "markers",
            stackgroup="levels",
            line={"width": 0, "color": colour},
            fillcolor=colour,
        )
    axis = {"title": "levels", "range": [0, int(pools["levels"].sum())]}
    return figure.update_layout(_LAYOUT, yaxis=axis, hovermode="x unified")


def spread(values: np.ndarray, title: str) -> go.Figure | None:
    """Draw a histogram, binned here so that the page need not hold a million values."""
    if not values.any():
        return None
    counts, edges = np.histogram(values, 30, (min(0, values.min()), values.max()))
    bars = go.Bar(x=(edges[1:] + edges[:-1]) / 2, y=counts, marker_color=_GROUP_COLOURS[-1])
    return go.Figure(bars).update_layout(_LAYOUT, xaxis_title=title, yaxis_title="levels")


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
    height = min(420, 160 + 12 * len(shares))
    return go.Figure(heat).update_layout(
        _LAYOUT, height=height, yaxis={"autorange": "reversed", "type": "category"}
    )
