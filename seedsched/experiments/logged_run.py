"""What a study reads of a run folder."""

from __future__ import annotations

import functools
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
_SAME_STEPS = 0.02  # asynchronous trainers never stop at the same step


class LoggedRun:
    """A run, with the last of its evaluations that have this name.

    Attributes:
        strategy: Its label, which a study may shorten. `spelled_out` has all its options.
        conditions: What seedsched knows that the result depends on, apart from the length.
        settings: The trainer's, less those of `IGNORED`.
        seeds: That of the curriculum, and any among the settings.
        steps, rounds: The length by which it is compared: its training, when it was evaluated.
        trained_steps: All its training, which may have gone on since.
    """

    def __init__(self, path: Path, evaluation: str = "") -> None:
        self.path, self._folder = path, (folder := RunFolder(path))
        self.record = record = folder.record()
        self.curriculum = record["config"]["curriculum"]
        self.own_script: bool = record.get("own_script", False)
        self.strategy = self.spelled_out = spelled_out(self.curriculum["strategy"])
        self.steered = bool(folder.steering.read())
        self.sweeps = bool(record["config"]["train"].get("sweep"))
        self.seed: int = self.curriculum["seed"]
        self.levels, self.bounds = folder.levels(), possible_returns(record["config"])
        self.last = last = folder.evaluations.last(evaluation)
        self.conditions: dict[str, object] = {
            "levels": levels_fingerprint(self.levels),
            "environment": _environment(record, self.levels),
            "updates": self.curriculum["updates"],
            "evaluated on": last and _evaluated_on(last, self.own_script),
        }
        history = settings_history(path, record)
        self.settings = _settings_over_time(history)
        self.seeds = (self.seed, *(history[0]["values"].get(name) for name in SEEDS))
        self.counts_steps = not record.get("steps_from_episodes")
        self.evaluation_name = evaluation
        self.continues_another = history[0]["iteration"] > 0  # a folder, with settings of its own
        self.rounds = max(0, folder.progress.last_key())
        self.steps = self.trained_steps = max(folder.last_steps(), last.env_steps if last else 0)
        if last and not evaluation:  # one with a name, such as the best, may be from any time
            self.steps = max(last.trained_steps, last.env_steps)
            self.rounds = last.iteration if self.steps == last.env_steps else self.rounds

    @functools.cached_property
    def round_steps(self) -> int:
        """The usual steps of a round. The last may have been cut short."""
        ends = np.array([(0, 0), *self._folder.progress.points("iteration", "env_steps")])
        rounds, steps = np.diff(ends, axis=0).T
        lengths = (steps / rounds)[: max(1, len(steps) - 1)]
        return round(float(np.median(lengths))) if len(lengths) else self.steps // self.rounds

    @functools.cached_property
    def identity(self) -> str:
        """What a true copy has in common with it, and no other run."""
        if "id" in self.record:
            return fingerprint(self.record["id"], self.steps, repr(self.last))
        tables = (self._folder.progress, self._folder.evaluations.means)  # of an earlier release
        return fingerprint(repr(self.record), repr(self.settings), [x.content() for x in tables])

    @functools.cached_property
    def result(self) -> Result:
        return Result.read(self._folder, self.seed, self.last.figures if self.last else UNEVALUATED)

    @property
    def is_seeded(self) -> bool:
        """Whether it was given a seed. A curriculum that is given none has 0."""
        is_given = self.seed != 0 or ("id" in self.record and not self.record.get("unseeded"))
        return is_given or any(seed is not None for seed in self.seeds[1:])

    @property
    def why_idle(self) -> str | None:
        """Why its strategy never acted; None if it did, or has nothing to learn."""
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
        return abs(self.steps - other.steps) <= max(half_a_round, _SAME_STEPS * self.steps)


def _evaluated_on(last: LastEvaluation, own_script: bool) -> str:
    """Name the evaluation's levels. Another number of held-out seeds is another sample."""
    levels = (
        f"the list {last.listed[:6]}" if last.listed else f"{last.episodes:,} held-out episodes"
    )
    return levels + ", greedily" * (last.greedy and own_script)  # `train` has a setting for that


def _environment(record: Mapping[str, Any], levels: LevelSet) -> str:
    options = record["config"]["train"]["config"].get("env_config", {})
    specs = [*map(EnvironmentSpec.from_json, record.get("environments", ()))]
    return "; ".join(
        str(spec) + f", cut at {spec.cut_at} steps" * bool(spec.cut_at)
        for spec in specs or [EnvironmentSpec.of(levels, options)]
    )


def _settings_over_time(history: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Return each setting's value, or words that say how it changed."""
    entries = [dict(_flat(each["values"])) for each in history]
    found = dict(entries[0])
    for before, after, change in zip(entries, entries[1:], history[1:], strict=False):
        for name in before | after:
            if before.get(name) != after.get(name):
                steps = change["env_steps"]
                found[name] = f"{found.get(name)}, then {after.get(name)} from step {steps:,}"
    return found


def _flat(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if prefix + key in IGNORED:
            continue
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, "nan" if value != value else value
