"""An environment whose every result follows from its seed. Ray's workers import it by name."""

import gymnasium as gym
import numpy as np


def true_return(seed):
    return float(seed % 7)


class Counter(gym.Env):
    """Level `seed` lasts 2 to 4 steps, and pays `true_return(seed)` at the last, times `scale`."""

    observation_space = gym.spaces.Box(0, 10, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)
    made = 0
    is_closed = False

    def __init__(self, config=None):
        Counter.made += 1
        self.scale = (config or {}).get("scale", 1)

    def reset(self, *, seed=None, options=None):
        assert not self.is_closed
        super().reset(seed=seed)
        self.level, self.left = seed, 2 + seed % 3
        return self.observe(), {"seed": seed}

    def step(self, action):
        self.left -= 1
        reward = 0.0 if self.left else self.scale * true_return(self.level)
        return self.observe(), reward, not self.left, False, {}

    def close(self):
        self.is_closed = True

    def observe(self):
        return np.array([self.level % 7, self.left], np.float32)


class Remembering(Counter):
    """Pays for earlier episodes too, as an environment does whose `reset` leaves something."""

    episodes = 0

    def step(self, action):
        observation, reward, ended, *others = super().step(action)
        reward += 100 * self.episodes * ended
        self.episodes += ended
        return observation, reward, ended, *others


gym.register("Counter-v0", Counter)
gym.register("TenTimes-v0", Counter, kwargs={"config": {"scale": 10}})
