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

pytestmark = pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of too few runs


def curve(*values, every=100):
    return Curve.through([(every * n, value) for n, value in enumerate(values)])


def test_it_is_measured_near_the_lower_final_return_on_curves_that_never_fall():
    # The target is 7.6. Uniform passes it at step 380, and the other at 95, before its dip.
    found = Speedup.of([curve(0, 8, 2, 9, 10)], [curve(0, 2, 4, 6, 8)])
    assert found[:2] == pytest.approx((4, 7.6))


@given(st.floats(0.2, 5), st.floats(-1000, 1000), st.floats(0.01, 100))
def test_it_is_the_stretch_of_the_steps_whatever_the_scale_of_the_returns(stretch, low, scale):
    values = [low + scale * x for x in (0, 0.3, 0.5, 0.9, 1)]
    own, uniform = [curve(*values)], [curve(*values, every=100 * stretch)]
    assert Speedup.of(own, uniform).value == pytest.approx(stretch)
    assert Speedup.of(uniform, own).value == pytest.approx(1 / stretch)


@pytest.mark.parametrize("own", [curve(0, 5, 9), curve(0, 0, 0, 0), curve(0, -1, -2, -3)])
def test_there_is_none_from_too_few_points_or_no_learning(own):
    assert math.isnan(Speedup.of([own], [curve(0, 1, 2, 3)]).value)


@pytest.mark.parametrize("points", [5, 20, 400])
def test_agents_that_never_learn_almost_never_get_one(points):
    rng = np.random.default_rng(0)
    studies = rng.normal(0.5, 0.1, (200, 2, 3, points))
    found = [Speedup.of(*([curve(*run) for run in arm] for arm in arms)) for arms in studies]
    assert np.mean([not math.isnan(each.value) for each in found]) < 0.03


def test_a_game_is_left_out_for_uniforms_failure_but_never_for_the_strategys():
    flat, slow, fast = [curve(0, 0, 0, 0)], [curve(0, 1, 2, 3, every=200)], [curve(0, 1, 2, 3)]
    twice = Speedup.of(fast, slow)
    assert Speedup.across([twice, Speedup.of(fast, flat)]).value == pytest.approx(2)
    assert math.isnan(Speedup.across([twice, Speedup.of(flat, slow)]).value)


def test_the_interval_holds_the_truth_nearly_as_often_as_it_says():
    rng, steps = np.random.default_rng(0), np.arange(21) * 100

    def runs(pace):
        paces = pace * rng.lognormal(0, 0.15, 10)
        return [Curve(steps, np.minimum(1, x * steps) + rng.normal(0, 0.02, 21)) for x in paces]

    estimates = [Speedup.of(runs(1.5e-3), runs(1e-3)).estimate() for _ in range(60)]
    assert np.median([each.value for each in estimates]) == pytest.approx(1.5, abs=0.05)
    assert np.mean([low < 1.5 < high for _, low, high in estimates]) > 0.85


def write_study(top, evaluates=True):
    """Frontier learns twice as fast on leaper, and 4.5 times as fast on maze."""
    for game, strategy, pace in (
        *(("leaper", "uniform", 1), ("leaper", "frontier", 2)),
        *(("maze", "uniform", 2 / 3), ("maze", "frontier", 3)),
    ):
        for seed in range(3):
            run = seedsched.Scheduler(config(1, strategy, game, "easy", seed=seed))
            worker = run.worker(0)
            with seedsched.RunLog(top / f"{game}_{strategy}_{seed}", run) as log:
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
    done = cli("report", tmp_path / "runs", "--json", "-o", tmp_path / "report.html")
    found = json.loads(done.stdout)["frontier"]
    assert found["aggregate"]["speedup"] == row["speedup"]
    assert [each["speedup"] for each in found["experiments"]] == pytest.approx([2, 4.5])
    page = (tmp_path / "report.html").read_text()
    assert "frontier took 50% fewer steps than uniform: a speed-up of 2.00" in page
    assert "We trained agents for 1,200 environment steps" in page


def test_the_training_speed_up_needs_no_evaluation(tmp_path):
    row = write_study(tmp_path / "runs", evaluates=False).table().iloc[1]
    assert row["train_speedup_low"] < row["train_speedup"] < row["train_speedup_high"]
    assert row["train_speedup"] == pytest.approx(3, rel=0.15)  # the training return lags
    assert math.isnan(row["speedup"])
    report = ("report", tmp_path / "runs", "--table", "markdown", "--figures", tmp_path)
    assert "Training speed-up" in cli(*report, "-o", tmp_path / "report.html").stdout
    assert "To reach the same training return" in (tmp_path / "report.html").read_text()
