"""The report's charts."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from seedsched.experiments.curves import Curve, mean_curve
from seedsched.experiments.report.data import GROUPS, RunCurves, RunData
from seedsched.experiments.summary import possible_returns


class Arm(NamedTuple):
    """The seeds of one strategy in one experiment."""

    colour: str  # the strategy's
    experiment: int  # an index among the game's experiments
    runs: list[RunCurves]


Strategies = dict[str, Arm]
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_LINES = 5  # seeds of one strategy that are drawn beside their mean
_FEW_POINTS = 30  # a line with fewer points gets markers
_HISTOGRAM_BINS = 30
_GROUP_COLOURS = ("#c8553d", "#f0b84a", "#3b8ea5")
_LAYOUT = {
    "template": "plotly_white",
    "height": 320,
    "margin": {"l": 60, "r": 20, "t": 10, "b": 45},
    "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
    "xaxis_title": "environment steps",
}


def _escaped(name: str) -> str:
    """Escape a label, since Plotly reads tags in it."""
    return html.escape(name, quote=False)


def held_out_return(strategies: Strategies) -> go.Figure | None:
    def line_of(run: RunCurves) -> Curve:
        evaluations = run.held_out.dropna(subset="mean")
        curve = Curve.of(evaluations, "mean", possible_returns(run.config))
        intervals = evaluations[["low", "high"]].to_numpy().clip(*curve.bounds)
        return curve._replace(intervals=intervals)

    return _curves(strategies, line_of, _return_title(strategies))


def training_return(strategies: Strategies) -> go.Figure | None:
    def line_of(run: RunCurves) -> Curve:
        return Curve.of(run.curve, "train_return", possible_returns(run.config))

    return _curves(strategies, line_of, _return_title(strategies))


def _return_title(strategies: Strategies) -> str:
    runs = [run for arm in strategies.values() for run in arm.runs]
    is_normalized = [run.levels.return_bounds is not None for run in runs]
    if not any(is_normalized):
        return "mean return"
    if all(is_normalized):
        return "normalised return"
    return "return, normalised in runs of several games"


def coverage(strategies: Strategies) -> go.Figure | None:
    def line_of(run: RunCurves) -> Curve:
        return Curve.of(run.curve, "coverage", (0, 1))

    figure = _curves(strategies, line_of, "levels played so far")
    if figure is not None:
        figure.update_yaxes(tickformat=".0%", range=[0, 1.02])
    return figure


def effective_levels(strategies: Strategies) -> go.Figure | None:
    def line_of(run: RunCurves) -> Curve:
        return Curve.of(run.progress, "effective_levels", (1, run.levels_ever))

    figure = _curves(strategies, line_of, "levels")
    if figure is not None:
        figure.update_yaxes(rangemode="tozero")
    return figure


def _curves(
    strategies: Strategies, line_of: Callable[[RunCurves], Curve], title: str
) -> go.Figure | None:
    """Draw a line for each run, and for several seeds of a strategy their mean and its interval."""
    figure = go.Figure()
    resumes = []
    for arm_index, (label, arm) in enumerate(strategies.items()):
        lines = [(run, line_of(run)) for run in arm.runs]
        lines = [(run, line) for run, line in lines if len(line.steps)]
        is_only_run = len(lines) == 1
        style = {
            "legendgroup": str(arm_index),
            "line_color": arm.colour,
            "line_dash": _DASHES[arm.experiment % len(_DASHES)],
        }
        drawn = lines if len(lines) <= _MOST_LINES else []
        for run, line in drawn:
            figure.add_scatter(
                x=line.steps,
                y=line.values,
                error_y=_error_bars(line) if is_only_run else None,
                name=_escaped(label if is_only_run else run.name),
                mode="lines+markers" if is_only_run and len(line.steps) < _FEW_POINTS else "lines",
                opacity=1 if is_only_run else 0.25,
                showlegend=is_only_run,
                **style,
            )
            resumes += [
                (step, np.interp(step, line.steps, line.values), _escaped(run.name))
                for step in run.resumed_at
            ]
        if len(lines) > 1:
            name = f"{_escaped(label)} ({len(lines)} runs)"
            _add_band(figure, [line for _, line in lines], name, style)
    if not figure.data:
        return None
    if resumes:
        steps, values, names = zip(*resumes, strict=True)
        marker = {"symbol": "line-ns-open", "size": 22, "color": "black", "line_width": 2}
        figure.add_scatter(
            x=steps, y=values, hovertext=names, name="resumed", mode="markers", marker=marker
        )
    return figure.update_layout(**_LAYOUT, yaxis_title=title)


def _error_bars(line: Curve) -> dict[str, object] | None:
    if line.intervals is None:
        return None
    low, high = line.intervals.T
    return {"arrayminus": line.values - low, "array": high - line.values, "thickness": 1}


def _add_band(figure: go.Figure, lines: list[Curve], name: str, style: dict[str, str]) -> None:
    """Draw the mean of these lines, and its interval as a band."""
    steps, means, _, intervals = mean_curve(lines)
    assert intervals is not None
    low, high = intervals.T
    figure.add_scatter(
        x=np.concatenate([steps, steps[::-1]]),  # the outline: along the top, and back underneath
        y=np.concatenate([high, low[::-1]]),
        name="95% interval",
        mode="lines",
        fill="toself",
        fillcolor="rgba({}, {}, {}, 0.15)".format(*hex_to_rgb(style["line_color"])),
        line_width=0 if len(steps) > 1 else 2,
        hoverinfo="skip",
        showlegend=False,
        **style,
    )
    mode = "lines+markers" if len(steps) < _FEW_POINTS else "lines"
    figure.add_scatter(x=steps, y=means, name=name, mode=mode, line_width=3, **style)


def groups_over_time(run: RunData, pool: int | None = None) -> go.Figure | None:
    """Draw the groups of one pool, or of all. The blank above is the levels not yet played."""
    groups = run.groups
    pools = run.pools
    if pool is not None:
        groups = groups[groups.index.get_level_values("pool") == pool]
        pools = pools.loc[[pool]]
    if groups.empty:
        return None
    counts = groups.groupby("bin").sum()
    figure = go.Figure()
    for name, colour in zip(reversed(GROUPS), reversed(_GROUP_COLOURS), strict=True):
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
    counts, edges = np.histogram(values, _HISTOGRAM_BINS, (min(0, values.min()), values.max()))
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
        y=list(map(_escaped, run.heat.index)),
        zmin=0,
        colorscale=list(zip(stops, colours, strict=True)),
        colorbar={"tickformat": ".0%", "title": "share"},
        hovertemplate="%{y}<br>%{z:.1%} of the episodes up to step %{x}<extra></extra>",
    )
    height = min(420, 160 + 12 * len(shares))
    return go.Figure(heat).update_layout(
        _LAYOUT, height=height, yaxis={"autorange": "reversed", "type": "category"}
    )
