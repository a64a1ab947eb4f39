"""Environments other than Procgen, where a level is a reset seed."""

import gymnasium as gym
import numpy as np
import pytest
from support import cartpole, config, unrepeatable

import seedsched
from seedsched.envs import LevelEnv, LevelVectorEnv, ProcgenEnv, lanes


def minigrid(level):
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(level.env_name, max_steps=20))


def test_a_gymnasium_id_plays_its_levels_as_reset_seeds():
    run = seedsched.Scheduler(cartpole(strategy="uniform"))
    env = ProcgenEnv(run.worker(0))
    reference = gym.make("CartPole-v1")
    observation, info = env.reset(seed=123)
    assert np.array_equal(observation, reference.reset(seed=info["start_level"])[0])
    steps = 0
    while True:
        observation, _, terminated, _, _ = env.step(1)
        steps += 1
        if terminated:
            break
        assert np.array_equal(observation, reference.step(1)[0])
    [episode] = run.advance(episodes=True).episodes
    assert episode.level.start_level == info["start_level"]
    assert episode.length == steps
    assert episode.success is None


@pytest.mark.parametrize(
    ("curriculum", "options"),
    [
        (cartpole(strategy="uniform"), {}),
        (config(9, "uniform", "Pendulum-v1", None), {"max_episode_steps": 15}),
        (config(9, "uniform", "minigrid:MiniGrid-LavaGapS5-v0", None), {"make_env": minigrid}),
        (
            config(9, "uniform", "starpilot"),
            {"wrap": lambda e: gym.wrappers.FrameStackObservation(e, 3)},
        ),
    ],
    ids=["cartpole", "continuous", "minigrid", "wrapped_procgen"],
)
def test_a_state_is_restored_by_replay(curriculum, options):
    run = seedsched.Scheduler(curriculum)
    envs = LevelVectorEnv(run.worker(0, 3), **options)
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(150)]
    envs.reset()
    for step in actions[:37]:
        envs.step(step)
    state = envs.state_dict()
    copy = seedsched.Scheduler.restore(run.snapshot())
    twins = LevelVectorEnv(copy.worker(0, 3), **options)
    twins.load_state_dict(state)
    for step in actions[37:]:
        assert seedsched.fingerprint(twins.step(step)) == seedsched.fingerprint(envs.step(step))
    assert copy.advance(episodes=True).episodes == run.advance(episodes=True).episodes != []


def test_an_environment_that_does_not_replay_is_reported():
    def noisy(env):
        rng = np.random.default_rng()
        return gym.wrappers.TransformObservation(env, lambda o: o + rng.random(), None)

    env = LevelEnv(env_name="CartPole-v1", wrap=noisy)
    env.reset()
    with pytest.raises(seedsched.InexactError, match="more than its seed"):
        env.load_state_dict(env.state_dict())


def test_an_environment_that_does_not_replay_can_go_on_with_new_episodes():
    run = seedsched.Scheduler(cartpole(strategy="uniform"))
    envs = LevelVectorEnv(run.worker(0, 2), wrap=unrepeatable)
    tickets = envs.reset()[1]["ticket"]
    state = envs.state_dict()
    with pytest.raises(seedsched.InexactError, match='inexact="allow"'):
        envs.load_state_dict(state)
    assert np.array_equal(envs.step([0, 0])[4]["ticket"], tickets)
    with pytest.warns(seedsched.SeedschedWarning, match="start anew"):
        assert envs.load_state_dict(state, inexact="allow") in envs.observation_space
    assert not set(envs.step([0, 0])[4]["ticket"]) & set(tickets)


def test_a_step_that_fails_half_way_leaves_nothing_to_save():
    class Failing(gym.Wrapper):
        def step(self, action):
            if action == 0:
                raise ZeroDivisionError
            return super().step(action)

    envs = LevelVectorEnv(seedsched.Scheduler(cartpole()).worker(0, 2), wrap=Failing)
    observations, _ = envs.reset()
    state = envs.state_dict()
    with pytest.raises(ZeroDivisionError):
        envs.step([1, 0])
    with pytest.raises(seedsched.InexactError, match="no state to save"):
        envs.state_dict()
    assert np.array_equal(envs.load_state_dict(state), observations)
    assert envs.step([1, 1])[1].sum() == 2


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["CartPol-v1"], {}, "CartPole"),
        (["CartPole-v1"], {"gravity": 1}, "gravity"),
        (["CartPole-v1", "Pendulum-v1"], {}, "different observation"),
        (["CartPole-v1", "maze"], {}, "cannot mix"),
    ],
)
def test_environments_that_cannot_run_are_refused(names, options, message):
    run = seedsched.Scheduler({"levels": [{"env_name": name, "num_levels": 1} for name in names]})
    with pytest.raises(seedsched.ConfigError, match=message):
        LevelEnv(run.worker(0), **options)


def test_an_unknown_engine_is_refused():
    with pytest.raises(seedsched.ConfigError, match="did you mean 'envpool'"):
        LevelEnv(env_name="maze", engine="envpol")


def test_a_babyai_level_does_not_depend_on_what_its_lane_played_before():
    name = "minigrid:BabyAI-Synth-v0"

    def levels_that_differ(**options):
        run = seedsched.Scheduler(config(15, "round_robin", name, None))
        env = LevelEnv(run.worker(0), **options)
        played = [env.reset() for _ in range(15)]
        return sum(
            seedsched.fingerprint(observation)
            != seedsched.fingerprint(gym.make(name).reset(seed=info["start_level"])[0])
            for observation, info in played
        )

    assert levels_that_differ() == 0
    assert levels_that_differ(reuse_env=True) > 0, "or this test shows nothing"


@pytest.mark.parametrize("kind", [LevelEnv, LevelVectorEnv])
def test_closing_closes_the_users_own_environments(kind):
    class Watched(gym.Wrapper):
        def close(self):
            running.remove(self)

    def make_env(level):
        running.append(Watched(gym.make(level.env_name)))
        return running[-1]

    running = []
    env = kind(seedsched.Scheduler(cartpole(strategy="uniform")).worker(0, 2), make_env)
    env.reset()
    assert running
    env.close()
    assert not running


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_vector_gives_the_same_run_by_arrays_as_by_single_calls(backend, monkeypatch, mode):
    class WithInfo(gym.Wrapper):
        def step(self, action):
            *result, info = super().step(action)
            if action:
                info = info | {"success": action, "tilt": result[0][2]}
            return *result, info

    def played(min_array_lanes):
        monkeypatch.setattr(lanes, "_MIN_ARRAY_LANES", min_array_lanes)
        run = backend.open(cartpole(50, "frontier", metrics=["tilt"]))
        worker = run.worker(0, 12)
        envs = LevelVectorEnv(worker, wrap=WithInfo, autoreset_mode=mode, max_episode_steps=10)
        seen = [envs.reset()]
        rng = np.random.default_rng(0)
        for _ in range(3):
            worker.next_level(5)  # which is not the environment's episode
            seen += [envs.step(rng.integers(2, size=12)) for _ in range(15)]
            envs.load_state_dict(envs.state_dict())
            seen.append(run.advance(episodes=True).episodes)
        assert len(seen[-1]) >= 12
        return seedsched.fingerprint(seen, envs.reset(), run.snapshot())

    with monkeypatch.context() as patch:
        patch.delattr(seedsched.Worker, "report")
        by_arrays = played(min_array_lanes=1)
    assert by_arrays == played(min_array_lanes=13)  # more lanes than the worker has
