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
from seedsched.compat.arguments import ProcgenArgs, Strategy, Unlimited
from seedsched.compat.lanes import Info, ProcgenLanes
from seedsched.compat.rounds import Rounds, RoundsLog
from seedsched.config.config import Inexact
from seedsched.core.config import DEFAULT_STRATEGY
from seedsched.core.levels import game_label
from seedsched.core.limits import MAX_LANES, MAX_START_LEVEL
from seedsched.envs.level_source import LevelSource, check_render_mode
from seedsched.errors import ConfigError, InvalidArgumentError, SeedschedWarning, SnapshotError
from seedsched.logs.run_log import OnScalars, RunLog
from seedsched.migrations.checkpoints import upgrade_drop_in
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.run import Run
from seedsched.run.scheduler import Scheduler
from seedsched.run.worker import Worker

if TYPE_CHECKING:
    from gym3.types import ValType

Observations = dict[str, np.ndarray]
_KIND, _VERSION = "compat.ProcgenEnv", 2
# Arguments of Procgen's that are accepted only while they are off.
_UNSUPPORTED = ("use_sequential_levels", "debug", "debug_mode", "resource_root")
_MOVES = [(*x, *y) for x in (["LEFT"], [], ["RIGHT"]) for y in (["DOWN"], [], ["UP"])]
_KEYS = (*_MOVES, *((key,) for key in "DAWSQE"))  # of each action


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
        rand_seed: The curriculum's seed. By default a random one, as in Procgen.
        render_mode: With "rgb_array", each info has a large picture as "rgb".
        strategy: A name or a class, or a mapping with `name` and options. The default is
            "frontier" with `out`, and otherwise "uniform". One that needs scores, such as "plr",
            also needs `report_values` after each rollout.
        steps_per_round: Steps in a round: best, your rollout's length. With None, you end the
            rounds yourself, with `env.log.advance()` if there is a log, or `env.run.advance()`.
        run: A run to join, such as a daemon's. Its config then chooses the levels.
        worker: The number to join it with. Give each process its own.
        out: A folder for `seedsched report`, `levels`, `diff` and TensorBoard.
        settings: Your hyperparameters, such as `vars(args)`, to record in `out`.
        on_scalars: Your own logger, such as `wandb.log`, as for `RunLog`. It needs no `out`.
        **options: Procgen's others, such as `use_backgrounds`.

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
        **options: Any,
    ) -> None:
        self.num = arguments.whole("the number of environments", num, 1, MAX_LANES)
        self.render_mode, self.combos = check_render_mode(render_mode), self.get_combos()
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
        self.has_seed = rand_seed is not None or run is not None
        self._even_by_default = strategy is None and out is None and run is None
        seed = secrets.randbits(31) if rand_seed is None else _seed(rand_seed)

        rounds = None
        if run is not None:
            rounds = run if isinstance(run, Rounds) else Rounds(run, steps_per_round)
            args.check_against(rounds.run.config, strategy, None if rand_seed is None else seed)
        elif args.num_levels:
            default = "uniform" if self._even_by_default else DEFAULT_STRATEGY
            config = args.config(default if strategy is None else strategy, seed)
            rounds = Rounds(Scheduler(config), steps_per_round, any_seed=rand_seed is None)
        elif not self._even_by_default or on_scalars is not None:
            raise ConfigError(
                "num_levels=0 plays unlimited levels with no curriculum, so it takes no strategy, "
                "out or on_scalars. Leave those out of a test environment. To train with a "
                "curriculum, set num_levels=1_000_000, which is as good as unlimited, or the "
                "papers' 200"
            )
        self.rounds = rounds
        self.run: Run | None = rounds.run if rounds else None
        self.worker: Worker | None = None
        self._unlimited: Unlimited | None = None
        if rounds is None:
            self._unlimited = Unlimited(args, seed, self.num)
            options = {"cache_bytes": 0, **options}  # no level comes twice
            fixed: dict[str, object] = {"games": [game_label(*game) for game in args.games()]}
            self._envs = ProcgenLanes(self._unlimited, None, self.num, options, fixed)
        else:
            if rounds.log is None and (out is not None or on_scalars is not None):
                rounds.log = RoundsLog(out, rounds, settings, on_scalars)
            self.worker = rounds.run.worker(worker, self.num)
            source, fixed = LevelSource(self.worker), {"steps_per_round": rounds.length}
            self._envs = ProcgenLanes(source, self.worker, self.num, options, fixed)
            self._envs.count_step = functools.partial(rounds.count_step, self.worker.number)
            rounds.join(self.worker)
        self._just_loaded = False
        if self._even_by_default:
            _say_how_to_turn_the_curriculum_on()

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
        return self._envs.closed

    def _check_open(self) -> None:
        if self._envs.closed:
            raise InvalidArgumentError(
                "the environment is closed, which frees it. Call close() only after its last use "
                "and its last save, or build a new one"
            )

    def _end_round_if_due(self, scored: bool = False) -> None:
        if self.rounds and not self._envs.lanes.torn:
            self.rounds.end_if_due(scored)

    def act(self, ac: ArrayLike) -> None:
        """Take a step, with an action from 0 to 14 for each environment."""
        self._check_open()
        self._just_loaded = False
        with defer_interrupts():
            self._end_round_if_due()  # if that failed after the last step
            self._envs.act(np.asarray(ac).astype(np.int32))
            self._end_round_if_due()

    def observe(self) -> tuple[np.ndarray, Observations, np.ndarray]:
        """Return the last step's rewards, the observations, and which of them begin an episode."""
        self._check_open()
        envs = self._envs
        return envs.rewards.astype(np.float32), {"rgb": envs.frames()}, envs.firsts()

    def get_info(self) -> list[Info]:
        """Return Procgen's info of each environment."""
        self._check_open()
        infos = self._envs.infos()
        if self.render_mode is not None:
            for lane, info in enumerate(infos):
                info["rgb"] = self._envs.large_picture(lane)
        return infos

    def reset(self, *, new_rollout: bool = False) -> None:
        """Restart no episode, as in Procgen, unless a step raised half way.

        With `new_rollout`, the next `report_values` covers the steps from here on.
        """
        self._check_open()
        if self._envs.lanes.torn:
            with defer_interrupts():
                self._envs.restart()
        elif not self._just_loaded:
            if not self._envs.firsts().all():
                warnings.warn("reset() restarts no episode, as in Procgen", SeedschedWarning, 3)
            if new_rollout:
                self._envs.forget_steps()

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

        Its keywords are `gamma`, `gae_lambda`, `rewards` (if you normalise them) and `logits`.
        """
        self._check_open()
        with defer_interrupts():
            self._envs.report_values(values, last_values, **more)
            self._end_round_if_due(scored=True)

    def get_state(self) -> list[bytes]:
        """Return each environment's state, for `set_state`. The format is not Procgen's."""
        return lane_states.split(self.state_dict())

    def set_state(self, states: Sequence[bytes]) -> None:
        """Put each environment in a state from `get_state`. It then plays on as that one did.

        With `num_levels=0`, any state of the same game fits any environment. Otherwise the states
        must be one whole list from `get_state`. A curriculum takes them only before its first step,
        and resumes with them. They are pickles, so load only your own.
        """
        if self.rounds is None:
            self._load(lane_states.put_into(self.state_dict(), states), None, any_seed=True)
        elif self._even_by_default or not self.rounds.has_stepped:
            self._load(lane_states.joined(states), None, any_seed=True)
        else:
            raise InvalidArgumentError(
                "after set_state, the curriculum would count episodes twice. To search from a "
                "state, set it on a second environment with num_levels=0. To take the curriculum "
                "back as well, use state_dict() and load_state_dict()"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the episodes and the curriculum as plain data, to put in your checkpoint.

        Raises:
            InexactError: A step was cut short, by an error or a signal other than one Ctrl-C.
        """
        self._check_open()
        self._end_round_if_due()
        state = {
            "kind": _KIND,
            "version": _VERSION,
            "envs": self._envs.state_dict(),
            "last_steps": self._envs.last_steps(),
        }
        if self._unlimited:
            return state | {"seed": self._unlimited.seed, "streams": self._unlimited.streams[:]}
        assert self.rounds
        return state | self.rounds.state_dict()

    def load_state_dict(self, state: dict[str, Any], *, inexact: Inexact | None = None) -> None:
        """Continue from a `state_dict()`. `observe()` then returns what to act on.

        If this raises, nothing has changed. With `inexact="allow"`, other settings than the saved
        ones, such as `steps_per_round`, get a warning and not an error.
        """
        self._load(state, inexact, self.rounds.any_seed if self.rounds else not self.has_seed)

    def _load(self, state: dict[str, Any], inexact: Inexact | None, any_seed: bool) -> None:
        self._check_open()
        state = self._checked(state, any_seed)
        loading = self._envs.loading(state["envs"], inexact, run_is_loaded=False)
        with loading as commit, defer_interrupts():
            if self.rounds and self.worker:
                # With no strategy named, a saved run that has the usual one goes on with it.
                or_strategy = DEFAULT_STRATEGY if self._even_by_default else None
                self.rounds.load(state, self.worker, any_seed, or_strategy)
            if self._unlimited:
                self._unlimited.seed, self._unlimited.streams = state["seed"], state["streams"][:]
            if commit():
                self._envs.set_last_steps(state["last_steps"])
            else:
                self._envs.restart()
            self._just_loaded = True

    def _checked(self, state: dict[str, Any], any_seed: bool) -> dict[str, Any]:
        """Return the state in today's format, or raise if it is not of such an environment."""
        arguments.saved_state(state, _KIND, _VERSION)
        if ("seed" in state) != (self.run is None):
            raise SnapshotError("only one of this environment and that state has num_levels=0")
        state = upgrade_drop_in(state, self.num, self.worker.number if self.worker else 0)
        keys = ("streams",) if self.run is None else ("run", "round", "steps", "stepping")
        if missing := [key for key in ("envs", "last_steps", *keys) if key not in state]:
            raise SnapshotError(f"this state is damaged: it lacks {missing[0]!r}")
        if self._unlimited and not any_seed and state["seed"] != self._unlimited.seed:
            raise SnapshotError(f"the state has rand_seed={state['seed']}; give that, or none")
        return state

    def close(self) -> None:
        """Free the environments. The episodes of an unfinished round still reach the log."""
        if not self.closed:
            with contextlib.closing(self._envs):
                if self.rounds:
                    self.rounds.leave()


@functools.cache
def _say_how_to_turn_the_curriculum_on() -> None:
    logging.getLogger("seedsched").warning(
        "seedsched: an environment with no strategy draws its levels evenly, as Procgen does. For "
        'a curriculum, give the training environment num_levels and strategy="frontier"'
    )


def _seed(rand_seed: int) -> int:
    """Check a seed as Procgen does, which takes any 32-bit number, negative ones too."""
    return arguments.whole("rand_seed", rand_seed, -(2**31), 2**32 - 1) % 2**32
