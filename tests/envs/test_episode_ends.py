"""An episode counts however it ends, and a reset after a load ends none."""

import gymnasium as gym
import numpy as np
import pytest
from support import cartpole, config, play_episodes, reported

import seedsched
from seedsched import compat, sb3
from seedsched.envs import LevelEnv, LevelVectorEnv, ProcgenEnv
from seedsched.envs.legacy import GymProcgenEnv


class MyLimit(gym.wrappers.TimeLimit):
    pass


def balance(observations):
    """A policy that keeps CartPole's pole up for longer than any limit here."""
    return (observations @ [0.1, 0.3, 3, 1] > 0).astype(int)


def lengths(run):
    return [episode.length for episode in run.advance(episodes=True).episodes]


@pytest.mark.parametrize("limit", [None, gym.wrappers.TimeLimit, MyLimit])
def test_an_episode_that_a_loop_or_a_wrapper_cuts_counts(backend, limit):
    run = backend.open(cartpole(5, "uniform"))
    env = LevelEnv(run.worker(0))
    if limit is None:
        play_episodes(env, 3, balance, horizon=20)
    else:
        play_episodes(limit(env, 20), 3, balance)
    env.reset()
    assert lengths(run) == [20] * 3
    assert run.status().train_return == pytest.approx(20)


@pytest.mark.parametrize("kind", [LevelVectorEnv, sb3.LevelVecEnv])
@pytest.mark.parametrize("lanes", [2, 9])
def test_a_vectors_reset_reports_its_episodes_unless_they_are_abandoned(kind, lanes):
    run = seedsched.Scheduler(cartpole(5, "uniform"))
    envs = kind(run.worker(0, lanes))
    for steps, abandons in ((3, False), (4, True), (0, False)):
        envs.reset()
        for _ in range(steps):
            envs.step(np.zeros(lanes, int))
        if abandons:
            envs.abandon()
            with pytest.raises(seedsched.SeedschedError, match="reset"):
                envs.step(np.zeros(lanes, int))
    envs.reset()
    assert lengths(run) == [3] * lanes


def test_a_cut_episode_has_its_success_and_metrics_after_a_load_too():
    class WithInfo(gym.Wrapper):
        def step(self, action):
            *result, _ = self.env.step(action)
            return *result, {"success": action, "pushed": float(action)}

    run = seedsched.Scheduler(cartpole(5, "uniform", metrics=["pushed"]))
    env = LevelEnv(run.worker(0), wrap=WithInfo)
    env.reset()
    env.step(1)
    env.step(0)
    env.load_state_dict(env.state_dict())
    env.reset()  # the first reset after a load restarts nothing
    env.reset()
    [episode] = run.advance(episodes=True).episodes
    assert (episode.length, episode.success, episode.metrics) == (2, True, {"pushed": 0})


ENVIRONMENTS = {
    "single": lambda worker: ProcgenEnv(worker, lane=0),
    "next_step": LevelVectorEnv,
    "same_step": lambda worker: LevelVectorEnv(worker, autoreset_mode="same_step"),
    "sb3": sb3.ProcgenVecEnv,
    "old gym": lambda worker: GymProcgenEnv(worker, 0),
    "held out": lambda _: ProcgenEnv(levels=config(game="starpilot").held_out(3)),
    "drop-in": lambda _: compat.ProcgenEnv(1, "starpilot", num_levels=5, rand_seed=0),
    "make": lambda _: compat.make("procgen-starpilot-v0", num_levels=5, rand_seed=0),
}


@pytest.mark.parametrize("kind", ENVIRONMENTS)
def test_the_first_reset_after_a_load_restarts_nothing(kind):
    def build():
        run = seedsched.Scheduler(config(5, "uniform", "starpilot"))
        return run, ENVIRONMENTS[kind](run.worker(0))

    (run, env), (twin, resumed) = build(), build()
    fire = 9
    action = [fire] if hasattr(env, "num_envs") else fire
    env.reset()
    seen = [env.step(action) for _ in range(5)][-1][0]
    state = env.state_dict()
    twin.load_state_dict(run.state_dict())
    resumed.load_state_dict(state)
    first = resumed.reset()
    np.testing.assert_equal(first[0] if isinstance(first, tuple) else first, seen)
    np.testing.assert_equal(resumed.step(action), env.step(action))
    assert reported(twin) == reported(run) == {}


@pytest.mark.parametrize("horizon", [20, 1000])
def test_a_loop_that_saves_between_episodes_resumes_exactly(horizon):
    def build():
        run = seedsched.Scheduler(cartpole(50, "uniform"))
        return run, LevelEnv(run.worker(0), max_episode_steps=30)

    (run, env), (twin, resumed) = build(), build()
    play_episodes(env, 3, balance, horizon)
    state = env.state_dict()
    twin.load_state_dict(run.state_dict())
    resumed.load_state_dict(state)
    play_episodes(env, 3, balance, horizon)
    play_episodes(resumed, 3, balance, horizon)
    assert twin.snapshot() == run.snapshot()
    assert set(lengths(twin)) == {min(horizon, 30)}


def test_evaluate_asks_for_the_limit_that_training_had(backend, tmp_path):
    run = backend.open(cartpole(5, "uniform"))
    play_episodes(LevelEnv(run.worker(0)), 3, balance, 20)
    with seedsched.RunLog(tmp_path, run) as log:
        log.advance()
        for given in (run.config, backend.restore(run.snapshot()).config, tmp_path):
            with pytest.raises(seedsched.InvalidArgumentError, match="max_episode_steps=20"):
                seedsched.evaluate(balance, 2, config=given)
        for limit in ({"env_config": {"max_episode_steps": 20}}, {"max_episode_steps": 20}):
            result = seedsched.evaluate(balance, 2, config=run.config, **limit)
            log.evaluation(result)
            repeated = seedsched.evaluate(balance, config=tmp_path)
            assert repeated.returns == result.returns == [20, 20]


@pytest.fixture
def run_with_early_resets():
    run = seedsched.Scheduler(cartpole(5, "uniform"))
    env = LevelEnv(run.worker(0), max_episode_steps=40)
    play_episodes(env, 3, balance, 5)  # as a checker does
    play_episodes(env, 1, balance, 30)
    env.reset()  # as between two calls of a trainer's learn()
    return run


def test_resets_that_later_episodes_outlast_are_no_limit(run_with_early_resets):
    assert seedsched.evaluate(balance, 2, config=run_with_early_resets.config).returns == [40, 40]


def test_the_log_refuses_an_evaluation_with_a_shorter_limit(run_with_early_resets, tmp_path):
    run = run_with_early_resets
    shorter = seedsched.evaluate(balance, 2, config=run.config, max_episode_steps=9)
    with (
        seedsched.RunLog(tmp_path, run) as log,
        pytest.raises(seedsched.InvalidArgumentError, match="cuts episodes at 9"),
    ):
        log.evaluation(shorter)


@pytest.mark.parametrize(
    "options", [{"env_name": "maze"}, {"make_env": lambda level: gym.make("Acrobot-v1")}]
)
def test_any_environment_takes_max_episode_steps(options):
    env = LevelEnv(max_episode_steps=3, **options)
    env.reset()
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]
