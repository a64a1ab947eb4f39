"""Sorts runs into experiments: sets of runs that differ only in strategy and seed."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seedsched.errors import InvalidArgumentError, suggest
from seedsched.evaluation.statistics import BASELINE
from seedsched.experiments import summary
from seedsched.experiments.labels import levels_label, short_labels, split_by_release
from seedsched.experiments.logged_run import IGNORED, LoggedRun
from seedsched.experiments.ranking import rank
from seedsched.experiments.summary import Comparison, Verdict

HOW_TO_EVALUATE = (
    "Set train.evaluation; or in your own script call log.evaluation(seedsched.evaluate(...)); or "
    "in RLlib turn on evaluation, with the env_config of training"
)
_SUGGESTED_SEEDS = 5


@dataclass
class Experiment:
    """Runs that differ only in strategy and seed. An arm is the runs of one strategy."""

    by_training: bool  # whether runs are judged by training return, as the study has no evaluation
    same_seeds: bool  # whether several runs of a strategy may have the same seed
    runs: list[LoggedRun] = field(default_factory=list)
    copies: list[LoggedRun] = field(default_factory=list)  # folders that repeat one of `runs`

    def add(self, run: LoggedRun) -> None:
        if any(other.identity == run.identity for other in self.runs):
            self.copies.append(run)
        else:
            self.runs.append(run)

    def takes(self, run: LoggedRun) -> bool:
        """Return whether the run belongs to this experiment."""
        first = self.runs[0]
        if differing_settings([first, run]):
            return False
        if run.last is None and not self.by_training:
            # This run counts in no verdict, so its length does not matter.
            return first.conditions | {"evaluated on": None} == run.conditions
        return first.conditions == run.conditions and first.as_long_as(run)

    @functools.cached_property
    def arms(self) -> dict[str, list[LoggedRun]]:
        """The runs that count, by strategy."""
        arms: dict[str, list[LoggedRun]] = {}
        for run in sorted(self.runs, key=lambda run: (run.strategy != BASELINE, run.seed)):
            if (run.last or self.by_training) and not run.why_idle:
                arms.setdefault(run.strategy, []).append(run)
        return arms

    @property
    def evaluated(self) -> dict[str, list[LoggedRun]]:
        return {} if self.by_training else self.arms

    @functools.cached_property
    def collision(self) -> str | None:
        """An error message, if two different runs have the same strategy, seed and settings."""
        if self.same_seeds:
            return None
        for strategy, runs in self.arms.items():
            seen: dict[str, LoggedRun] = {}
            for run in runs:
                key = repr(run.seeds) if run.is_seeded else run.record.get("id", run.identity)
                if key in seen:
                    return (
                        f"{seen[key].path} and {run.path} are different runs of {strategy} with "
                        "the same seed and settings. If one replaces the other, move the old one "
                        'out of the study. To count both, pass --ignore seed, or ignore=["seed"]'
                    )
                seen[key] = run
        return None

    def check(self) -> None:
        if self.collision:
            raise InvalidArgumentError(self.collision)

    def summary(self) -> dict[str, Comparison]:
        self.check()
        return self._summary

    @functools.cached_property
    def _summary(self) -> dict[str, Comparison]:
        results = {name: [run.result for run in runs] for name, runs in self.evaluated.items()}
        return summary.compare(results, self.runs[0].bounds)

    def verdicts(self) -> list[Verdict]:
        if self.collision:
            return [Verdict("Unknown.", f"{self.collision}.")]
        if self.evaluated:
            return summary.verdicts(self.summary())
        why_idle = self.runs[0].why_idle
        if not self.arms and why_idle:
            return [Verdict("Unknown.", f"These runs do not count, because {why_idle}.")]
        reason = f"No held-out evaluation was logged. {HOW_TO_EVALUATE}."
        return [Verdict("Unknown.", reason, speed=" ".join(self._training_speeds()))]

    def _training_speeds(self) -> Iterable[str]:
        """Yield a sentence for each strategy that has a speed-up in training return."""
        results = {name: [run.result for run in runs] for name, runs in self.arms.items()}
        for name, standing in rank({"": results}).items():
            speedup = standing.overall.train_speedup
            if speedup.value > 0:  # false for NaN
                seeds = min(len(results[name]), len(results[BASELINE]))
                interval = summary.interval_of(speedup)
                goal = summary.SAME_TRAINING_RETURN
                yield summary.speed_text(name, goal, speedup.value, interval, seeds)

    def next_command(self) -> str:
        """Return the command that compares these strategies with uniform on more seeds."""
        curricula = [run.spelled_out for run in self.runs if run.spelled_out != BASELINE]
        if not curricula:
            curricula = ["frontier"]
        names = shlex.quote(",".join(dict.fromkeys([BASELINE, *curricula])))
        seeds_so_far = min(map(len, self.evaluated.values()), default=0)
        seeds = max(_SUGGESTED_SEEDS, 2 * seeds_so_far)
        return f"seedsched compare run.yaml --strategies {names} --seeds {seeds} --out runs/compare"


def experiments(
    paths: Sequence[Path], ignore: Sequence[str] = (), evaluation: str = ""
) -> dict[str, Experiment]:
    """Group the runs into experiments, each named by its levels and by what sets it apart."""
    runs = [LoggedRun(path, evaluation) for path in paths]
    _drop_settings(runs, ignore)
    _label_strategies(runs)
    by_training = not any(run.last for run in runs)
    groups: list[Experiment] = []
    # Evaluated runs come first, because an experiment's first run decides which others may join.
    for run in sorted(runs, key=lambda run: run.last is None):
        experiment = next((group for group in groups if group.takes(run)), None)
        if experiment is None:
            experiment = Experiment(by_training, same_seeds="seed" in ignore)
            groups.append(experiment)
        experiment.add(run)
    return dict(zip(_names(groups), groups, strict=True))


def differing_settings(runs: Sequence[LoggedRun]) -> list[str]:
    """Return the names of the settings that are not the same in all these runs."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    first = runs[0].settings
    return [
        name for name in names if any(run.settings.get(name) != first.get(name) for run in runs[1:])
    ]


def _drop_settings(runs: Sequence[LoggedRun], names: Sequence[str]) -> None:
    """Remove these settings from every run. The name "wandb" also removes "wandb.id"."""
    known = {key for run in runs for key in run.settings}
    for name in names:
        dropped = {key for key in known if key == name or key.startswith(f"{name}.")}
        if not dropped and name not in IGNORED:
            raise InvalidArgumentError(f"no run has a setting {name!r}; {suggest(name, known)}")
        for run in runs:
            run.settings = {key: value for key, value in run.settings.items() if key not in dropped}


def _label_strategies(runs: Sequence[LoggedRun]) -> None:
    """Set each run's `strategy` to a label that only runs of the same arm have."""
    labels = short_labels(run.curriculum["strategy"] for run in runs)
    for run in runs:
        run.strategy = labels[run.spelled_out]
        if run.steered:
            run.strategy += ", then steered"
    without_sweeps = {run.strategy for run in runs if not run.sweeps}
    for run in runs:
        if run.sweeps and run.strategy in without_sweeps:
            run.strategy += ", with sweeps"
    with_releases = split_by_release([(run.strategy, run.record) for run in runs])
    for run, label in zip(runs, with_releases, strict=True):
        run.strategy = label


def _names(groups: Sequence[Experiment]) -> list[str]:
    """Name each experiment. Where two names would be equal, a run's folder tells them apart."""
    first_runs = [experiment.runs[0] for experiment in groups]
    descriptions = [_description(experiment, first_runs) for experiment in groups]
    names = []
    for name, run in zip(descriptions, first_runs, strict=True):
        if descriptions.count(name) > 1:
            name += f" (those of {run.path.parent.name}/{run.path.name})"
        names.append(name)
    return names


def _description(experiment: Experiment, first_runs: Sequence[LoggedRun]) -> str:
    """Name the experiment's levels, and whatever differs among the experiments on those levels."""
    run = experiment.runs[0]
    peers = [peer for peer in first_runs if peer.conditions["levels"] == run.conditions["levels"]]
    parts = [levels_label(run.levels)]
    for key, value in run.conditions.items():
        if any(peer.conditions[key] != value for peer in peers):
            parts.append(f"{key}={value!s:.60}")
    parts += [f"{key}={run.settings.get(key)!s:.60}" for key in differing_settings(peers)]
    measured = [peer for peer in peers if peer.last or experiment.by_training]
    if run in measured and not all(peer.as_long_as(run) for peer in measured):
        parts.append(f"{run.steps:,} steps")
    return ", ".join(parts)
