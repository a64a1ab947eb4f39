"""What a study reads of a run folder."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seedsched.core.environment import EnvironmentSpec
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import LevelSet
from seedsched.experiments.labels import NOT_ADAPTIVE, spelled_out
from seedsched.experiments.ranking import UNEVALUATED, Result
from seedsched.experiments.summary import possible_returns
from seedsched.logs.evaluation_log import LastEvaluation
from seedsched.logs.run_folder import RunFolder
from seedsched.logs.settings import levels_fingerprint, settings_history

SEEDS = ("seed", "rand_seed")
# The settings that may differ between any runs. A study knows the strategy from the run itself.
IGNORED = (*SEEDS, "strategy", "run_name", "exp_name", "out", "log_dir", "resume")
# Runs whose steps differ by this share are equally long: asynchronous trainers never stop at
# exactly the same step.
_STEPS_TOLERANCE = 0.02


class LoggedRun:
    """One run of a study.

    Attributes:
        last: The last evaluation with the name `evaluation`, or None.
        strategy: The strategy's label, which a study may shorten. `spelled_out` has all options.
        conditions: What seedsched knows that the result depends on, apart from the run's length.
        settings: The trainer's settings, without those in `IGNORED`.
        seeds: The curriculum's seed, and then the value of each setting in `SEEDS`.
        steps, rounds: How long the run had trained when it was evaluated. Runs are compared at
            this length.
        trained_steps: The steps of all training, which may have gone on after the evaluation.
        continues_another: Whether the run was resumed from another folder, whose settings are
            not known.
    """

    def __init__(self, path: Path, evaluation: str = "") -> None:
        folder = RunFolder(path)
        record = folder.record()
        self.path = path
        self._folder = folder
        self.record = record
        self.curriculum = record["config"]["curriculum"]
        self.own_script: bool = record.get("own_script", False)
        self.strategy = self.spelled_out = spelled_out(self.curriculum["strategy"])
        self.steered = bool(folder.steering.read())
        self.sweeps = bool(record["config"]["train"].get("sweep"))
        self.seed: int = self.curriculum["seed"]
        self.levels = folder.levels()
        self.bounds = possible_returns(record["config"])
        last = folder.evaluations.last(evaluation)
        self.last = last
        self.conditions: dict[str, object] = {
            "levels": levels_fingerprint(self.levels),
            "environment": _environment(record, self.levels),
            "updates": self.curriculum["updates"],
            "evaluated on": _evaluated_on(last, self.own_script) if last else None,
        }
        history = settings_history(path, record)
        self.settings = _settings_over_time(history)
        self.seeds = (self.seed, *(history[0]["values"].get(name) for name in SEEDS))
        self.counts_steps = not record.get("steps_from_episodes")
        self.evaluation_name = evaluation
        self.continues_another = history[0]["iteration"] > 0
        self.rounds = max(0, folder.progress.last_key())
        self.steps = self.trained_steps = max(folder.last_steps(), last.env_steps if last else 0)
        # A named evaluation, such as "best", may be from any time, so it does not set the length.
        if last and not evaluation:
            self.steps = max(last.trained_steps, last.env_steps)
            if self.steps == last.env_steps:
                self.rounds = last.iteration

    @functools.cached_property
    def round_steps(self) -> int:
        """The median number of steps in a round."""
        ends = np.array([(0, 0), *self._folder.progress.points("iteration", "env_steps")])
        rounds, steps = np.diff(ends, axis=0).T
        lengths = steps / rounds
        if not len(lengths):
            return self.steps // self.rounds
        if len(lengths) > 1:
            lengths = lengths[:-1]  # the last round may have been cut short
        return round(float(np.median(lengths)))

    @functools.cached_property
    def identity(self) -> str:
        """A fingerprint that this run shares only with exact copies of its folder."""
        if "id" in self.record:
            return fingerprint(self.record["id"], self.steps, repr(self.last))
        # The folder is from an earlier release, which gave runs no id.
        tables = [self._folder.progress.content(), self._folder.evaluations.means.content()]
        return fingerprint(repr(self.record), repr(self.settings), tables)

    @functools.cached_property
    def result(self) -> Result:
        return Result.read(self._folder, self.seed, self.last.figures if self.last else UNEVALUATED)

    @property
    def is_seeded(self) -> bool:
        """Whether the user gave the run a seed. The curriculum's seed is 0 by default."""
        is_given = self.seed != 0 or ("id" in self.record and not self.record.get("unseeded"))
        return is_given or any(seed is not None for seed in self.seeds[1:])

    @property
    def why_idle(self) -> str | None:
        """Why the strategy never acted. None if it did act, or is not adaptive."""
        if self.curriculum["strategy"]["name"] in NOT_ADAPTIVE:
            return None
        if self.record.get("starved") and not self.record.get("fed"):
            return "their strategy never got the scores or successes that it needs"
        if not self.rounds and self.curriculum["updates"] != "live":
            return "no round had ended, so their strategy never acted. Call advance() in training"
        return None

    def as_long_as(self, other: LoggedRun) -> bool:
        if not (self.counts_steps or other.counts_steps):
            return self.rounds == other.rounds
        half_a_round = min(run.steps / max(1, run.rounds) for run in (self, other)) / 2
        return abs(self.steps - other.steps) <= max(half_a_round, _STEPS_TOLERANCE * self.steps)


def _evaluated_on(last: LastEvaluation, own_script: bool) -> str:
    """Describe the evaluation. The episodes are counted, since more of them mean other levels."""
    if last.listed:
        description = f"the list {last.listed[:6]}"
    else:
        description = f"{last.episodes:,} held-out episodes"
    if last.greedy and own_script:  # for `seedsched train`, greedy is among the settings
        description += ", greedily"
    return description


def _environment(record: Mapping[str, Any], levels: LevelSet) -> str:
    options = record["config"]["train"]["config"].get("env_config", {})
    specs = [EnvironmentSpec.from_json(text) for text in record.get("environments", ())]
    if not specs:
        specs = [EnvironmentSpec.of(levels, options)]
    return "; ".join(
        f"{spec}, cut at {spec.cut_at} steps" if spec.cut_at else str(spec) for spec in specs
    )


def _settings_over_time(history: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Return each setting's value, or words that say how the value changed."""
    before = dict(_flat(history[0]["values"]))
    settings = dict(before)
    for change in history[1:]:
        after = dict(_flat(change["values"]))
        for name in before | after:
            if before.get(name) != after.get(name):
                step = change["env_steps"]
                settings[name] = f"{settings.get(name)}, then {after.get(name)} from step {step:,}"
        before = after
    return settings


def _flat(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each nested setting under a dotted name, unless it is in `IGNORED`."""
    for key, value in settings.items():
        name = prefix + key
        if name in IGNORED:
            continue
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}.")
        elif isinstance(value, float) and math.isnan(value):
            yield name, "nan"  # NaN itself would differ from the same setting in every other run
        else:
            yield name, value
