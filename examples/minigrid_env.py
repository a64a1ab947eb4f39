"""Your own environment: a function from a level to a Gymnasium environment, shown on MiniGrid.

python examples/minigrid_env.py

The same function is `make_env` to with_curriculum(), and `train.make_env` in a config.
"""

import gymnasium as gym
import numpy as np
from minigrid.core.constants import OBJECT_TO_IDX  # importing minigrid registers its ids

import seedsched
from seedsched.envs import LevelEnv

_WALL, _LAVA, _GOAL, _DOOR, _KEY = map(OBJECT_TO_IDX.get, ("wall", "lava", "goal", "door", "key"))
_KINDS = [_WALL, _LAVA, _GOAL]


def _small_view(level):
    spec = gym.spec(level.env_name)  # given the id of an older version, make() warns every time
    return gym.make(spec, max_steps=100, agent_view_size=5, disable_env_checker=True)


def make_env(level):
    """seedsched then resets it with seed=level.start_level, which lays out the grid."""
    env = _small_view(level)
    env.action_space = gym.spaces.Discrete(3)  # left, right, forward
    space = gym.spaces.Box(0, 1, (5 * 5 * len(_KINDS),), np.float32)
    return gym.wrappers.TransformObservation(
        env, lambda o: np.float32(o["image"][..., :1] == _KINDS).ravel(), space
    )


def make_rooms(level):
    """For MultiRoom, where the agent sees walls, the goal and doors, and can open a door."""
    env = _small_view(level)
    env = gym.wrappers.TransformAction(env, (0, 1, 2, 5).__getitem__, gym.spaces.Discrete(4))

    def seen(observation):
        kind, shut = observation["image"][..., 0], observation["image"][..., 2] > 0
        return np.float32([kind == _WALL, kind == _GOAL, kind == _DOOR, shut]).ravel()

    return gym.wrappers.TransformObservation(env, seen, gym.spaces.Box(0, 1, (100,), np.float32))


def make_keys(level):
    """For DoorKey, where the agent must also pick up a key, which it then sees in its own cell."""
    env = _small_view(level)
    env = gym.wrappers.TransformAction(env, (0, 1, 2, 3, 5).__getitem__, gym.spaces.Discrete(5))

    def seen(observation):
        kind, shut = observation["image"][..., 0], observation["image"][..., 2] > 0
        return np.float32([*(kind == k for k in (_WALL, _GOAL, _DOOR, _KEY)), shut]).ravel()

    return gym.wrappers.TransformObservation(env, seen, gym.spaces.Box(0, 1, (125,), np.float32))


if __name__ == "__main__":
    pools = [
        {"env_name": f"MiniGrid-{task}-v0", "num_levels": 10, "success_return": 0.01}
        for task in ("Empty-Random-5x5", "LavaGapS7")
    ]
    run = seedsched.Scheduler(seedsched.Config(levels=pools, strategy="frontier"))
    env, rng = LevelEnv(run.worker(0), make_env), np.random.default_rng(0)
    for _ in range(10):
        for _ in range(20):
            env.reset()
            while not any(env.step(rng.integers(3))[2:4]):
                pass
        run.advance()
    for row in run.status(top=3).top_levels:
        print(
            f"{row.level}: a random agent solved {row.success_rate:.0%} of {row.episodes}, "
            f"and it gets {row.probability * len(run.levels()):.2f} times an even share"
        )
