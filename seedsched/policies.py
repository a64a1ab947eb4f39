"""`seedsched.evaluate` and `seedsched.load_policy`, for the policy of any trainer.

A trainer's library is imported only when it is needed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seedsched.config.config import Config, ConfigLike, EvaluationConfig, training_of
from seedsched.config.training import Surroundings, Training
from seedsched.core.environment import EnvironmentSpec
from seedsched.envs.engines.gym_engine import MakeEnv
from seedsched.envs.factory import EnvFactory, Wrap
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.contradiction import LEVELS_READ, warn_of_contradiction
from seedsched.evaluation.loop import OWN_EVALUATOR, FunctionPlayer, Player, evaluate_player
from seedsched.evaluation.results import Evaluation, PlayOptions
from seedsched.evaluation.setup import EvaluationSetup, Levels
from seedsched.logs import checkpoints
from seedsched.logs.evaluation_log import HELD_OUT, TRAIN, Repeat
from seedsched.logs.run_folder import RunFolder
from seedsched.run import arguments
from seedsched.run.rows import RunStatus
from seedsched.run.scheduler import open_to_read

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

    from seedsched.rllib.policy import Policy

_TrainedRun = tuple[EvaluationSetup, Training, RunStatus | None]
_MAX_SEED = 2**63 - 1
_MAX_EPISODES = 10**7


def load_policy(path: str | os.PathLike[str], *, greedy: bool = False, seed: int = 0) -> Policy:
    """Load a trained policy, to call with one observation at a time.

        policy = seedsched.load_policy("runs/mine")
        action = policy(observation)
        policy.reset()  # between episodes

    The policy applies the checkpoint's preprocessing, frozen, and keeps its recurrent state.
    If it was trained on a GPU, it runs on a GPU where the machine has one. Checkpoints hold
    pickles, so load only checkpoints that you trust.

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

    seed = arguments.whole("seed", seed, 0, _MAX_SEED)
    with local_copy(path, None) as folder:
        return Policy.load(folder, greedy=greedy, seed=seed)


def evaluate(
    path: str | os.PathLike[str] | Callable[..., Any] | BaseAlgorithm,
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
    max_episode_steps: int | None = None,
) -> Evaluation:
    """Play a checkpoint, a model or a function, by default on levels that it never trained on.

        result = seedsched.evaluate("runs/mine")
        result = seedsched.evaluate(lambda frames: agent.act(frames), config=run.config)
        print(result.mean, result.interval, result.gap)

    `evaluate` cannot see wrappers that you put around seedsched's environment, apart from those of
    a Stable-Baselines3 model. If you have such wrappers, use a test environment's `evaluation()`.

    If `path` or `config` is a run folder, the arguments that you leave out are taken from that
    run's last evaluation, so the same policy gives the same result. The defaults below apply in
    other cases.

    The same arguments always give the same returns. The global random generators are seeded for
    the evaluation and restored afterwards, so evaluating does not change a training run.

    Args:
        path: A checkpoint, or a run folder or Tune trial, whose last checkpoint is taken. It may
            be a URI, such as s3://bucket/checkpoint. Or a function from a NumPy batch of 16
            observations to 16 actions. An episode keeps its row; idle rows' actions are ignored.
            Or a Stable-Baselines3 model or its `predict`, which plays behind its own wrappers.
        episodes: How many episodes to play. The default is 100, or one for each listed level.
            Each level counts once in the mean, however often it is played.
        levels: "held_out" (the default), "train", a level file, ranges such as "0-9, 17", or a list
            of seeds, `Level`s or pools.
        greedy: Take a checkpoint's or model's most likely action. By default, actions are sampled,
            unless RLlib's `evaluation_config` turns `explore` off. Its `env_config` applies too.
        seed: Seeds the sampled actions; 0 by default.
        num_envs: Episodes played side by side, at most 16. It changes only the speed, and, for a
            function that samples, which random numbers an episode gets.
        gap: With held-out levels, play as many episodes on training levels too, to fill in
            `train_mean` and `gap`.
        config: For a function or model: `run.config`, or the run's folder. The policy then plays
            the environment that the run was trained in. Any other config needs `env_config` or
            `make_env`.
        recurrent: The function is `(observations, state, starts) -> (actions, state)`. `state` is
            None at first, and `starts` marks the rows in which an episode begins.
        env_config: Options of the environment that are to differ from training's, or that the run
            does not know of. `{}` says that there are none.
        make_env: Your own environment, as for `seedsched.envs.LevelEnv`. It is needed only if the
            run's environments were built in another process.
        wrap: Your wrappers, which are needed in the same case. They replace the run's own `wrap`.
        max_episode_steps: Cut longer episodes, as a `TimeLimit` does. It is required if a wrapper
            or a loop cut the training episodes.
    """
    model = _model_in(path)
    is_checkpoint = isinstance(path, str | os.PathLike)
    is_loaded_policy = hasattr(path, "evaluation_setup")  # callable, but not with a batch
    is_function = callable(path) and not is_loaded_policy
    if not (is_checkpoint or is_function or model):
        raise InvalidArgumentError(
            "evaluate takes the path of a checkpoint, a Stable-Baselines3 model, or a function "
            f"from a batch of observations to actions; got {path!r:.60}"
        )
    for_functions = (config, env_config, make_env, wrap, max_episode_steps)
    if is_checkpoint and (recurrent or any(argument is not None for argument in for_functions)):
        raise InvalidArgumentError(
            "config, recurrent, env_config, make_env, wrap and max_episode_steps are for a "
            "function or a model; a checkpoint has its own settings, so leave these out"
        )
    if not is_checkpoint and config is None:
        raise InvalidArgumentError("pass config=run.config, which says what is held out")
    if is_function and not model:
        if greedy:
            raise InvalidArgumentError("a function chooses its own actions, so leave out `greedy`")
        greedy = False
    if model and isinstance(path, functools.partial):
        greedy = path.keywords["deterministic"]
    folder = _folder_of_checkpoint(path) if is_checkpoint else _run_folder(config)
    last_evaluation = folder.evaluations.repeat() if folder else Repeat()
    options = _options(last_evaluation.options, seed, greedy, num_envs, recurrent)
    if episodes is not None:
        episodes = arguments.whole("episodes", episodes, 1, _MAX_EPISODES)
    elif levels is None or (isinstance(levels, str) and levels in (HELD_OUT, TRAIN)):
        episodes = last_evaluation.episodes

    def play(player: Player, setup: EvaluationSetup) -> Evaluation:
        chosen = HELD_OUT if levels is None else levels
        if levels is None and folder and last_evaluation.listed_at is not None:
            chosen = folder.evaluations.levels_at(*last_evaluation.listed_at, setup.training)
        return evaluate_player(player, setup, episodes, levels=chosen, options=options, gap=gap)

    if isinstance(path, str | os.PathLike):
        policy = load_policy(path, greedy=options.greedy, seed=options.seed)
        if last_evaluation.episodes is None:  # there is no evaluation to repeat
            policy.follow_evaluation_config(greedy)
            options = dataclasses.replace(options, greedy=policy.greedy)
        return play(policy.player(), policy.evaluation_setup)

    assert config is not None
    setup, training, status = _of_folder(folder) if folder else _of_config(config)
    # A log shows that this is the run that trains. Before its first episode, it has no environment
    # from which the evaluation's could differ.
    is_unplayed = training.has_log and status and not (status.episodes or status.pending)
    environment_is_known = training.environments or last_evaluation.environment or is_unplayed
    if not environment_is_known and env_config is None and make_env is None:
        raise InvalidArgumentError(
            "this config does not say how training's environment was built. Pass config=run.config "
            "once the run has one of seedsched's environments, or pass the run's folder. Or "
            "describe the environment with make_env= or env_config=, which is {} for no options"
        )
    given = EnvFactory(dict(env_config or {}), make_env, wrap, cut_at=max_episode_steps)
    given = _with_surroundings(given, model, training, options.recurrent)
    setup = dataclasses.replace(setup, factory=_as_trained(given, training, last_evaluation))
    if model:
        from seedsched.sb3.player import ModelPlayer

        player: Player = ModelPlayer(model, setup, options)
    else:
        player = FunctionPlayer(path, setup, recurrent=options.recurrent, seed=options.seed)
    result = play(player, setup)
    on_training = result if isinstance(levels, str) and levels == TRAIN else result.on_training
    # Training samples its actions, so a greedy policy's return may rightly differ.
    if on_training and status and not options.greedy:
        warn_of_contradiction(on_training, setup.training, status)
    return result


def _model_in(policy: object) -> BaseAlgorithm | None:
    """Return the Stable-Baselines3 model that `policy` is, or whose `predict` it is."""
    if "stable_baselines3" not in sys.modules:  # then there is no such model
        return None
    from stable_baselines3.common.base_class import BaseAlgorithm

    method = policy
    if isinstance(policy, functools.partial) and policy.keywords.keys() == {"deterministic"}:
        method = policy.func
    owner = getattr(method, "__self__", None)
    if isinstance(owner, BaseAlgorithm) and method == owner.predict:
        return owner
    return policy if isinstance(policy, BaseAlgorithm) else None


def _with_surroundings(
    given: EnvFactory, model: BaseAlgorithm | None, training: Training, recurrent: bool
) -> EnvFactory:
    """Add a model's time limit. Refuse a policy that lacks the wrappers or memory of training."""
    around_policy = Surroundings(recurrent=recurrent)
    if model:
        from seedsched.sb3.player import check_wrappers, surroundings

        check_wrappers(model, training, wrap_is_given=given.wrap is not None)
        around_policy = surroundings(model)
    for spec in training.specs:
        lacking = [name for name in spec.wrappers or () if name not in around_policy.wrappers]
        if spec.recurrent and not around_policy.recurrent:
            lacking.append("the memory of its LSTM")
        if lacking and given.wrap is None:
            raise InvalidArgumentError(
                f"the run's model was trained with {' and '.join(lacking)}, which this policy "
                "would play without. Pass the model itself, with its environment, as in "
                f"evaluate(model, config=run.config). Or: {OWN_EVALUATOR}"
            )
    return dataclasses.replace(given, cut_at=given.cut_at or around_policy.cut_at)


def _options(
    defaults: PlayOptions,
    seed: int | None,
    greedy: bool | None,
    num_envs: int | None,
    recurrent: bool | None,
) -> PlayOptions:
    """Check the options that the caller gave, and take the rest from `defaults`."""
    return PlayOptions(
        defaults.seed if seed is None else arguments.whole("seed", seed, 0, _MAX_SEED),
        defaults.greedy if greedy is None else bool(greedy),
        defaults.num_envs if num_envs is None else arguments.whole("num_envs", num_envs, 1),
        defaults.recurrent if recurrent is None else bool(recurrent),
    )


def _run_folder(config: ConfigLike | None) -> RunFolder | None:
    if isinstance(config, str | os.PathLike) and os.path.isdir(config):
        return RunFolder(Path(config))
    return None


def _folder_of_checkpoint(path: object) -> RunFolder | None:
    """Return the run folder that `path` is, or that has `path` among its checkpoints."""
    folder = Path(str(path)).absolute()
    if folder.parent.name == "checkpoints":
        folder = folder.parents[1]
    return RunFolder(folder) if RunFolder(folder).has_own_record() else None


def _of_config(config: ConfigLike) -> _TrainedRun:
    curriculum = Config.of(config)
    training = training_of(curriculum)
    status = training.status(LEVELS_READ)
    return EvaluationSetup(EnvFactory(), curriculum.level_set(), training.ever), training, status


def _of_folder(folder: RunFolder) -> _TrainedRun:
    levels, training = folder.training()
    status = None
    with contextlib.suppress(InvalidArgumentError):  # the run has no checkpoint yet
        snapshot = checkpoints.snapshot_in(folder.path).read_bytes()
        status = open_to_read(snapshot).status(LEVELS_READ)
    evaluation_settings = folder.record()["config"]["train"].get("evaluation") or {}
    held_out = EvaluationConfig(**evaluation_settings).level_set()
    return EvaluationSetup(EnvFactory(), levels, training.ever, held_out), training, status


def _as_trained(given: EnvFactory, training: Training, last_evaluation: Repeat) -> EnvFactory:
    """Complete `given` as in the folder's last evaluation, or else as in training."""
    environment = last_evaluation.environment
    if environment:
        cut_at = given.cut_at or EnvironmentSpec.from_json(environment).cut_at
        as_evaluated = Training(training.ever, (environment,))
        factory = dataclasses.replace(given, cut_at=cut_at).as_in(as_evaluated)
    else:
        factory = given.as_in(training)
    training.check_length(math.inf, factory.spec(training.ever.pools[0].env_name))
    return factory
