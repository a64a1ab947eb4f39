"""Runs under `make test-envpool`, on Python 3.11 with EnvPool in place of Procgen."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, cli, config

import seedsched
from seedsched.envs import ProcgenEnv

pytest.importorskip("envpool")


def test_it_is_chosen_by_itself_and_truncates_at_the_step_limit():
    env = ProcgenEnv(env_name="maze", use_backgrounds=False)
    env.reset(options={"start_level": 1})
    steps = [env.step(4) for _ in range(500)]
    assert env.engine == "envpool"
    assert steps[-1][2:4] == (False, True)
    assert (steps[-1][0] == steps[-2][0]).all()


def test_a_state_of_the_other_engine_is_refused():
    env = ProcgenEnv(seedsched.Scheduler(config()).worker(0))
    env.reset()
    with pytest.raises(seedsched.SnapshotError, match="engine"):
        env.load_state_dict(env.state_dict() | {"engine": "procgen"})


@pytest.mark.skipif("PROCGEN_PYTHON" not in os.environ, reason="needs a Python that has Procgen")
def test_all_games_play_as_on_procgen():
    script = [
        ROOT / "scripts/compare_engines.py",
        os.environ["PROCGEN_PYTHON"],
        "--levels=1",
        "--steps=150",
    ]
    found = re.findall(
        r"(\d+) of (\d+) episodes equal, ([\d.]+)%",
        subprocess.check_output([sys.executable, *script], text=True),
    )
    assert len(found) == 16
    assert all(equal == played and float(pixels) < 0.1 for equal, played, pixels in found)


def test_the_main_job_trains_resumes_exactly_and_evaluates(tmp_path):
    small = ("num_envs_per_env_runner=4", "train_batch_size_per_learner=600", "minibatch_size=200")
    train = (
        "train",
        ROOT / "examples/demo.yaml",
        "--set=checkpoint_every=2",
        *(f"--set=train.config.{s}" for s in small),
    )
    cli(*train, "--out", tmp_path / "whole", "--iterations", 4)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/checkpoint_000004")
    assert (
        "checkpoint_000002"
        in cli(*train, "--out", tmp_path / "resumed", "--iterations", 4, "--resume").stderr
    )

    assert "equal over 4 iterations" in cli("diff", tmp_path / "whole", tmp_path / "resumed").stdout
    manifest = tmp_path / "whole/checkpoints/checkpoint_000004/curriculum/manifest.json"
    assert json.loads(manifest.read_text())["layout"]["engine"] == "envpool"
    assert len(seedsched.evaluate(tmp_path / "whole", 2).returns) == 2
