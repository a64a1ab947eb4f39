"""Single environments never share a lane unawares."""

import functools

import gymnasium as gym
import pytest
from support import config

import seedsched
from seedsched.envs import LevelEnv

PENDULUM = config(200, "uniform", "Pendulum-v1", None)
STEPS = 32
EPISODE_LENGTH = 10
EPISODES_PER_LANE = 3  # in STEPS, since a step between two episodes only resets
pytestmark = pytest.mark.filterwarnings("ignore:.*ERROR")  # Gymnasium repeats a child's error


def episodes_played(makers, vector=gym.vector.AsyncVectorEnv, **options):
    envs = vector(makers, **options)
    try:
        envs.reset()
        episodes = 0
        for _ in range(STEPS):
            *_, truncated, _ = envs.step(envs.action_space.sample())
            episodes += truncated.sum()
        return episodes
    finally:
        envs.close(terminate=True)


def maker(worker, **options):
    return functools.partial(LevelEnv, worker, max_episode_steps=EPISODE_LENGTH, **options)


def test_in_one_process_each_takes_a_free_lane(backend):
    run = backend.open(PENDULUM)
    makers = [maker(run.worker(0, 4))] * 4
    assert episodes_played(makers, gym.vector.SyncVectorEnv) == 4 * EPISODES_PER_LANE
    lanes = [episode.lane for episode in run.advance(episodes=True).episodes]
    assert lanes == sorted([0, 1, 2, 3] * EPISODES_PER_LANE)


def test_a_lane_is_free_again_once_its_environment_is_closed_or_dropped(backend):
    worker = backend.open(PENDULUM).worker(0)
    first, second = LevelEnv(worker), LevelEnv(worker)
    first.reset()
    with pytest.raises(seedsched.InvalidArgumentError, match="lanes="):
        second.reset()
    first.close()
    second.reset()
    del second
    assert LevelEnv(worker).reset()[1]["ticket"] == 2


def test_a_loaded_environment_goes_back_to_its_lane():
    run = seedsched.Scheduler(PENDULUM)
    worker = run.worker(0, 2)
    envs = [LevelEnv(worker) for _ in range(2)]
    tickets = [env.reset()[1]["ticket"] for env in envs]
    states = [env.state_dict() for env in envs]
    saved = run.state_dict()

    run = seedsched.Scheduler(PENDULUM)
    worker = run.worker(0, 2)
    run.load_state_dict(saved)
    late = LevelEnv(worker)
    late.load_state_dict(states[1])
    assert late.step([0.0])[4]["ticket"] == tickets[1]


@pytest.mark.parametrize(("lanes", "options"), [(4, {}), (1, {}), (4, {"lane": 3})])
def test_subprocesses_on_one_lane_are_refused(client, lanes, options):
    worker = client.open_run("one lane", PENDULUM).worker(0, lanes)
    with pytest.raises(seedsched.InvalidArgumentError, match="its own lane"):
        episodes_played([maker(worker, **options)] * 2, context="spawn")
    client.delete_run("one lane")


def test_subprocesses_with_their_own_lanes_or_workers_lose_nothing(client):
    run = client.open_run("own lanes", PENDULUM)
    shared = run.worker(0, 2)
    makers = [maker(shared, lane=0), maker(shared, lane=1), maker(run.worker(1))]
    played = sum(episodes_played(makers, context="spawn") for _ in range(2))
    assert len(run.advance(episodes=True).episodes) == played == 2 * len(makers) * EPISODES_PER_LANE
    client.delete_run("own lanes")


def test_a_run_of_this_process_is_not_copied_into_a_subprocess():
    worker = seedsched.Scheduler(PENDULUM).worker(0, 2)
    with pytest.raises(seedsched.InvalidArgumentError, match="in-process Scheduler"):
        episodes_played([maker(worker, lane=lane) for lane in range(2)], context="spawn")
