"""`seedsched.evaluate` and `seedsched.load_policy`. The command line calls the same functions."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from seedsched.config.curriculum import expand_pools
from seedsched.config.train import EvaluationConfig
from seedsched.core import games
from seedsched.core.levels import Level, LevelSet, Pool
from seedsched.errors import InvalidArgumentError
from seedsched.rllib import play, settings
from seedsched.rllib.policy import Policy
from seedsched.rllib.results import Evaluation
from seedsched.run import arguments

__all__ = ["Evaluation", "Policy", "evaluate", "load_policy"]

Levels = str | os.PathLike[str] | Iterable[int | Level | Pool | Mapping[str, Any]]
_DEFAULT_EPISODES = 100


def load_policy(path: str | os.PathLike[str], *, greedy: bool = False, seed: int = 0) -> Policy:
    """The policy of a checkpoint, or of a run folder's last one, as `action = policy(obs)`.

    It applies the checkpoint's preprocessing, frozen, and keeps the recurrent state; call
    `policy.reset()` between episodes. Checkpoints hold pickles: load only those you trust.
    """
    return Policy.load(Path(path), greedy=greedy, seed=arguments.whole("seed", seed, 0, 2**63 - 1))


def evaluate(
    path: str | os.PathLike[str],
    episodes: int | None = None,
    *,
    levels: Levels = "held_out",
    greedy: bool = False,
    seed: int = 0,
    num_envs: int = play.ROWS,
    gap: bool = True,
) -> Evaluation:
    """Play a checkpoint, or a run folder's last one. `num_envs` changes only the speed.

    `levels` is "held_out", "train", a level file, ranges such as "0-9, 17", or a list of seeds,
    `Level`s or pools. `episodes` defaults to 100, or to one for each level given. With held-out
    levels and `gap`, as many episodes are played on training levels too.
    """
    count = None if episodes is None else arguments.whole("episodes", episodes, 1, 10**7)
    num_envs = arguments.whole("num_envs", num_envs, 1)
    policy = load_policy(path, greedy=greedy, seed=seed)
    training = settings.levels_of(policy.config)

    def on(chosen: list[Level]) -> Evaluation:
        return Evaluation.of(play.play(policy, dict(enumerate(chosen)), num_envs), training)

    named = levels.lower().replace("-", "_") if isinstance(levels, str) else None
    if named in ("train", "training"):
        return on(play.spread(training, count or _DEFAULT_EPISODES))
    if named != "held_out":
        given = chosen_levels(levels, training)
        return on(play.spread(given, count or len(given)))
    result = on(play.evaluation_levels(policy.config, count or _DEFAULT_EPISODES))
    if not gap:
        return result
    train_mean = on(play.spread(training, len(result.returns))).mean
    return dataclasses.replace(result, train_mean=train_mean, gap=train_mean - result.mean)


def chosen_levels(levels: Levels, training: LevelSet) -> list[Level]:
    """Bare seeds are played in every game and mode of the run."""
    bare = [{"env_name": name, "distribution_mode": mode} for name, mode in training.games]
    if isinstance(levels, str | os.PathLike):
        ranges = isinstance(levels, str) and levels[:1].isdecimal() and not os.path.exists(levels)
        levels = [game | {"seeds" if ranges else "file": levels} for game in bare]
    chosen: list[Level] = []
    for item in levels:
        if isinstance(item, Level):
            game = games.resolve(item.env_name, item.distribution_mode)
            chosen.append(Level(*game, arguments.start_level(item.start_level)))
        elif isinstance(item, Pool | Mapping):
            chosen += LevelSet(EvaluationConfig(levels=expand_pools([item], Path())).levels or ())
        else:
            chosen += [Level(*game, arguments.start_level(item)) for game in training.games]
    if not chosen:
        raise InvalidArgumentError("levels is empty; give at least one")
    return chosen
