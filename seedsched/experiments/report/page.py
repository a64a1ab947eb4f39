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

_EXAMPLES = 4  # levels of each group
_DETAILED = 12  # runs whose episodes are read

_MOST_LEVELS, _STILL_LEARNING = 0.8, 0.03  # of the levels
_FEW_EPISODES = 3  # for each level
_NARROW, _EVEN = 0.05, 0.97  # effective levels, as a share of all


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


class _Game(NamedTuple):
    experiments: dict[str, Experiment]
    strategies: figures.Strategies  # each entry's runs are seeds of one experiment


def _games(study: Study, runs: Mapping[Path, RunCurves]) -> dict[str, _Game]:
    games: dict[str, _Game] = {}
    for name, experiment in study.experiments.items():
        game = games.setdefault(study.game_of(experiment.runs[0]), _Game({}, {}))
        game.experiments[name] = experiment
    for experiments, strategies in games.values():
        for number, (name, experiment) in enumerate(experiments.items()):
            for run in sorted(experiment.runs, key=lambda run: run.strategy != BASELINE):
                label = f"{run.strategy} on {name}" if len(experiments) > 1 else run.strategy
                arm = figures.Arm(colour(study.places[run.strategy]), number, [])
                strategies.setdefault(label, arm).runs.append(runs[run.path])
    return games


def _detailed(study: Study) -> set[Path]:
    """Choose the runs to show one by one: first seeds first, and of those the curricula."""
    seen: Counter[tuple[str, str]] = Counter()
    order = {}
    for run in study.all_runs:
        arm = study.game_of(run), run.strategy
        order[run.path] = seen[arm], run.strategy == BASELINE
        seen[arm] += 1
    return set(sorted(order, key=order.__getitem__)[:_DETAILED])


def _across_runs(
    study: Study, runs: Mapping[Path, RunCurves], pictures: Pictures
) -> dict[str, object]:
    """Return the table, its picture and the hardest levels. Raises if the runs make no table."""
    hard = {}
    for game, splits in hard_levels(study).items():
        run = runs[next(iter(study.compared[game].values()))[0].path]
        hard[game] = [
            (split, pictures.numbers(run, [each.level for each in split.hardest]))
            for split in splits
        ]
    svg = aggregate_svg(study)
    picture = svg and f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    table, methods = TextTable.of(study), study.methods()
    return {"table": table, "aggregate_picture": picture, "hard": hard, "methods": methods}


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
    pictures, shown = Pictures(), []
    for logged in study.all_runs:
        which = logged.path, study.name_of(logged), logged.strategy
        if logged.path not in detailed:
            runs[logged.path] = data.load_curves(*which)
            continue
        runs[logged.path] = run = data.load(*which)
        numbers = pictures.numbers(run, [*run.table["level"]])
        rows = [*map(_Row, run.table.itertuples(), numbers)]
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
    if name not in (*NOT_ADAPTIVE, "stages") and not run.steering:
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
