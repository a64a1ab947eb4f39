"""Writes the report's page, with its advice."""

from __future__ import annotations

import base64
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from seedsched import files
from seedsched.core.phrases import format_number, percent
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.statistics import BASELINE
from seedsched.experiments.grouping import Experiment
from seedsched.experiments.labels import NOT_ADAPTIVE, colour
from seedsched.experiments.plots import aggregate_svg
from seedsched.experiments.report import data, figures
from seedsched.experiments.report.data import GROUPS, MASTERED, NEVER_SOLVED, RunCurves, RunData
from seedsched.experiments.report.hard_levels import hard_levels
from seedsched.experiments.report.pictures import Pictures
from seedsched.experiments.study import Study, load_study
from seedsched.experiments.summary import interval_text
from seedsched.experiments.tables import TextTable

_EXAMPLES_PER_GROUP = 4
_MOST_DETAILED_RUNS = 12  # only these runs have their episodes read

# The thresholds of the advice.
_LARGE_GROUP = 0.8  # the share of the levels that are mastered, or never solved
_STILL_LEARNING = 0.03  # the share of the levels that were mastered in the run's last quarter
_FEW_EPISODES_PER_LEVEL = 3
_NARROW_DRAWS = 0.05  # the effective number of levels, as a share of all levels
_EVEN_DRAWS = 0.97  # likewise
_RECENT_POINTS = 10  # of the progress curve, over which the effective number of levels is averaged


class _Row(NamedTuple):
    cells: Any  # a row of `RunData.table`, as the named tuple that pandas makes
    picture: int | None  # an index into `Pictures.urls`


def _examples(run: RunData, rows: list[_Row]) -> dict[str, list[_Row]]:
    """Return, by heading, the levels that the page shows in large pictures."""
    if not run.judged:
        lowest_first = sorted(rows, key=lambda row: row.cells.mean_return)
        return {"lowest returns": lowest_first[:_EXAMPLES_PER_GROUP]}
    return {
        name: [row for row in rows if row.cells.group == group][:_EXAMPLES_PER_GROUP]
        for group, name in enumerate(GROUPS)
    }


def _number(value: float | None, form: str = ".3g") -> str:
    return "–" if value is None or math.isnan(value) else format_number(value, form)


def _chart(figure: go.Figure) -> object:
    return json.loads(figure.to_json())


class _Game(NamedTuple):
    experiments: dict[str, Experiment]
    strategies: figures.Strategies  # each entry's runs are seeds of one experiment


def _games(study: Study, runs: Mapping[Path, RunCurves]) -> dict[str, _Game]:
    games: dict[str, _Game] = {}
    for name, experiment in study.experiments.items():
        game = games.setdefault(study.game_of(experiment.runs[0]), _Game({}, {}))
        game.experiments[name] = experiment
    for experiments, strategies in games.values():
        for experiment_index, (name, experiment) in enumerate(experiments.items()):
            for run in sorted(experiment.runs, key=lambda run: run.strategy != BASELINE):
                label = f"{run.strategy} on {name}" if len(experiments) > 1 else run.strategy
                arm = figures.Arm(colour(study.places[run.strategy]), experiment_index, [])
                strategies.setdefault(label, arm).runs.append(runs[run.path])
    return games


def _detailed(study: Study) -> set[Path]:
    """Choose the runs to show one by one.

    Every arm's first run comes before any arm's second run, and curricula come before uniform.
    """
    runs_so_far: Counter[tuple[str, str]] = Counter()
    sort_keys = {}
    for run in study.all_runs:
        arm = (study.game_of(run), run.strategy)
        sort_keys[run.path] = (runs_so_far[arm], run.strategy == BASELINE)
        runs_so_far[arm] += 1
    return set(sorted(sort_keys, key=lambda path: sort_keys[path])[:_MOST_DETAILED_RUNS])


def _across_runs(
    study: Study, runs: Mapping[Path, RunCurves], pictures: Pictures
) -> dict[str, object]:
    """Return the template's variables for the table, its picture, the hard levels and the methods.

    Raises:
        InvalidArgumentError: The runs cannot share a table.
    """
    hard = {}
    for game, splits in hard_levels(study).items():
        first_run = next(iter(study.compared[game].values()))[0]
        run = runs[first_run.path]
        hard[game] = [
            (split, pictures.indices(run, [entry.level for entry in split.hardest]))
            for split in splits
        ]
    svg = aggregate_svg(study)
    picture = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" if svg else None
    return {
        "table": TextTable.of(study),
        "aggregate_picture": picture,
        "hard": hard,
        "methods": study.methods(),
    }


def write_report(
    folders: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    ignore: Sequence[str] = (),
    evaluation: str | None = None,
) -> None:
    """Write one HTML file about these run folders, as `seedsched report` does."""
    study = load_study(folders, ignore=ignore, evaluation=evaluation)
    detailed = _detailed(study)
    runs: dict[Path, RunCurves] = {}
    pictures = Pictures()
    shown = []
    for logged in study.all_runs:
        name = study.name_of(logged)
        if logged.path not in detailed:
            runs[logged.path] = data.load_curves(logged.path, name, logged.strategy)
            continue
        run = data.load(logged.path, name, logged.strategy)
        runs[logged.path] = run
        picture_indices = pictures.indices(run, list(run.table["level"]))
        rows = [
            _Row(cells, picture)
            for cells, picture in zip(run.table.itertuples(), picture_indices, strict=True)
        ]
        shown.append((run, rows, _examples(run, rows)))
    try:
        across = _across_runs(study, runs, pictures)
    except InvalidArgumentError as error:
        across = {"no_table": str(error), "hard": {}}

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seedsched.experiments.report", "."), autoescape=True
    )
    environment.filters |= {"number": _number, "interval": interval_text, "chart": _chart}
    page = environment.get_template("page.html").render(
        study=study,
        games=_games(study, runs),
        **across,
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
    """Return the run's warnings, and then the advice that its history suggests, as sentences."""
    return [f"{text[0].upper()}{text[1:]}." for text in (*run.warnings, *_advice_from_history(run))]


def _advice_from_history(run: RunData) -> Iterator[str]:
    level_count = len(run.levels)
    strategy = run.config["curriculum"]["strategy"]["name"]
    if run.held_out.empty:
        yield (
            "nothing measures held-out return. Set train.evaluation, or in your own script call "
            "log.evaluation()"
        )
    if run.episodes < _FEW_EPISODES_PER_LEVEL * level_count:
        yield (
            f"only {run.episodes:,} episodes have ended on {level_count:,} levels, which is too "
            "few to tell the levels apart. Train for longer, or use fewer levels"
        )
        return
    if run.judged:
        yield from _advice_from_groups(run)
    effective = run.progress["effective_levels"].tail(_RECENT_POINTS).mean()
    if strategy not in (*NOT_ADAPTIVE, "stages") and not run.steering:
        if effective < _NARROW_DRAWS * level_count:
            yield (
                f"the draws lately amount to only {effective:.3g} of {level_count:,} levels, so "
                "the agent may overfit. Set the strategy's max_probability, or raise plr's "
                "temperature"
            )
        elif effective > _EVEN_DRAWS * level_count and not run.warnings:  # which give the cause
            yield (
                "the draws are nearly even, so expect uniform's result. A curriculum gains most "
                "where levels differ: try mixing easy and hard pools"
            )


def _advice_from_groups(run: RunData) -> Iterator[str]:
    shares = run.pools[[NEVER_SOLVED, MASTERED]].sum() / run.pools["levels"].sum()
    if shares[NEVER_SOLVED] > _LARGE_GROUP:
        yield (
            f"{percent(shares[NEVER_SOLVED])} of the levels were never solved. Train for longer, "
            "or add easier levels. If the return matters more than finishing a level, set the "
            "pool's success_return"
        )
    mastered = run.groups[MASTERED].groupby("bin").sum()
    newly_mastered = mastered.iloc[-1] - mastered.iloc[len(mastered) * 3 // 4]
    if newly_mastered > _STILL_LEARNING * run.pools["levels"].sum():
        yield (
            f"the agent is still learning: it mastered {newly_mastered:,} more levels in the last "
            "quarter of the run. Train for longer before you judge the curriculum"
        )
    if shares[MASTERED] > _LARGE_GROUP:
        yield (
            f"{percent(shares[MASTERED])} of the levels are mastered, and have little left to "
            "teach. Add more levels, or harder ones"
        )
