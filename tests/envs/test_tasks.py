"""Pools of named tasks."""

import gymnasium as gym
import numpy as np
import pytest

import seedsched
from seedsched.envs import LevelEnv, LevelVectorEnv

TASKS = [{"name": "moon", "g": 1.6}, {"name": "earth", "g": 9.8}]
POOL = {"env_name": "Pendulum-v1", "tasks": TASKS, "held_out_tasks": [{"name": "mars", "g": 3.7}]}


def planets(**settings):
    return seedsched.Config(**{"levels": [POOL], "strategy": "uniform", **settings})


def starts(run, count=8):
    """Play episodes, and return each one's task, gravity and first observation."""
    env = LevelEnv(run.worker(0), max_episode_steps=1)
    played = []
    for _ in range(count):
        observation, info = env.reset()
        played.append((info["task"], env.get_wrapper_attr("g"), *observation))
        env.step(np.zeros(1))
    return played


def test_each_episode_has_its_tasks_parameters(backend):
    played = starts(backend.open(planets()))
    assert {start[:2] for start in played} == {("moon", 1.6), ("earth", 9.8)}


def test_each_episode_has_a_new_seed_that_follows_from_the_runs(backend):
    played = starts(backend.open(planets()), count=8)
    assert len(set(played)) == 8
    assert played == starts(seedsched.Scheduler(planets()))
    assert not set(played) & set(starts(seedsched.Scheduler(planets(seed=1))))


def test_the_run_records_each_episodes_task(backend):
    run = backend.open(planets())
    played = starts(run)
    episodes = run.advance(episodes=True).episodes
    first = episodes[0].level
    again = gym.make("Pendulum-v1", **first.params).reset(seed=first.start_level)[0]
    assert played[0] == (first.name, first.params["g"], *again)
    names = [start[0] for start in played]
    counts = [(name, names.count(name)) for name in ("moon", "earth")]
    assert [(str(row.level), row.episodes) for row in run.levels()] == counts


def test_a_daemon_names_tasks_to_a_client_without_the_config(client):
    run = client.open_run("named", planets())
    run.pin(0, ["earth"])
    status = client.status("named")
    assert status.steering() == ["worker 0 is pinned to earth"]
    assert status.top_levels[0].level.params == {"g": 1.6}
    with pytest.raises(seedsched.InvalidArgumentError, match="no task named 'mars'"):
        run.pin(0, ["mars"])
    client.delete_run("named")


class WithGravityInfo(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"gravity": self.unwrapped.g, "other": "text"}


def run_with_gravity_metric():
    def make_env(level):
        return WithGravityInfo(gym.make(level.env_name, max_episode_steps=7, **level.params))

    run = seedsched.Scheduler(planets(metrics=["gravity"]))
    return run, LevelVectorEnv(run.worker(0, 3), make_env)


def take_steps(envs, count=12):
    return [envs.step(np.ones((3, 1), np.float32))[:4] for _ in range(count)]


def test_episodes_resume_half_way():
    run, envs = run_with_gravity_metric()
    twin, twins_envs = run_with_gravity_metric()
    envs.reset()
    take_steps(envs)
    saved = envs.state_dict()
    twin.load_state_dict(run.state_dict())
    twins_envs.load_state_dict(saved)
    np.testing.assert_equal(take_steps(twins_envs), take_steps(envs))


def test_episodes_report_the_metrics_of_their_last_info():
    run, envs = run_with_gravity_metric()
    envs.reset()
    take_steps(envs, 24)
    run.advance()
    assert [row.metrics["gravity"] for row in run.levels()] == pytest.approx([1.6, 9.8])


def evaluate(config, **options):
    def idle(observations):
        return np.zeros((16, 1), np.float32)

    return seedsched.evaluate(
        idle, 4, config=config, env_config={"max_episode_steps": 3}, **options
    )


def test_evaluation_plays_the_held_out_tasks_from_different_starts():
    result = evaluate(planets())
    assert list(result.pools) == ["mars"]
    assert len(set(result.returns)) == 4


def test_evaluation_plays_training_tasks_when_asked():
    assert list(evaluate(planets(), levels="train").pools) == ["moon", "earth"]
    assert len(set(evaluate(planets(), levels="moon").returns)) == 4


def test_a_test_environment_plays_a_held_out_task_from_different_starts():
    envs = LevelVectorEnv(levels=planets().held_out(4), num_envs=4)
    assert len(np.unique(envs.reset()[0], axis=0)) == 4


def test_training_tasks_are_never_played_as_held_out():
    curriculum = planets(levels=[{"env_name": "Pendulum-v1", "tasks": TASKS}])
    with pytest.raises(seedsched.ConfigError, match="no held_out_tasks"):
        evaluate(curriculum)
    assert list(evaluate(curriculum, levels="train").pools) == ["moon", "earth"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": [{"g": 1}]}, "needs a `name`"),
        ({"tasks": [{"name": "mars"}]}, "two tasks are named 'mars'"),
        ({"tasks": [{"name": "a", "g": float("nan")}]}, "finite"),
        ({"tasks": [{"name": "a", "g": object()}]}, "parameters are numbers"),
        ({"tasks": [{"name": "a", "g": {"$array": 1}}]}, r"start with \$"),
        ({"tasks": [{"name": "a", "g": [[[[[[1]]]]]]}]}, "nested"),
        ({"tasks": [{"name": "a", "g": "x" * 3_000_000}]}, "limited to"),
        ({"tasks": [f"task {n}" for n in range(131_073)]}, "limited to 131,072"),
        ({"num_levels": 3}, "either tasks or seeds"),
        ({"env_name": "maze"}, "take no tasks"),
        ({"columns": ["prior"]}, "no task has 'prior'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_tasks_are_plain_data_within_limits(changes, message):
    with pytest.raises(seedsched.ConfigError, match=message):
        planets(levels=[POOL | changes])


def test_a_task_cannot_change_under_its_name():
    run = seedsched.Scheduler(planets(budget=3))
    run.reconfigure({"levels": [POOL | {"tasks": [{"name": "io", "g": 1.8}, TASKS[1]]}]})
    with pytest.raises(seedsched.ConfigError, match="new name"):
        run.reconfigure({"levels": [POOL | {"tasks": [{"name": "moon", "g": 2}]}]})
    assert {start[:2] for start in starts(run)} == {("io", 1.8), ("earth", 9.8)}
