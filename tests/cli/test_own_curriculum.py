"""A strategy beside the config, on named tasks; sweeps; and `train --from`."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT, Served, cli, refused

import seedsched

pytestmark = [pytest.mark.xdist_group("own curriculum"), pytest.mark.training]
SHORT = [
    *("--set", "train.config.train_batch_size_per_learner=400"),
    *("--set", "train.config.num_envs_per_env_runner=2"),
    *("--set", "train.config.num_epochs=1"),
    *("--set", "train.config.model_config={fcnet_hiddens: [8]}"),
    *("--set", "train.evaluation={every: 2, episodes: 2}"),
    *("--set", "train.normalize_observations=true"),
]
SWEEP = ("--set", "train.sweep={every: 2, levels: 3}")
PACK = """
import pickle, seedsched
from seedsched.config.imports import packed_classes
pickle.dump((seedsched.Config.load("ucb/run.yaml"), packed_classes()), open("packed", "wb"))
"""
USE = """
import pickle, seedsched
config, [packed] = pickle.load(open("packed", "rb"))
packed.register()
with seedsched.serve() as daemon:
    print(seedsched.Client(daemon.address).open_run("a", config).status().top_levels[0].level)
"""


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the example, with four iterations trained in `whole`."""
    folder = shutil.copytree(ROOT / "examples/ucb", tmp_path_factory.mktemp("own") / "ucb")
    done = train(folder, "whole", 4, *SWEEP)
    assert "1,200 more in sweeps" in done.stdout
    return folder


def train(project, name, iterations, *more, run=cli):
    out = ("--out", project / name, "--iterations", iterations)
    return run("train", project / "run.yaml", *out, *SHORT, *more)


@pytest.mark.slow
def test_the_example_resumes_exactly_with_its_sweeps(project):
    train(project, "parts", 2, *SWEEP)
    train(project, "parts", 4, *SWEEP, "--resume")
    assert "equal over 4 iterations" in cli("diff", project / "whole", project / "parts").stdout
    for name in ("episodes.csv", "sweeps.csv", "evaluations.csv"):
        assert table(project / "parts" / name) == table(project / "whole" / name)


def test_the_example_logs_each_episodes_task_and_metric(project):
    episodes = table(project / "whole/episodes.csv")
    assert "neptune" in {row["task"] for row in episodes}
    assert all(0 <= float(row["tilt"]) <= 1 for row in episodes)


def test_sweeps_do_not_count_as_training_steps(project):
    assert table(project / "whole/progress.csv")[-1]["env_steps"] == "1600"


def test_commands_that_read_a_run_need_no_strategy(project, tmp_path):
    source = (project / "mine.py").read_text()
    (project / "mine.py").write_text(source.replace("class UCB", "class Renamed"))
    try:
        rows = json.loads(cli("levels", project / "whole", "--json").stdout)["levels"]
        cli("report", project / "whole", "-o", tmp_path / "report.html")
        result = json.loads(cli("evaluate", project / "whole", "--episodes", 2, "--json").stdout)
    finally:
        (project / "mine.py").write_text(source)
    assert [(row["name"], row["g"], row["prior"], row["probes"]) for row in rows[:2]] == [
        ("moon", 1.6, 0.1, 1),
        ("venus", 8.9, 0.5, 1),
    ]
    assert sum(row["probability"] for row in rows) > 0
    assert [level["name"] for level in result["levels"]] == ["mars", "mars"]
    page = (tmp_path / "report.html").read_text()
    assert all(word in page for word in (">neptune<", ">tilt<", ">prior<", "Sweeps took 1,200"))


def test_from_starts_a_new_run_with_the_weights_and_the_shared_statistics(project):
    from ray.rllib.core.rl_module.rl_module import RLModule

    from seedsched.rllib.policy import MODULE_FOLDER

    def weights(name, iteration):
        folder = project / name / f"checkpoints/checkpoint_{iteration:06d}" / MODULE_FOLDER
        return seedsched.fingerprint(RLModule.from_checkpoint(str(folder)).get_state())

    def episodes_on_neptune(folder):
        rows = json.loads(cli("levels", folder, "--json").stdout)["levels"]
        [neptune] = [row for row in rows if row["name"] == "neptune"]
        return neptune["episodes"]

    changes = [
        *("--from", project / "whole", "--set", "curriculum.strategy=frontier"),
        *(
            "--set",
            "curriculum.levels=[{env_name: Pendulum-v1, tasks: [{name: neptune, g: 11.2}, io]}]",
        ),
    ]
    train(project, "tuned", 1, *changes, "--set", "evaluation=null", "--set", "train.config.lr=0")

    assert weights("tuned", 1) == weights("whole", 4)  # so the new lr holds, too
    assert table(project / "tuned/progress.csv")[0]["env_steps"] == "400"
    earlier = episodes_on_neptune(project / "whole")
    new = sum(row["task"] == "neptune" for row in table(project / "tuned/episodes.csv"))
    assert earlier > 0
    assert episodes_on_neptune(project / "tuned") == earlier + new


@pytest.mark.slow
def test_from_refuses_another_network(project):
    wider = ("--from", project / "whole", "--set", "train.config.model_config={fcnet_hiddens: [9]}")
    assert "does not fit" in train(project, "wider", 1, *wider, run=refused)


def test_check_names_the_tasks(project):
    shown = cli("check", project / "run.yaml").stdout
    assert "4 tasks (moon, venus, earth, neptune); held out: mars; column prior (numbers)" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "curriculum.levels[0].held_out_tasks=null"], "no held_out_tasks"),
        (["--set", "curriculum.strategy.name=mine:UBC"], "has no attribute 'UBC'"),
        ([*SWEEP, "--set", "curriculum.strategy=plr"], "would learn nothing"),
    ],
)
def test_check_names_what_is_wrong(project, arguments, message):
    assert message in refused("check", project / "run.yaml", *arguments)


def test_a_daemon_loads_the_class_of_its_own_config_and_none_that_a_client_names(project):
    from seedsched.v1 import scheduler_pb2 as pb

    (project / "other.py").write_text("raise SystemExit('imported')")
    with Served("--in-memory", "--config", project / "run.yaml", cwd=project) as daemon:
        client = seedsched.Client(daemon.address)
        assert client.open_run("run").worker(0).next_level().level.name == "neptune"
        text = json.dumps({"strategy": "other:Class"})
        with pytest.raises(seedsched.ConfigError, match="ever imported"):
            client._connection.call(
                lambda stub: stub.ReconfigureRun,
                pb.ReconfigureRunRequest(run="run", config_json=text),
            )


def test_a_class_travels_to_a_process_that_lacks_its_file(tmp_path):
    folder = shutil.copytree(ROOT / "examples/ucb", tmp_path / "ucb")
    subprocess.check_call([sys.executable, "-c", PACK], cwd=tmp_path)
    shutil.rmtree(folder)
    assert subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path) == b"neptune\n"


@pytest.mark.slow
def test_compare_takes_a_class(project):
    arms = ("--strategies", "uniform,mine:UCB:exploration=1", "--seeds", 1)
    short = (*SHORT, "--set", "train.iterations=2")
    cli("compare", project / "run.yaml", *arms, "--out", project / "study", *short)
    summary = json.loads((project / "study/summary.json").read_text())
    assert list(summary["mine:UCB:exploration=1"]["pools"]) == ["mars"]
    assert "mine:UCB" in cli("report", project / "study", "--json").stdout
