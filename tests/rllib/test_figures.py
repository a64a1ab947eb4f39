"""With RLlib's defaults, the critic learns and each evaluation level counts once."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from rllib_support import ppo
from support import built, cartpole, config

import seedsched
from seedsched.rllib import with_curriculum
from seedsched.rllib.plan import Plan

POOL = {"env_name": "CartPole-v1", "num_levels": 5}
# More levels than RLlib's window of 100 episodes. Their returns are 100 to 220.
LISTED = [{"env_name": "OneStep-v0", "start_level": 100, "num_levels": 121}]
LISTED_MEAN = 160


class OneStep(gym.Env):
    """Pays the level's seed, but at least 10. So every training level pays 10."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.pay = max(10.0, seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.pay, True, False, {}


def one_step(settings, **options):
    curriculum = config(4, "plr", "OneStep-v0", None)
    return with_curriculum(settings, curriculum, make_env=lambda level: OneStep(), **options)


def test_the_critic_learns_a_reward_of_10():
    with built(one_step(ppo(lr=0.02, num_epochs=20))) as algorithm:
        scores = [algorithm.train()["curriculum"]["mean_score"] for _ in range(4)]
        played = seedsched.evaluate(
            lambda batch: np.zeros(16, int), config=algorithm.curriculum.config, levels=[77]
        )
    assert scores[0] > 9
    assert scores[-1] < 1
    assert played.mean == 77, "the run knows its make_env"


@pytest.mark.parametrize("chosen", [10.0, 10, 0.5])
def test_a_clip_that_the_user_chose_stays(chosen):
    settings = PPOConfig().training(vf_clip_param=chosen)
    assert with_curriculum(settings, cartpole()).vf_clip_param == chosen


def test_rllibs_default_clip_is_turned_off():
    assert with_curriculum(PPOConfig().copy(), cartpole()).vf_clip_param == np.inf


@pytest.mark.parametrize("interval", [1, None])
def test_rllibs_own_evaluation_counts_each_listed_level_once(interval):
    settings = one_step(ppo().evaluation(evaluation_interval=interval), evaluation_levels=LISTED)
    with built(settings) as algorithm:
        for _ in range(2):
            mean = algorithm.evaluate()["env_runners"]["episode_return_mean"]
            assert mean == pytest.approx(LISTED_MEAN)


def test_a_duration_that_would_count_listed_levels_unequally_is_refused():
    with pytest.raises(seedsched.ConfigError, match="multiple of 121"):
        one_step(ppo().evaluation(evaluation_duration=200), evaluation_levels=LISTED)


def test_training_levels_are_refused_as_evaluation_levels():
    with pytest.raises(seedsched.ConfigError, match="not held out"):
        with_curriculum(ppo(), cartpole(), evaluation_levels=[POOL])


@pytest.mark.parametrize(
    ("strategy", "transform"), [(None, "power"), ({"name": "plr", "temperature": 1.0}, "rank")]
)
def test_a_curriculum_that_tune_stored_unfilled_keeps_its_meaning(strategy, transform):
    settings = with_curriculum(ppo(), cartpole())
    settings.curriculum = {"levels": [POOL]}
    if strategy:
        settings.curriculum["strategy"] = strategy
    settings.curriculum_options = dataclasses.replace(settings.curriculum_options, version=2)
    parsed = Plan(settings).curriculum.strategy
    assert (parsed.name, parsed.transform) == ("plr", transform)


def test_a_log_of_the_algorithms_run_gets_its_steps_and_hyperparameters(tmp_path):
    with built(one_step(ppo(lr=0.02))) as algorithm:
        with seedsched.RunLog(tmp_path, algorithm.curriculum) as log:
            result = algorithm.train()
            log.advance(round=0)
        seed = algorithm.config.seed
    [logged] = seedsched.load_study(tmp_path).all_runs
    assert (logged.settings["lr"], logged.seeds[1]) == (0.02, seed)
    assert logged.steps == result["env_runners"]["num_env_steps_sampled_lifetime"]
