"""Speed-ups, against curves whose answer is known."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, config

import seedsched
from seedsched.evaluation.results import Evaluation, Played
from seedsched.experiments.curves import Curve
from seedsched.experiments.speedup import Speedup
from seedsched.experiments.tables import compare_folders

pytestmark = pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of too few runs


def curve(*values, every=100):
    return Curve.through([(every * n, value) for n, value in enumerate(values)])


def test_the_speed_up_is_measured_near_the_lower_final_return_on_curves_that_never_fall():
    # The target is 7.6. Uniform passes it at step 380, and the strategy at 95, before its dip.
    speedup = Speedup.of([curve(0, 8, 2, 9, 10)], [curve(0, 2, 4, 6, 8)])
    assert (speedup.value, speedup.target) == pytest.approx((4, 7.6))


@given(st.floats(0.2, 5), st.floats(-1000, 1000), st.floats(0.01, 100))
def test_the_speed_up_is_the_stretch_of_the_steps_at_any_scale_of_returns(stretch, low, scale):
    values = [low + scale * x for x in (0, 0.3, 0.5, 0.9, 1)]
    strategy = [curve(*values)]
    uniform = [curve(*values, every=100 * stretch)]
    assert Speedup.of(strategy, uniform).value == pytest.approx(stretch)
    assert Speedup.of(uniform, strategy).value == pytest.approx(1 / stretch)


@pytest.mark.parametrize("strategy", [curve(0, 5, 9), curve(0, 0, 0, 0), curve(0, -1, -2, -3)])
def test_there_is_no_speed_up_from_too_few_points_or_no_learning(strategy):
    assert math.isnan(Speedup.of([strategy], [curve(0, 1, 2, 3)]).value)


@pytest.mark.parametrize("points", [5, 20, 400])
def test_agents_that_never_learn_almost_never_get_a_speed_up(points):
    rng = np.random.default_rng(0)
    studies, arms, seeds = 200, 2, 3
    has_speedup = []
    for strategy, uniform in rng.normal(0.5, 0.1, (studies, arms, seeds, points)):
        speedup = Speedup.of([curve(*run) for run in strategy], [curve(*run) for run in uniform])
        has_speedup.append(not math.isnan(speedup.value))
    assert np.mean(has_speedup) < 0.03


def test_a_game_is_left_out_for_uniforms_failure_but_never_for_the_strategys():
    flat = [curve(0, 0, 0, 0)]
    slow = [curve(0, 1, 2, 3, every=200)]
    fast = [curve(0, 1, 2, 3)]
    twice = Speedup.of(fast, slow)
    assert Speedup.across([twice, Speedup.of(fast, flat)]).value == pytest.approx(2)
    assert math.isnan(Speedup.across([twice, Speedup.of(flat, slow)]).value)


def test_the_interval_holds_the_truth_nearly_as_often_as_it_says():
    rng = np.random.default_rng(0)
    steps = np.arange(21) * 100

    def runs(mean_pace):
        paces = mean_pace * rng.lognormal(0, 0.15, size=10)
        return [
            Curve(steps, np.minimum(1, pace * steps) + rng.normal(0, 0.02, len(steps)))
            for pace in paces
        ]

    estimates = [Speedup.of(runs(1.5e-3), runs(1e-3)).estimate() for _ in range(60)]
    assert np.median([estimate.value for estimate in estimates]) == pytest.approx(1.5, abs=0.05)
    assert np.mean([low < 1.5 < high for _, low, high in estimates]) > 0.85


# The return gained in each round. Frontier is twice as fast on leaper, and 4.5 times on maze.
PACES = {
    ("leaper", "uniform"): 1,
    ("leaper", "frontier"): 2,
    ("maze", "uniform"): 2 / 3,
    ("maze", "frontier"): 3,
}


def write_study(top, evaluates=True):
    """Write a folder for each game, with the two seeds of each strategy that an interval needs."""
    for (game, strategy), pace in PACES.items():
        for seed in range(2):
            run = seedsched.Scheduler(config(1, strategy, game, "easy", seed=seed))
            worker = run.worker(0)
            with seedsched.RunLog(top / game / f"{strategy}_{seed}", run) as log:
                for round in range(1, 13):
                    mean = pace * round * (0.9 + seed / 10)
                    worker.report(worker.next_level(), mean, 5)
                    log.advance(new_steps=100)
                    if evaluates:
                        played = [Played(0, run.config.held_out(1)[0], mean, 5, None)]
                        log.evaluation(Evaluation.of(played, run.config.level_set()))
    return seedsched.load_study(top)


def test_the_table_the_json_and_the_report_have_the_same_speed_up(tmp_path):
    study = write_study(tmp_path / "runs")
    row = study.table().set_index("strategy").loc["frontier"]
    assert study.games()["speedup"].dropna().tolist() == pytest.approx([2, 4.5])
    assert row["speedup_low"] < row["speedup"] == pytest.approx(3)
    assert row["speedup"] < row["speedup_high"] < 3.5
    assert row["rank"] == 1

    frontier = compare_folders([tmp_path / "runs"])["frontier"]
    assert frontier["aggregate"]["speedup"] == row["speedup"]
    assert [game["speedup"] for game in frontier["experiments"]] == pytest.approx([2, 4.5])

    # One game is enough here, and each run's charts take long to draw.
    done = cli("report", tmp_path / "runs/leaper", "--json", "-o", tmp_path / "report.html")
    assert json.loads(done.stdout)["frontier"]["speedup"] == frontier["experiments"][0]["speedup"]
    page = (tmp_path / "report.html").read_text()
    assert "frontier took 50% fewer steps than uniform: a speed-up of 2.00" in page
    assert "We trained agents for 1,200 environment steps" in page


def test_the_training_speed_up_needs_no_evaluation(tmp_path):
    table = write_study(tmp_path / "runs", evaluates=False).table()
    row = table.set_index("strategy").loc["frontier"]
    assert row["train_speedup_low"] < row["train_speedup"] < row["train_speedup_high"]
    assert row["train_speedup"] == pytest.approx(3, rel=0.15)  # the training return lags
    assert math.isnan(row["speedup"])
    report = ("report", tmp_path / "runs/leaper", "--table", "markdown", "--figures", tmp_path)
    assert "Training speed-up" in cli(*report, "-o", tmp_path / "report.html").stdout
    assert "To reach the same training return" in (tmp_path / "report.html").read_text()
