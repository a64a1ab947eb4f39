"""The commands that need no Ray."""

import csv
import json
import os
import subprocess
import sys

import pytest
from support import ROOT, SEEDSCHED, Served, cli, config, play, refused, write_yaml

import seedsched

MAZE = {"env_name": "maze", "distribution_mode": "easy", "num_levels": 3}
UNSCORED_EPISODES = 500  # enough to set off the warnings


def test_version():
    assert cli("--version").stdout == f"seedsched {seedsched.__version__}\n"


@pytest.fixture
def maze_file(tmp_path):
    return write_yaml(tmp_path / "run.yaml", curriculum={"levels": [MAZE]})


def test_check_lists_the_levels(maze_file):
    assert json.loads(cli("check", maze_file, "--json").stdout)["levels"] == [
        {"env_name": "maze", "distribution_mode": "easy", "start_level": n} for n in range(3)
    ]


def test_check_reports_a_mistake_in_one_line(maze_file):
    assert refused("check", maze_file, "--set", "budget=2").count("\n") == 1


def test_check_names_a_missing_file(tmp_path):
    assert "No such file" in refused("check", tmp_path / "missing.yaml")


def test_check_suggests_the_environment_that_was_meant(maze_file):
    misspelt = "levels=[{env_name: CartPol-v1, num_levels: 1}]"
    assert "CartPole" in refused("check", maze_file, "--set", misspelt)


def test_check_refuses_an_override_with_no_value(maze_file):
    assert "write KEY=VALUE" in refused("check", maze_file, "--set=levels.0.distribution_mode=")


@pytest.mark.parametrize(("updates", "limit"), [("rounds", 100_000), ("live", 10_000)])
def test_check_holds_max_probability_to_its_limit_of_levels(tmp_path, updates, limit):
    capped = {"name": "frontier", "max_probability": 0.1}
    curriculum = {"levels": [MAZE | {"num_levels": limit}], "strategy": capped, "updates": updates}
    file = write_yaml(tmp_path / "run.yaml", curriculum=curriculum)
    assert "is valid" in cli("check", file).stdout
    one_too_many = f"--set=levels.0.num_levels={limit + 1}"
    assert f"its limit is {limit:,} levels" in refused("check", file, one_too_many)


def test_check_prints_the_options_in_force(tmp_path):
    strategy = {"name": "plr", "temperature": 0.5}
    file = write_yaml(tmp_path / "run.yaml", curriculum={"levels": [MAZE], "strategy": strategy})
    assert "transform=power, temperature=0.5" in cli("check", file).stdout
    assert "transform=rank" in cli("check", file, "--set=strategy.preset=paper").stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.config.num_env_runner=1", "did you mean 'num_env_runners'"),
        ("train.config.lr=fast", "train.config.lr: should be a number"),
        ("train.config.env_config.use_sequential_levels=true", "leaves the budget"),
        ("train.config.minibatch_size=99999", "RLlib refuses it"),
    ],
)
@pytest.mark.ray
def test_train_refuses_bad_rllib_settings_and_writes_nothing(tmp_path, override, message):
    assert message in refused(
        "train", ROOT / "examples/demo.yaml", "--out", tmp_path / "run", "--set", override
    )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("hidden", ["ray", "torch", "gymnasium"])
def test_a_missing_extra_is_named(tmp_path, hidden):
    script = (
        f"import sys; sys.modules[{hidden!r}] = None; from seedsched.cli.main import main; main()"
    )
    arguments = ["train", ROOT / "examples/demo.yaml", "--out", tmp_path / "run"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[rllib]"' in done.stderr


def test_init_writes_a_config_with_its_schema(tmp_path):
    cli("init", cwd=tmp_path)
    assert seedsched.Config.load(tmp_path / "run.yaml").budget == 200
    assert (tmp_path / "seedsched.schema.json").exists()


def test_init_overwrites_nothing(maze_file):
    before = maze_file.read_text()
    assert "already exists" in refused("init", cwd=maze_file.parent)
    assert maze_file.read_text() == before


def test_an_operator_serves_exports_imports_and_deletes(tmp_path):
    with Served(
        "--in-memory", "--config", write_yaml(tmp_path / "lab.yaml", curriculum={"levels": [MAZE]})
    ) as daemon:
        at = ("--address", daemon.address)
        run = seedsched.Client(daemon.address).open_run("lab")
        play(run, [run.worker(0)])
        cli("runs", "export", "lab", tmp_path / "lab.snapshot", *at)
        assert "exists" in refused("runs", "import", "lab", tmp_path / "lab.snapshot", *at)
        assert "not a seedsched snapshot" in refused(
            "runs", "import", "x", tmp_path / "lab.yaml", *at
        )
        cli("runs", "import", "copy", tmp_path / "lab.snapshot", *at)
        cli("runs", "delete", "lab", *at)
        [copy] = json.loads(cli("runs", "list", "--json", *at).stdout)["runs"]
        assert (copy["name"], copy["round"], copy["episodes"]) == ("copy", 1, 2)
        assert "no run named 'lab'" in refused("status", "--run", "lab", *at)
    assert "did not answer" in refused("status", "--timeout", 0.2, *at)


def report_without_scores(worker):
    with worker.rollout():
        for _ in range(UNSCORED_EPISODES):
            worker.report(worker.next_level(), 1.0, 1)


def plr_run_with_pending_reports(client, name):
    """Worker 7 has played two rounds of 8 scored episodes, and then many unscored episodes."""
    run = client.open_run(name, config(4, {"name": "plr", "preset": "paper"}))
    worker = run.worker(7, 4)
    play(run, [worker], rounds=2)
    report_without_scores(worker)
    return run


def test_status_describes_a_daemons_run_as_json(client):
    run = plr_run_with_pending_reports(client, "as json")

    shown = cli("status", "--json", "--address", client.address, "--run", "as json").stdout

    [status] = json.loads(shown)["runs"]
    assert (status["round"], status["episodes"], status["coverage"]) == (2, 16, 1)
    assert status["pending"] == UNSCORED_EPISODES
    assert status["episodes_per_second"] > 0
    assert status["workers"][0]["worker"] == 7
    assert 0 <= status["workers"][0]["last_heard_seconds"] < 60
    best = max(run.levels(), key=lambda row: row.score)
    assert status["top_levels"][0]["level"]["start_level"] == best.level.start_level


def test_watching_repeats_the_status_with_its_warnings(client):
    name = "[red]job[/red] :smile:"  # which must not be read as markup
    run = plr_run_with_pending_reports(client, name)
    with pytest.warns(seedsched.SeedschedWarning):
        run.advance()
    at = ("--address", client.address, "--run", name)
    with subprocess.Popen(
        [*SEEDSCHED, "status", "--watch", "--interval", "0.1", *at],
        stdout=subprocess.PIPE,
        text=True,
    ) as watch:
        text = "".join(watch.stdout.readline() for _ in range(30))
        watch.terminate()
    assert text.count(f"{name}: round 3") >= 2
    assert "no scores" in text
    assert "of the draws" in text


def test_status_notices_that_nobody_advances(client):
    report_without_scores(client.open_run("idle", config()).worker(0))
    variables = os.environ | {"SEEDSCHED_ADDRESS": client.address}
    assert "no round has ended yet" in cli("status", "--run", "idle", env=variables).stdout


@pytest.mark.parametrize("name", ["levels.csv", "levels.json"])
def test_the_exported_levels_read_back(tmp_path, name):
    pools = [
        {"env_name": "=cmd|calc-v0", "seeds": [5, 2]},
        MAZE,
        MAZE | {"distribution_mode": "hard", "start_level": 9},
    ]
    run = seedsched.Scheduler({"levels": pools})
    play(run, [run.worker(0)])
    (tmp_path / "snapshot").write_bytes(run.snapshot())
    cli("levels", tmp_path / "snapshot", "-o", tmp_path / name)

    games = [
        {k: v for k, v in pool.items() if k in ("env_name", "distribution_mode")} for pool in pools
    ]
    read_back = seedsched.Config(levels=[game | {"file": tmp_path / name} for game in games])
    assert list(read_back.level_set()) == [row.level for row in run.levels()]
    if name.endswith(".csv"):
        rows = list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        assert rows[0]["env_name"] == "'=cmd|calc-v0"
        assert [int(row["episodes"]) for row in rows] == [row.episodes for row in run.levels()]


def logged_folder(folder, lr, iterations):
    """Log a run in which `lr` changes the weights from iteration 2, and the actions from 3."""
    log = seedsched.FingerprintLog(folder, {"lr": lr})
    for iteration in iterations:
        weights = [lr if iteration >= 2 else 0]
        actions = [lr if iteration >= 3 else 0]
        log.log(iteration, weights=weights, actions=actions)
    return folder


@pytest.fixture
def baseline(tmp_path):
    return logged_folder(tmp_path / "baseline", 1, [1, 2, 3])


def test_diff_finds_a_resumed_run_equal(baseline, tmp_path):
    resumed = logged_folder(tmp_path / "resumed", 1, [1, 2, 3, 2, 3])
    assert "equal over 3 iterations" in cli("diff", baseline, resumed).stdout


def test_diff_names_the_first_difference(baseline, tmp_path):
    done = cli("diff", baseline, logged_folder(tmp_path / "faster", 2, [1, 2, 3]), check=False)
    assert done.returncode == 1
    assert "iteration 2, in weights." in done.stdout
    assert "lr: 1 -> 2" in done.stdout


def test_diff_names_the_iteration_that_a_shorter_run_lacks(baseline, tmp_path):
    done = cli("diff", baseline, logged_folder(tmp_path / "short", 1, [1]), check=False)
    assert done.returncode == 1
    assert "has iteration 2" in done.stdout


def test_diff_refuses_a_folder_with_no_log(baseline, tmp_path):
    assert "run folder" in refused("diff", baseline, tmp_path)
