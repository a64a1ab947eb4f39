"""A run that turns uniform, or collapses, warns and gives the cause. A healthy run is quiet."""

import warnings

import pytest
from support import config, probabilities, result_of

import seedsched

ADAPTIVE = ["plr", "robust_plr", "learnability", "learning_progress", "teacher_student"]


def staged(strategy):
    return {"name": "stages", "stages": [{"pools": [0], "strategy": strategy}]}


def train(run, result, rounds=30):
    """Return the warnings that were raised, and each round's level indices.

    `result` gives an assignment's outcome, or None to abandon the episode.
    """
    worker = run.worker(0, 8)
    drawn = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(rounds):
            with worker.rollout():
                played = [worker.next_level(i % 8) for i in range(64)]
                for assignment in played:
                    outcome = result(assignment)
                    if outcome is not None:
                        worker.report(assignment, **outcome)
                    else:
                        worker.abandon(assignment)
            drawn.append([assignment.level_index for assignment in played])
            run.advance()
    return [str(warning.message) for warning in caught], drawn


def changed(**changes):
    return lambda assignment: result_of(assignment) | changes


def first_ten_abandoned(assignment):
    return None if assignment.level_index < 10 else result_of(assignment)


@pytest.mark.parametrize("updates", ["rounds", pytest.param("live", marks=pytest.mark.training)])
@pytest.mark.parametrize("strategy", [*ADAPTIVE, "round_robin", staged("plr")], ids=str)
def test_levels_that_are_always_abandoned_keep_their_share_and_are_named(strategy, updates):
    run = seedsched.Scheduler(config(200, strategy, updates=updates))
    warned, drawn = train(run, first_ten_abandoned, rounds=80)
    late_draws = [level for round in drawn[-40:] for level in round]
    share = run.probabilities()[:10].sum()
    drawn_share = sum(level < 10 for level in late_draws) / len(late_draws)
    assert 0.02 < share < 0.1
    assert drawn_share == pytest.approx(share, rel=0.35)
    assert any("10 level(s) was abandoned" in text and "easy 9." in text for text in warned)
    assert any("abandoned" in text for text in run.status().warnings)

    # Once those episodes are reported, the warning goes. A restored run recovers in the same way.
    restored = seedsched.Scheduler.restore(run.snapshot())
    _, drawn_after_restore = train(restored, result_of, rounds=40)
    _, drawn = train(run, result_of, rounds=40)
    assert drawn_after_restore == drawn
    assert not any("abandoned" in text for text in run.status().warnings)


@seedsched.register_strategy("all_zero")
class AllZero(seedsched.Strategy):
    def weights(self):
        return [0] * self.context.size


@pytest.mark.parametrize("wrap", [lambda strategy: strategy, staged], ids=["alone", "in stages"])
@pytest.mark.parametrize(
    ("strategy", "result", "cause"),
    [
        ("all_zero", result_of, "is 0 for every level"),
        ("plr", changed(score=-1.0), "all scores are negative"),
        ("plr", changed(score=0.0), "every score is 0"),
        ("learnability", changed(success=False), "no episode has succeeded"),
        ("learnability", changed(success=True), "every episode has succeeded"),
        ("learning_progress", changed(success=False), "no episode has succeeded"),
        ("teacher_student", changed(episode_return=0.0), "no level's return is changing"),
    ],
)
def test_a_strategy_without_a_signal_says_that_it_is_uniform(wrap, strategy, result, cause):
    run = seedsched.Scheduler(config(20, wrap(strategy)))
    warned, _ = train(run, result)
    assert 1 <= len(warned) <= 2
    assert all("acts like uniform" in text and cause in text for text in warned)
    assert any(cause in text for text in run.status().warnings)


def test_one_outlying_score_is_named(backend):
    def result(assignment):
        outcome = result_of(assignment)
        if assignment.level_index == 7:
            outcome["score"] = 500.0
        return outcome

    warned, _ = train(backend.open(config()), result)
    assert "one outlying score holds the run: coinrun easy 7" in warned[0]


def test_one_step_levels_that_take_a_large_share_are_named():
    def result(assignment):
        if assignment.level_index in (4, 9):
            return result_of(assignment) | {"length": 1, "score": 2.0}
        return result_of(assignment) | {"length": 30}

    warned, _ = train(seedsched.Scheduler(config()), result)
    assert "2 level(s) that end on their first step" in warned[0]
    assert "coinrun easy 4" in warned[0] and "coinrun easy 9" in warned[0]


@pytest.mark.parametrize("strategy", ["uniform", "round_robin", *ADAPTIVE])
def test_a_healthy_run_is_quiet(strategy):
    warned, _ = train(seedsched.Scheduler(config(200, strategy)), result_of, rounds=70)
    assert warned == []


def test_stages_show_what_the_strategy_inside_them_shows():
    alone = seedsched.Scheduler(config(20, "plr"))
    inside = seedsched.Scheduler(config(20, staged("plr")))
    train(alone, result_of, rounds=5)
    train(inside, result_of, rounds=5)
    assert inside.levels() == alone.levels()
    assert len(set(probabilities(alone))) > 10


@pytest.mark.parametrize("dropped", [5, 40])
def test_levels_that_are_never_reported_are_named(dropped):
    run = seedsched.Scheduler(config(50))
    worker = run.worker(0)
    with pytest.warns(seedsched.SeedschedWarning, match=f"{dropped} level.* ever been reported"):
        for _ in range(50):
            for assignment in [worker.next_level() for _ in range(16)]:
                if assignment.level_index >= dropped:
                    worker.report(assignment, **result_of(assignment))
            run.advance()
