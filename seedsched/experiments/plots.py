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
from seedsched.experiments.ranking import SPEEDUPS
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

_WIDTH = 5.5  # inches: the text of most machine-learning conferences
_LINE = 72  # characters that fit across a figure
# They tell the colours apart in grey.
_DASHES, _MARKERS = ("--", "-", "-.", ":"), "osD^v"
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
_NO_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def write_figures(study: Study, folder: Path) -> list[Path]:
    """Write each figure for which the study has data, and return the files."""
    written = []
    with matplotlib.rc_context(_STYLE):
        for name, figure in _figures(study):
            folder.mkdir(parents=True, exist_ok=True)
            for kind in _NO_DATE:
                written.append(folder / f"{name}.{kind}")
                files.write_atomically(written[-1], _saved(figure, kind))
    return written


def aggregate_svg(study: Study) -> bytes | None:
    with matplotlib.rc_context(_STYLE):
        figure = _aggregate(study)
        return figure and _saved(figure, "svg")


def _saved(figure: Figure, kind: str) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format=kind, metadata=_NO_DATE[kind])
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


def _look(place: int, marked: bool = False) -> dict[str, str]:
    return {
        "color": colour(place),
        "linestyle": _DASHES[place % len(_DASHES)],
        "marker": _MARKERS[place % len(_MARKERS)] * marked,
    }


def _grid(count: int, columns: int, row_height: float, extra: float) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(_WIDTH, rows * row_height + extra))
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _add_legend(figure: Figure, study: Study, marked: bool = False) -> None:
    names = study.strategies
    lines = [Line2D([], [], **_look(study.places[name], marked)) for name in names]
    columns = max(1, _LINE // (max(map(len, names)) + 7))
    figure.legend(lines, names, loc="outside upper center", ncols=columns)


def _aggregate(study: Study) -> Figure | None:
    table = study.aggregate
    if not (known := [key for key in AGGREGATES if table[key].notna().any()]):
        return None
    columns = min(3, len(known))
    figure, panels = _grid(len(known), columns, 0.5 + 0.2 * len(table), 0.2)
    places = range(len(table))
    colours = [colour(study.places[name]) for name in table["strategy"]]
    neutral = {"gain": 0, "probability_of_improvement": 0.5, "share_of_uniform": 1}
    neutral |= dict.fromkeys(SPEEDUPS, 1)
    for number, (key, axes) in enumerate(zip(known, panels, strict=True)):
        low, high = table[f"{key}_low"], table[f"{key}_high"]
        axes.hlines(places, low, high, colors=colours, linewidth=7, alpha=0.6)
        axes.plot(table[key], places, "k|", markersize=7)
        if key in neutral:
            axes.axvline(neutral[key], color=colour(0), linestyle="--", linewidth=0.6)
        axes.set(title=AGGREGATES[key][0], ylim=(len(table) - 0.5, -0.5))
        axes.set_yticks(places, table["strategy"] if number % columns == 0 else [""] * len(table))
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
        if key == "share_of_uniform":
            axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    few = ", too narrow on so few runs" if table["too_few_runs"].any() else ""
    figure.supxlabel(f"Bars are 95% stratified bootstrap intervals{few}.")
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
    values = np.concatenate([runs for each in scores.values() for runs in each])
    bars = np.unique([*values, values.min() - 0.02, values.max() + 0.02])
    figure, [axes] = _grid(1, 1, 2.2, 0.3)
    for place, games in scores.items():
        above = np.mean([(runs > bars[:, None]).mean(1) for runs in games], axis=0)
        axes.step(bars, above, where="post", **_look(place))
    axes.set(xlabel="Normalised held-out return", ylabel="Share of runs above it", ylim=(0, 1.02))
    _add_legend(figure, study)
    return figure


def _curves(study: Study, rows: pd.DataFrame, column: str, title: str) -> Figure | None:
    """Draw a panel for each game, with each strategy's mean and its interval."""
    tables = dict(iter(rows.dropna(subset=column).groupby("run")))
    if not tables:
        return None
    count, marked = len(study.compared), min(map(len, tables.values())) < 3
    columns = min(4, count if count != 5 else 3)
    figure, panels = _grid(count, columns, 1.25 if count > 3 else 1.9, 0.5)
    for axes, (game, arms) in zip(panels, study.compared.items(), strict=True):
        for strategy in study.strategies:
            runs = [run for run in arms.get(strategy, ()) if study.name_of(run) in tables]
            if curves := [Curve.of(tables[study.name_of(run)], column, run.bounds) for run in runs]:
                _draw(axes, mean_curve(curves), study.places[strategy], marked)
        normalized = next(iter(arms.values()))[0].levels.return_bounds is not None
        lines = textwrap.wrap(game, _LINE // columns, max_lines=3, placeholder=" ...")
        axes.set_title("\n".join([*lines, *["(normalised)"] * normalized]))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    figure.supxlabel("Environment steps. Bands are 95% intervals over seeds.")
    figure.supylabel(title)
    _add_legend(figure, study, marked)
    return figure


def _draw(axes: Axes, curve: Curve, place: int, marked: bool) -> None:
    look, alone = _look(place, marked), len(curve.steps) == 1
    steps = curve.steps * (1 - 0.03 * place * alone)  # or the strategies would hide each other
    axes.plot(steps, curve.values, **look)
    if curve.intervals is not None and alone:
        axes.vlines(steps, *curve.intervals.T, color=look["color"], alpha=0.3, linewidth=3)
    elif curve.intervals is not None:
        axes.fill_between(steps, *curve.intervals.T, color=look["color"], alpha=0.15, linewidth=0)
