"""`seedsched.evaluate` and `seedsched.load_policy`.

RLlib is imported only when a checkpoint is opened.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from seedsched.config.config import Config, ConfigLike, training_of
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.loop import ROWS, FunctionPlayer, Player, evaluate_player
from seedsched.evaluation.results import Evaluation
from seedsched.run import arguments

if TYPE_CHECKING:
    from seedsched.envs.engines.gym_engine import MakeEnv
    from seedsched.envs.factory import Wrap
    from seedsched.evaluation.setup import EvaluationSetup, Levels
    from seedsched.rllib.policy import Policy


def load_policy(path: str | os.PathLike[str], *, greedy: bool = False, seed: int = 0) -> Policy:
    """Load a trained policy, to call with one observation at a time.

        policy = seedsched.load_policy("runs/mine")
        action = policy(observation)
        policy.reset()  # between episodes

    The policy applies the checkpoint's preprocessing, frozen, and keeps its recurrent state.
    One that learned on a GPU runs on a GPU, if there is one. Checkpoints hold pickles, so load only
    those that you trust.

    Args:
        path: A checkpoint, or a run folder or Tune trial, whose last checkpoint is taken. It may
            be a URI, such as s3://bucket/checkpoint.
        greedy: Take the most likely action. By default, actions are sampled.
        seed: Seeds the sampled actions.

    Raises:
        SnapshotError: The checkpoint is damaged, or needs code that cannot be imported.
    """
    from seedsched.rllib.checkpoints import local_copy
    from seedsched.rllib.policy import Policy

    seed = arguments.whole("seed", seed, 0, 2**63 - 1)
    with local_copy(path, None) as folder:
        return Policy.load(folder, greedy=greedy, seed=seed)


def evaluate(
    path: str | os.PathLike[str] | Callable[..., Any],
    episodes: int | None = None,
    *,
    levels: Levels = "held_out",
    greedy: bool = False,
    seed: int = 0,
    num_envs: int = ROWS,
    gap: bool = True,
    config: ConfigLike | None = None,
    recurrent: bool = False,
    env_config: Mapping[str, Any] | None = None,
    make_env: MakeEnv | None = None,
    wrap: Wrap | None = None,
) -> Evaluation:
    """Play a checkpoint's policy, or any function, by default on levels that it never trained on.

        result = seedsched.evaluate("runs/mine", episodes=200)
        result = seedsched.evaluate(lambda frames: agent.act(frames), config=run.config)
        print(result.mean, result.interval, result.gap)

    The same arguments always give the same returns. The global random generators are seeded for
    the evaluation and put back after it, so evaluating does not change a training run.

    Args:
        path: A checkpoint, or a run folder or Tune trial, whose last checkpoint is taken. It may
            be a URI, such as s3://bucket/checkpoint. Or a function from a NumPy batch of 16
            observations to 16 actions. An episode keeps its row; idle rows' actions are ignored.
        episodes: How many to play. The default is 100, or one for each level that you list.
            Each level counts once in the mean, however often it is played.
        levels: "held_out", "train", a level file, ranges such as "0-9, 17", or a list of seeds,
            `Level`s or pools.
        greedy: Take a checkpoint's most likely action. By default, actions are sampled.
        seed: Seeds the sampled actions.
        num_envs: Episodes played side by side, at most 16. It changes only the speed, and, for a
            function that samples, which random numbers an episode gets.
        gap: With held-out levels, play as many episodes on training levels too, to fill in
            `train_mean` and `gap`.
        config: For a function: `run.config`. The function then plays the environment that the
            run was trained in, and a Stable-Baselines3 model gets its `VecNormalize` and its
            action masks applied.
        recurrent: The function is `(observations, state, starts) -> (actions, state)`, as
            Stable-Baselines3's `model.predict` is. `state` is None at first, and `starts` marks
            the rows in which an episode begins.
        env_config: For a function: options of the environment that are to differ from training's,
            or that the run does not know of.
        make_env: For a function: your own environment, as for `seedsched.envs.LevelEnv`. It is
            needed only if the run's environments were built in another process.
        wrap: For a function: your wrappers, likewise.
    """
    count = None if episodes is None else arguments.whole("episodes", episodes, 1, 10**7)
    num_envs = arguments.whole("num_envs", num_envs, 1)

    def play(player: Player, setup: EvaluationSetup) -> Evaluation:
        return evaluate_player(player, setup, count, levels=levels, num_envs=num_envs, gap=gap)

    if callable(path) and not hasattr(path, "evaluation_setup"):  # which a loaded `Policy` has
        if config is None:
            raise InvalidArgumentError("pass config=run.config, which says what is held out")
        if greedy:
            raise InvalidArgumentError("a function chooses its own actions, so leave out `greedy`")
        from seedsched.envs.factory import EnvFactory
        from seedsched.evaluation.setup import EvaluationSetup, as_in_training

        curriculum, seed = Config.of(config), arguments.whole("seed", seed, 0, 2**63 - 1)
        training = training_of(config, curriculum)
        factory = as_in_training(EnvFactory(dict(env_config or {}), make_env, wrap), training)
        setup = EvaluationSetup(factory, curriculum.level_set(), training.ever)
        player = FunctionPlayer(path, setup, recurrent=recurrent, seed=seed)
        with _as_trained(player):
            return play(player, setup)
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(
            "evaluate takes the path of a checkpoint, or a function from a batch of observations "
            f"to actions, such as `model.predict` with recurrent=True; got {path!r:.60}"
        )
    if recurrent or any(x is not None for x in (config, env_config, make_env, wrap)):
        raise InvalidArgumentError(
            "config, recurrent, env_config, make_env and wrap are for a policy function; "
            "a checkpoint has its own"
        )
    policy = load_policy(path, greedy=greedy, seed=seed)
    return play(policy.player(), policy.evaluation_setup)


def _as_trained(player: FunctionPlayer) -> AbstractContextManager[None]:
    if "stable_baselines3" not in sys.modules:  # then there is no such model
        return nullcontext()
    from seedsched.sb3.evaluation import as_trained

    return as_trained(player)
