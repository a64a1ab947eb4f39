"""What `train` evaluates and what `compare` compares, on real Ray."""

import csv
import json
import shutil

import pytest
from support import cli, refused, write_yaml

import seedsched

pytestmark = pytest.mark.training
POOL = {"env_name": "CartPole-v1", "num_levels": 5}
FIRST_HELD_OUT_SEED = 1_000_000_000


def job(folder, **curriculum):
    settings = {"num_env_runners": 0, "train_batch_size_per_learner": 128, "num_epochs": 1}
    train = {"iterations": 3, "evaluation": {"every": 2, "episodes": 2}, "config": settings}
    return write_yaml(folder / "run.yaml", curriculum={"levels": [POOL], **curriculum}, train=train)


def evaluated_at(folder):
    rows = csv.DictReader((folder / "evaluations.csv").read_text().splitlines())
    return [int(row["iteration"]) for row in rows]


def test_the_last_iteration_is_evaluated_even_after_a_kill_and_stays_held_out_of_the_next(tmp_path):
    high = POOL | {"start_level": FIRST_HELD_OUT_SEED}
    file = job(tmp_path, levels=[high])
    out = tmp_path / "out"
    done = cli("train", file, "--out", out)
    assert "Held-out return after iteration 3" in done.stdout
    assert "train return" in done.stderr

    # As if the job was killed between its last checkpoint and its last evaluation.
    log = (out / "evaluations.csv").read_text()
    (out / "evaluations.csv").write_text("".join(log.splitlines(keepends=True)[:-1]))
    cli("train", file, "--out", out, "--resume")
    assert (out / "evaluations.csv").read_text() == log
    assert evaluated_at(out) == [2, 3]

    # The levels of the earlier run are never held out from a run that starts from it.
    tune = ("train", job(tmp_path), "--from", out, "--iterations", 1, "--out", tmp_path / "next")
    assert "not held out" in refused(*tune, "--set", f"evaluation.levels=[{json.dumps(high)}]")
    cli(*tune)
    shutil.rmtree(out)
    first_unused_seed = FIRST_HELD_OUT_SEED + POOL["num_levels"]
    assert seedsched.evaluate(tmp_path / "next", 1).levels[0].start_level == first_unused_seed


def test_compare_runs_the_files_own_strategy_and_no_shorter_rival(tmp_path):
    file = job(tmp_path, strategy={"name": "teacher_student", "window": 4})
    compare = ("compare", file, "--seeds", 1, "--out", tmp_path / "out")
    cli(*compare)
    assert list(json.loads((tmp_path / "out/summary.json").read_text())) == [
        "uniform",
        "teacher_student",
    ]
    assert "teacher_student:window=4" in json.loads(
        cli("report", tmp_path / "out", "--json").stdout
    )
    shorter = ("--set", "iterations=1", "--strategies", "uniform,frontier")
    assert "longer than the config now says" in refused(*compare, *shorter)
