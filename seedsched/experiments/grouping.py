"""Sorts run folders into experiments: sets of runs that differ only in strategy and seed."""

from __future__ import annotations

import functools
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from seedsched.config.config import BOOKKEEPING
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import LevelSet, Pool, game_label
from seedsched.core.registry import shortest_form
from seedsched.errors import InvalidArgumentError, suggest
from seedsched.evaluation.statistics import BASELINE, Bounds
from seedsched.experiments.summary import Comparison, Verdict, compare, possible_returns, verdicts
from seedsched.logs.evaluation_log import LastEvaluation
from seedsched.logs.run_folder import RunFolder

HOW_TO_EVALUATE = (
    "Set train.evaluation, or in your own script call log.evaluation(seedsched.evaluate(...))"
)
_SEED = re.compile(r"(.*[_.-])?seed")
# A script's settings are often all its arguments. These name its strategy, or its output.
_LABEL = re.compile(
    r"(.*[_.-])?(strategy|curriculum|out|output|dir|folder|logdir|resume|track|verbose)"
    r"|((run|exp|experiment)_)?(name|id)|wandb.*|checkpoint"
)
_OURS = ("levels", "environment", "updates", "evaluated on")  # no user's settings
_SAME_STEPS = 0.02  # asynchronous trainers never stop at the same step


@dataclass
class LoggedRun:
    path: Path
    strategy: str
    seed: int
    seeds: frozenset[str]  # that of the curriculum, and any among the settings
    levels: LevelSet
    conditions: dict[str, object]  # all else that its result depends on, apart from its length
    bounds: Bounds
    own_script: bool
    sweeps: bool
    last: LastEvaluation | None
    counts_steps: bool  # or else `steps` are only those of finished episodes

    @classmethod
    def read(cls, path: Path) -> LoggedRun:
        folder = RunFolder(path)
        record = folder.record()
        curriculum, levels = record["config"]["curriculum"], folder.levels()
        settings = dict(_flat(_settings(folder, record)))
        seeds = [settings.pop(key) for key in sorted(settings) if _SEED.fullmatch(key.lower())]
        last = folder.evaluations.last()
        conditions = {
            "levels": _identity(levels),
            "environment": _environment(record, levels),
            "updates": curriculum["updates"],
            "evaluated on": last and _evaluated_on(last),
            **{
                key: value
                for key, value in settings.items()
                if not _LABEL.fullmatch(key.lower())
                and curriculum["strategy"].get(key, ()) != value
            },
        }
        return cls(
            path,
            strategy_label(curriculum["strategy"], steered=bool(folder.steering.read())),
            curriculum["seed"],
            frozenset(str(seed) for seed in (curriculum["seed"], *seeds) if seed is not None),
            levels,
            conditions,
            possible_returns(record["config"]),
            record.get("own_script", False),
            bool(record["config"]["train"].get("sweep")),
            last,
            not record.get("steps_from_episodes"),
        )

    @property
    def steps(self) -> int:
        """At its last evaluation, as are `rounds`."""
        return self.last.env_steps if self.last else 0

    @property
    def rounds(self) -> int:
        return self.last.iteration if self.last else 0

    def as_long_as(self, other: LoggedRun) -> bool:
        if not (self.counts_steps or other.counts_steps):
            return self.rounds == other.rounds
        half_a_round = min(run.steps / max(1, run.rounds) for run in (self, other)) / 2
        return abs(self.steps - other.steps) <= max(half_a_round, _SAME_STEPS * self.steps)


@dataclass
class Experiment:
    runs: list[LoggedRun] = field(default_factory=list)
    repeats: list[LoggedRun] = field(default_factory=list)  # of a strategy and seed in `runs`

    def add(self, run: LoggedRun) -> None:
        arm = (run.strategy, run.seeds)
        seen = run.last and any(r.last and (r.strategy, r.seeds) == arm for r in self.runs)
        (self.repeats if seen else self.runs).append(run)

    @property
    def evaluated(self) -> dict[str, list[LoggedRun]]:
        """The runs that have an evaluation, by strategy."""
        found: dict[str, list[LoggedRun]] = {}
        for run in sorted(self.runs, key=lambda run: run.strategy != BASELINE):
            if run.last:
                found.setdefault(run.strategy, []).append(run)
        return found

    def summary(self) -> dict[str, Comparison]:
        results = {
            name: [(run.seed, run.last.figures) for run in runs if run.last]
            for name, runs in self.evaluated.items()
        }
        return compare(results, self.runs[0].bounds)

    def verdicts(self) -> list[Verdict]:
        if not self.evaluated:
            return [Verdict("Unknown.", f"No held-out evaluation was logged. {HOW_TO_EVALUATE}.")]
        return verdicts(self.summary())

    def next_command(self) -> str:
        """Return the command that gives these strategies, and uniform, enough seeds or more."""
        arms = [run.strategy.partition(", ")[0] for run in self.runs]
        others = [name for name in arms if name != BASELINE] or ["frontier"]
        names = shlex.quote(",".join(dict.fromkeys([BASELINE, *others])))
        seeds = max(5, 2 * min(map(len, self.evaluated.values()), default=0))
        return f"seedsched compare run.yaml --strategies {names} --seeds {seeds} --out runs/compare"


def experiments(paths: Sequence[Path], ignore: Sequence[str] = ()) -> dict[str, Experiment]:
    """Group the runs, under names that give their levels and all that tells the groups apart."""
    runs = [LoggedRun.read(path) for path in paths]
    _drop_settings(runs, ignore)
    _drop_names_of_runs(runs)
    without_sweeps = {run.strategy for run in runs if not run.sweeps}
    found: list[Experiment] = []
    for run in sorted(runs, key=lambda run: run.last is None):
        if run.sweeps and run.strategy in without_sweeps:
            run.strategy += ", with sweeps"
        home = next((each for each in found if _alike(each.runs[0], run)), None)
        if home is None:
            found.append(home := Experiment())
        home.add(run)
    firsts = [each.runs[0] for each in found]
    return dict(zip(_names(firsts), found, strict=True))


def _evaluated_on(last: LastEvaluation) -> str:
    """Name the evaluation's levels. Another number of held-out seeds is another sample."""
    if last.listed:
        return f"the list {last.listed[:6]}"
    return f"{last.episodes:,} held-out episodes"


def _alike(first: LoggedRun, run: LoggedRun) -> bool:
    if run.last is None:  # it joins no verdict
        return first.conditions | {"evaluated on": None} == run.conditions
    return first.conditions == run.conditions and first.as_long_as(run)


def _drop_settings(runs: Sequence[LoggedRun], names: Sequence[str]) -> None:
    known = {key for run in runs for key in run.conditions} - set(_OURS)
    for name in names:
        if name not in known:
            raise InvalidArgumentError(f"no run has a setting {name!r}; {suggest(name, known)}")
        for run in runs:
            run.conditions.pop(name, None)


def _drop_names_of_runs(runs: Sequence[LoggedRun]) -> None:
    """Drop the text settings that differ between all seeds of a strategy, such as a path."""
    arms = defaultdict(list)
    for run in runs:
        arms[run.strategy, run.conditions["levels"]].append(run)
    if all(len({run.seeds for run in arm}) < 2 for arm in arms.values()):
        return
    for key in {key for run in runs for key in run.conditions} - set(_OURS):
        values = [[run.conditions.get(key) for run in arm] for arm in arms.values()]
        if all({*map(type, each)} == {str} and len({*each}) == len(each) for each in values):
            for run in runs:
                del run.conditions[key]


def _names(firsts: Sequence[LoggedRun]) -> list[str]:
    keys = dict.fromkeys(key for run in firsts for key in run.conditions if key != "levels")
    names = []
    for run in firsts:
        rivals = [
            other for other in firsts if other.conditions["levels"] == run.conditions["levels"]
        ]
        parts = [levels_label(run.levels)]
        for key in keys:
            if any(other.conditions.get(key) != run.conditions.get(key) for other in rivals):
                parts.append(f"{key}={run.conditions.get(key)!s:.60}")
        if run.last and any(other.last and not other.as_long_as(run) for other in rivals):
            parts.append(f"{run.steps:,} steps")
        names.append(", ".join(parts))
    return [
        f"{name} (those of {run.path.parent.name}/{run.path.name})"
        if names.count(name) > 1
        else name
        for name, run in zip(names, firsts, strict=True)
    ]


def strategy_label(strategy: Mapping[str, object], steered: bool = False) -> str:
    """Name a strategy as `compare --strategies` takes it, and mark a run that was steered."""
    return _label_of(json.dumps(strategy)) + ", then steered" * steered


@functools.lru_cache(256)  # finding the shortest form takes longer than reading a run
def _label_of(strategy: str) -> str:
    options = shortest_form(json.loads(strategy))
    words = [str(options.pop("name")), *(f"{key}={value}" for key, value in options.items())]
    return ":".join(words)


def levels_label(levels: LevelSet) -> str:
    kind = "tasks" if all(pool.tasks for pool in levels.pools) else "levels"
    return f"{len(levels):,} {kind} of " + ", ".join(game_label(*game) for game in levels.games)


def _identity(levels: LevelSet) -> str:
    """Return a hash that is the same for the same levels, however the pools list them."""
    seeds = {
        str(game): np.sort(
            np.concatenate([p.start_levels() for p in levels.pools if p.game == game])
        )
        for game in levels.games
    }
    tasks = [
        sorted(json.dumps([task.name, task.params], sort_keys=True) for task in each)
        for each in (levels.tasks(), levels.held_out_tasks())
    ]
    return fingerprint(seeds, tasks)


def _environment(record: Mapping[str, Any], levels: LevelSet) -> str:
    options = record["config"]["train"]["config"].get("env_config", {})
    specs = [*map(EnvironmentSpec.from_json, record.get("environments", ()))]
    return "; ".join(map(str, specs or [EnvironmentSpec.of(levels, options)]))


def _settings(folder: RunFolder, record: Mapping[str, Any]) -> dict[str, object]:
    if record.get("own_script"):
        return folder.script_settings()
    train = record["config"]["train"]
    evaluation = train["evaluation"] or {}
    listed = [Pool(**pool) for pool in evaluation.get("levels") or ()]
    return {
        **{k: v for k, v in train.items() if k not in (*BOOKKEEPING, "threads", "sweep", "config")},
        **record["kept_defaults"],
        **{key: value for key, value in train["config"].items() if key != "env_config"},
        "evaluation.greedy": evaluation.get("greedy", False),
        "evaluation.levels": _identity(LevelSet(listed)) if listed else "held out",
        "from": record.get("started_from"),
    }


def _flat(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and not _LABEL.fullmatch(key.lower()):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
