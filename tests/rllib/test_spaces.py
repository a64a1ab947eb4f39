"""Each Gymnasium space, under each algorithm, trains or is refused before anything starts."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import built, wait_until

import seedsched
from seedsched.config.config import ConfigFile
from seedsched.rllib.train import build_config

VECTOR = spaces.Box(-1, 1, (3,))
PIXELS = spaces.Box(0, 255, (64, 64, 3), np.uint8)
TWO = spaces.Discrete(2)
SMALL = {
    "num_env_runners": 0,
    "num_envs_per_env_runner": 2,
    "min_time_s_per_iteration": 0,
    "train_batch_size_per_learner": 20,
}
REPLAYING = {"num_steps_sampled_before_learning_starts": 0, "min_sample_timesteps_per_iteration": 8}
SETTINGS = {
    "PPO": {"minibatch_size": 10, "num_epochs": 1},
    "APPO": {"rollout_fragment_length": 10},
    "IMPALA": {"rollout_fragment_length": 10},
    "DQN": REPLAYING,
    "SAC": REPLAYING,
}


class Noise(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space = observations
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = self.np_random.random()
        return self.observation_space.sample(), reward, reward < 0.2, False, {}


def configured(algorithm, name, **train):
    curriculum = {"levels": [{"env_name": name, "num_levels": 4}], "strategy": "uniform"}
    curriculum["updates"] = "live" if algorithm in ("APPO", "IMPALA") else "rounds"
    train |= {"algorithm": algorithm, "config": SMALL | SETTINGS[algorithm]}
    return build_config(ConfigFile.from_dict({"curriculum": curriculum, "train": train}))


def with_spaces(algorithm, observations, actions):
    gym.registry.pop("Noise-v0", None)
    gym.register("Noise-v0", lambda: Noise(observations, actions), disable_env_checker=True)
    return configured(algorithm, "Noise-v0")


def learns_and_plays(config):
    with built(config) as algorithm:
        before = seedsched.fingerprint(algorithm.learner_group.get_weights())

        def has_learned():
            algorithm.train()
            return seedsched.fingerprint(algorithm.learner_group.get_weights()) != before

        wait_until(has_learned)
        policy = algorithm.policy()
        setup = policy.evaluation_setup
        env = setup.factory.engine(setup.training.samples(), 1)
        env.start(0, setup.training.samples()[0])
        return env.action_space.contains(policy(env.observe_lane(0)))


@pytest.mark.filterwarnings("ignore:the network does not see")
@pytest.mark.parametrize(
    ("algorithm", "observations", "actions"),
    [
        ("PPO", spaces.Box(0, 9, (5,), np.uint8), TWO),
        ("PPO", spaces.Box(-1, 1, (), np.float64), VECTOR),
        ("PPO", spaces.Box(0, 9, (3, 4), np.int64), spaces.MultiDiscrete([2, 3])),
        ("PPO", spaces.Box(0, 255, (40, 40), np.uint8), TWO),
        ("PPO", spaces.Box(0, 9, (7, 7, 3), np.uint8), spaces.Dict(a=TWO, b=VECTOR)),
        ("PPO", spaces.Tuple([spaces.MultiBinary(3), spaces.Discrete(3, start=-1)]), TWO),
        ("PPO", spaces.Dict(seen=VECTOR, said=spaces.Text(5), list=spaces.Sequence(TWO)), TWO),
        pytest.param("APPO", PIXELS, TWO, marks=pytest.mark.slow),
        pytest.param("IMPALA", PIXELS, TWO, marks=pytest.mark.slow),
        ("DQN", PIXELS, TWO),
        ("DQN", spaces.Dict(seen=VECTOR, said=spaces.Text(5)), TWO),
        ("SAC", PIXELS, TWO),
        ("SAC", PIXELS, VECTOR),
        ("SAC", spaces.Box(0, 9, (5,), np.uint8), VECTOR),
    ],
    ids=lambda value: str(value)[:24],
)
def test_usable_spaces_train(algorithm, observations, actions):
    assert learns_and_plays(with_spaces(algorithm, observations, actions))


@pytest.mark.parametrize("name", ["MiniGrid-LavaGapS5-v0", "BabyAI-GoToObjS4-v0"])
def test_minigrid_trains_by_id_and_says_that_the_mission_is_left_out(name):
    with pytest.warns(seedsched.SeedschedWarning, match="observation's mission"):
        assert learns_and_plays(configured("PPO", f"minigrid:{name}"))


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "message"),
    [
        ("PPO", spaces.Text(5), TWO, "no array of numbers"),
        ("PPO", spaces.Graph(VECTOR, None), TWO, "no array of numbers"),
        ("PPO", spaces.OneOf([VECTOR, TWO]), TWO, "no array of numbers"),
        ("PPO", VECTOR, spaces.MultiBinary(3), "no distribution for MultiBinary"),
        ("PPO", VECTOR, spaces.Discrete(3, start=1), "from 0"),
        ("PPO", VECTOR, spaces.Box(-1, 1, (2, 2)), "one dimension"),
        ("DQN", VECTOR, VECTOR, "DQN needs Discrete"),
        ("SAC", VECTOR, spaces.MultiDiscrete([2, 2]), "SAC needs"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unusable_spaces_are_refused_with_the_fix(algorithm, observations, actions, message):
    with pytest.raises(seedsched.ConfigError, match=f"{message}.*make_env"):
        with_spaces(algorithm, observations, actions)
