"""The notes under a study's table: what it leaves out, and how far to trust it."""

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
    from seedsched.experiments.study import Study

_NAMED = 3  # runs or games in a note
_LONGEST_IN_NOTE = 120  # characters of a strategy


def of(study: Study) -> list[str]:
    return [*_left_out(study), *_unknown(study), *_cautions(study), *_too_few_runs(study)]


def _counted(study: Study) -> list[LoggedRun]:
    return [run for arms in study.compared.values() for runs in arms.values() for run in runs]


def left_out_runs(study: Study, counted: set[Path]) -> Iterator[str]:
    reasons = defaultdict(list)
    for experiment in study.experiments.values():
        for run in (*experiment.runs, *experiment.copies):
            if run in experiment.copies:
                reasons["they are copies of other folders"].append(study.name_of(run))
            elif run.why_idle:
                reasons[run.why_idle].append(study.name_of(run))
            elif run.last is None and not experiment.by_training:
                reasons["they have no evaluation"].append(study.name_of(run))
            elif run.path not in counted:
                reasons["they are unfinished, or of another length"].append(study.name_of(run))
    for reason, names in reasons.items():
        yield f"{len(names):,} run(s) are left out ({_some(names)}), because {reason}"


def _left_out(study: Study) -> Iterator[str]:
    yield from left_out_runs(study, {run.path for run in _counted(study)})
    if alone := [game for game in study.compared if game not in study.aggregated]:
        yield f"The aggregates leave out {_some(alone)}, where only one strategy ran"
    if not study.evaluation and (names := sorted(study.evaluation_names())):
        yield (
            f"Evaluations with a name are left out: {_some(names)}. To compare those, pass "
            "--evaluation NAME, or evaluation=NAME"
        )


def _cautions(study: Study) -> Iterator[str]:
    for game, arms in study.compared.items():
        lasts = [run.last for runs in arms.values() for run in runs if run.last]
        most = max(lasts, key=lambda last: last.look_alikes, default=None)
        if most and most.look_alikes:
            yield (
                f"On {game}, {most.look_alikes:,} of the {most.levels:,} held-out levels start "
                "exactly as a training level does, so they may test no generalisation"
            )
    runs = _counted(study)
    if early := [study.name_of(x) for x in runs if x.last and x.trained_steps > x.last.env_steps]:
        yield f"{len(early):,} run(s) count with a checkpoint before their last: {_some(early)}"
    if moved := [study.name_of(run) for run in runs if run.continues_another]:
        yield f"The settings before a resume into a new folder are not known: {_some(moved)}"
    numbered = {x.strategy: x.spelled_out for x in runs if " #" in x.strategy}
    for label in sorted(numbered):
        is_short = len(numbered[label]) < _LONGEST_IN_NOTE
        yield f"{label} is {numbered[label] if is_short else 'spelled out in the methods'}"


def _unknown(study: Study) -> Iterator[str]:
    for name in study.strategies:
        if lacking := [game for game in study.aggregated if name not in study.compared[game]]:
            yield f"{name} has no aggregates, because it has no run on {_some(lacking)}"
    if not any(run.last for run in study.all_runs):
        yield f"No evaluation was logged. {HOW_TO_EVALUATE}"
        return
    games = study.games()
    games = games[games["game"].isin(study.aggregated)]
    unscaled, uniform = games["normalized_return"].isna(), games["strategy"] == BASELINE
    causes = {
        "There is no normalised return without a `return_range` on the pools of": unscaled,
        "There is no gap, because not every run stored one, on": games["gap"].isna(),
        "There is no share of uniform's return, which is not above 0 on": (
            uniform & (games["mean"] <= 0)
        ),
    }
    if uniform.any():
        needs = f"{FEWEST_POINTS} evaluations a run and returns that clearly rise"
        causes[f"There is no speed-up, which needs {needs}, on"] = (
            ~uniform & games["speedup"].isna()
        )
        causes["There is no training speed-up, which needs returns that clearly rise, on"] = (
            ~uniform & games["train_speedup"].isna()
        )
    for text, rows in causes.items():
        if rows.any():
            yield f"{text} {_some([*games['game'][rows].unique()])}"


def _too_few_runs(study: Study) -> Iterator[str]:
    counts = {
        f"{strategy} on {game} ({len(runs)})": len(runs)
        for game in study.aggregated
        for strategy, runs in study.compared[game].items()
    }
    fewest, most = min(counts.values()), max(counts.values())
    if short := [arm for arm, count in counts.items() if count < most]:
        yield f"These have fewer than {most} runs: {_some(short)}"
    if fewest < 2:
        yield "Too few runs: an interval needs two runs on every game"
    elif fewest < ENOUGH_RUNS:
        holds = aggregates.coverage(fewest, len(study.aggregated))
        yield (
            f"Too few runs for the bootstrap intervals to hold: with {fewest} on a game they "
            f"are too narrow, and cover the truth about {holds:.0%} of the time at best. Use "
            f"{ENOUGH_RUNS} seeds or more"
        )


def _some(names: Sequence[str]) -> str:
    return first_few(names, len(names), _NAMED)
