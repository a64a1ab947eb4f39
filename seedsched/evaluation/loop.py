"""The one evaluation loop, behind `evaluate`, `replay` and every trainer's own evaluations."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from seedsched import files
from seedsched.core.hashing import derive_seed
from seedsched.core.levels import Level, LevelSet, Pool, one_of_each_game
from seedsched.envs.engines.base import Engine
from seedsched.envs.engines.gym_engine import refuse_running_statistics
from seedsched.envs.factory import EnvFactory
from seedsched.errors import InvalidArgumentError, missing_extra
from seedsched.evaluation.results import (
    ROWS,
    Evaluation,
    Kind,
    Played,
    PlayOptions,
    kind_of,
    list_fingerprint,
)
from seedsched.evaluation.setup import EvaluationSetup, Levels, spread
from seedsched.repro import generators

_DEFAULT_EPISODES = 100
OWN_EVALUATOR = (
    "Put your wrappers around an environment with levels=run.config.held_out(100), play it with "
    "any evaluator, and take its evaluation()"
)

OnFrame = Callable[[np.ndarray | None], None]

_GIF_WIDTH = 256  # pixels; narrower frames are enlarged by a whole factor
_GIF_FRAME_MILLISECONDS = 70  # Procgen runs at 15 frames a second


class EpisodeSlot(NamedTuple):
    """Where one evaluation episode is played: a lane of the engine, and a row of the batch.

    No two running episodes share a lane or a row.
    """

    number: int  # the episode's place in the evaluation
    lane: int

    @property
    def row(self) -> int:
        return self.number % ROWS


class Timestep(NamedTuple):
    """What an environment returned from a reset or a step."""

    observation: Any
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    # Given at a reset, if the engine has a separate environment for each lane.
    env: gym.Env[Any, Any] | None = None


class Player(Protocol):
    """A policy to evaluate. Within `playing()`, episodes get `begin`, `act` and `observe`."""

    def playing(self) -> AbstractContextManager[None]:
        """Put the policy in evaluation mode for the length of the block."""

    def begin(self, slot: EpisodeSlot, timestep: Timestep) -> None:
        """Start an episode, and forget the episode that was last played in its slot."""

    def act(self, slots: Sequence[EpisodeSlot]) -> Sequence[Any]:
        """Return one action for each of the running episodes."""

    def observe(self, slot: EpisodeSlot, timestep: Timestep) -> None:
        """Take the result of the episode's last action. It is called for the final step too."""


def evaluate_player(
    player: Player,
    setup: EvaluationSetup,
    episodes: int | None = None,
    *,
    levels: Levels = "held_out",
    options: PlayOptions | None = None,
    gap: bool = True,
    look_alikes: bool = True,
) -> Evaluation:
    """Evaluate a player. The arguments are those of `seedsched.evaluate`."""
    options = options or PlayOptions()
    environment = setup.environment

    def evaluate_on(
        chosen: list[Level], pools: Sequence[Pool] = (), shares: Mapping[Kind, float] | None = None
    ) -> Evaluation:
        played = play(player, setup.factory, dict(enumerate(chosen)), options.num_envs)
        result = Evaluation.of(played, LevelSet([*pools, *setup.pools]), shares)
        return dataclasses.replace(result, environment=environment, options=options)

    split = levels.lower().replace("-", "_") if isinstance(levels, str) else None
    if split in ("train", "training"):
        training_levels = spread(setup.training, episodes or _DEFAULT_EPISODES)
        return evaluate_on(training_levels, setup.training.pools)
    if split != "held_out":
        listed, pools = setup.chosen(levels)
        result = evaluate_on(spread(listed, episodes or len(listed)), pools)
        return dataclasses.replace(result, listed=list_fingerprint(listed))

    if not episodes:
        episodes = len(setup.evaluation) if setup.evaluation else _DEFAULT_EPISODES
    held_out = setup.held_out(episodes)
    shares = setup.held_out_shares(held_out)
    result = evaluate_on(held_out, shares=shares)
    if look_alikes:
        count = setup.factory.look_alikes(result.levels, setup.training)
        result = dataclasses.replace(result, look_alikes=count)
    if gap:
        training_levels = counterparts(held_out, setup.training)
        if training_levels:
            on_training = evaluate_on(training_levels, setup.training.pools, shares)
            result = result.with_training(on_training)
    return result


def counterparts(held_out: list[Level], training: LevelSet) -> list[Level]:
    """Return as many training levels of each game and mode as `held_out` has.

    The list is empty if any of those games and modes has no training levels.
    """
    kinds = [kind_of(level) for level in held_out]
    chosen = []
    for kind in dict.fromkeys(kinds):
        pools = [pool for pool in training.pools if (*pool.game, bool(pool.tasks)) == kind]
        if not pools:
            return []
        chosen += spread(LevelSet(pools), kinds.count(kind))
    return chosen


def play(
    player: Player,
    factory: EnvFactory,
    levels: Mapping[int, Level],
    num_envs: int = ROWS,
    watch: OnFrame | None = None,
) -> list[Played]:
    """Play one episode on each of `levels`, whose keys are the episodes' numbers.

    `watch` is given a picture of every step.
    """
    lanes = min(num_envs, ROWS, len(levels))
    if not lanes:
        return []
    factory = dataclasses.replace(
        factory, render_mode="rgb_array" if watch else None, isolated=True
    )
    with (
        generators.preserved(),
        player.playing(),
        contextlib.closing(factory.engine(one_of_each_game(levels.values()), lanes)) as engine,
    ):
        played = _EpisodeLoop(player, engine, lanes, levels, watch).play()
        return sorted(played, key=lambda episode: episode.number)


class _EpisodeLoop:
    """Starts the episodes on an engine's lanes, and steps them together."""

    def __init__(
        self,
        player: Player,
        engine: Engine,
        lanes: int,
        levels: Mapping[int, Level],
        watch: OnFrame | None,
    ) -> None:
        self.player = player
        self.engine = engine
        self.lanes = lanes
        self.levels = levels
        self.watch = watch
        # For each row, the numbers of the episodes that have not started.
        self.queues = [deque(n for n in levels if n % ROWS == row) for row in range(ROWS)]
        self.running: dict[int, EpisodeSlot] = {}  # by lane
        self.actions: list[object] = [None] * lanes
        self.returns = [0.0] * lanes
        self.lengths = [0] * lanes

    def play(self) -> Iterator[Played]:
        while True:
            if len(self.running) < self.lanes:
                self._start_episodes()
            if not self.running:
                return
            actions = self.player.act(list(self.running.values()))
            for lane, action in zip(self.running, actions, strict=True):
                self.actions[lane] = action
            yield from self._step()

    def _start_episodes(self) -> None:
        """Start waiting episodes on the idle lanes, in the rows that are free."""
        busy_rows = {slot.row for slot in self.running.values()}
        queues = [queue for row, queue in enumerate(self.queues) if queue and row not in busy_rows]
        idle_lanes = [lane for lane in range(self.lanes) if lane not in self.running]
        for lane, queue in zip(idle_lanes, queues, strict=False):
            slot = EpisodeSlot(queue.popleft(), lane)
            self.running[lane] = slot
            self.returns[lane] = 0.0
            self.lengths[lane] = 0
            info = self.engine.start(lane, self.levels[slot.number]) | self._level_info(slot)
            env = self.engine.env(lane)
            self.player.begin(slot, Timestep(self._observe(lane), info, env=env))

    def _observe(self, lane: int) -> object:
        if self.watch:
            self.watch(self.engine.render(lane))
        return self.engine.observe_lane(lane)

    def _level_info(self, slot: EpisodeSlot) -> dict[str, str | int | None]:
        level = self.levels[slot.number]
        info: dict[str, str | int | None] = {
            "env_name": level.env_name,
            "distribution_mode": level.distribution_mode,
            "start_level": level.start_level,
        }
        if level.name:
            info["task"] = level.name
        return info

    def _step(self) -> Iterator[Played]:
        space = self.engine.action_space
        # The batch needs a valid action even for a lane that has never played.
        filler = self.actions[next(iter(self.running))]
        actions = [filler if action is None else action for action in self.actions]
        active = np.array([lane in self.running for lane in range(self.lanes)])
        batch = concatenate(space, actions, create_empty_array(space, self.lanes))
        step = self.engine.step(self.engine.checked(batch), active, {})
        for lane, slot in list(self.running.items()):
            timestep = Timestep(
                self._observe(lane),
                step.infos.get(lane, {}) | self._level_info(slot),
                float(step.rewards[lane]),
                bool(step.terminated[lane]),
                bool(step.truncated[lane]),
            )
            self.returns[lane] += timestep.reward
            self.lengths[lane] += 1
            self.player.observe(slot, timestep)
            if timestep.terminated or timestep.truncated:
                del self.running[lane]
                episode_return, success, _ = self.engine.outcome(lane, self.returns[lane])
                level = self.levels[slot.number]
                length = self.lengths[lane]
                yield Played(slot.number, level, episode_return, length, success, timestep.info)


class FunctionPlayer:
    """A `Player` for a function from a batch of observations to a batch of actions.

    The batch always has `ROWS` rows, and an episode keeps its row.

    Attributes:
        envs: By row, the environments of the running episodes.
    """

    def __init__(
        self, function: Callable[..., Any], setup: EvaluationSetup, *, recurrent: bool, seed: int
    ) -> None:
        self._function = function
        self.recurrent = recurrent
        self._seed = seed
        self.envs: dict[int, gym.Env[Any, Any] | None] = {}
        samples = setup.training.samples()
        with generators.preserved(), contextlib.closing(setup.factory.engine(samples, 1)) as engine:
            refuse_running_statistics(engine)
            self._observation_space = engine.observation_space
            self._action_space = engine.action_space
            engine.start(0, samples[0])
            self._filler = engine.observe_lane(0)  # for rows with no episode; zeros may be invalid
        self._batch_action_space = batch_space(self._action_space, ROWS)

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        self._observations = [self._filler] * ROWS
        self._starts = np.ones(ROWS, bool)
        self._state = None
        # `play` restores the global random generators afterwards.
        generators.seed_reversibly(derive_seed(self._seed, "evaluation"))
        yield

    def begin(self, slot: EpisodeSlot, timestep: Timestep) -> None:
        self._observations[slot.row] = timestep.observation
        self._starts[slot.row] = True
        self.envs[slot.row] = timestep.env

    def observe(self, slot: EpisodeSlot, timestep: Timestep) -> None:
        self._observations[slot.row] = timestep.observation
        if timestep.terminated or timestep.truncated:
            del self.envs[slot.row]

    def act(self, slots: Sequence[EpisodeSlot]) -> list[Any]:
        space = self._observation_space
        batch = concatenate(space, self._observations, create_empty_array(space, ROWS))
        if self.recurrent:
            result = self._function(batch, self._state, self._starts)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InvalidArgumentError("a recurrent policy must return (actions, state)")
            actions, self._state = result
            self._starts = np.zeros(ROWS, bool)
        else:
            actions = self._function(batch)
        rows = list(iterate(self._batch_action_space, _as_arrays(actions, self._action_space)))
        return [rows[slot.row] for slot in slots]


def _as_arrays(actions: Any, space: gym.Space[Any]) -> Any:
    """Return a batch of actions in NumPy, nested as `space` is."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _as_arrays(actions[key], part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_as_arrays(*pair) for pair in zip(actions, space, strict=True))
    if isinstance(actions, tuple) and len(actions) != ROWS:
        raise InvalidArgumentError(
            f"the policy returned a tuple of {len(actions)}, but must return only the actions. If "
            "the policy is (observations, state, starts) -> (actions, state), pass recurrent=True"
        )
    array = np.asarray(actions.detach().cpu() if hasattr(actions, "detach") else actions)
    shape = (ROWS, *(space.shape or ()))
    if array.shape not in (shape, (*shape, 1)):
        raise InvalidArgumentError(
            f"the policy gets a batch of {ROWS} observations, and must return actions of shape "
            f"{shape}, but it returned {array.shape}"
        )
    if isinstance(space, gym.spaces.Discrete) and array.dtype.kind not in "iub":
        raise InvalidArgumentError(f"the policy must return whole numbers, not {array.dtype}")
    return array.reshape(shape)


def save_gif(player: Player, factory: EnvFactory, level: Level, output: Path) -> Played:
    """Play one episode on the level, and write its frames to `output`."""
    try:
        from PIL import Image
    except ImportError:
        raise missing_extra("Pillow", "report") from None
    frames: list[Image.Image] = []

    def watch(frame: np.ndarray | None) -> None:
        if frame is None:
            raise InvalidArgumentError("the environment must be made with render_mode='rgb_array'")
        image = Image.fromarray(frame).quantize()
        zoom = max(1, _GIF_WIDTH // image.width)
        frames.append(
            image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        )

    [played] = play(player, factory, {0: level}, watch=watch)
    gif = io.BytesIO()
    frames[0].save(
        gif,
        "GIF",
        save_all=True,
        append_images=frames[1:],
        duration=_GIF_FRAME_MILLISECONDS,
        loop=0,
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(output, gif.getvalue())
    return played
