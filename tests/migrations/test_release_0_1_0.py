"""What release 0.1.0 stored opens whole.

fixtures/make_environments.py wrote the files, at commit 7b6de83.
"""

import csv
import pickle
import runpy
import tarfile

import numpy as np
import pytest
from support import FIXTURES, cli

import seedsched
from seedsched import sb3
from seedsched.envs import LevelVectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:versions or hardware")
SCRIPT = runpy.run_path(FIXTURES / "make_environments.py")


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(FIXTURES / "environments_7b6de83.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", SCRIPT["ENVIRONMENTS"])
def test_an_environment_goes_on_with_its_episodes(stored, name):
    saved = pickle.loads((stored / "states.pkl").read_bytes())[name]
    run, env, action = SCRIPT["build"](name)
    run.load_state_dict(saved["run"])
    env.load_state_dict(saved["env"])
    assert seedsched.fingerprint(env.step(action)[:2]) == saved["next"]


def test_a_script_repeats_its_evaluation(stored):
    saved = pickle.loads((stored / "script.pkl").read_bytes())
    expected = saved["evaluation"]
    for config in (stored / "script", saved["config"]):
        result = seedsched.evaluate(SCRIPT["lean"], 4, config=config)
        assert (result.returns, result.gap) == (expected.returns, expected.gap)
    assert saved["held_out"] == saved["config"].held_out(2)


def test_a_script_trains_on(stored):
    saved = pickle.loads((stored / "script.pkl").read_bytes())
    folder = stored / "script"
    before = (folder / "episodes.csv").read_text()
    run = seedsched.Scheduler(saved["config"])
    envs = LevelVectorEnv(run.worker(0, 2), max_episode_steps=40)
    run.load_state_dict(saved["run"])
    observations = envs.load_state_dict(saved["envs"])
    assert run.status().train_return == saved["status"].train_return
    with seedsched.RunLog(folder, run) as log:
        for _ in range(50):
            observations, *_ = envs.step(SCRIPT["lean"](observations))
        log.advance(new_steps=100)
    assert (folder / "episodes.csv").read_text().startswith(before)
    progress = csv.DictReader((folder / "progress.csv").read_text().splitlines())
    assert [row["env_steps"] for row in progress] == ["200", "400", "500"]


def test_a_stable_baselines_checkpoint_with_its_wrappers(stored):
    run, model = SCRIPT["build_model"]()
    sb3.load(model, stored / "model.zip")
    assert (model.num_timesteps, run.round) == (128, 2)
    assert seedsched.fingerprint(model.env.step([0, 1])[0]) == (stored / "model.txt").read_text()


def test_frontier_on_a_large_budget(stored):
    saved = pickle.loads((stored / "large.pkl").read_bytes())
    run = seedsched.Scheduler.restore(saved["snapshot"])
    assert run.status().episodes == 640
    seen = np.array([row.episodes > 0 for row in run.levels()])
    before = saved["probabilities"][seen]
    now = run.probabilities()[seen]
    assert np.corrcoef(before, now)[0, 1] == pytest.approx(1), "the same levels are favoured"


def test_the_folder_of_a_trial(stored):
    runs = seedsched.load_study(stored / "trial").runs
    means = dict(zip(runs["strategy"], runs["mean"], strict=True))
    assert means == pytest.approx({"uniform": 0.756, "frontier": 0.751}, abs=1e-3)


def test_a_folder_of_fingerprints(stored):
    assert "equal over 1" in cli("diff", stored / "fingerprints", stored / "fingerprints").stdout
