"""A study's DataFrames, tables and figures, against figures that are worked out by hand."""

import csv
import io
import json
import shutil
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import cli, logged_run, refused

import seedsched
from seedsched.core import registry
from seedsched.evaluation.statistics import beats
from seedsched.experiments import aggregates, methods, tables

# Leaper's easy returns are normalised from 3 to 10, and maze's from 5 to 10.
RETURNS = {
    ("leaper", "uniform"): [3, 4.4, 5.8],
    ("leaper", "frontier"): [4.4, 6.5, 8.6],
    ("maze", "uniform"): [5, 6, 7],
    ("maze", "frontier"): [5.5, 8, 10],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    top = tmp_path_factory.mktemp("study")
    for (game, strategy), means in RETURNS.items():
        for seed, mean in enumerate(means):
            path = top / game / f"{strategy}_{seed}"
            logged_run(path, game, strategy, seed, mean, settings={"env_id": game, "lr": 0.1})
    return top


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "study")


def table_of(folder):
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        table = seedsched.load_study(folder).table().set_index("strategy")
    return table, " ".join(str(note.message) for note in notes)


def test_the_table_has_the_figures_of_a_paper(folder):
    for path in folder.glob("*/*/episodes.csv"):
        path.unlink()  # they are large, and it must not need them
    table, notes = table_of(folder)
    expected = {
        "normalized_mean": (0.5 + 1.7 / 3) / 2,
        "normalized_iqm": (0.2 + 0.5 + 0.6 + 0.8) / 4,
        "gap": (1 / 7 + 1 / 5) / 2,
        "gain": (0.5 + 1.7 / 3) / 2 - 0.2,
        "probability_of_improvement": (7.5 / 9 + 7 / 9) / 2,
        "share_of_uniform": (6.5 / 4.4 + 23.5 / 18) / 2,
    }
    frontier = table.loc["frontier"]
    assert {key: frontier[key] for key in expected} == pytest.approx(expected)
    assert all(
        frontier[f"{k}_low"] - 1e-9 <= x <= frontier[f"{k}_high"] + 1e-9
        for k, x in expected.items()
    )
    assert [*table.index] == ["uniform", "frontier"]
    assert table["too_few_runs"].all()
    assert "Too few runs" in notes


def test_the_dataframes_are_tidy(folder):
    study = seedsched.load_study(folder)
    means = study.runs.groupby(["game", "strategy"])["mean"].agg(list).to_dict()
    assert means == {key: pytest.approx(values) for key, values in RETURNS.items()}
    assert study.runs["gap"].tolist() == pytest.approx([1] * 12)
    assert study.evaluations["env_steps"].tolist() == [100, 200] * 12
    assert len(study.progress) == 24
    levels = study.levels[study.levels["run"] == "maze/uniform_1"]
    assert levels[["split", "start_level", "episodes", "mean_return"]].values.tolist() == [
        ["held_out", 10**9, 1, 5],
        ["held_out", 10**9 + 1, 1, 7],
        ["train", 0, 1, 6],
        ["train", 1, 1, 8],
    ]
    maze = study.games().set_index(["game", "strategy"]).loc["maze", "uniform"]
    assert (maze["mean"], maze["std"], maze["train_mean"], maze["runs"]) == (6, 1, 7, 3)


def test_unfinished_and_repeated_runs_are_left_out_and_named(folder):
    before, _ = table_of(folder)
    settings = {"env_id": "maze", "lr": 0.1}
    for seed in range(7, 15):  # they outnumber the finished ones
        strategy = ("uniform", "frontier")[seed % 2]
        logged_run(folder / f"half_{seed}", "maze", strategy, seed, 0, rounds=1, settings=settings)
    logged_run(folder / "a_longer", "maze", "frontier", 7, 0, rounds=3, settings=settings)
    shutil.copytree(folder / "maze/uniform_0", folder / "z_copy")
    logged_run(folder / "alone", "ninja", "uniform", 0, 5)
    table, notes = table_of(folder)
    assert table.equals(before)
    assert all(name in notes for name in ("9 run(s)", "a_longer", "z_copy", "ninja"))


def test_a_strategy_is_not_averaged_over_fewer_games_than_the_others(folder):
    logged_run(folder / "plr", "maze", "plr", 0, 9, settings={"env_id": "maze", "lr": 0.1})
    table, notes = table_of(folder)
    assert table.loc["plr", ["normalized_mean", "share_of_uniform"]].isna().all()
    assert "plr has no aggregates, because it has no run on leaper" in notes
    assert "fewer than 3 runs: plr on maze (1)" in notes


def test_other_settings_on_one_game_are_refused(folder):
    logged_run(folder / "other", "maze", "frontier", 0, 9, settings={"env_id": "maze", "lr": 0.5})
    assert "lr=0.5" in refused("report", folder, "--table", "csv")
    assert len(seedsched.load_study(folder).runs) == 13
    assert "--ignore seed" in refused("report", folder, "--table", "csv", "--ignore", "lr")
    both = cli("report", folder, "--table", "csv", "--ignore", "lr,seed")
    assert "fewer than 4 runs" in both.stderr
    assert "did you mean 'env_id'" in refused("report", folder, "--ignore", "envid")
    found = json.loads(cli("report", folder, "--json").stdout)
    assert (found["frontier"]["aggregate"], len(found["frontier"]["experiments"])) == (None, 3)


def test_what_has_no_scale_is_not_made_up(tmp_path):
    for strategy, mean in (("uniform", -2), ("frontier", 4)):
        logged_run(tmp_path / strategy, "CartPole-v1", strategy, 0, mean)
    table, notes = table_of(tmp_path)
    assert table.loc["frontier"].dropna().to_dict() == {
        "games": 1,
        "runs": 1,
        "rank": 1,
        "too_few_runs": True,
        "probability_of_improvement": 1,
    }
    assert all(words in notes for words in ("return_range", "not above 0", "two runs"))


def test_each_format_has_the_same_figures(folder):
    shown = {
        kind: cli("report", folder, "--table", kind).stdout for kind in ("markdown", "latex", "csv")
    }
    assert ["|", "maze", "6.00", "±", "1.00", "7.83", "±", "2.25", "|"][1:-1] == shown[
        "markdown"
    ].splitlines()[3].replace("|", "").split()
    assert r"maze & 6.00 $\pm$ 1.00 & 7.83 $\pm$ 2.25 \\" in shown["latex"]
    assert r"Share of uniform's return & -- & 139\%" in shown["latex"]
    assert all("Too few runs" in shown[kind] for kind in ("markdown", "latex"))
    *games, _, frontier = csv.DictReader(io.StringIO(shown["csv"]))
    assert [float(row["mean"]) for row in games] == pytest.approx([*map(np.mean, RETURNS.values())])
    found = json.loads(cli("report", folder, "--json").stdout)
    assert [*found] == ["uniform", "frontier"]
    assert found["frontier"]["aggregate"]["normalized_iqm"] == float(frontier["normalized_iqm"])
    assert [each["game"] for each in found["uniform"]["experiments"]] == ["leaper", "maze"]
    one_game = json.loads(cli("report", folder / "maze", "--json").stdout)
    assert (one_game["uniform"].keys(), one_game["uniform"]["mean"]) == (found["uniform"].keys(), 6)


def test_a_users_names_stay_text(tmp_path):
    name = r"=a_b|$\input{x}%<i>-v0"
    for strategy in ("uniform", "frontier"):
        logged_run(tmp_path / "runs" / strategy, name, strategy, 0, 1)
    study = seedsched.load_study(tmp_path / "runs")
    assert r"=a\_b\textbar{}\$\textbackslash{}input\{x\}\%\textless{}i" in tables.latex(study)
    assert r"| =a_b\|\$\\input{x}%\<i>-v0 " in tables.markdown(study)
    assert f"\n'{name}," in tables.csv(study)
    assert set(study.levels["env_name"]) == {name}
    cli("report", tmp_path / "runs", "--figures", tmp_path)
    assert (tmp_path / "held_out_return.pdf").exists()


def test_figures_are_vectors_that_repeat(folder, tmp_path):
    for out in ("first", "again"):
        cli("report", folder, "--figures", out, cwd=tmp_path)
    first = {path.name: path.read_bytes() for path in (tmp_path / "first").iterdir()}
    assert first == {path.name: path.read_bytes() for path in (tmp_path / "again").iterdir()}
    for name in ("aggregate", "performance_profile", "held_out_return", "train_return"):
        assert first[f"{name}.pdf"].startswith(b"%PDF")
        assert b"/Type3" not in first[f"{name}.pdf"]
        assert not ElementTree.fromstring(first[f"{name}.svg"]).findall(".//{*}image")
    assert not (tmp_path / "report.html").exists()


@given(st.integers(1, 6), st.integers(1, 7), st.integers(0, 99))
def test_with_as_many_runs_on_each_game_the_iqm_is_the_trimmed_mean(games, runs, seed):
    scores = np.random.default_rng(seed).normal(size=(games, runs))
    assert aggregates.interquartile_mean([*scores]) == pytest.approx(
        stats.trim_mean(scores, 0.25, None)
    )


def test_a_game_with_more_runs_weighs_no_more():
    scores = [np.zeros(2), np.ones(10)]
    assert [aggregates.mean(scores), aggregates.interquartile_mean(scores)] == pytest.approx(
        [0.5, 0.5]
    )


def test_runs_are_resampled_within_their_game():
    rng = np.random.default_rng(0)
    scores = [rng.normal(centre, 1, 50) for centre in (0, 100, 200, 300)]
    _, low, high = aggregates.estimate(aggregates.mean, scores)
    error = np.sqrt(sum(runs.var() / 50 for runs in scores)) / 4
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.05)


def test_the_stated_coverage_is_what_a_simulation_finds(monkeypatch):
    monkeypatch.setattr(aggregates, "_RESAMPLES", 500)
    studies = np.random.default_rng(0).normal(size=(600, 2, 3))
    intervals = (aggregates.estimate(aggregates.mean, [*scores]) for scores in studies)
    held = np.mean([low < 0 < high for _, low, high in intervals])
    assert held == pytest.approx(aggregates.coverage(3, 2), abs=0.04)


def test_the_chance_of_beating_is_that_of_all_pairs():
    own, other = np.random.default_rng(0).integers(4, size=(2, 50, 7))
    pairs = np.sign(own[:, :, None] - other[:, None, :5]).mean((1, 2)) / 2 + 0.5
    assert beats(own, other[:, :5]) == pytest.approx(pairs)


def test_the_methods_paragraph_says_what_was_run(folder):
    text = seedsched.load_study(folder).methods()
    assert text.startswith(
        "We trained agents for 200 environment steps on 2 levels (seeds 0 to 1) of each of leaper "
        "easy and maze easy. Each strategy had 3 runs on each game, and seedsched "
        + seedsched.__version__
    )
    assert all(
        x in text for x in ("uniform_share=0.15, window=10", "every 100 steps", "2 episodes")
    )


@pytest.mark.parametrize("name", sorted(registry.built_in_names()))
def test_every_shipped_rule_has_its_words(name):
    assert name in methods._RULES


def test_a_long_strategy_gets_a_short_label_and_is_spelled_out(tmp_path):
    def staged(round):
        stages = [{"pools": [0], "until": {"round": round}}, {"pools": [0], "strategy": "plr"}]
        return {"name": "stages", "stages": stages}

    for number, strategy in enumerate(("uniform", staged(5), staged(9))):
        logged_run(tmp_path / str(number), "maze", strategy, 0, 6)
    assert seedsched.load_study([tmp_path / "0", tmp_path / "1"]).strategies[1] == "stages"
    study = seedsched.load_study(tmp_path)
    assert study.strategies == ["uniform", "stages #1", "stages #2"]
    assert all(words in study.methods() for words in ("until round=9", "Jiang", "staleness=0.1"))


def test_a_note_counts_the_held_out_levels_that_start_as_training_levels_do(tmp_path):
    run = seedsched.Scheduler({"levels": [{"env_name": "FrozenLake-v1", "num_levels": 2}]})
    with seedsched.RunLog(tmp_path, run) as log:  # it has one start
        log.advance(new_steps=1)
        log.evaluation(seedsched.evaluate(lambda x: np.ones(len(x), int), 5, config=run.config))
    assert any("5 of the 5 held-out" in note for note in seedsched.load_study(tmp_path).notes())
