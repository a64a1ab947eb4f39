"""The notes under a study's table: what the table leaves out, and how far to trust its figures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seedsched.core.phrases import first_few
from seedsched.evaluation.statistics import BASELINE, ENOUGH_RUNS
from seedsched.experiments import aggregates
from seedsched.experiments.grouping import HOW_TO_EVALUATE
from seedsched.experiments.logged_run import LoggedRun
from seedsched.experiments.speedup import FEWEST_POINTS

if TYPE_CHECKING:
    import pandas as pd

    from seedsched.experiments.study import Study

_MOST_NAMED = 3  # runs or games in one note
_LONGEST_IN_NOTE = 120  # characters of a strategy


def of(study: Study) -> list[str]:
    return [*_left_out(study), *_missing_figures(study), *_cautions(study), *_too_few_runs(study)]


def _counted(study: Study) -> list[LoggedRun]:
    return [run for arms in study.compared.values() for runs in arms.values() for run in runs]


def left_out_runs(study: Study, counted: set[Path]) -> Iterator[str]:
    """Yield a note for each reason why runs are left out. `counted` has the paths of the rest."""
    names_by_reason = defaultdict(list)
    for experiment in study.experiments.values():
        for run in (*experiment.runs, *experiment.copies):
            if run in experiment.copies:
                reason = "they are copies of other folders"
            elif run.why_idle:
                reason = run.why_idle
            elif run.last is None and not experiment.by_training:
                reason = "they have no evaluation"
            elif run.path not in counted:
                reason = "they are unfinished, or of another length"
            else:
                continue
            names_by_reason[reason].append(study.name_of(run))
    for reason, names in names_by_reason.items():
        yield f"{len(names):,} run(s) are left out ({_some(names)}), because {reason}"


def _left_out(study: Study) -> Iterator[str]:
    yield from left_out_runs(study, {run.path for run in _counted(study)})
    games = [game for game in study.compared if game not in study.aggregated]
    if games:
        yield f"The aggregates leave out {_some(games)}, where only one strategy ran"
    if not study.evaluation:
        names = sorted(study.evaluation_names())
        if names:
            yield (
                f"Evaluations with a name are left out: {_some(names)}. To compare them, pass "
                "--evaluation NAME, or evaluation=NAME"
            )


def _cautions(study: Study) -> Iterator[str]:
    for game, arms in study.compared.items():
        evaluations = [run.last for runs in arms.values() for run in runs if run.last]
        worst = max(evaluations, key=lambda last: last.look_alikes, default=None)
        if worst and worst.look_alikes:
            yield (
                f"On {game}, {worst.look_alikes:,} of the {worst.levels:,} held-out levels start "
                "exactly as a training level does, so they may test no generalisation"
            )
    runs = _counted(study)
    early = [
        study.name_of(run) for run in runs if run.last and run.trained_steps > run.last.env_steps
    ]
    if early:
        yield f"{len(early):,} run(s) count with a checkpoint before their last: {_some(early)}"
    resumed = [study.name_of(run) for run in runs if run.continues_another]
    if resumed:
        yield f"The settings before a resume into a new folder are not known: {_some(resumed)}"
    numbered_labels = {run.strategy: run.spelled_out for run in runs if " #" in run.strategy}
    for label, spelled_out in sorted(numbered_labels.items()):
        if len(spelled_out) < _LONGEST_IN_NOTE:
            yield f"{label} is {spelled_out}"
        else:
            yield f"{label} is spelled out in the methods"


def _missing_figures(study: Study) -> Iterator[str]:
    for name in study.strategies:
        lacking = [game for game in study.aggregated if name not in study.compared[game]]
        if lacking:
            yield f"{name} has no aggregates, because it has no run on {_some(lacking)}"
    if not any(run.last for run in study.all_runs):
        yield f"No evaluation was logged. {HOW_TO_EVALUATE}"
        return

    rows = study.games()
    rows = rows[rows["game"].isin(study.aggregated)]
    uniform = rows[rows["strategy"] == BASELINE]
    curricula = rows[rows["strategy"] != BASELINE]

    games = _games_without("normalized_return", rows)
    if games:
        yield f"There is no normalised return without a `return_range` on the pools of {games}"
    games = _games_without("gap", rows)
    if games:
        yield f"There is no gap, because not every run stored one, on {games}"
    if uniform.empty:
        return
    games = _games_of(uniform[uniform["mean"] <= 0])
    if games:
        yield f"There is no share of uniform's return, which is not above 0 on {games}"
    games = _games_without("speedup", curricula)
    if games:
        yield (
            f"There is no speed-up, which needs {FEWEST_POINTS} evaluations a run and returns that "
            f"clearly rise, on {games}"
        )
    games = _games_without("train_speedup", curricula)
    if games:
        yield f"There is no training speed-up, which needs returns that clearly rise, on {games}"


def _games_without(column: str, rows: pd.DataFrame) -> str:
    return _games_of(rows[rows[column].isna()])


def _games_of(rows: pd.DataFrame) -> str:
    """Name the first few games of these rows of `Study.games()`. Empty if there are no rows."""
    return "" if rows.empty else _some(list(rows["game"].unique()))


def _too_few_runs(study: Study) -> Iterator[str]:
    counts = {
        f"{strategy} on {game} ({len(runs)})": len(runs)
        for game in study.aggregated
        for strategy, runs in study.compared[game].items()
    }
    fewest, most = min(counts.values()), max(counts.values())
    short_arms = [arm for arm, count in counts.items() if count < most]
    if short_arms:
        yield f"These have fewer than {most} runs: {_some(short_arms)}"
    if fewest < 2:
        yield "Too few runs: an interval needs two runs on every game"
    elif fewest < ENOUGH_RUNS:
        coverage = aggregates.coverage(fewest, len(study.aggregated))
        yield (
            f"Too few runs for the bootstrap intervals to hold: with {fewest} on a game they "
            f"are too narrow, and cover the truth about {coverage:.0%} of the time at best. Use "
            f"{ENOUGH_RUNS} seeds or more"
        )


def _some(names: Sequence[str]) -> str:
    return first_few(names, len(names), _MOST_NAMED)
