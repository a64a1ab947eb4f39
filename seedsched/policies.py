"""`seedsched.evaluate` and `seedsched.load_policy`, for the policy of any trainer.

A trainer's library is imported only when it is needed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seedsched.config.config import Config, ConfigLike, EvaluationConfig, training_of
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.factory import EnvFactory, Wrap
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.loop import FunctionPlayer, Player, evaluate_player
from seedsched.evaluation.results import Evaluation, PlayOptions
from seedsched.evaluation.setup import EvaluationSetup, Levels, as_in_training
from seedsched.logs.evaluation_log import HELD_OUT, TRAIN, Repeat
from seedsched.logs.run_folder import RunFolder
from seedsched.run import arguments

if TYPE_CHECKING:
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
    levels: Levels | None = None,
    greedy: bool | None = None,
    seed: int | None = None,
    num_envs: int | None = None,
    gap: bool = True,
    config: ConfigLike | None = None,
    recurrent: bool | None = None,
    env_config: Mapping[str, Any] | None = None,
    make_env: MakeEnv | None = None,
    wrap: Wrap | None = None,
) -> Evaluation:
    """Play a checkpoint's policy, or any function, by default on levels that it never trained on.

        result = seedsched.evaluate("runs/mine")
        result = seedsched.evaluate(lambda frames: agent.act(frames), config=run.config)
        print(result.mean, result.interval, result.gap)

    With a run folder, as `path` or as `config`, whatever you leave out is as in that run's last
    evaluation, so the same policy repeats it. The defaults below are for other cases.

    The same arguments always give the same returns. The global random generators are seeded for
    the evaluation and put back after it, so evaluating does not change a training run.

    Args:
        path: A checkpoint, or a run folder or Tune trial, whose last checkpoint is taken. It may
            be a URI, such as s3://bucket/checkpoint. Or a function from a NumPy batch of 16
            observations to 16 actions. An episode keeps its row; idle rows' actions are ignored.
        episodes: How many to play. The default is 100, or one for each level that you list.
            Each level counts once in the mean, however often it is played.
        levels: "held_out" (the default), "train", a level file, ranges such as "0-9, 17", or a list
            of seeds, `Level`s or pools.
        greedy: Take a checkpoint's most likely action. By default, actions are sampled.
        seed: Seeds the sampled actions; 0 by default.
        num_envs: Episodes played side by side, at most 16. It changes only the speed, and, for a
            function that samples, which random numbers an episode gets.
        gap: With held-out levels, play as many episodes on training levels too, to fill in
            `train_mean` and `gap`.
        config: For a function: `run.config`, or the run's folder. The function then plays the
            environment that the run was trained in, and a Stable-Baselines3 model gets its
            `VecNormalize` and its action masks applied.
        recurrent: The function is `(observations, state, starts) -> (actions, state)`, as
            Stable-Baselines3's `model.predict` is. `state` is None at first, and `starts` marks
            the rows in which an episode begins.
        env_config: For a function: options of the environment that are to differ from training's,
            or that the run does not know of.
        make_env: For a function: your own environment, as for `seedsched.envs.LevelEnv`. It is
            needed only if the run's environments were built in another process.
        wrap: For a function: your wrappers, likewise.
    """
    is_function = callable(path) and not hasattr(path, "evaluation_setup")  # as a `Policy` has
    if is_function and config is None:
        raise InvalidArgumentError("pass config=run.config, which says what is held out")
    if is_function and greedy:
        raise InvalidArgumentError("a function chooses its own actions, so leave out `greedy`")
    if not (is_function or isinstance(path, str | os.PathLike)):
        raise InvalidArgumentError(
            "evaluate takes the path of a checkpoint, or a function from a batch of observations "
            f"to actions, such as `model.predict` with recurrent=True; got {path!r:.60}"
        )
    for_functions = (config, env_config, make_env, wrap, recurrent or None)
    if not is_function and any(each is not None for each in for_functions):
        raise InvalidArgumentError(
            "config, recurrent, env_config, make_env and wrap are for a policy function; "
            "a checkpoint has its own"
        )
    folder = _run_folder(config) if is_function else _folder_of_checkpoint(path)
    own = folder.evaluations.repeat() if folder else Repeat()
    options = _options(own.options, seed, False if is_function else greedy, num_envs, recurrent)
    if episodes is not None:
        episodes = arguments.whole("episodes", episodes, 1, 10**7)
    elif levels is None or (isinstance(levels, str) and levels in (HELD_OUT, TRAIN)):
        episodes = own.episodes

    def play(player: Player, setup: EvaluationSetup) -> Evaluation:
        chosen = HELD_OUT if levels is None else levels
        if levels is None and folder and own.listed_at is not None:
            chosen = folder.evaluations.levels_at(own.listed_at, setup.training)
        return evaluate_player(player, setup, episodes, levels=chosen, options=options, gap=gap)

    if not callable(path):
        policy = load_policy(path, greedy=options.greedy, seed=options.seed)
        return play(policy.player(), policy.evaluation_setup)
    assert config is not None
    given = EnvFactory(dict(env_config or {}), make_env, wrap)
    setup = _setup_of_folder(folder, own, given) if folder else _setup_of_config(config, given)
    player = FunctionPlayer(path, setup, recurrent=options.recurrent, seed=options.seed)
    with _as_trained(player):
        return play(player, setup)


def _options(
    own: PlayOptions,
    seed: int | None,
    greedy: bool | None,
    num_envs: int | None,
    recurrent: bool | None,
) -> PlayOptions:
    return PlayOptions(
        own.seed if seed is None else arguments.whole("seed", seed, 0, 2**63 - 1),
        own.greedy if greedy is None else bool(greedy),
        own.num_envs if num_envs is None else arguments.whole("num_envs", num_envs, 1),
        own.recurrent if recurrent is None else bool(recurrent),
    )


def _run_folder(config: ConfigLike | None) -> RunFolder | None:
    if isinstance(config, str | os.PathLike) and os.path.isdir(config):
        return RunFolder(Path(config))
    return None


def _folder_of_checkpoint(path: object) -> RunFolder | None:
    """Return the run folder that `path` is, or that has it among its checkpoints."""
    folder = Path(str(path)).absolute()
    if folder.parent.name == "checkpoints":
        folder = folder.parents[1]
    return RunFolder(folder) if RunFolder(folder).has_own_record() else None


def _setup_of_config(config: ConfigLike, given: EnvFactory) -> EvaluationSetup:
    curriculum = Config.of(config)
    training = training_of(config, curriculum)
    return EvaluationSetup(as_in_training(given, training), curriculum.level_set(), training.ever)


def _setup_of_folder(folder: RunFolder, own: Repeat, given: EnvFactory) -> EvaluationSetup:
    levels, training = folder.training()
    if own.environment:
        training.environments = (own.environment,)
    wanted = folder.record()["config"]["train"].get("evaluation") or {}
    listed = EvaluationConfig(**wanted).level_set()
    return EvaluationSetup(as_in_training(given, training), levels, training.ever, listed)


def _as_trained(player: FunctionPlayer) -> AbstractContextManager[None]:
    if "stable_baselines3" not in sys.modules:  # then there is no such model
        return nullcontext()
    from seedsched.sb3.evaluation import as_trained

    return as_trained(player)
