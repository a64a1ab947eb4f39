"""A study's figures for print, as PDF and SVG."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from seedsched import files
from seedsched.errors import missing_extra
from seedsched.experiments.curves import Curve, mean_curve
from seedsched.experiments.labels import colour
from seedsched.experiments.study import Study
from seedsched.experiments.tables import AGGREGATES

try:
    import matplotlib
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError:
    raise missing_extra("Matplotlib, which figures need,", "report") from None

_WIDTH = 5.5  # inches: the text width of most machine-learning conferences
_LINE_CHARACTERS = 72  # characters that fit across a figure
_LEGEND_KEY_CHARACTERS = 7  # the room that a legend's entry needs beside its name
# Dashes and markers tell the strategies apart when a figure is printed in grey.
_DASHES = ("--", "-", "-.", ":")
_MARKERS = ("o", "s", "D", "^", "v")
# The value of each aggregate for a strategy that does just as well as uniform.
_NO_EFFECT = {
    "gain": 0,
    "probability_of_improvement": 0.5,
    "share_of_uniform": 1,
    "speedup": 1,
    "train_speedup": 1,
}
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "figure.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.hashsalt": "seedsched",  # the same study gives the same bytes
    "text.parse_math": False,  # a user's names stay text
}
# By file format. With no date, the same study gives the same bytes.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def write_figures(study: Study, folder: Path) -> list[Path]:
    """Write each figure for which the study has data, and return the files."""
    written = []
    with matplotlib.rc_context(_STYLE):
        for name, figure in _figures(study):
            folder.mkdir(parents=True, exist_ok=True)
            for file_format in _METADATA:
                path = folder / f"{name}.{file_format}"
                files.write_atomically(path, _saved(figure, file_format))
                written.append(path)
    return written


def aggregate_svg(study: Study) -> bytes | None:
    with matplotlib.rc_context(_STYLE):
        figure = _aggregate(study)
        return None if figure is None else _saved(figure, "svg")


def _saved(figure: Figure, file_format: str) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format=file_format, metadata=_METADATA[file_format])
    return data.getvalue()


def _figures(study: Study) -> Iterator[tuple[str, Figure]]:
    figures = {
        "aggregate": _aggregate(study),
        "performance_profile": _profile(study),
        "held_out_return": _curves(
            study, study.evaluations.query("name == ''"), "mean", "Held-out return"
        ),
        "train_return": _curves(study, study.progress, "train_return", "Training return"),
    }
    return ((name, figure) for name, figure in figures.items() if figure)


def _line_style(place: int, marked: bool = False) -> dict[str, str]:
    return {
        "color": colour(place),
        "linestyle": _DASHES[place % len(_DASHES)],
        "marker": _MARKERS[place % len(_MARKERS)] if marked else "",
    }


def _grid(
    count: int, columns: int, row_height: float, extra_height: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels. The heights are in inches."""
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(_WIDTH, rows * row_height + extra_height))
    return figure, [figure.add_subplot(rows, columns, panel + 1) for panel in range(count)]


def _add_legend(figure: Figure, study: Study, marked: bool = False) -> None:
    names = study.strategies
    lines = [Line2D([], [], **_line_style(study.places[name], marked)) for name in names]
    entry_width = max(map(len, names)) + _LEGEND_KEY_CHARACTERS
    columns = max(1, _LINE_CHARACTERS // entry_width)
    figure.legend(lines, names, loc="outside upper center", ncols=columns)


def _aggregate(study: Study) -> Figure | None:
    """Draw a panel for each aggregate, with a bar for each strategy's interval."""
    table = study.aggregate
    keys = [key for key in AGGREGATES if table[key].notna().any()]
    if not keys:
        return None
    columns = min(3, len(keys))
    figure, panels = _grid(len(keys), columns, row_height=0.5 + 0.2 * len(table), extra_height=0.2)
    rows = range(len(table))
    colours = [colour(study.places[name]) for name in table["strategy"]]
    for panel, (key, axes) in enumerate(zip(keys, panels, strict=True)):
        low, high = table[f"{key}_low"], table[f"{key}_high"]
        axes.hlines(rows, low, high, colors=colours, linewidth=7, alpha=0.6)
        axes.plot(table[key], rows, "k|", markersize=7)
        if key in _NO_EFFECT:
            axes.axvline(_NO_EFFECT[key], color=colour(0), linestyle="--", linewidth=0.6)
        title, _ = AGGREGATES[key]
        axes.set(title=title, ylim=(len(table) - 0.5, -0.5))
        is_leftmost = panel % columns == 0
        axes.set_yticks(rows, table["strategy"] if is_leftmost else [""] * len(table))
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
        if key == "share_of_uniform":
            axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    caution = ", too narrow on so few runs" if table["too_few_runs"].any() else ""
    figure.supxlabel(f"Bars are 95% stratified bootstrap intervals{caution}.")
    return figure


def _profile(study: Study) -> Figure | None:
    """Draw the share of runs above each normalised return. Each game weighs the same."""
    complete = study.aggregate["normalized_mean"].notna()
    if not complete.any():
        return None
    scores = {
        study.places[name]: study.scores(name, "normalized_return")
        for row, name in enumerate(study.strategies)
        if complete[row]
    }
    values = np.concatenate([runs for games in scores.values() for runs in games])
    thresholds = np.unique([*values, values.min() - 0.02, values.max() + 0.02])
    figure, [axes] = _grid(count=1, columns=1, row_height=2.2, extra_height=0.3)
    for place, games in scores.items():
        share_above = np.mean([(runs > thresholds[:, None]).mean(1) for runs in games], axis=0)
        axes.step(thresholds, share_above, where="post", **_line_style(place))
    axes.set(xlabel="Normalised held-out return", ylabel="Share of runs above it", ylim=(0, 1.02))
    _add_legend(figure, study)
    return figure


def _curves(study: Study, rows: pd.DataFrame, column: str, title: str) -> Figure | None:
    """Draw a panel for each game, with each strategy's mean and its interval."""
    rows_by_run = dict(iter(rows.dropna(subset=column).groupby("run")))
    if not rows_by_run:
        return None
    marked = min(map(len, rows_by_run.values())) < 3  # so few points hardly make a line
    games = len(study.compared)
    columns = 3 if games == 5 else min(4, games)  # rows of 3 and 2 look better than 4 and 1
    figure, panels = _grid(games, columns, row_height=1.25 if games > 3 else 1.9, extra_height=0.5)
    for axes, (game, arms) in zip(panels, study.compared.items(), strict=True):
        for strategy in study.strategies:
            curves = [
                Curve.of(rows_by_run[study.name_of(run)], column, run.bounds)
                for run in arms.get(strategy, ())
                if study.name_of(run) in rows_by_run
            ]
            if curves:
                _draw(axes, mean_curve(curves), study.places[strategy], marked)
        heading = textwrap.wrap(game, _LINE_CHARACTERS // columns, max_lines=3, placeholder=" ...")
        first_run = next(iter(arms.values()))[0]
        if first_run.levels.return_bounds is not None:
            heading.append("(normalised)")
        axes.set_title("\n".join(heading))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    figure.supxlabel("Environment steps. Bands are 95% intervals over seeds.")
    figure.supylabel(title)
    _add_legend(figure, study, marked)
    return figure


def _draw(axes: Axes, curve: Curve, place: int, marked: bool) -> None:
    style = _line_style(place, marked)
    is_one_point = len(curve.steps) == 1
    # Single points are moved apart, or the strategies would hide each other.
    shift = 0.03 * place if is_one_point else 0.0
    steps = curve.steps * (1 - shift)
    axes.plot(steps, curve.values, **style)
    if curve.intervals is None:
        return
    low, high = curve.intervals.T
    if is_one_point:
        axes.vlines(steps, low, high, color=style["color"], alpha=0.3, linewidth=3)
    else:
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
