"""Finds and compares run folders, and writes the report's page with its advice."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from seedsched import files
from seedsched.core.diagnostics import format_number, percent
from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.experiments.grouping import HOW_TO_EVALUATE, experiments
from seedsched.experiments.report import data, figures
from seedsched.experiments.report.data import GROUPS, MASTERED, NEVER_SOLVED, RunData
from seedsched.experiments.report.pictures import Pictures
from seedsched.experiments.summary import Comparison, interval_text

_EXAMPLES = 4  # levels of each group

_MOST_LEVELS, _STILL_LEARNING = 0.8, 0.03  # of the levels
_FEW_EPISODES = 3  # for each level
_NARROW, _EVEN = 0.05, 0.97  # effective levels, as a share of all
_NOT_ADAPTIVE = ("uniform", "round_robin", "fixed_weights", "stages")


def _runs_in(folder: Path) -> list[Path]:
    """Return the run folders at any depth, but none inside another run's or a hidden folder."""
    if (folder / "run.json").exists():
        return [folder]
    inside = (path for path in sorted(folder.glob("[!.]*")) if path.is_dir())
    return [run for path in inside for run in _runs_in(path)]


def run_folders(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Return the run folders. One that is no run stands for all the runs in it."""
    found = dict.fromkeys(
        run.resolve() for path in map(Path, paths) for run in _runs_in(path) or [path]
    )
    if not found:
        raise InvalidArgumentError("give at least one run folder")
    return list(found)


def compare_folders(paths: Sequence[str | os.PathLike[str]]) -> dict[str, Comparison]:
    """Return the figures of `summary.json` for any run folders, by strategy.

    They come from each run's last evaluation. Runs that differ in levels, length or settings are
    compared only among themselves, and each key then names its experiment too.
    """
    found = experiments(run_folders(paths))
    summaries = {name: each.summary() for name, each in found.items() if each.evaluated}
    runs = (run for each in found.values() for run in each.runs)
    if unevaluated := [str(run.path) for run in runs if run.figures is None]:
        message = f"no evaluation was logged in {', '.join(unevaluated)}. {HOW_TO_EVALUATE}"
        if not summaries:
            raise InvalidArgumentError(message)
        warnings.warn(message, SeedschedWarning, stacklevel=2)
    return {
        f"{strategy} on {name}" if len(summaries) > 1 else strategy: comparison
        for name, summary in summaries.items()
        for strategy, comparison in summary.items()
    }


class _Row(NamedTuple):
    cells: Any  # of a run's table
    picture: int | None


def _examples(run: RunData, rows: list[_Row]) -> dict[str, list[_Row]]:
    if not run.judged:
        return {"lowest returns": sorted(rows, key=lambda row: row.cells.mean_return)[:_EXAMPLES]}
    return {
        name: [row for row in rows if row.cells.group == place][:_EXAMPLES]
        for place, name in enumerate(GROUPS)
    }


def _number(value: float | None, form: str = ".3g") -> str:
    return "–" if value is None or math.isnan(value) else format_number(value, form)


def _chart(figure: go.Figure) -> object:
    return json.loads(figure.to_json())


def write_report(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str]) -> None:
    """Write one HTML file about these run folders, as `seedsched report` does."""
    paths = run_folders(folders)
    base = os.path.commonpath([path.parent for path in paths])
    found, runs = experiments(paths), []
    strategies: dict[str, list[RunData]] = {}  # each entry's runs are seeds of one experiment
    for name, experiment in found.items():
        for each in (*experiment.runs, *experiment.repeats):
            runs.append(data.load(each.path, os.path.relpath(each.path, base), each.strategy))
            if each.path in (counted.path for counted in experiment.runs):
                label = f"{each.strategy} on {name}" if len(found) > 1 else each.strategy
                strategies.setdefault(label, []).append(runs[-1])
    pictures, shown = Pictures(), []
    for run in runs:
        rows = [*map(_Row, run.table.itertuples(), pictures.numbers(run))]
        shown.append((run, rows, _examples(run, rows)))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seedsched.experiments.report", "."), autoescape=True
    )
    environment.filters |= {"number": _number, "interval": interval_text, "chart": _chart}
    page = environment.get_template("page.html").render(
        experiments=found,
        strategies=strategies,
        runs=shown,
        advice=advice,
        figures=figures,
        mastery=data,
        pictures=pictures.urls,
        plotly=get_plotlyjs(),
    )
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(Path(output), page.encode(errors="replace"))


def advice(run: RunData) -> list[str]:
    return [f"{text[0].upper()}{text[1:]}." for text in (*run.warnings, *_advice_from_history(run))]


def _advice_from_history(run: RunData) -> Iterator[str]:
    size, name = len(run.levels), run.config["curriculum"]["strategy"]["name"]
    if run.held_out.empty:
        yield (
            "nothing measures held-out return. Set train.evaluation, or in your own script call "
            "log.evaluation()"
        )
    if run.episodes < _FEW_EPISODES * size:
        yield (
            f"only {run.episodes:,} episodes have ended on {size:,} levels, which is too few to "
            "tell the levels apart. Train for longer, or use fewer levels"
        )
        return
    if run.judged:
        yield from _advice_from_groups(run)
    effective = run.progress["effective_levels"].tail(10).mean()
    if name not in _NOT_ADAPTIVE and not run.steering:
        if effective < _NARROW * size:
            yield (
                f"the draws lately amount to only {effective:.3g} of {size:,} levels, so the agent "
                "may overfit. Set the strategy's max_probability, or raise plr's temperature"
            )
        elif effective > _EVEN * size and not any("like uniform" in w for w in run.warnings):
            yield (
                "the draws are nearly even, so expect uniform's result. A curriculum gains most "
                "where levels differ: try mixing easy and hard pools"
            )


def _advice_from_groups(run: RunData) -> Iterator[str]:
    shares = run.pools[[NEVER_SOLVED, MASTERED]].sum() / run.pools["levels"].sum()
    if shares[NEVER_SOLVED] > _MOST_LEVELS:
        yield (
            f"{percent(shares[NEVER_SOLVED])} of the levels were never solved. Train for longer, "
            "or add easier levels. If the return matters more than finishing a level, set the "
            "pool's success_return"
        )
    mastered = run.groups[MASTERED].groupby("bin").sum()
    lately = mastered.iloc[-1] - mastered.iloc[len(mastered) * 3 // 4]
    if lately > _STILL_LEARNING * run.pools["levels"].sum():
        yield (
            f"the agent is still learning: it mastered {lately:,} more levels in the last quarter "
            "of the run. Train for longer before you judge the curriculum"
        )
    if shares[MASTERED] > _MOST_LEVELS:
        yield (
            f"{percent(shares[MASTERED])} of the levels are mastered, and have little left to "
            "teach. Add more levels, or harder ones"
        )
