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
from seedsched.core.levels import HELD_OUT_START
from seedsched.evaluation.statistics import beats
from seedsched.experiments import aggregates, methods, tables

# Leaper's easy returns are normalised from 3 to 10, and maze's from 5 to 10.
RETURNS = {
    ("leaper", "uniform"): [3, 4.4, 5.8],
    ("leaper", "frontier"): [4.4, 6.5, 8.6],
    ("maze", "uniform"): [5, 6, 7],
    ("maze", "frontier"): [5.5, 8, 10],
}
RUNS = 12
MAZE_SETTINGS = {"env_id": "maze", "lr": 0.1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The study of `RETURNS`. A test that changes the study takes `folder`, which is a copy."""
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
        path.unlink()  # these files are large, so the table must not need them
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
    for key, value in expected.items():
        assert frontier[f"{key}_low"] - 1e-9 <= value <= frontier[f"{key}_high"] + 1e-9
    assert [*table.index] == ["uniform", "frontier"]
    assert table["too_few_runs"].all()
    assert "Too few runs" in notes


def test_the_dataframe_of_runs_has_each_runs_last_evaluation(original):
    runs = seedsched.load_study(original).runs
    means = runs.groupby(["game", "strategy"])["mean"].agg(list).to_dict()
    assert means == {key: pytest.approx(values) for key, values in RETURNS.items()}
    assert runs["gap"].tolist() == pytest.approx([1] * RUNS)


def test_the_dataframes_over_time_have_a_row_for_each_round(original):
    study = seedsched.load_study(original)
    assert study.evaluations["env_steps"].tolist() == [100, 200] * RUNS
    assert len(study.progress) == 2 * RUNS


def test_the_dataframe_of_levels_has_both_splits(original):
    levels = seedsched.load_study(original).levels
    of_one_run = levels[levels["run"] == "maze/uniform_1"]
    assert of_one_run[["split", "start_level", "episodes", "mean_return"]].values.tolist() == [
        ["held_out", HELD_OUT_START, 1, 5],
        ["held_out", HELD_OUT_START + 1, 1, 7],
        ["train", 0, 1, 6],
        ["train", 1, 1, 8],
    ]


def test_the_dataframe_of_games_has_means_over_the_runs(original):
    games = seedsched.load_study(original).games()
    maze = games.set_index(["game", "strategy"]).loc["maze", "uniform"]
    assert (maze["mean"], maze["std"], maze["train_mean"], maze["runs"]) == (6, 1, 7, 3)


def test_the_notes_name_each_kind_of_run_that_the_table_leaves_out(folder):
    before, _ = table_of(folder)
    for seed in range(7, 15):  # these unfinished runs outnumber the finished runs
        strategy = "frontier" if seed % 2 else "uniform"
        path = folder / f"half_{seed}"
        logged_run(path, "maze", strategy, seed, 0, rounds=1, settings=MAZE_SETTINGS)
    logged_run(folder / "a_longer", "maze", "frontier", 7, 0, rounds=3, settings=MAZE_SETTINGS)
    shutil.copytree(folder / "maze/uniform_0", folder / "z_copy")
    logged_run(folder / "alone", "ninja", "uniform", 0, 5)
    table, notes = table_of(folder)
    assert table.equals(before)
    assert all(name in notes for name in ("9 run(s)", "a_longer", "z_copy", "ninja"))


def test_a_strategy_is_not_averaged_over_fewer_games_than_the_others(folder):
    logged_run(folder / "plr", "maze", "plr", 0, 9, settings=MAZE_SETTINGS)
    table, notes = table_of(folder)
    assert table.loc["plr", ["normalized_mean", "share_of_uniform"]].isna().all()
    assert "plr has no aggregates, because it has no run on leaper" in notes
    assert "fewer than 3 runs: plr on maze (1)" in notes


@pytest.fixture
def with_another_lr(folder):
    """The study, with a second run of frontier's seed 0 on maze, at another learning rate."""
    logged_run(folder / "other", "maze", "frontier", 0, 9, settings=MAZE_SETTINGS | {"lr": 0.5})
    return folder


def test_other_settings_on_one_game_are_refused_unless_they_are_ignored(with_another_lr):
    table = ("report", with_another_lr, "--table", "csv")
    assert "lr=0.5" in refused(*table)
    assert "--ignore seed" in refused(*table, "--ignore", "lr")
    assert "fewer than 4 runs" in cli(*table, "--ignore", "lr,seed").stderr


def test_runs_that_cannot_share_a_table_can_still_be_read(with_another_lr):
    assert len(seedsched.load_study(with_another_lr).runs) == RUNS + 1
    frontier = json.loads(cli("report", with_another_lr, "--json").stdout)["frontier"]
    assert frontier["aggregate"] is None
    assert len(frontier["experiments"]) == 3


def test_a_misspelt_setting_to_ignore_gets_a_suggestion(original):
    assert "did you mean 'env_id'" in refused("report", original, "--ignore", "envid")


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


def test_the_markdown_table(original):
    text = cli("report", original, "--table", "markdown").stdout
    maze_row = text.splitlines()[3]
    assert maze_row.replace("|", "").split() == ["maze", "6.00", "±", "1.00", "7.83", "±", "2.25"]
    assert "Too few runs" in text


def test_the_latex_table(original):
    text = cli("report", original, "--table", "latex").stdout
    assert r"maze & 6.00 $\pm$ 1.00 & 7.83 $\pm$ 2.25 \\" in text
    assert r"Share of uniform's return & -- & 139\%" in text
    assert "Too few runs" in text


def test_the_csv_table_has_the_figures_of_the_json(original):
    text = cli("report", original, "--table", "csv").stdout
    *games, _, frontier = csv.DictReader(io.StringIO(text))
    expected_means = [np.mean(returns) for returns in RETURNS.values()]
    assert [float(row["mean"]) for row in games] == pytest.approx(expected_means)
    figures = json.loads(cli("report", original, "--json").stdout)
    assert list(figures) == ["uniform", "frontier"]
    assert figures["frontier"]["aggregate"]["normalized_iqm"] == float(frontier["normalized_iqm"])
    assert [entry["game"] for entry in figures["uniform"]["experiments"]] == ["leaper", "maze"]


def test_the_json_of_one_game_has_the_keys_of_several_games(original):
    one_game = json.loads(cli("report", original / "maze", "--json").stdout)["uniform"]
    assert one_game.keys() == tables.compare_folders([original])["uniform"].keys()
    assert one_game["mean"] == 6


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


def test_figures_are_vectors_that_repeat(original, tmp_path):
    for out in ("first", "again"):
        cli("report", original, "--figures", out, cwd=tmp_path)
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
    returns, baseline = np.random.default_rng(0).integers(4, size=(2, 50, 7))
    baseline = baseline[:, :5]  # so that the two have different numbers of runs
    pairs = np.sign(returns[:, :, None] - baseline[:, None, :]).mean((1, 2)) / 2 + 0.5
    assert beats(returns, baseline) == pytest.approx(pairs)


def test_the_methods_paragraph_says_what_was_run(original):
    text = seedsched.load_study(original).methods()
    assert text.startswith(
        "We trained agents for 200 environment steps on 2 levels (seeds 0 to 1) of each of leaper "
        "easy and maze easy. Each strategy had 3 runs on each game, and seedsched "
        + seedsched.__version__
    )
    for words in ("uniform_share=0.15, window=10", "every 100 steps", "2 episodes"):
        assert words in text


@pytest.mark.parametrize("name", sorted(registry.built_in_names()))
def test_every_shipped_rule_has_its_words(name):
    assert name in methods._RULES


@pytest.fixture(scope="module")
def staged_runs(tmp_path_factory):
    """Folders of a run of uniform, and of two runs whose stages differ."""

    def staged(round):
        stages = [{"pools": [0], "until": {"round": round}}, {"pools": [0], "strategy": "plr"}]
        return {"name": "stages", "stages": stages}

    top = tmp_path_factory.mktemp("staged")
    folders = [top / name for name in ("uniform", "early", "late")]
    for path, strategy in zip(folders, ("uniform", staged(5), staged(9)), strict=True):
        logged_run(path, "maze", strategy, 0, 6)
    return folders


def test_a_long_strategy_gets_a_short_label(staged_runs):
    assert seedsched.load_study(staged_runs[:2]).strategies == ["uniform", "stages"]
    assert seedsched.load_study(staged_runs).strategies == ["uniform", "stages #1", "stages #2"]


def test_the_methods_spell_out_a_long_strategy(staged_runs):
    text = seedsched.load_study(staged_runs).methods()
    assert all(words in text for words in ("until round=9", "Jiang", "staleness=0.1"))


def test_a_note_counts_the_held_out_levels_that_start_as_training_levels_do(tmp_path):
    run = seedsched.Scheduler({"levels": [{"env_name": "FrozenLake-v1", "num_levels": 2}]})
    with seedsched.RunLog(tmp_path, run) as log:  # every level of FrozenLake starts alike
        log.advance(new_steps=1)
        log.evaluation(seedsched.evaluate(lambda x: np.ones(len(x), int), 5, config=run.config))
    assert any("5 of the 5 held-out" in note for note in seedsched.load_study(tmp_path).notes())
