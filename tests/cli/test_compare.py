import json
import re
import shutil
import signal

import pytest
from support import ROOT, cli, interrupt, refused, write_yaml

import seedsched


@pytest.fixture
def file(tmp_path):
    settings = {"num_env_runners": 0, "train_batch_size_per_learner": 128, "num_epochs": 1}
    return write_yaml(
        tmp_path / "run.yaml",
        curriculum={"levels": [{"env_name": f"CartPole-v{n}", "num_levels": 5} for n in (0, 1)]},
        train={
            "total_steps": 500,
            "checkpoint_every": 2,
            "evaluation": {"episodes": 4},
            "config": settings,
        },
    )


@pytest.mark.training
def test_compare_refuses_an_unknown_strategy_before_it_writes(file, tmp_path):
    out = tmp_path / "out"
    compare = ("compare", file, "--seeds", 1, "--out", out, "--strategies")
    assert "did you mean 'plr'" in refused(*compare, "uniform,prl")
    assert not out.exists()


@pytest.mark.training
def test_compare_trains_each_pair_and_resumes(file, tmp_path):
    out = tmp_path / "out"
    compare = ("compare", file, "--seeds", 1, "--out", out, "--strategies")
    table = cli(*compare, "uniform,plr:temperature=1").stdout
    assert not re.search(r"\d to -?\d", table), "one seed has no interval"
    assert "Too few seeds to tell." in table
    summary = json.loads((out / "summary.json").read_text())
    results = [json.loads(path.read_text()) for path in sorted(out.glob("*/seed_0/result.json"))]
    assert [summary[name]["returns"] for name in ("plr:temperature=1", "uniform")] == [
        [result["mean"]] for result in results
    ]
    assert results[0]["levels"] == results[1]["levels"]
    assert results[0]["config"]["curriculum"]["strategy"]["temperature"] == 1
    returns = results[1]["returns"]  # the pools take turns
    assert summary["uniform"]["worst_tenth"] == min(returns)
    assert summary["uniform"]["pools"]["CartPole-v1"]["mean"] == sum(returns[1::2]) / 2
    assert "worst tenth" in table
    assert table.count("CartPole-v0") == 2
    shown = cli("evaluate", out / "uniform/seed_0", "--episodes", 4).stdout
    assert re.search(rf"worst tenth +{min(returns):g}\n", shown)
    assert re.search(rf"CartPole-v1 +2 +{sum(returns[1::2]) / 2:g} ", shown)

    del results[0]["pools"], results[0]["worst_tenth"]  # as in a version 1 folder
    (out / "plr_temperature=1/seed_0/result.json").write_text(json.dumps(results[0]))

    (out / "uniform/seed_0/result.json").unlink()
    shutil.rmtree(out / "uniform/seed_0/checkpoints/checkpoint_000004")
    assert cli(*compare, "uniform,plr:temperature=1").stdout.count("finished") == 1
    assert json.loads((out / "summary.json").read_text()) == summary
    assert json.loads((out / "uniform/seed_0/resumes.json").read_text()) == [2]


@pytest.mark.slow
def test_ctrl_c_says_how_to_continue_and_writes_no_summary(file, tmp_path):
    out = tmp_path / "out"
    compare = ("compare", file, "--out", out, "--strategies", "uniform", "--seeds", 1)
    endless = ("--set", "train.total_steps=1000000")
    done = interrupt(signal.SIGINT, lambda: any(out.glob("*/*/checkpoints/c*")), *compare, *endless)
    assert done.returncode == 128 + signal.SIGINT, done.stderr
    assert "0 of 1 runs finished. The same command continues." in done.stderr
    assert not (out / "summary.json").exists()


@pytest.mark.slow
def test_compare_runs_the_procgen_example(tmp_path):
    shorter = ("--set", "train.iterations=2", "--set", "train.evaluation.episodes=8")
    arms = ("--strategies", "uniform,frontier", "--seeds", 1)
    cli("compare", ROOT / "examples/compare_ninja.yaml", *arms, *shorter, "--out", tmp_path)
    for name in ("uniform", "frontier"):
        result = json.loads((tmp_path / name / "seed_0/result.json").read_text())
        assert result["config"]["curriculum"]["strategy"]["name"] == name
        assert len(result["returns"]) == 8
        assert set(result["returns"]) <= {0, 10}


@pytest.mark.training
def test_games_needs_a_config_of_one_procgen_game(file, tmp_path):
    assert "one Procgen game" in refused("compare", file, "--games", "maze", "--out", tmp_path)


@pytest.fixture
def compare_games(tmp_path):
    """The command for a config of maze, up to the value of --games."""
    settings = {"num_env_runners": 0, "train_batch_size_per_learner": 128, "num_epochs": 1}
    file = write_yaml(
        tmp_path / "run.yaml",
        curriculum={"levels": [{"env_name": "maze", "distribution_mode": "easy", "num_levels": 5}]},
        train={"iterations": 1, "model": "tiny", "evaluation": {"episodes": 2}, "config": settings},
    )
    out = tmp_path / "out"
    return ("compare", file, "--seeds", 1, "--strategies", "uniform", "--out", out, "--games")


@pytest.mark.training
def test_games_refuses_an_unknown_game(compare_games):
    assert "did you mean 'bigfish'" in refused(*compare_games, "bigfsh")


@pytest.mark.training
def test_games_refuses_a_setting_that_fits_only_the_configs_game(compare_games):
    message = refused(*compare_games, "all", "--set", "levels.0.success_return=1")
    assert "success_return is of maze" in message


@pytest.mark.training
def test_compare_trains_an_agent_for_each_game(compare_games, tmp_path):
    out = tmp_path / "out"
    first = cli(*compare_games, "starpilot,bigfish").stdout
    assert "Training 2 of the 2 runs" in first
    assert first.endswith(cli(*compare_games, "starpilot,bigfish").stdout)
    study = seedsched.load_study(out)
    assert {
        *zip(study.levels["game"], study.levels["env_name"], study.levels["split"], strict=True)
    } == {
        (game, game, split) for game in ("bigfish", "starpilot") for split in ("held_out", "train")
    }
    repeated = json.loads(cli("evaluate", out / "bigfish/uniform/seed_0", "--json").stdout)
    assert [repeated[key] for key in ("mean", "gap")] == [
        study.runs[key][0] for key in ("mean", "gap")
    ]
    assert len(repeated["returns"]) == 2
    assert "round 1" in cli("status", out / "bigfish").stdout
