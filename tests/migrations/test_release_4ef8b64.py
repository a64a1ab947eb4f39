"""What was stored before 0.1.0 opens whole, and goes on with the strategy and options that it had.

fixtures/make_runs.py and make_pickles.py wrote the files, most of them at commit 4ef8b64.
"""

import csv
import json
import lzma
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import yaml
from support import FIXTURES, cli, refused

import seedsched
from seedsched import compat
from seedsched.envs import LevelVectorEnv
from seedsched.experiments.report import compare_folders, data

pytestmark = pytest.mark.filterwarnings("ignore:versions or hardware")
MAZES = [{"env_name": "maze", "num_levels": 4}]
TASKS = {
    "env_name": "Pendulum-v1",
    "tasks": [{"name": "moon", "g": 1.6}, {"name": "earth", "g": 9.8}],
    "held_out_tasks": [{"name": "mars", "g": 3.7}],
}


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(FIXTURES / "runs_4ef8b64.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_snapshots_keep_their_statistics_and_probabilities(stored):
    for name, rows in json.loads((stored / "snapshots.json").read_text()).items():
        run = seedsched.Scheduler.restore((stored / f"{name}.snapshot").read_bytes())
        actual = np.array(
            [[row.episodes, row.mean_return, row.probability] for row in run.levels()]
        )
        expected = np.array(rows)
        if name == "frontier":  # its rule has changed, so compare only the probabilities' order
            actual[:, 2] = actual[:, 2].argsort()
            expected[:, 2] = expected[:, 2].argsort()
        assert actual == pytest.approx(expected), name
        assert run.status().train_return == pytest.approx(np.mean([row[1] for row in rows]))


@pytest.mark.parametrize(
    ("name", "settings", "line"),
    [
        ("live", {"updates": "live"}, "strategy: plr"),
        (
            "implied_preset",
            {"strategy": {"name": "plr", "temperature": 0.3}},
            "strategy: {name: plr, preset: paper, temperature: 0.3}",
        ),
    ],
)
def test_a_config_that_now_means_another_strategy_is_told_the_line(stored, name, settings, line):
    state = {"kind": "run", "version": 1, "snapshot": (stored / f"{name}.snapshot").read_bytes()}
    with pytest.raises(seedsched.SnapshotError) as refusal:
        seedsched.Scheduler({"levels": MAZES, **settings}).load_state_dict(state)
    assert f"`{line}`" in str(refusal.value)
    run = seedsched.Scheduler({"levels": MAZES, **settings, **yaml.safe_load(line)})
    run.load_state_dict(state)
    assert run.status().episodes == 48


@pytest.mark.parametrize(("name", "levels"), [("default", 3), ("unlimited", 0)])
def test_a_drop_in_that_named_no_strategy(stored, name, levels):
    saved = pickle.loads((stored / f"drop_in_{name}.pkl").read_bytes())
    state = saved["state"]
    for _ in range(2):  # the second time from its own state
        venv = compat.ProcgenEnv(1, "starpilot", num_levels=levels, steps_per_round=100)
        venv.load_state_dict(state)
        state = venv.state_dict()
    assert seedsched.fingerprint(venv.step([7])[0]) == saved["next"]
    if levels > 0:  # unlimited levels have no run
        assert (venv.run.config.strategy.name, venv.run.round) == ("frontier", 3)


def test_the_report_of_a_script_that_was_steered(stored):
    saved = pickle.loads((stored / "script.pkl").read_bytes())
    summary = compare_folders([stored / "script"])
    assert summary["plr, then steered"]["mean"] == saved["evaluation"].mean


def test_a_script_that_was_reconfigured_and_steered_goes_on(stored):
    saved = pickle.loads((stored / "script.pkl").read_bytes())
    folder = stored / "script"
    before = table(folder / "episodes.csv")

    run = seedsched.Scheduler({"levels": [TASKS], "metrics": ["tilt"], "strategy": "plr"})
    envs = LevelVectorEnv(run.worker(0, 2), max_episode_steps=5)
    run.load_state_dict(saved["run"])
    envs.load_state_dict(saved["envs"])
    assert seedsched.fingerprint(envs.step(np.zeros((2, 1)))[0]) == saved["next"]
    assert (run.status().strategy, len(run.status().pins)) == ("frontier", 1)
    with seedsched.RunLog(folder, run) as log, pytest.warns(match="tilt"):
        log.advance(new_steps=2)
        result = seedsched.evaluate(lambda o: np.zeros((16, 1)), 2, config=run.config)
        log.evaluation(result)
    assert result.returns == saved["evaluation"].returns
    assert table(folder / "episodes.csv")[: len(before)] == before
    assert [row["env_steps"] for row in table(folder / "evaluations.csv")] == ["84", "86"]
    has_train_return = [row["train_return"] != "" for row in table(folder / "progress.csv")]
    assert has_train_return == [False, False, False, True]
    assert data.load(folder, "", "").curve["train_return"].notna().all()


@pytest.mark.parametrize("commit", ["20a4c54", "4ef8b64", "7b6de83"])
def test_what_users_pickled_themselves(commit):
    saved = pickle.loads((FIXTURES / f"pickles_{commit}/objects.pkl").read_bytes())
    run = saved["scheduler"]
    default = "frontier" if commit == "7b6de83" else "plr"
    assert (run.config, run.config.strategy.name) == (saved["config"], default)
    assert [row.episodes for row in run.levels()] == [row.episodes for row in saved["rows"]]
    assert saved["assignment"].level in saved["config"].level_set()
    assert saved["config"].held_out(1) == run.config.held_out(1)
    normalizer = pickle.loads((FIXTURES / f"pickles_{commit}/vec_normalize.pkl").read_bytes())
    assert normalizer.obs_rms.mean.tolist() == saved["observation_mean"]


@pytest.mark.parametrize("commit", ["4ef8b64", "7b6de83"])
def test_whole_networks_that_users_pickled(commit):
    torch = pytest.importorskip("torch")
    saved = pickle.loads(lzma.decompress((FIXTURES / f"networks_{commit}.pkl.xz").read_bytes()))
    for network, pixels, expected in saved:
        assert expected.any()
        torch.testing.assert_close(network(pixels), expected, atol=1e-4, rtol=1e-4)


def rewrite(path, change):
    saved = json.loads(path.read_text())
    change(saved)
    path.write_text(json.dumps(saved))


def test_a_studys_result_counts_where_no_row_has_it(stored):
    expected = json.loads((stored / "study/summary.json").read_text())
    for path in stored.glob("study/*/seed_0/evaluations.csv"):
        path.write_text(path.read_text().splitlines(keepends=True)[0])
    summary = compare_folders([stored / "study"])
    assert summary.keys() == expected.keys()
    for strategy, figures in expected.items():
        assert {key: summary[strategy][key] for key in figures} == figures


def test_a_row_of_training_levels_is_not_shown_as_held_out(stored):
    def evaluate_on_training_levels(record):
        record["config"]["train"]["evaluation"]["levels"] = record["config"]["curriculum"]["levels"]

    rewrite(stored / "tiny/run.json", evaluate_on_training_levels)
    with pytest.raises(seedsched.InvalidArgumentError, match="no evaluation"):
        compare_folders([stored / "tiny"])


def test_a_raw_mean_of_several_games_gives_way_to_the_normalised_one(stored):
    def two_games(record):
        record["config"]["curriculum"]["levels"] = [*MAZES, {"env_name": "bigfish", "seeds": [1]}]

    rewrite(stored / "tiny/run.json", two_games)
    path = stored / "tiny/evaluations.csv"
    path.write_text(path.read_text().rstrip() + "0.25\n")  # the last column is normalized_return
    [summary] = compare_folders([stored / "tiny"]).values()
    assert (summary["mean"], summary["normalized"], summary["worst_tenth"]) == (0.25, True, None)


@pytest.mark.training
@pytest.mark.parametrize("name", ["own_code", "tiny", "fine_tuned"])
def test_a_job_evaluates_as_it_did_and_trains_on(stored, name):
    out = stored / name
    [logged] = table(out / "evaluations.csv")
    before = shutil.copytree(out, stored / "before")
    result = json.loads(cli("evaluate", out, "--episodes", 2, "--json", cwd=stored).stdout)
    assert result["mean"] == float(logged["mean"])

    cli("train", f"{name}.yaml", "--out", name, "--resume", "--iterations", 3, cwd=stored)

    assert "equal over 2 iterations" in cli("diff", before, out, check=False).stdout
    assert [row["iteration"] for row in table(out / "evaluations.csv")] == ["2", "3"]
    assert table(out / "progress.csv")[-1]["env_steps"] == "384"
    settings = json.loads((out / "run.json").read_text())
    if name != "own_code":  # which is not RLlib's PPO
        assert settings["config"]["train"]["config"]["vf_clip_param"] == 10


@pytest.mark.training
def test_a_study_is_not_extended_by_runs_with_other_defaults(stored):
    compare = ("compare", stored / "study.yaml", "--out", stored / "study", "--seeds")
    assert "finished" not in cli(*compare, 1).stdout
    assert "vf_clip_param: 10" in refused(*compare, 2)
