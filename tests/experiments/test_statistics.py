"""The intervals over seeds, and the verdicts that rest on them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from seedsched.core.phrases import percent
from seedsched.evaluation.results import Figures
from seedsched.evaluation.statistics import gain_interval, summarize
from seedsched.experiments.curves import Curve
from seedsched.experiments.ranking import Result
from seedsched.experiments.summary import compare, verdicts


def test_the_summary_figures():
    uniform, plr = summarize({"uniform": [1, 2, 3, 4], "plr": [0, 4, 5, 99]}).values()
    assert (uniform["iqm"], plr["iqm"], plr["mean"], plr["gain"]) == (2.5, 4.5, 27, 24.5)
    assert plr["probability_of_beating_uniform"] == (0 + 3.5 + 4 + 4) / 16
    assert uniform["mean_interval"] == pytest.approx([0.446, 4.554], abs=1e-3)


def test_the_interval_of_a_gain_is_welchs():
    returns_of_plr = [5.0, 9.0, 6.5]
    returns_of_uniform = [1.0, 2.0, 2.5, 1.5, 3.0]
    expected = stats.ttest_ind(
        returns_of_plr, returns_of_uniform, equal_var=False
    ).confidence_interval()
    assert gain_interval(returns_of_plr, returns_of_uniform) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seeds", [2, 3, 5, 8])
def test_every_interval_holds_the_truth_about_95_times_in_100_even_on_few_seeds(seeds):
    trials = np.random.default_rng(seeds).normal(size=(400, 2, seeds))
    summaries = [summarize({"uniform": uniform, "plr": plr})["plr"] for uniform, plr in trials]
    for key in ("mean_interval", "iqm_interval", "gain_interval"):
        intervals = [summary[key] for summary in summaries]
        assert np.mean([low <= 0 <= high for low, high in intervals]) > 0.91, key


def test_one_seed_has_no_interval():
    plr = summarize({"uniform": [1, 2], "plr": [3]})["plr"]
    assert plr["mean_interval"] == plr["iqm_interval"] == plr["gain_interval"] == [None, None]


@pytest.mark.parametrize(
    ("returns", "answer"),
    [
        ({"uniform": [1, 2, 3], "plr": [7, 8, 9]}, "Yes, plr helps."),
        ({"uniform": [7, 8, 9], "plr": [1, 2, 3]}, "No, plr does worse."),
        ({"uniform": [1, 2, 3], "plr": [2, 3, 4]}, "No clear difference."),
        ({"uniform": [1, 1.01], "plr": [9, 9.01, 9]}, "Too few seeds to tell."),
        ({"plr": [1, 2, 3]}, "Unknown."),
        ({"uniform": [1, 2, 3]}, "Unknown."),
    ],
)
def test_the_verdict(returns, answer):
    def result(seed, mean):
        no_curve = Curve.through([])
        return Result(seed, Figures(mean, worst_tenth=mean / 2, pools={}), no_curve, no_curve)

    runs = {
        name: [result(seed, mean) for seed, mean in enumerate(means)]
        for name, means in returns.items()
    }
    [verdict] = verdicts(compare(runs))
    assert verdict.answer == answer
    assert ("worst tenth" in verdict.reason) == answer.startswith(("Yes", "No"))


@given(st.integers(1, 10**6), st.integers(1, 10**6), st.integers(0, 1))
def test_some_is_never_shown_as_all_or_nothing(some, others, decimals):
    assert percent(some / (some + others), decimals) not in ("0%", "0.0%", "100%", "100.0%")


def test_a_share_is_shown_as_a_whole_percentage():
    assert [percent(share) for share in (0, 0.5, 199 / 200, 1)] == ["0%", "50%", ">99%", "100%"]
