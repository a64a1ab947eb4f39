"""`procgen.ProcgenEnv`'s interface, over a curriculum."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seedsched.compat.arguments import (
    ProcgenArgs,
    Strategy,
    Unlimited,
    procgen_action_space,
    procgen_observation_space,
)
from seedsched.config.config import Inexact
from seedsched.core.config import DEFAULT_STRATEGY
from seedsched.core.levels import game_label
from seedsched.core.limits import MAX_LANES, MAX_START_LEVEL
from seedsched.envs.engines.base import Step
from seedsched.envs.engines.libenv import FRAME, LARGE_FRAME
from seedsched.envs.engines.procgen import ProcgenEngine
from seedsched.envs.factory import EnvFactory
from seedsched.envs.level_source import LevelSource, check_render_mode
from seedsched.envs.vector import LaneVectorEnv
from seedsched.errors import ConfigError, InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.logs.run_log import RunLog
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.rows import Episode, RoundSummary
from seedsched.run.run import Run, load_state
from seedsched.run.scheduler import Scheduler
from seedsched.run.worker import Worker

Observations = dict[str, np.ndarray]
StepResult = tuple[Observations, np.ndarray, np.ndarray, list[dict[str, Any]]]
_KIND, _VERSION = "compat.ProcgenEnv", 1
# Arguments of Procgen's that are accepted only while they are off.
_UNSUPPORTED = ("use_sequential_levels", "debug", "debug_mode", "resource_root")

_NO, _YES = np.uint8(0), np.uint8(1)

_LONGEST_WAIT = 2048  # steps past a round's length; then it ends with no scores, and a warning


class ProcgenEnv:
    """`procgen.ProcgenEnv`, with its `num_levels` levels scheduled by a curriculum.

        from seedsched.compat import ProcgenEnv  # was: from procgen import ProcgenEnv
        venv = ProcgenEnv(num_envs=64, env_name="coinrun", num_levels=200, strategy="frontier")

    It has the same observations, infos and methods, and ends its rounds by itself. Without
    `strategy`, `out` or `run` it draws levels evenly, as Procgen does and a test set needs.

    Args:
        num_envs: How many environments to step together.
        env_name: A game, or several with commas between them.
        start_level: The first seed of the training levels.
        distribution_mode: As in Procgen, where the default is "hard".
        render_mode: With "rgb_array", each info has a large picture as "rgb".
        num_levels: The training levels. 0, the default, plays unlimited levels with no curriculum.
        rand_seed: The curriculum's seed. By default a random one, as in Procgen.
        strategy: A name, or a mapping with `name` and options. The default is "frontier" with
            `out`, and otherwise "uniform". One that needs scores, such as "plr", also needs
            `report_values` after each rollout.
        steps_per_round: Calls of `step` in a round: best, your rollout's length. With None, you
            end the rounds yourself, with `venv.run.advance()`, or with `out`, `venv.log.advance()`.
        run: A run to join, such as a daemon's. Its config then chooses the levels.
        worker: The number to join it with. Give each process its own.
        out: A folder for `seedsched report`, `levels`, `diff` and TensorBoard.
        **options: Procgen's others, such as `use_backgrounds`.

    Attributes:
        run, worker: The curriculum, and this environment's handle of it. None for unlimited levels.
        log: The `RunLog` that writes to `out`, or None.
    """

    metadata = {  # noqa: RUF012
        "render.modes": ["human", "rgb_array"],
        "video.frames_per_second": 15,
        "render_modes": ["rgb_array"],
        "render_fps": 15,
    }
    reward_range, spec = (-np.inf, np.inf), None

    def __init__(
        self,
        num_envs: int,
        env_name: str,
        *,
        num_levels: int | None = None,
        start_level: int | None = None,
        distribution_mode: str | None = None,
        rand_seed: int | None = None,
        render_mode: str | None = None,
        strategy: Strategy | None = None,
        steps_per_round: int | None = 256,
        run: Run | None = None,
        worker: int = 0,
        out: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self.num_envs = arguments.whole("num_envs", num_envs, 1, MAX_LANES)
        self.render_mode = check_render_mode(render_mode)
        self.observation_space = procgen_observation_space()
        self.action_space = procgen_action_space()
        for name in _UNSUPPORTED:
            if options.pop(name, None):
                raise ConfigError(f"seedsched does not support Procgen's {name}; remove it")
        if num_levels is not None:
            num_levels = arguments.whole("num_levels", num_levels, 0, MAX_START_LEVEL)
        if steps_per_round is not None:
            steps_per_round = arguments.whole("steps_per_round", steps_per_round, 1)
        args = ProcgenArgs(
            env_name, distribution_mode, num_levels, start_level
        ).without_exploration()
        self._any_seed = rand_seed is None and run is None
        self._even_by_default = strategy is None and out is None and run is None
        seed = secrets.randbits(31) if rand_seed is None else _seed(rand_seed)

        if run is not None:
            args.check_against(run.config, strategy, None if rand_seed is None else seed)
        elif args.num_levels:
            default = "uniform" if self._even_by_default else DEFAULT_STRATEGY
            run = Scheduler(args.config(default if strategy is None else strategy, seed))
        elif strategy is not None or out is not None:
            raise ConfigError(
                "num_levels=0 plays unlimited levels with no curriculum, so it takes no strategy "
                "or out. To train with a curriculum, set num_levels, such as 200"
            )
        self.run = run
        self.worker: Worker | None = None
        self.log: RunLog | None = None
        self._rounds: Rounds | None = None
        self._unlimited: Unlimited | None = None
        if run is None:
            self._unlimited = Unlimited(args, seed, self.num_envs)
            options = {"cache_bytes": 0, **options}  # no level comes twice
            settings: dict[str, object] = {"games": [game_label(*x) for x in args.games()]}
            self._envs = ProcgenStyleVector(self._unlimited, None, self.num_envs, options, settings)
        else:
            self._rounds = rounds = Rounds(run, steps_per_round)
            self.log = rounds.log = None if out is None else RoundsLog(out, rounds)
            self.worker = run.worker(worker, self.num_envs)
            settings = {"steps_per_round": steps_per_round}
            self._envs = rounds.envs = ProcgenStyleVector(
                LevelSource(self.worker), self.worker, self.num_envs, options, settings
            )
        self._actions: np.ndarray | None = None
        self._just_loaded = False
        self._envs.reset()
        if self._even_by_default:
            _say_how_to_turn_the_curriculum_on()

    @property
    def unwrapped(self) -> ProcgenEnv:
        """The environment itself, as `gym`'s wrappers expect."""
        return self

    def seed(self, seed: int | None = None) -> list[None]:
        """Do nothing. Trainers call this, but only `rand_seed` seeds Procgen."""
        return [None] * self.num_envs

    def reset(self) -> Observations:
        """Return the current observations. As in Procgen, this restarts no episode.

        The exception is after a `step` that raised half way.
        """
        self._check_open()
        if self._envs.torn:
            self._envs.reset()
        elif not self._envs.just_began() and not self._just_loaded:
            warnings.warn("reset() restarts no episode, as in Procgen", SeedschedWarning, 2)
        if not self._just_loaded:
            self._envs.forget_steps()
        return {"rgb": self._envs.frames()}

    def step_async(self, actions: ArrayLike) -> None:
        """Take the actions for `step_wait`: one from 0 to 14 for each environment."""
        self._actions = np.asarray(actions).astype(np.int32)

    def step_wait(self) -> StepResult:
        """Return observations, rewards, dones and infos. A lane that is done starts a new level."""
        if self._actions is None:
            raise InvalidArgumentError("call step_async(actions) before each step_wait()")
        actions, self._actions, self._just_loaded = self._actions, None, False
        self._check_open()
        infos: Any
        with defer_interrupts():
            self._end_round_if_due()  # if that failed after the last step
            frames, rewards, terminated, truncated, infos = self._envs.step(actions)
            self._end_round_if_due()
        if self.render_mode is not None:
            for lane, info in enumerate(infos):
                info["rgb"] = self._envs.large_picture(lane)
        return {"rgb": frames}, rewards.astype(np.float32), terminated | truncated, infos

    def _end_round_if_due(self, scored: bool = False) -> None:
        if self._rounds and not self._envs.torn:
            self._rounds.end_if_due(scored)

    def _check_open(self) -> None:
        if self._envs.closed:
            raise InvalidArgumentError(
                "the environment is closed. Save its state before close(), and load one into a "
                "new ProcgenEnv"
            )

    def step(self, actions: ArrayLike) -> StepResult:
        """Call `step_async`, then `step_wait`."""
        self.step_async(actions)
        return self.step_wait()

    def report_values(
        self, values: ArrayLike | None = None, last_values: ArrayLike | None = None, **more: Any
    ) -> None:
        """Score the steps since the last call, as `ProcgenVectorEnv.report_values` does.

        Its keywords are `gamma`, `gae_lambda`, `rewards` (if you normalise them) and `logits`.
        """
        self._check_open()
        with defer_interrupts():
            self._envs.report_values(values, last_values, **more)
            self._end_round_if_due(scored=True)

    def render(self, mode: str = "human") -> np.ndarray | None:
        """With "rgb_array", return the first environment's picture; large with `render_mode`."""
        if mode != "rgb_array":
            return None
        return self._envs.large_picture(0) if self.render_mode else self._envs.frames()[0]

    def state_dict(self) -> dict[str, Any]:
        """Return the episodes and the curriculum as plain data, to put in your checkpoint.

        Raises:
            InexactError: A step was cut short, by an error or a signal other than one Ctrl-C.
        """
        self._check_open()
        self._end_round_if_due()
        state = {"kind": _KIND, "version": _VERSION, "envs": self._envs.state_dict()}
        if self._unlimited:
            return state | {"seed": self._unlimited.seed, "episodes": self._unlimited.episodes[:]}
        assert self.run and self._rounds
        rounds = {"round": self._rounds.current, "steps": self._envs.round_steps}
        return state | rounds | {"run": self.run.state_dict()}

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> None:
        """Continue from a `state_dict()`. `reset()` then returns the observations to act on.

        If this raises, nothing has changed. With `inexact="allow"`, other settings than the saved
        ones, such as `steps_per_round`, get a warning and not an error.
        """
        self._check_open()
        self._check_fits(state)
        loading = self._envs.loading(state["envs"], inexact, run_is_loaded=False)
        with loading as commit, defer_interrupts():
            if self.run is not None and self._rounds is not None:
                # With no strategy named, a saved run that has the usual one goes on with it.
                or_strategy = DEFAULT_STRATEGY if self._even_by_default else None
                load_state(self.run, state["run"], self._any_seed, or_strategy)
                self._rounds.current = state["round"]
                self._envs.round_steps = self._envs.unlogged_steps = state["steps"]
            if self._unlimited:
                self._unlimited.seed, self._unlimited.episodes = state["seed"], state["episodes"][:]
            if not commit():
                self._envs.restart()
            self._actions, self._just_loaded = None, True

    def _check_fits(self, state: dict[str, Any]) -> None:
        arguments.saved_state(state, _KIND, _VERSION)
        if ("seed" in state) != (self.run is None):
            raise SnapshotError("only one of this environment and that state has num_levels=0")
        keys = ("episodes",) if self.run is None else ("run", "round", "steps")
        if missing := [key for key in ("envs", *keys) if key not in state]:
            raise SnapshotError(f"this state is damaged: it lacks {missing[0]!r}")
        if self._unlimited and not self._any_seed and state["seed"] != self._unlimited.seed:
            raise SnapshotError(f"the state has rand_seed={state['seed']}; give that, or none")

    def close(self) -> None:
        """Free the environments. The episodes of an unfinished round still reach `out`."""
        rounds, self._rounds = self._rounds, None
        with contextlib.ExitStack() as stack:
            stack.callback(self._envs.close)
            if rounds and self.log:
                stack.callback(self.log.close)
                trained = self._envs.round_steps and not self._just_loaded
                if trained and isinstance(self.run, Scheduler):
                    rounds.current = self.run.round
                    rounds.end()


@functools.cache
def _say_how_to_turn_the_curriculum_on() -> None:
    logging.getLogger("seedsched").warning(
        "seedsched: a ProcgenEnv with no strategy draws its levels evenly, as Procgen does. For a "
        'curriculum, give the training environment num_levels and strategy="frontier"'
    )


def _seed(rand_seed: int) -> int:
    """Check a seed as Procgen does, which takes any 32-bit number, negative ones too."""
    return arguments.whole("rand_seed", rand_seed, -(2**31), 2**32 - 1) % 2**32


class ProcgenStyleVector(LaneVectorEnv):
    """seedsched's vector environment, with the infos and pictures of Procgen's."""

    def __init__(
        self,
        level_source: LevelSource,
        worker: Worker | None,
        count: int,
        options: dict[str, Any],
        settings: dict[str, object],
    ) -> None:
        """Build the lanes. A saved state must have the same `settings`, as well as `options`."""
        super().__init__(EnvFactory(options).lanes(level_source, worker, range(count)), "same_step")
        self.lanes.settings |= settings
        self.lanes.shows_final = False
        # These are counted within the step, so that no error can come between.
        self.round_steps = self.unlogged_steps = 0

    def _finish_step(self, step: Step, ended: list[int]) -> None:
        super()._finish_step(step, ended)
        self.round_steps += 1
        self.unlogged_steps += 1

    @property
    def torn(self) -> bool:
        return self.lanes.torn

    def forget_steps(self) -> None:
        """Have the next `report_values` cover the steps from here on."""
        if self._steps:
            self._steps.clear()

    def _final(self, slot: int, own: dict[str, Any]) -> dict[str, Any]:
        seed = np.int32(self.lanes.facts["start_level"][slot])
        return {"prev_level_seed": seed, "prev_level_complete": _YES if own.get("success") else _NO}

    def _infos(self, own: dict[int, dict[str, Any]]) -> Any:
        infos = [
            {"prev_level_seed": seed, "prev_level_complete": _NO, "level_seed": seed}
            for seed in self.lanes.facts["start_level"].astype(np.int32)
        ]
        for lane, info in own.items():
            if "prev_level_seed" in info:
                infos[lane] |= info
        return infos

    def frames(self) -> np.ndarray:
        return self._observe()

    def just_began(self) -> bool:
        """Return whether every lane is at the first frame of an episode."""
        return not self.lanes.lengths.any()

    def large_picture(self, lane: int) -> np.ndarray:
        engine = self.lanes.engine
        if isinstance(engine, ProcgenEngine):
            return engine.large_picture(lane)
        scale = LARGE_FRAME[0] // FRAME[0]  # no other engine can draw larger
        return engine.observe_lane(lane).repeat(scale, 0).repeat(scale, 1)


class Rounds:
    """Ends a round every so many steps, for a script that knows nothing of rounds."""

    envs: ProcgenStyleVector

    def __init__(self, run: Run, length: int | None) -> None:
        self.run, self.length = run, length
        self.log: RoundsLog | None = None
        self._live = run.view.live
        self.current = run.round

    def end_if_due(self, scored: bool = False) -> None:
        """End the round if it has its steps. A strategy that needs scores waits for them."""
        if self.length is None or self.envs.round_steps < self.length:
            return
        wait = _LONGEST_WAIT if self.run.view.learner_needs().score else 0
        if scored or self.envs.round_steps >= self.length + wait:
            self.end()

    def end(self) -> None:
        """End the round. Processes that share the run all name it, so that it ends only once."""
        assert self.envs.worker is not None
        self.envs.worker.flush()
        round = None if self._live else self.current  # a live run also turns rounds by itself
        if self.log is None:
            self.began(self.run.advance(round=round))
            return
        if round is not None:  # a faster process may have ended several
            round = max(round, self.run.round - 1)
        self.began(RunLog.advance(self.log, round=round))

    def began(self, summary: RoundSummary) -> RoundSummary:
        self.current, self.envs.round_steps = summary.round, 0
        return summary


class RoundsLog(RunLog):
    """The drop-in's log, which knows how many steps were taken."""

    def __init__(self, folder: str | os.PathLike[str], rounds: Rounds) -> None:
        super().__init__(folder, rounds.run)
        self._rounds = rounds

    def advance(self, env_steps: int | None = None, **more: Any) -> RoundSummary:
        """Do as `RunLog.advance`, for an environment with `steps_per_round=None`."""
        if self._rounds.length is not None:
            raise InvalidArgumentError(
                "this environment ends its rounds by itself. To log figures, call "
                "venv.log.scalars({...}); to end the rounds yourself, pass steps_per_round=None"
            )
        return self._rounds.began(super().advance(env_steps, **more))

    def _count_steps(self, episodes: Sequence[Episode]) -> tuple[int, bool]:
        envs, workers = self._rounds.envs, self._run.status(top=0).workers
        assert envs.worker is not None
        steps = envs.unlogged_steps
        if self._rounds.length is None:  # a script that ends the rounds keeps its processes in step
            return steps * sum(worker.lanes for worker in workers), True
        others = sum(episode.length for episode in episodes if episode.worker != envs.worker.number)
        return steps * envs.num_envs + others, len(workers) == 1

    def _move_log(self) -> None:
        self._rounds.envs.unlogged_steps = 0
        super()._move_log()
