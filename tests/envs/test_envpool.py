"""Runs under `make test-envpool`, where EnvPool is installed and the official library is not."""

import json
import re
import shutil

import pytest
from new_machine import Machine
from support import FIXTURES, PROCGEN_WHEEL, ROOT, cli, config

import seedsched
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv

pytest.importorskip("envpool")
SLOWER = "several times slower"
STAND_STILL = 4  # an action of Procgen
MAZE_TIME_LIMIT = 500
STORED = FIXTURES / "envpool_v1"  # trained by the first release, on Python 3.11


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The setting under which a machine has the official library."""
    if not PROCGEN_WHEEL:
        pytest.skip("Procgen has no wheel for this CPU")
    folder = str(tmp_path_factory.mktemp("library"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEEDSCHED_PROCGEN_DIR", folder)
        cli("install-procgen", PROCGEN_WHEEL)
    return {"SEEDSCHED_PROCGEN_DIR": folder}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def engine_of(run, iteration):
    manifest = run / f"checkpoints/checkpoint_{iteration:06}/curriculum/manifest.json"
    return json.loads(manifest.read_text())["layout"]["engine"]


def test_envpool_truncates_at_the_step_limit():
    env = ProcgenEnv(env_name="maze", use_backgrounds=False, engine="envpool")
    env.reset(options={"start_level": 1})
    steps = [env.step(STAND_STILL) for _ in range(MAZE_TIME_LIMIT)]
    assert steps[-1][2:4] == (False, True)
    assert (steps[-1][0] == steps[-2][0]).all()


def test_an_engine_that_was_asked_for_refuses_a_state_of_the_other():
    env = ProcgenEnv(seedsched.Scheduler(config()).worker(0), engine="envpool")
    env.reset()
    with pytest.raises(seedsched.SnapshotError, match="engine"):
        env.load_state_dict(env.state_dict() | {"engine": "procgen"})


def test_the_official_library_is_preferred_to_envpool(machine, library):
    with_library = machine.play(**library)
    assert (with_library.stdout, with_library.stderr) == ("procgen\n", "")


@pytest.mark.skipif(not PROCGEN_WHEEL, reason="Procgen has no wheel for this CPU")
def test_envpool_stands_in_where_the_official_library_cannot_be_had(machine):
    without = machine.play()
    assert (without.stdout, without.stderr.count(SLOWER)) == ("envpool\n", 1)
    assert "seedsched install-procgen" in without.stderr
    assert json.loads(machine.cli("doctor", "--json").stdout)["engine"] == "envpool"


STEP_ON = """
import pathlib, pickle, sys, gymnasium, seedsched
from seedsched.envs import ProcgenEnv

wrap = gymnasium.wrappers.GrayscaleObservation if sys.argv[1] == "wrapped" else None
env, saved = ProcgenEnv(env_name="bossfight", wrap=wrap), pathlib.Path("state.pkl")
if saved.exists():
    env.load_state_dict(pickle.loads(saved.read_bytes()))
else:
    env.reset()
    env.step(1)
    saved.write_bytes(pickle.dumps(env.state_dict()))
print(env.engine, seedsched.fingerprint([env.step(7)[0] for _ in range(9)]))
"""


@pytest.mark.parametrize("kind", ["plain", "wrapped"])
def test_a_saved_environment_stays_on_envpool(machine, library, kind):
    unbroken = machine.run("-c", STEP_ON, kind).stdout
    assert unbroken.startswith("envpool")
    assert machine.run("-c", STEP_ON, kind, **library).stdout == unbroken


def test_all_games_play_as_on_procgen(machine, library):
    script = (ROOT / "scripts/compare_engines.py", "--levels=1", "--steps=150")
    output = machine.run(*script, **library).stdout
    games = re.findall(r"(\d+) of (\d+) episodes equal, ([\d.]+)%", output)
    assert len(games) == len(GAMES)
    assert all(equal == played and float(pixels) < 0.1 for equal, played, pixels in games)


@pytest.mark.slow
def test_a_job_on_arm_is_told_once_and_resumes_exactly_beside_the_library(tmp_path, library):
    arm, intel = Machine(tmp_path / "arm", processor="aarch64"), Machine(tmp_path / "intel")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train = ("train", STORED / "run.yaml", "--iterations=4", "--set=train.config.num_env_runners=2")
    first = arm.cli(*train, "--out", whole)
    assert (first.stdout + first.stderr).count(SLOWER) == 1
    assert "no official wheel for linux-aarch64" in first.stderr

    shutil.copytree(whole, resumed)
    shutil.rmtree(resumed / "checkpoints/checkpoint_000004")
    assert "checkpoint_000002" in intel.cli(*train, "--out", resumed, "--resume", **library).stderr
    assert "equal over 4 iterations" in cli("diff", whole, resumed).stdout
    assert engine_of(resumed, 4) == "envpool"


OWN_SCRIPT = """
import pathlib, sys
from seedsched.rllib import local_ray

local_ray.prepare()
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from seedsched.envs import ProcgenEnv
from seedsched.rllib import with_curriculum

def build():
    config = PPOConfig().env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    config.training(train_batch_size_per_learner=128, num_epochs=1)
    if sys.argv[1] == "own creator":
        config.environment(Own)
    return with_curriculum(config, {"levels": [{"env_name": "bossfight", "num_levels": 3}]})

class Own(ProcgenEnv):
    def __init__(self, context):
        super().__init__(env_name="bossfight")

def finish(algorithm):
    print("RESULT", algorithm.train()["fingerprints"], algorithm.env_runner.env.unwrapped.engine)
    algorithm.stop()

saved = pathlib.Path("checkpoint").absolute()
with local_ray.ray_session():
    algorithm = build().build_algo()
    if saved.exists():
        algorithm.restore_from_path(saved)
        finish(algorithm)
        finish(Algorithm.from_checkpoint(str(saved)))
    else:
        algorithm.train()
        algorithm.save_to_path(saved)
        finish(algorithm)
"""


@pytest.mark.parametrize("kind", ["no creator", "own creator"])
@pytest.mark.slow
def test_rllibs_own_ways_to_restore_stay_on_envpool(machine, library, kind):
    [unbroken] = re.findall("RESULT.*", machine.run("-c", OWN_SCRIPT, kind).stdout)
    resumed = re.findall("RESULT.*", machine.run("-c", OWN_SCRIPT, kind, **library).stdout)
    assert resumed == [unbroken] * 2


def test_a_run_that_the_first_release_stored_stays_on_envpool(machine, library, tmp_path):
    out = shutil.copytree(STORED / "run", tmp_path / "run")
    resume = ("train", STORED / "run.yaml", "--out", out, "--resume", "--iterations=3")
    resume += ("--set=strategy=plr",)  # what a file that named no strategy got then
    without = Machine(tmp_path / "without", hide=["envpool"])
    assert 'pip install ".[envpool]"' in without.cli(*resume, status=2, **library).stderr
    evaluate = ("evaluate", out, "--episodes=2", "--json")
    assert "trained on the envpool engine" in without.cli(*evaluate, **library).stderr

    evaluated = machine.cli(*evaluate, **library)
    logged = (out / "evaluations.csv").read_text().splitlines()[-1].split(",")
    assert (json.loads(evaluated.stdout)["mean"], evaluated.stderr) == (float(logged[3]), "")
    machine.cli(*resume, **library)
    assert engine_of(out, 3) == "envpool"
