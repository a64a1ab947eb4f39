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
    "Set train.evaluation, or in your own script call log.evaluation(seedsched.evaluate(...))"
)


@dataclass
class Experiment:
    by_training: bool  # whether runs count with no evaluation, because the study has none
    same_seeds: bool  # whether several runs of a strategy may have one seed
    runs: list[LoggedRun] = field(default_factory=list)
    copies: list[LoggedRun] = field(default_factory=list)  # of those in `runs`

    def add(self, run: LoggedRun) -> None:
        is_copy = any(other.identity == run.identity for other in self.runs)
        (self.copies if is_copy else self.runs).append(run)

    def takes(self, run: LoggedRun) -> bool:
        first = self.runs[0]
        if differing_settings([first, run]):
            return False
        if run.last is None and not self.by_training:  # it joins no verdict
            return first.conditions | {"evaluated on": None} == run.conditions
        return first.conditions == run.conditions and first.as_long_as(run)

    @functools.cached_property
    def arms(self) -> dict[str, list[LoggedRun]]:
        """The runs that count, by strategy."""
        found: dict[str, list[LoggedRun]] = {}
        for run in sorted(self.runs, key=lambda run: (run.strategy != BASELINE, run.seed)):
            if (run.last or self.by_training) and not run.why_idle:
                found.setdefault(run.strategy, []).append(run)
        return found

    @property
    def evaluated(self) -> dict[str, list[LoggedRun]]:
        return {} if self.by_training else self.arms

    @functools.cached_property
    def collision(self) -> str | None:
        """The cause and the fix, if two different runs claim to be the same one."""
        for strategy, runs in () if self.same_seeds else self.arms.items():
            seen: dict[str, LoggedRun] = {}
            for run in runs:
                key = repr(run.seeds) if run.is_seeded else run.record.get("id", run.identity)
                if (other := seen.setdefault(key, run)) is not run:
                    return (
                        f"{other.path} and {run.path} are different runs of {strategy} with the "
                        "same seed and settings. If one replaces the other, move the old one out "
                        'of the study. To count both, pass --ignore seed, or ignore=["seed"]'
                    )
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
        if not self.arms and (reason := self.runs[0].why_idle):
            return [Verdict("Unknown.", f"These runs do not count, because {reason}.")]
        reason = f"No held-out evaluation was logged. {HOW_TO_EVALUATE}."
        return [Verdict("Unknown.", reason, speed=" ".join(self._training_speeds()))]

    def _training_speeds(self) -> Iterable[str]:
        results = {name: [run.result for run in runs] for name, runs in self.arms.items()}
        for name, standing in rank({"": results}).items():
            if (found := standing.overall.train_speedup).value > 0:
                seeds = min(len(results[name]), len(results[BASELINE]))
                goal, interval = summary.SAME_TRAINING_RETURN, summary.interval_of(found)
                yield summary.speed_text(name, goal, found.value, interval, seeds)

    def next_command(self) -> str:
        """Return the command that gives these strategies, and uniform, enough seeds or more."""
        others = [run.spelled_out for run in self.runs if run.spelled_out != BASELINE]
        names = shlex.quote(",".join(dict.fromkeys([BASELINE, *(others or ["frontier"])])))
        seeds = max(5, 2 * min(map(len, self.evaluated.values()), default=0))
        return f"seedsched compare run.yaml --strategies {names} --seeds {seeds} --out runs/compare"


def experiments(
    paths: Sequence[Path], ignore: Sequence[str] = (), evaluation: str = ""
) -> dict[str, Experiment]:
    """Group the runs, under names that give their levels and all that tells the groups apart."""
    runs = [LoggedRun(path, evaluation) for path in paths]
    _drop_settings(runs, ignore)
    _label(runs)
    by_training, found = not any(run.last for run in runs), list[Experiment]()
    for run in sorted(runs, key=lambda run: run.last is None):
        home = next((each for each in found if each.takes(run)), None)
        if home is None:
            found.append(home := Experiment(by_training, same_seeds="seed" in ignore))
        home.add(run)
    return dict(zip(_names(found), found, strict=True))


def differing_settings(runs: Sequence[LoggedRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    first = runs[0].settings
    return [x for x in names if any(run.settings.get(x) != first.get(x) for run in runs[1:])]


def _drop_settings(runs: Sequence[LoggedRun], names: Sequence[str]) -> None:
    known = {key for run in runs for key in run.settings}
    for name in names:
        dropped = {key for key in known if f"{key}.".startswith(f"{name}.")}  # or a whole group
        if not dropped and name not in IGNORED:
            raise InvalidArgumentError(f"no run has a setting {name!r}; {suggest(name, known)}")
        for run in runs:
            run.settings = {key: x for key, x in run.settings.items() if key not in dropped}


def _label(runs: Sequence[LoggedRun]) -> None:
    labels = short_labels(run.curriculum["strategy"] for run in runs)
    for run in runs:
        run.strategy = labels[run.spelled_out] + ", then steered" * run.steered
    without_sweeps = {run.strategy for run in runs if not run.sweeps}
    for run in runs:
        if run.sweeps and run.strategy in without_sweeps:
            run.strategy += ", with sweeps"
    split = split_by_release([(run.strategy, run.record) for run in runs])
    for run, label in zip(runs, split, strict=True):
        run.strategy = label


def _names(found: Sequence[Experiment]) -> list[str]:
    firsts, names = [each.runs[0] for each in found], []
    for experiment, run in zip(found, firsts, strict=True):
        rivals = [x for x in firsts if x.conditions["levels"] == run.conditions["levels"]]
        parts = [levels_label(run.levels)]
        for key, value in run.conditions.items():
            if any(other.conditions[key] != value for other in rivals):
                parts.append(f"{key}={value!s:.60}")
        parts += [f"{key}={run.settings.get(key)!s:.60}" for key in differing_settings(rivals)]
        measured = [x for x in rivals if x.last or experiment.by_training]
        if run in measured and not all(other.as_long_as(run) for other in measured):
            parts.append(f"{run.steps:,} steps")
        names.append(", ".join(parts))
    return [
        f"{name} (those of {run.path.parent.name}/{run.path.name})"
        if names.count(name) > 1
        else name
        for name, run in zip(names, firsts, strict=True)
    ]
