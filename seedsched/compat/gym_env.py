"""`make`, which stands in for `gym.make("procgen:...")`."""

from __future__ import annotations

import multiprocessing
import re
import weakref
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from seedsched.compat import spaces
from seedsched.compat.adapter import Adapter
from seedsched.compat.gym3_env import ProcgenGym3Env
from seedsched.compat.rounds import Rounds
from seedsched.envs.engines.base import Info
from seedsched.errors import ConfigError

Options = dict[str, Any]
_ID = re.compile(r"(?:procgen:)?(?P<id>procgen-(?P<game>\w+)(?:-v0)?)")
# The options in which environments that share a curriculum may differ.
_MAY_DIFFER = {"rand_seed", "render_mode", "settings", "on_scalars", "start_again"}
# The environments that `make` has built in this process, each with its options.
_made: weakref.WeakKeyDictionary[ProcgenGym3Env, Options] = weakref.WeakKeyDictionary()


class ToGymEnv(Adapter):
    """One Procgen environment with the old `gym` API, in which `step` returns four values."""

    env: ProcgenGym3Env

    def __init__(self, env: ProcgenGym3Env, id: str) -> None:
        super().__init__(env)
        self.spec = EnvSpec(id, nondeterministic=True)
        self.observation_space = spaces.frame_space()
        self.action_space = spaces.action_space()

    def _frame(self) -> np.ndarray:
        _, observations, _ = self.env.observe()
        return observations["rgb"][0]

    def reset(self, *, seed: int | None = None, options: None = None) -> np.ndarray:
        """Return the current observation. As in Procgen, the next episode has already started."""
        self.seed(seed)
        self.env.reset()
        return self._frame()

    def step(self, action: int) -> tuple[np.ndarray, np.float32, np.bool_, Info]:
        """Take a step. Procgen has no final frame, so a last step repeats the previous frame."""
        previous_frame = self._frame()
        self.env.act([action])
        [reward], observations, [done] = self.env.observe()
        frame = previous_frame if done else observations["rgb"][0]
        return frame, reward, done, self.env.get_info()[0]

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """Return the large picture, if the environment was made with `render_mode="rgb_array"`."""
        return None if mode == "human" else self.env.get_info()[0].get("rgb")


class WithFiveValues(ToGymEnv):
    """`ToGymEnv` with the API of `gym` 0.26.

    `truncated` is always false, since Procgen does not tell a time limit from a death.
    """

    def reset(self, **options: Any) -> tuple[np.ndarray, Info]:  # type: ignore[override]
        return super().reset(**options), {}

    def step(self, action: int) -> tuple[np.ndarray, np.float32, np.bool_, bool, Info]:  # type: ignore[override]
        observation, reward, done, info = super().step(action)
        return observation, reward, done, False, info


def make(
    id: str,
    *,
    max_episode_steps: int | None = None,
    apply_api_compatibility: bool = False,
    disable_env_checker: bool | None = None,
    render: bool = False,
    **options: Any,
) -> ToGymEnv:
    """`gym.make` for Procgen's ids, with the `num_levels` levels scheduled by a curriculum.

        env = make("procgen:procgen-coinrun-v0", num_levels=200, strategy="frontier")

    The result has the old `gym` API, as Procgen's does. Environments that are made with the same
    arguments before any of them steps, as for a `DummyVecEnv`, share one curriculum. They may
    differ in `rand_seed`, and the seed of the first environment is used.

    Args:
        id: Such as "procgen:procgen-coinrun-v0".
        max_episode_steps: As in `gym.make`. It needs the old `gym`.
        apply_api_compatibility: As in `gym` 0.26: `step` returns five values, and `reset` two.
        disable_env_checker: Accepted, since there is no checker.
        render: Refused if true, as is `render_mode="human"`.
        **options: The options of `ProcgenGym3Env`. With `run`, each environment of this process
            gets the next `worker` number.
    """
    match = _ID.fullmatch(str(id))
    if match is None:
        raise ConfigError(
            f"make takes an id such as 'procgen:procgen-coinrun-v0', got {id!r:.60}. For other "
            "environments, use seedsched.envs.LevelEnv"
        )
    if render or options.get("render_mode") == "human":
        raise ConfigError(
            'make opens no window. Pass render_mode="rgb_array" and show what render() returns, '
            "or put gym3's ViewerWrapper around a ProcgenGym3Env"
        )
    adapter_class = WithFiveValues if apply_api_compatibility else ToGymEnv
    gym3_env = _build({"env_name": match["game"], "num_threads": 0, **options})
    env = adapter_class(gym3_env, match["id"])
    gym = spaces.old_gym()
    if gym is not None:
        if max_episode_steps:
            return gym.wrappers.TimeLimit(env, max_episode_steps)
        return gym.Wrapper(env)  # libraries look for a `gym.Env`
    if max_episode_steps:
        raise ConfigError("max_episode_steps needs the old gym's TimeLimit; import gym first")
    return env


def _build(options: Options) -> ProcgenGym3Env:
    """Build an environment. It joins the run and the rounds of an earlier peer, if it has one."""
    if _wants_own_curriculum(options) and multiprocessing.current_process().daemon:
        raise ConfigError(
            "in a subprocess of a vector environment, this curriculum would learn from one "
            "environment alone. Start a daemon with seedsched.serve(), and pass its run and a "
            "worker number for each. If this process is a whole job, pass "
            "run=seedsched.Scheduler(config)"
        )
    env = ProcgenGym3Env(1, **(options | _options_to_join_peer(options)))
    _made[env] = options
    return env


def _options_to_join_peer(options: Options) -> Options:
    """Return the options by which a new environment joins a peer's run. Empty if it has no peer."""
    for peer, peer_options in _made.items():
        if peer.rounds and not peer.closed and _belongs_with(peer.rounds, peer_options, options):
            if options.get("on_scalars") not in (None, peer_options.get("on_scalars")):
                raise ConfigError(
                    "these environments share a run, so give them the same on_scalars: define the "
                    "function once, or pass it to the first alone"
                )
            next_number = max(worker.number for worker in peer.rounds.workers) + 1
            joining = {"run": peer.rounds, "worker": options.get("worker", next_number)}
            if options.get("run") is None:
                joining["rand_seed"] = None  # the first environment's seed is the run's
            return joining
    return {}


def _wants_own_curriculum(options: Options) -> bool:
    asked = any(options.get(name) is not None for name in ("strategy", "out", "on_scalars"))
    return asked and options.get("run") is None


def _belongs_with(rounds: Rounds, peer_options: Options, options: Options) -> bool:
    """Return whether an environment with `options` joins the `rounds` of an earlier environment."""
    if options.get("run") is rounds.run:
        for name, shared in (("steps_per_round", rounds.length), ("out", peer_options.get("out"))):
            if options.get(name, shared) != shared:
                raise ConfigError(f"environments that share a run share its {name}, {shared!r}")
        return True
    seed = options.get("rand_seed")
    if seed is not None and seed == peer_options.get("rand_seed"):
        return False  # the environments of a vector never have the same seed
    compared = {*peer_options, *options} - _MAY_DIFFER
    same_options = all(peer_options.get(name) == options.get(name) for name in compared)
    return same_options and _wants_own_curriculum(options) and not rounds.has_stepped
