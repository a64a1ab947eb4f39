"""`seedsched.evaluate` and `seedsched.load_policy`, which open a trainer's checkpoint.

RLlib is imported only when a checkpoint is opened.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from seedsched.experiments.player import ROWS
from seedsched.experiments.results import Evaluation
from seedsched.run import arguments

if TYPE_CHECKING:
    from seedsched.experiments.arena import Levels
    from seedsched.rllib.integration.policy import Policy

__all__ = ["Evaluation", "Policy", "evaluate", "load_policy"]


def load_policy(path: str | os.PathLike[str], *, greedy: bool = False, seed: int = 0) -> Policy:
    """Load a trained policy, to call with one observation at a time.

        policy = seedsched.load_policy("runs/mine")
        action = policy(observation)
        policy.reset()  # between episodes

    The policy applies the checkpoint's preprocessing, frozen, and keeps its recurrent state.
    Checkpoints hold pickles, so load only those that you trust.

    Args:
        path: A checkpoint, or a run folder or Tune trial, whose last checkpoint is taken. It may
            be a URI, such as s3://bucket/checkpoint.
        greedy: Take the most likely action. By default, actions are sampled.
        seed: Seeds the sampled actions.

    Raises:
        SnapshotError: The checkpoint is damaged, or needs code that cannot be imported.
    """
    from seedsched.rllib.integration import filesystems
    from seedsched.rllib.integration.policy import Policy

    seed = arguments.whole("seed", seed, 0, 2**63 - 1)
    with filesystems.reading(path, None) as folder:
        return Policy.load(folder, greedy=greedy, seed=seed)


def evaluate(
    path: str | os.PathLike[str],
    episodes: int | None = None,
    *,
    levels: Levels = "held_out",
    greedy: bool = False,
    seed: int = 0,
    num_envs: int = ROWS,
    gap: bool = True,
) -> Evaluation:
    """Play a checkpoint's policy, by default on levels that it never trained on.

        result = seedsched.evaluate("runs/mine", episodes=200)
        print(result.mean, result.interval, result.gap)

    The same arguments always give the same returns.

    Args:
        path: A checkpoint, or a run folder or Tune trial, whose last checkpoint is taken. It may
            be a URI, such as s3://bucket/checkpoint.
        episodes: How many to play. The default is 100, or one for each level that you list.
        levels: "held_out", "train", a level file, ranges such as "0-9, 17", or a list of seeds,
            `Level`s or pools.
        greedy: Take the most likely action. By default, actions are sampled.
        seed: Seeds the sampled actions.
        num_envs: Episodes played side by side, at most 16. It changes only the speed.
        gap: With held-out levels, play as many episodes on training levels too, to fill in
            `train_mean` and `gap`.
    """
    count = None if episodes is None else arguments.whole("episodes", episodes, 1, 10**7)
    num_envs = arguments.whole("num_envs", num_envs, 1)
    policy = load_policy(path, greedy=greedy, seed=seed)
    from seedsched.experiments.evaluation import evaluate_player

    return evaluate_player(
        policy.player(), policy.arena, count, levels=levels, num_envs=num_envs, gap=gap
    )


def __getattr__(name: str) -> type[Policy]:
    if name != "Policy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from seedsched.rllib.integration.policy import Policy

    return Policy
