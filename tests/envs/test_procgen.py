"""Our Procgen environments, on every Python. test_procgen_wrapper.py adds the official one."""

import json
import pickle

import numpy as np
import pytest
from support import FIXTURES, config, reported

import seedsched
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv
from seedsched.envs.engines.libenv import ACTIONS
from seedsched.envs.factory import EnvFactory

STAND_STILL = 4  # an action
MAZE_TIME_LIMIT = 500
RECORDED_SEED = 912  # the level of each game in procgen_episodes.json


@pytest.mark.parametrize("game", GAMES)
def test_every_game_plays_as_it_was_recorded_through_the_official_wrapper(game):
    env = ProcgenEnv(env_name=game, distribution_mode="hard")
    seen = [env.reset(options={"start_level": RECORDED_SEED})[0]]
    for action in np.random.RandomState(0).randint(ACTIONS, size=300):
        frame, reward, terminated, truncated, _ = env.step(action)
        seen += [frame, reward]
        if terminated or truncated:
            break
    recorded = json.loads((FIXTURES / "procgen_episodes.json").read_text())
    assert (env.engine, seedsched.fingerprint(seen)) == ("procgen", recorded[game])


@pytest.mark.parametrize(
    ("cache_bytes", "rebuilds"), [(1_000_000, 3), (20_000, 9)], ids=["all fit", "too small"]
)
def test_a_level_is_rebuilt_only_if_the_bounded_cache_has_dropped_it(cache_bytes, rebuilds):
    env = ProcgenEnv(env_name="maze", cache_bytes=cache_bytes)
    for seed in [0, 1, 2] * 3:
        env.reset(options={"start_level": seed})
    cache = env._lanes.engine.fresh
    assert cache.size <= cache_bytes
    assert cache.rebuilds == rebuilds


@pytest.mark.parametrize("terminate", [False, True])
def test_the_step_limit_truncates_and_repeats_the_last_frame(terminate):
    env = ProcgenEnv(env_name="maze", terminate_on_time_limit=terminate)
    env.reset(options={"start_level": 1})
    steps = [env.step(STAND_STILL) for _ in range(MAZE_TIME_LIMIT)]
    assert steps[-1][2:4] == (terminate, not terminate)
    assert np.array_equal(steps[-1][0], steps[-2][0])
    with pytest.raises(seedsched.SeedschedError, match="reset"):
        env.step(STAND_STILL)


def test_the_final_frame_survives_a_caller_who_edits_observations():
    envs = ProcgenVectorEnv(env_name="starpilot", start_level=3, num_envs=2)
    reference = ProcgenVectorEnv(env_name="starpilot", start_level=3, num_envs=2)
    envs.reset()[0].fill(0)
    reference.reset()
    while True:
        frames, _, ended, *_ = envs.step([STAND_STILL] * 2)
        assert np.array_equal(frames, reference.step([STAND_STILL] * 2)[0])
        if ended.any():
            break
        frames.fill(0)
    assert frames.any()


def test_the_final_frame_is_right_when_lanes_are_read_one_at_a_time():
    level = seedsched.Level("starpilot", "hard", 3)
    engine = EnvFactory().engine([level], 2)
    engine.start(0, level)
    engine.start(1, level)
    playing = np.array([False, True])
    ended = False
    while not ended:
        before = engine.observe_lane(1)
        ended = engine.step([STAND_STILL] * 2, playing, {}).terminated[1]
    assert before.any()
    assert np.array_equal(engine.observe_lane(1), before)


def test_with_a_worker_a_reset_seed_selects_nothing():
    def levels_played(seed):
        env = ProcgenEnv(seedsched.Scheduler(config()).worker(0))
        return [env.reset(seed=seed)[1]["start_level"] for _ in range(4)]

    assert levels_played(seed=0) == levels_played(seed=1)


def test_an_episode_with_no_step_is_not_reported():
    run = seedsched.Scheduler(config())
    env = ProcgenEnv(run.worker(0))
    for _ in range(4):
        env.reset(seed=0)
    assert reported(run) == {}


@pytest.mark.parametrize("game", GAMES)
def test_a_state_taken_mid_episode_continues_the_same_elsewhere(game):
    run = seedsched.Scheduler(config(5, "uniform", game, "hard"))
    envs = ProcgenVectorEnv(run.worker(0, 4))
    actions = np.random.default_rng(0).integers(ACTIONS, size=(200, 4))
    envs.reset()
    for step in actions[:80]:
        envs.step(step)
    state = pickle.loads(pickle.dumps(envs.state_dict()))
    copy = seedsched.Scheduler.restore(run.snapshot())
    twins = ProcgenVectorEnv(copy.worker(0, 4))
    twins.load_state_dict(state)
    for step in actions[80:]:
        assert seedsched.fingerprint(twins.step(step)) == seedsched.fingerprint(envs.step(step))
    assert reported(copy) == reported(run)


def test_a_damaged_or_foreign_state_never_reaches_procgen():
    env, other = ProcgenEnv(env_name="maze"), ProcgenEnv(env_name="miner")
    env.reset()
    other.reset()
    cut, foreign = env.state_dict(), env.state_dict()
    cut["slots"][0]["engine"]["state"] = cut["slots"][0]["engine"]["state"][:100]
    foreign["slots"][0]["engine"] = other.state_dict()["slots"][0]["engine"]
    for state in (cut, foreign, {}, env.state_dict() | {"version": 99}):
        with pytest.raises(seedsched.SnapshotError):
            env.load_state_dict(state)
    assert env.step(0)[4]["env_name"] == "maze"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda worker: ProcgenEnv(env_name="coinrn"), "did you mean 'coinrun'"),
        (
            lambda worker: ProcgenEnv(env_name="coinrun", distribution_mode="memory"),
            "no 'memory' mode",
        ),
        (lambda worker: ProcgenEnv(distribution_mode="exploration"), "leaves the budget"),
        (lambda worker: ProcgenEnv().reset(options={"start_level": -1}), "start_level"),
        (lambda worker: ProcgenEnv().reset(options={"start_level": 2**31}), "start_level"),
        (lambda worker: ProcgenEnv(worker, use_sequential_levels=True), "leaves the budget"),
        (lambda worker: ProcgenEnv(worker, num_levels=0), "budget"),
        (lambda worker: ProcgenEnv(worker, use_background=False), "did you mean 'use_backgrounds'"),
        (lambda worker: ProcgenEnv(worker).reset(options={"start_level": 999}), "budget"),
        (lambda worker: ProcgenVectorEnv(worker, num_threads=-1), "num_threads"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(seedsched.SeedschedError, match=message):
        call(seedsched.Scheduler(config()).worker(0))


def test_a_negative_action_is_refused():
    env = ProcgenEnv(seedsched.Scheduler(config()).worker(0))
    env.reset()
    with pytest.raises(seedsched.SeedschedError, match="action"):
        env.step(-1)


def test_the_old_gym_api_starts_the_next_level_by_itself():
    from seedsched.envs.legacy import GymProcgenEnv

    run = seedsched.Scheduler(config(1, "uniform", "starpilot"))
    env = GymProcgenEnv(run.worker(0))
    first = env.reset()
    done = False
    while not done:
        frame, _, done, info = env.step(STAND_STILL)
    assert np.array_equal(frame, first)
    assert (info["prev_level_seed"], len(reported(run))) == (0, 1)
