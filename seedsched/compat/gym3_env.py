"""`procgen.ProcgenGym3Env` over a curriculum. As in Procgen, the other drop-ins wrap it."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from seedsched.compat import lane_states, spaces
from seedsched.compat.arguments import ProcgenArgs, Strategy
from seedsched.compat.rounds import Rounds, RoundsLog
from seedsched.config.config import Inexact
from seedsched.core.config import DEFAULT_STRATEGY
from seedsched.core.hashing import fingerprint
from seedsched.core.levels import Level, game_label
from seedsched.core.limits import MAX_LANES, MAX_START_LEVEL
from seedsched.envs.engines.base import Info
from seedsched.envs.engines.libenv import FRAME, LARGE_FRAME
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.episode_record import EpisodeRecord
from seedsched.envs.factory import EnvFactory, check_render_mode
from seedsched.envs.lanes import Lanes, Stepped
from seedsched.envs.playlist import Playlist
from seedsched.envs.saving import State
from seedsched.errors import ConfigError, InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.evaluation.results import Evaluation
from seedsched.logs.run_log import RunLog
from seedsched.logs.sinks import OnScalars
from seedsched.migrations.checkpoints import upgrade_drop_in
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.run import Run
from seedsched.run.scheduler import Scheduler
from seedsched.run.worker import Worker

if TYPE_CHECKING:
    from gym3.types import ValType

Observations = dict[str, np.ndarray]
_KIND = "compat.ProcgenEnv"
_VERSION = 3
_NOT_COMPLETE = np.uint8(0)
# Arguments of Procgen's that are accepted only while they are off.
_UNSUPPORTED = ("use_sequential_levels", "debug", "debug_mode", "resource_root")
# The keys that stand for each action, from 0 to 14.
_KEYS: tuple[tuple[str, ...], ...] = (
    ("LEFT", "DOWN"),
    ("LEFT",),
    ("LEFT", "UP"),
    ("DOWN",),
    (),
    ("UP",),
    ("RIGHT", "DOWN"),
    ("RIGHT",),
    ("RIGHT", "UP"),
    ("D",),
    ("A",),
    ("W",),
    ("S",),
    ("Q",),
    ("E",),
)


class ProcgenGym3Env:
    """`procgen.ProcgenGym3Env`, with its `num_levels` levels scheduled by a curriculum.

        from seedsched.compat import ProcgenGym3Env  # was: from procgen import ProcgenGym3Env
        env = ProcgenGym3Env(num=64, env_name="coinrun", num_levels=200, strategy="frontier")

    It has the same observations, infos and methods, and ends its rounds by itself. Without
    `strategy`, `out` or `run` it draws levels evenly, as Procgen does and a test set needs.

    Args:
        num: How many environments to step together.
        env_name: A game, or several with commas between them.
        num_levels: The training levels. 0, the default, plays unlimited levels with no curriculum.
        start_level: The first seed of the training levels.
        distribution_mode: As in Procgen, where the default is "hard".
        rand_seed: The curriculum's seed. By default a random seed, as in Procgen.
        render_mode: With "rgb_array", each info has a large picture as "rgb".
        strategy: A name or a class, or a mapping with `name` and options. The default is
            "frontier" with `out`, and otherwise "uniform". A strategy that needs scores, such as
            "plr", also needs `report_values` after each rollout.
        steps_per_round: Steps in a round: best, your rollout's length. With None, you end the
            rounds yourself, with `env.log.advance()` if there is a log, or `env.run.advance()`.
        run: A run to join, such as a daemon's. Its config then chooses the levels.
        worker: The worker number with which to join `run`. Give each process its own number.
        out: A folder for `seedsched report`, `levels`, `diff` and TensorBoard.
        settings: Your hyperparameters, such as `vars(args)`, to record in `out`.
        on_scalars: Your own logger, as for `RunLog`. It needs no `out`.
        start_again: If `out` holds a run whose state was not loaded, set that run aside. Without
            this, such a folder is refused.
        **options: Procgen's other options, such as `use_backgrounds`.

    Attributes:
        run, worker: The curriculum, and this environment's handle of it. None for unlimited levels.
    """

    def __init__(
        self,
        num: int,
        env_name: str,
        *,
        num_levels: int | None = None,
        start_level: int | None = None,
        distribution_mode: str | None = None,
        rand_seed: int | None = None,
        render_mode: str | None = None,
        strategy: Strategy | None = None,
        steps_per_round: int | None = 256,
        run: Run | Rounds | None = None,
        worker: int = 0,
        out: str | os.PathLike[str] | None = None,
        settings: Mapping[str, object] | None = None,
        on_scalars: OnScalars | None = None,
        start_again: bool = False,
        **options: Any,
    ) -> None:
        self.num = arguments.whole("the number of environments", num, 1, MAX_LANES)
        self.render_mode = check_render_mode(render_mode)
        self.combos = self.get_combos()
        for name in _UNSUPPORTED:
            if options.pop(name, None):
                raise ConfigError(f"seedsched does not support Procgen's {name}; remove it")
        if num_levels is not None:
            num_levels = arguments.whole("num_levels", num_levels, 0, MAX_START_LEVEL)
        if steps_per_round is not None:
            steps_per_round = arguments.whole("steps_per_round", steps_per_round, 1)
        args = ProcgenArgs(env_name, distribution_mode, num_levels, start_level)
        args = args.without_exploration()
        self.has_seed = rand_seed is not None or run is not None
        self._uniform_by_default = strategy is None and out is None and run is None
        seed = secrets.randbits(31) if rand_seed is None else _checked_seed(rand_seed)

        rounds = None
        if run is not None:
            rounds = run if isinstance(run, Rounds) else Rounds(run, steps_per_round)
            args.check_against(rounds.run.config, strategy, None if rand_seed is None else seed)
        elif args.num_levels:
            default = "uniform" if self._uniform_by_default else DEFAULT_STRATEGY
            config = args.config(default if strategy is None else strategy, seed)
            rounds = Rounds(Scheduler(config), steps_per_round, any_seed=rand_seed is None)
        elif not self._uniform_by_default or on_scalars is not None:
            raise ConfigError(
                "num_levels=0 plays unlimited levels with no curriculum, so it takes no strategy, "
                "out or on_scalars. Leave these three out of a test environment. To train with a "
                "curriculum, set num_levels=1_000_000, which is as good as unlimited, or the "
                "papers' 200"
            )
        self.rounds = rounds
        self.run: Run | None = rounds.run if rounds else None
        self.worker: Worker | None = None
        if rounds and rounds.log is None and (out is not None or on_scalars is not None):
            rounds.log = RoundsLog(out, rounds, settings, on_scalars, start_again)
        if rounds:
            self.worker = rounds.run.worker(worker, self.num)
        is_test_set = strategy in (None, "uniform") and out is None and run is None
        self._lanes = self._build_lanes(args, options, is_test_set)
        self._restart([seed] * self.num)
        if rounds and self.worker:
            rounds.join(self.worker)
        if self._uniform_by_default:
            _say_how_to_turn_the_curriculum_on()

    def _build_lanes(self, args: ProcgenArgs, options: dict[str, Any], is_test_set: bool) -> Lanes:
        """Build the lanes. Only a test set keeps its episodes for `evaluation`."""
        slots = range(self.num)
        playlist = Playlist([Level(*game, 0) for game in args.games()], slots)
        source: Worker | Playlist
        settings: dict[str, object]  # a loaded state must have the same
        record = None
        if self.rounds and self.worker:
            factory = EnvFactory(options)
            source = self.worker
            settings = {"steps_per_round": self.rounds.length}
            if is_test_set:
                listed = fingerprint(self.rounds.run.config.to_dict()["levels"])
                record = EpisodeRecord(factory, playlist, listed=listed)
        else:
            factory = EnvFactory({"cache_bytes": 0, **options})  # no level comes twice
            source = playlist
            settings = {"games": [game_label(*game) for game in args.games()]}
            record = EpisodeRecord(factory, playlist)
        return Lanes(
            factory,
            source,
            slots,
            "same_step",
            record=record,
            settings=settings,
            takes_values=True,
            shows_final=False,
        )

    @property
    def log(self) -> RunLog | None:
        """The `RunLog` that serves `out` and `on_scalars`, or None."""
        return self.rounds.log if self.rounds else None

    @functools.cached_property
    def ob_space(self) -> ValType:
        """gym3's type of an observation. Only this, `ac_space` and gym3's wrappers need gym3."""
        return spaces.gym3_types()[0]

    @functools.cached_property
    def ac_space(self) -> ValType:
        """gym3's type of an action."""
        return spaces.gym3_types()[1]

    @property
    def closed(self) -> bool:
        """Whether `close()` was called."""
        return self._lanes.closed

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidArgumentError(
                "the environment is closed, which frees it. Call close() only after its last use "
                "and its last save, or build a new environment"
            )

    def _restart(self, seeds: list[int] | None = None) -> None:
        self._lanes.reset(seeds)
        # A new Procgen reports no reward, and a previous level 0 that was not completed.
        self._set_last_steps([(0.0, (0, False))] * self.num)

    def _set_last_steps(self, steps: Sequence[tuple[float, tuple[int, bool] | None]]) -> None:
        """Set each lane's last step: its reward, and the seed and success if an episode ended."""
        self._rewards = np.array([reward for reward, _ in steps])
        self._ended = {lane: ended for lane, (_, ended) in enumerate(steps) if ended}

    def _note_step(self, step: Stepped) -> None:
        """Remember a step, since `observe` and `get_info` may ask about it any number of times."""
        self._rewards = step.rewards
        self._ended = {
            lane: (info["start_level"], info.get("success", False))
            for lane, (info, _) in step.ended.items()
        }
        if self.rounds and self.worker:
            self.rounds.count_step(self.worker.number)

    def _end_round_if_due(self, scored: bool = False) -> None:
        if self.rounds and not self._lanes.inconsistent:
            self.rounds.end_if_due(scored)

    def act(self, ac: ArrayLike) -> None:
        """Take a step, with an action from 0 to 14 for each environment."""
        self._check_open()
        with defer_interrupts():
            self._end_round_if_due()  # in case ending the round failed after the last step
            self._lanes.step(np.asarray(ac).astype(np.int32), self._note_step)
            self._end_round_if_due()

    def observe(self) -> tuple[np.ndarray, Observations, np.ndarray]:
        """Return the last step's rewards, the observations, and which of them begin an episode."""
        self._check_open()
        frames = self._lanes.engine.observe()
        firsts = self._lanes.lengths == 0
        return self._rewards.astype(np.float32), {"rgb": frames}, firsts

    def get_info(self) -> list[Info]:
        """Return Procgen's info of each environment."""
        self._check_open()
        infos: list[Info] = [
            {"prev_level_seed": seed, "prev_level_complete": _NOT_COMPLETE, "level_seed": seed}
            for seed in self._lanes.facts["start_level"].astype(np.int32)
        ]
        for lane, (seed, complete) in self._ended.items():
            infos[lane]["prev_level_seed"] = np.int32(seed)
            infos[lane]["prev_level_complete"] = np.uint8(complete)
        if self.render_mode is not None:
            for lane, info in enumerate(infos):
                info["rgb"] = self._large_picture(lane)
        return infos

    def _large_picture(self, lane: int) -> np.ndarray:
        engine = self._lanes.engine
        if isinstance(engine, ProcgenEngine):
            return engine.large_picture(lane)
        scale = LARGE_FRAME[0] // FRAME[0]  # no other engine can draw larger
        return engine.observe_lane(lane).repeat(scale, 0).repeat(scale, 1)

    def reset(self, *, new_rollout: bool = False) -> None:
        """Restart no episode, as in Procgen, unless a step raised half way.

        With `new_rollout`, the next `report_values` covers the steps from here on. So does the next
        `evaluation`, if an episode is under way.
        """
        self._check_open()
        if self._lanes.inconsistent:
            self._restart()
        elif not self._lanes.just_loaded:
            under_way = bool(self._lanes.lengths.any())
            if under_way:
                message = "reset() restarts no episode, as in Procgen"
                warnings.warn(message, SeedschedWarning, stacklevel=3)
            if new_rollout:
                self._lanes.begin_rollout(new_evaluation=under_way)

    def evaluation(self) -> Evaluation:
        """Return what a test environment has played, as `ProcgenVectorEnv.evaluation` does.

        A test environment is one with no curriculum, `out` or `run`.
        """
        return self._lanes.evaluation()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method by its name. This is how a call gets through gym3's wrappers."""
        return getattr(self, method)(*args, **kwargs)

    def call_c_func(self, name: str, *args: object) -> NoReturn:
        """Refuse: the environments are not in one instance of Procgen's library."""
        raise InvalidArgumentError(
            f"Procgen's C function {name!r} cannot be called; use get_state() and set_state()"
        )

    def get_combos(self) -> list[tuple[str, ...]]:
        """Return the keys that stand for each action."""
        return list(_KEYS)

    def keys_to_act(self, keys_list: Sequence[Sequence[str]]) -> list[np.ndarray | None]:
        """Return, for each list of pressed keys, the action that uses most of them."""

        def action(pressed: set[str]) -> np.ndarray:
            fitting = [keys for keys in _KEYS if pressed.issuperset(keys)]
            return np.array([_KEYS.index(max(fitting, key=len))])

        return [action(set(pressed)) for pressed in keys_list]

    def report_values(
        self, values: ArrayLike | None = None, last_values: ArrayLike | None = None, **more: Any
    ) -> None:
        """Score the steps since the last call, as `ProcgenVectorEnv.report_values` does.

        Its keywords are `gamma`, `gae_lambda`, `rewards` and `logits`.
        """
        self._check_open()
        with defer_interrupts():
            self._lanes.report_values(values, last_values, **more)
            self._end_round_if_due(scored=True)

    def get_state(self) -> list[bytes]:
        """Return each environment's state, for `set_state`. The format is not Procgen's."""
        return lane_states.split(self.state_dict())

    def set_state(self, states: Sequence[bytes]) -> None:
        """Put each environment in a state from `get_state`, to play on as the saved one did.

        With `num_levels=0`, any state of the same game fits any environment. Otherwise the states
        must be one whole list from `get_state`. A curriculum takes states only before its first
        step, and resumes from them. The states are pickles, so load only your own.
        """
        if self.rounds is None:
            self._load(lane_states.put_into(self.state_dict(), states), None, any_seed=True)
        elif self._uniform_by_default or not self.rounds.has_stepped:
            self._load(lane_states.joined(states), None, any_seed=True)
        else:
            raise InvalidArgumentError(
                "after set_state, the curriculum would count episodes twice. To search from a "
                "state, set it on a second environment with num_levels=0. To take the curriculum "
                "back as well, use state_dict() and load_state_dict()"
            )

    def state_dict(self) -> State:
        """Return the episodes and the curriculum as plain data, to put in your checkpoint.

        Raises:
            InexactError: A step was cut short, by an error or a signal other than one Ctrl-C.
        """
        self._check_open()
        self._end_round_if_due()
        rewards = self._rewards.tolist()
        state = {
            "kind": _KIND,
            "version": _VERSION,
            "envs": self._lanes.state_dict(),
            "last_steps": [(reward, self._ended.get(lane)) for lane, reward in enumerate(rewards)],
        }
        if self.rounds:
            state |= self.rounds.state_dict()
        return state

    def load_state_dict(self, state: State, *, inexact: Inexact | None = None) -> None:
        """Continue from a `state_dict()`. `observe()` then returns what to act on.

        If this raises, nothing has changed. With `inexact="allow"`, other settings than the saved
        ones, such as `steps_per_round`, get a warning and not an error.
        """
        self._load(state, inexact, any_seed=self.rounds is None or self.rounds.any_seed)

    def _load(self, state: State, inexact: Inexact | None, any_seed: bool) -> None:
        self._check_open()
        state = self._checked(state)
        with self._lanes.loading(state["envs"], inexact) as commit, defer_interrupts():
            if self.rounds and self.worker:
                self.rounds.load(
                    state, self.worker, any_seed, any_strategy=self._uniform_by_default
                )
            commit()
            self._set_last_steps(state["last_steps"])

    def _checked(self, state: State) -> State:
        """Return the state in the current format. Raise if it is of another kind of environment."""
        arguments.saved_state(state, _KIND, _VERSION)
        if "run" in state and self.run is None:
            raise SnapshotError("the state has a curriculum, but this environment has num_levels=0")
        if "run" not in state and self.run is not None:
            raise SnapshotError("the state has num_levels=0, but this environment has a curriculum")
        state = upgrade_drop_in(state, self.num, self.worker.number if self.worker else 0)
        required = ["envs", "last_steps"]
        if self.run:
            required += ["round", "steps", "stepping"]
        for key in required:
            if key not in state:
                raise SnapshotError(f"this state is damaged: it lacks {key!r}")
        return state

    def close(self) -> None:
        """Free the environments. The episodes of an unfinished round still reach the log."""
        if not self.closed:
            with contextlib.closing(self._lanes):
                if self.rounds:
                    self.rounds.leave()


@functools.cache
def _say_how_to_turn_the_curriculum_on() -> None:
    logging.getLogger("seedsched").warning(
        "seedsched: an environment with no strategy draws its levels evenly, as Procgen does. For "
        'a curriculum, give the training environment num_levels and strategy="frontier"'
    )


def _checked_seed(rand_seed: int) -> int:
    """Check a seed as Procgen does, which takes any 32-bit integer, signed or unsigned."""
    return arguments.whole("rand_seed", rand_seed, -(2**31), 2**32 - 1) % 2**32
