"""Vectors of features reach a strategy, and a run may have 100,000 tasks."""

import pickle

import numpy as np
import pytest
from support import write_yaml

import seedsched

ROWS = [[0.0, 1.0], [0.5, 3.0], [0.25, 0.0]]
POOL = {"env_name": "CartPole-v1", "seeds": [9, 4, 7]}


@seedsched.register_strategy("second_feature")
class SecondFeature(seedsched.Strategy):
    def weights(self):
        return self.context.features[:, 1]


def curriculum(*pools, **more):
    return {"levels": list(pools), "strategy": "second_feature"} | more


def test_a_strategy_reads_features_through_a_daemon_a_snapshot_and_a_change(tmp_path):
    task_pool = {"env_name": "CartPole-v1", "tasks": ["a"], "features": np.array([[0, 4]])}
    with seedsched.serve(state_dir=tmp_path) as daemon, seedsched.Client(daemon.address) as client:
        run = client.open_run("rows", curriculum(POOL | {"features": ROWS}, budget=4))
        assert run.probabilities().tolist() == [0.25, 0.75, 0]
        run.reconfigure({"levels": [task_pool, POOL | {"features": ROWS}]})
        restored = seedsched.Scheduler.restore(run.snapshot())
        assert restored.probabilities().tolist() == [0.5, 0.125, 0.375, 0]
        assert pickle.loads(pickle.dumps(restored.config)) == run.config


def test_each_stage_reads_the_features_of_its_own_pools():
    first = {"env_name": "CartPole-v1", "seeds": [1], "features": [[1, 1]]}
    stages = {"name": "stages", "stages": [{"pools": [1], "strategy": "second_feature"}]}
    run = seedsched.Scheduler(curriculum(first, POOL | {"features": ROWS}, strategy=stages))
    assert run.probabilities().tolist() == [0, 0.25, 0.75, 0]


@pytest.mark.parametrize("array", [np.array(ROWS), np.asfortranarray(ROWS, ">f2")], ids=["C", "F"])
def test_a_file_beside_the_config_gives_the_same_features(tmp_path, array):
    np.save(tmp_path / "rows.npy", array)
    path = write_yaml(tmp_path / "run.yaml", curriculum=curriculum(POOL | {"features": "rows.npy"}))
    assert seedsched.Config.load(path) == seedsched.Config(**curriculum(POOL | {"features": ROWS}))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (ROWS[:2], "2 rows for 3 levels"),
        ([1, 2, 3], r"shape \(levels, features\)"),
        (np.zeros((3, 0)), "width"),
        ([[1], [2, 3], [4]], "of numbers"),
        ([["1"], ["2"], ["3"]], "of numbers"),
        ([[1], [np.nan], [3]], "row 1"),
        ([[1], [2], [1e39]], "row 2"),
        (np.zeros((3, 3_000_000), np.int8), "limited to 8,388,608"),
        ("missing.npy", "missing.npy"),
        ("pickled.npy", "numpy.save"),
        ("table.csv", "numpy.save"),
        ("empty.npy", "numpy.save"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_features_are_refused(tmp_path, monkeypatch, features, message):
    monkeypatch.chdir(tmp_path)
    np.save("pickled.npy", np.array(ROWS, object))
    np.savetxt("table.csv", ROWS, delimiter=",")
    (tmp_path / "empty.npy").touch()
    with pytest.raises(seedsched.ConfigError, match=message):
        seedsched.Config(levels=[POOL | {"features": features}])


def test_a_strategy_that_reads_features_is_refused_without_them():
    with pytest.raises(seedsched.ConfigError, match="give each pool `features`"):
        seedsched.Scheduler(curriculum(POOL))


def test_every_pool_has_features_or_none_does():
    with pytest.raises(seedsched.ConfigError, match=r"they have \[2, 0\]"):
        seedsched.Config(levels=[POOL | {"features": ROWS}, POOL | {"seeds": [1]}])


@pytest.mark.stress
def test_100_000_tasks_are_served_saved_and_imported(tmp_path):
    tasks = [{"name": f"task {n}", "g": n / 8, "size": [n, 2]} for n in range(100_000)]
    pool = {"env_name": "Pendulum-v1", "tasks": tasks, "features": np.ones((100_000, 8))}
    with seedsched.serve(state_dir=tmp_path) as daemon, seedsched.Client(daemon.address) as client:
        run = client.open_run("many", {"levels": [pool]})
        worker = run.worker(0, 4096)
        drawn = worker.next_levels()
        worker.report_lanes(None, drawn.level_indices / 8, np.ones(4096))
        episodes = client.restore_run("copy", run.snapshot()).advance(episodes=True).episodes
    assert [episode.level.start_level for episode in episodes] == drawn.start_levels.tolist()
    assert all(episode.episode_return == episode.level.params["g"] for episode in episodes)
    assert max(episode.episode_return for episode in episodes) > 99_000 / 8
