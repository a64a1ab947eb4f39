"""`seedsched train` and the commands that read its folders, on real Procgen and real Ray."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from PIL import Image
from support import (
    NO_WAY_OUT,
    SEEDSCHED,
    can_isolate,
    cli,
    interrupt,
    newcomer,
    refused,
    write_yaml,
)

import seedsched

pytestmark = [pytest.mark.xdist_group("train"), pytest.mark.training]
LOGS = ("episodes.csv", "progress.csv", "evaluations.csv")
ITERATIONS = 6
DNS_PORT = "htons(53)"  # as strace shows it


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_yaml(
        tmp_path_factory.mktemp("config") / "run.yaml",
        curriculum={
            "levels": [{"env_name": "starpilot", "distribution_mode": "easy", "num_levels": 8}],
            "strategy": "plr",
        },
        train={
            "iterations": ITERATIONS,
            "checkpoint_every": 2,
            "keep_checkpoints": 2,
            "normalize_returns": True,
            "evaluation": {"every": 3, "episodes": 4},
            "config": {
                "num_env_runners": 2,
                "num_envs_per_env_runner": 4,
                "train_batch_size_per_learner": 800,
                "minibatch_size": 200,
                "num_epochs": 1,
            },
        },
    )


@pytest.fixture(scope="module")
def unbroken(file, tmp_path_factory):
    """Trained as a newcomer would: with an empty home folder and none of Ray's variables."""
    out = tmp_path_factory.mktemp("runs") / "unbroken"
    home = tmp_path_factory.mktemp("home")
    command = [*SEEDSCHED, "train", file, "--out", out]
    environment = dict(os.environ)
    if shutil.which("strace") and can_isolate():
        environment = newcomer(home)
        trace = [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,bind",
            "-o",
            out.parent / "calls",
        ]
        command = [*NO_WAY_OUT, *trace, *command]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "favoured levels" in done.stdout
    assert ".cc:" not in done.stderr, "Ray's own log lines alarm a newcomer"
    return out


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_every_episode_is_logged(unbroken):
    rows = table(unbroken / "episodes.csv")
    assert ", ".join(rows[0]) == (
        "round, worker, lane, env_name, distribution_mode, start_level, episode_return, length, "
        "success, score, env_steps"
    )
    assert {row["worker"] for row in rows} == {"1", "2"}
    assert {int(row["start_level"]) for row in rows} == set(range(8))
    assert all(float(row["score"]) > 0 for row in rows)


def test_only_the_last_checkpoints_are_kept(unbroken):
    assert sorted(os.listdir(unbroken / "checkpoints")) == [
        "checkpoint_000004",
        "checkpoint_000006",
    ]


def test_tensorboard_gets_the_curriculums_figures(unbroken):
    [events] = (unbroken / "tensorboard").iterdir()
    assert b"curriculum/effective_levels" in events.read_bytes()


def test_the_level_table_counts_the_logged_episodes(unbroken):
    levels = csv.DictReader(cli("levels", unbroken).stdout.splitlines())
    assert sum(int(row["episodes"]) for row in levels) == len(table(unbroken / "episodes.csv"))


def test_a_local_run_stays_on_loopback(unbroken):
    if not (unbroken.parent / "calls").exists():
        pytest.skip("needs strace, and the right to make a network namespace")
    calls = [
        line for line in (unbroken.parent / "calls").read_text().splitlines() if "AF_INET" in line
    ]
    connects = [line for line in calls if "connect(" in line]
    assert connects
    assert [line for line in connects if not re.search(r'"(::ffff:)?127\.|"::1"', line)] == []
    assert [line for line in connects if DNS_PORT in line] == []


def test_ctrl_c_and_kill_9_both_resume_to_the_same_run(file, unbroken, tmp_path):
    out = tmp_path / "broken"
    train = ("train", file, "--out", out)
    progress = out / "progress.csv"

    def logged(iterations):
        return lambda: progress.exists() and progress.read_text().count("\n") > iterations

    assert interrupt(signal.SIGINT, logged(1), *train).returncode == 128 + signal.SIGINT
    assert len(os.listdir(out / "checkpoints")) == 1
    assert "--resume" in refused("train", file, "--out", out)
    assert interrupt(signal.SIGKILL, logged(3), *train, "--resume").returncode == -signal.SIGKILL
    # A kill may also leave half a row and half a checkpoint.
    with open(out / "episodes.csv", "a") as log:
        log.write("3,1,0,starpi")
    (out / "checkpoints/.checkpoint_000006.0123").mkdir()

    moved = out.rename(tmp_path / "moved")
    cli("train", file, "--out", moved, "--resume")

    assert f"equal over {ITERATIONS} iterations" in cli("diff", unbroken, moved).stdout
    assert [(moved / log).read_text() for log in LOGS] == [
        (unbroken / log).read_text() for log in LOGS
    ]
    assert os.listdir(moved / "checkpoints") == os.listdir(unbroken / "checkpoints")


def test_a_resume_that_would_differ_is_refused_and_changes_nothing(file, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    resume = ("train", file, "--out", out, "--resume", "--iterations", 9)
    (out / "checkpoints/checkpoint_000006/curriculum/scheduler.snapshot").write_bytes(b"")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert "level set changed" in refused(*resume, "--set", "levels.0.num_levels=9")
    assert "num_env_runners: 2 -> 1" in refused(*resume, "--set", "train.config.num_env_runners=1")
    assert "damaged" in refused(*resume)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_the_command_the_function_and_training_agree_on_an_evaluation(unbroken):
    printed = json.loads(cli("evaluate", unbroken, "--episodes", 4, "--json").stdout)
    logged = table(unbroken / "evaluations.csv")[-1]
    assert printed["returns"] == seedsched.evaluate(unbroken, episodes=4).returns
    assert printed["mean"] == float(logged["mean"])


def test_evaluate_refuses_a_folder_with_no_checkpoint(unbroken):
    assert "no checkpoint" in refused("evaluate", unbroken / "tensorboard")


def test_replay_saves_a_gif_of_the_episode(unbroken, tmp_path):
    cli("replay", unbroken, "--level", 5, "-o", tmp_path / "five.gif")
    with Image.open(tmp_path / "five.gif") as gif:
        steps = seedsched.evaluate(unbroken, levels=[5]).lengths[0]
        assert gif.size == (256, 256)
        assert steps // 2 < gif.n_frames <= steps + 1
