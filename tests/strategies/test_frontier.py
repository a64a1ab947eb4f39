"""`frontier`, against learners that are simulated from returns and lengths alone."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import cartpole, play, probabilities

import seedsched

LEVELS = 40  # unless a test chooses another number
UNIFORM_SHARE = 0.15  # frontier's default


def outcome(episode_return, length=50):
    return {"episode_return": float(episode_return), "length": length}


def contest(rng, chance, prize=1.0):
    """A win ends the episode early, as reaching a goal does."""
    won = rng.random() < chance
    return outcome(prize * won, int(rng.integers(10, 40)) if won else 100)


def trained(result, curriculum=None, rounds=40, lanes=32):
    """Return a run after `rounds` rounds, in which `result(level index, rng)` gave each outcome."""
    run = seedsched.Scheduler(curriculum or cartpole(LEVELS, "frontier"))
    rng = np.random.default_rng(run.config.seed)
    play(run, [run.worker(0, lanes)], rounds, result=lambda a: result(a.level_index, rng))
    return run


def three_kinds(level, rng):
    """Levels 0 to 3 are on the frontier. Of the others, half are solved and half hopeless."""
    if level < 4:
        return contest(rng, 0.4)
    is_solved = level % 2 == 1
    return contest(rng, 1.0 if is_solved else 0.0)


@pytest.mark.parametrize("updates", ["rounds", "live"])
@pytest.mark.parametrize("lanes", [5, 32])
def test_it_favours_the_frontier_without_starving_a_level(updates, lanes):
    run = trained(three_kinds, cartpole(LEVELS, "frontier", updates=updates), lanes=lanes)
    assert probabilities(run)[:4].sum() > 0.6
    assert probabilities(run).min() >= UNIFORM_SHARE / LEVELS


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (3, -1000)])
def test_the_unit_and_origin_of_returns_do_not_matter(scale, offset):
    def converted(level, rng):
        plain = three_kinds(level, rng)
        return outcome(scale * plain["episode_return"] + offset, plain["length"])

    expected = probabilities(trained(three_kinds, rounds=10))
    assert expected.max() > 2 / LEVELS, "uniform draws would hide a difference"
    assert probabilities(trained(converted, rounds=10)) == pytest.approx(expected)


@pytest.mark.parametrize("declared", [False, True])
def test_games_are_compared_on_one_scale(declared):
    prizes = {"CartPole-v1": 1.0, "Acrobot-v1": 500.0}
    pools = [
        {"env_name": name, "num_levels": 20, "return_range": (0, prize) if declared else None}
        for name, prize in prizes.items()
    ]

    def result(level, rng):
        """Only the first five levels of each game can be won."""
        game, seed = divmod(level, 20)
        return contest(rng, 0.5 if seed < 5 else 0.0, prize=list(prizes.values())[game])

    runs = [trained(result, {"levels": pools, "seed": seed}) for seed in range(10)]
    shares = np.mean([probabilities(run) for run in runs], axis=0)
    assert shares[:5].sum() == pytest.approx(shares[20:25].sum(), rel=0.25)
    assert shares[:5].sum() > 2 * 5 / LEVELS, "both are favoured"


@pytest.mark.parametrize("outlier", [1e9, -1e9])
@pytest.mark.parametrize("times", [1, 10**6], ids=["once", "always"])
@pytest.mark.parametrize("after", [0, 3])
def test_an_outlying_return_changes_little(outlier, times, after):
    visits = Counter()

    def result(level, rng):
        visits[level] += 1
        is_outlier = level == 10 and after < visits[level] <= after + times
        return outcome(outlier) if is_outlier else three_kinds(level, rng)

    shares = probabilities(trained(result))
    assert shares[:4].sum() > 0.55
    assert shares[10] < 0.1


@pytest.mark.parametrize("outlier", [20, 1e4, -1e4])
def test_one_outlying_return_does_not_starve_its_level(outlier):
    visits = Counter()

    def result(level, rng):
        visits[level] += 1
        return outcome(outlier) if (level, visits[level]) == (0, 10) else three_kinds(level, rng)

    trained(result)
    assert visits[0] > 0.6 * visits[1]


@pytest.mark.parametrize("lengths", [(50, 51), (5, 100)], ids=["fixed", "varied"])
def test_levels_of_pure_chance_get_less_than_their_share(lengths):
    def result(level, rng):
        tossed = outcome(rng.random() < 0.5, int(rng.integers(*lengths)))
        return tossed if level >= 30 else three_kinds(level, rng)

    shares = probabilities(trained(result, rounds=60))
    assert shares[30:].sum() < 10 / LEVELS < shares[:4].sum()


REWARDS = {  # of an episode that was won, ended in death, or ran out of time, besides its steps
    "plain": lambda ending, rng: 1 if ending == "won" else 0,
    "death costs": lambda ending, rng: {"won": 1, "died": -1, "out of time": 0}[ending],
    "every loss costs": lambda ending, rng: 1 if ending == "won" else -1,
    "noisy": lambda ending, rng: (1 if ending == "won" else 0) - rng.uniform(0, 0.01),
}


def step_cost_cases():
    """Pair every cost with all rewards. The budgets alternate, so each of those meets both too."""
    budgets = (LEVELS, 20_000)
    for row, cost in enumerate((0, 0.0002, 0.002, 0.02)):
        for column, rewards in enumerate(REWARDS):
            yield cost, rewards, budgets[(row + column) % 2]


@pytest.mark.parametrize(("cost", "rewards", "levels"), list(step_cost_cases()))
def test_unwinnable_levels_are_not_favoured_for_what_their_steps_cost(cost, rewards, levels):
    """A quarter of the levels is never won, a quarter half of the time, and the rest always."""
    played = Counter()  # by the chance of a win

    def result(level, rng):
        chance = [0, 0.5, 1, 1][level % 4]
        played[chance] += 1
        if rng.random() < chance:
            ending = "won"
            length = int(rng.integers(10, 40))
        else:
            ending = ("died", "out of time")[rng.integers(2)]
            length = int(rng.integers(5, 100))
        if ending == "out of time":
            length = 100
        return outcome(REWARDS[rewards](ending, rng) - cost * length, length)

    trained(result, cartpole(levels, "frontier"), rounds=25)
    assert played[0] < played.total() / 4
    assert played[0.5] > played[0]


def test_the_first_level_to_be_won_is_favoured_though_steps_have_a_cost():
    def result(level, rng):
        won = level == 0 and rng.random() < 0.5
        length_of_a_loss = int(rng.integers(50, 101))
        if won:
            return outcome(1 - 0.001 * 20, length=20)
        return outcome(-0.001 * length_of_a_loss, length_of_a_loss)

    assert probabilities(trained(result))[0] > 0.15


@pytest.mark.parametrize(("each_step", "ending"), [(-1, 0), (1, 0), (1, -10)])
def test_it_acts_where_the_return_is_only_the_length(each_step, ending):
    def result(level, rng):
        """Only the first 20 levels vary in length."""
        if level < 20:
            length = int(rng.integers(20, 100))
        elif level % 2 == 1:
            return outcome(each_step * 100, 100)  # out of time, so `ending` is not paid
        else:
            length = 20
        return outcome(each_step * length + ending, length)

    assert probabilities(trained(result))[:20].sum() > 0.8


def test_rare_wins_are_not_taken_for_chance_as_soon_as_frequent_ones():
    """As on Procgen's ninja, where a fall and a win take about as long."""

    def result(level, rng):
        return outcome(rng.random() < (0.1 if level < 10 else 0.5), int(rng.integers(30, 60)))

    assert probabilities(trained(result))[:10].sum() > 2 * 10 / LEVELS


def test_progress_is_found_where_all_episodes_are_equally_long():
    practice = Counter()

    def result(level, rng):
        practice[level] += 1
        if level < 4:  # these improve with practice
            chance = min(0.6, practice[level] / 200)
        elif level < 8:  # these are coin tosses
            chance = 0.5
        else:
            chance = 0.0
        return outcome(rng.random() < chance)

    trained(result, rounds=60)
    assert sum(practice[n] for n in range(4)) > 2 * sum(practice[n] for n in range(4, 8))


def test_chance_does_not_take_over_when_all_else_is_solved():
    run = trained(lambda level, rng: outcome(level >= 4 or rng.random() < 0.5))
    assert probabilities(run)[:4].sum() < 1.5 * 4 / LEVELS


def test_the_probabilities_follow_the_manuals_formulas():
    """The manual's example: a level that is always lost, one sometimes won, and a coin toss."""
    lost = (0.0, 100)  # a return and a length
    won = (1.0, 30)
    episodes = [
        [lost] * 8,
        [lost, lost, won, lost, lost, won, lost, won],
        [(1.0, 50), (0.0, 60), (0.0, 40), (1.0, 70), (1.0, 30), (0.0, 50), (1.0, 60), (0.0, 40)],
    ]
    pool = {"env_name": "CartPole-v1", "num_levels": 3, "return_range": (0, 1)}
    run = seedsched.Scheduler({"levels": [pool]})
    for one_round in zip(*episodes, strict=True):
        run.report_probes((row.level, *one_round[n]) for n, row in enumerate(run.levels()))
        run.advance()

    priorities = [0.0]
    for level_episodes in episodes[1:]:
        returns, lengths = np.transpose(level_episodes)
        with_imaginary = np.r_[0, returns]
        weights = 0.9 ** np.arange(8, -1, -1)
        m = np.average(with_imaginary, weights=weights)
        s = np.average((with_imaginary - m) ** 2, weights=weights) ** 0.5
        r2_length = np.corrcoef(lengths, returns)[0, 1] ** 2
        r2_time = np.corrcoef(range(8), returns)[0, 1] ** 2
        p = np.exp(-7 * (r2_length + r2_time) / 2)
        alpha = 1 / (1 + 4 * 8 * returns.mean() ** 2) ** 2
        priorities.append(s * (1 - m) ** 3 * min(1, alpha / p))
    share = (1 - UNIFORM_SHARE) * sum(priorities) / (sum(priorities) + 0.1)
    expected = share * np.array(priorities) / sum(priorities) + (1 - share) / 3
    assert run.probabilities() == pytest.approx(expected)
    assert expected.round(2).tolist() == [0.18, 0.63, 0.19]


def test_dense_rewards_on_levels_that_are_all_alike_stay_near_uniform():
    episodes = itertools.count()
    run = trained(lambda level, rng: outcome(next(episodes) / 200 + rng.normal(0, 2)))
    assert run.status().effective_levels > 0.9 * LEVELS


def rarely_learnable(level, rng):
    """One level in 25 can be won, half of the time."""
    return contest(rng, 0.5 if level % 25 == 0 else 0.0)


@pytest.mark.parametrize(
    ("levels", "updates"), [(2000, "live"), (20_000, "rounds"), (10**6, "rounds")]
)
def test_it_favours_levels_before_it_has_played_them_all(levels, updates):
    run = trained(rarely_learnable, cartpole(levels, "frontier", updates=updates), 20, lanes=64)
    status = run.status()
    assert status.coverage < 0.8
    assert status.warnings == []
    shares = run.probabilities()
    assert shares[::25].sum() > 5 / 25
    seen_share = 0.6  # of a large budget's draws
    assert shares.min() >= seen_share * UNIFORM_SHARE / levels
    assert shares.sum() == pytest.approx(1)


def episodes_among_lucky_levels(chance, prize):
    """Return each level's episodes. One level in 3 pays 1 by luck, and one in 30 takes skill."""

    def result(level, rng):
        if level % 3 == 0:
            return outcome(rng.integers(2), int(rng.geometric(1 / 30)))
        return contest(rng, chance if level % 30 == 1 else 0.0, prize)

    run = trained(result, cartpole(20_000, "frontier"), rounds=100, lanes=64)
    return np.array([row.episodes for row in run.levels()])


def test_small_real_wins_are_found_among_large_lucky_ones():
    episodes = episodes_among_lucky_levels(chance=0.3, prize=0.3)
    assert episodes[1::30].mean() > 1.3 * episodes[::3].mean() > 1.3 * episodes[2::3].mean()


def test_levels_that_have_shown_skill_are_not_crowded_out_by_new_lucky_ones():
    """The prizes are equal, so a first win does not tell the two apart."""
    episodes = episodes_among_lucky_levels(chance=0.2, prize=1.0)
    assert episodes[1::30].mean() > 3.5 * episodes[::3].mean()


def test_the_first_levels_to_show_skill_do_not_keep_the_draws():
    run = trained(lambda _, rng: contest(rng, 0.4), cartpole(20_000, "frontier"), 200, lanes=64)
    episodes = np.sort([row.episodes for row in run.levels()])
    assert episodes[-10:].sum() < 0.08 * episodes.sum()


def test_with_dense_rewards_it_goes_on_to_new_levels():
    run = trained(lambda _, rng: outcome(rng.normal(10, 2)), cartpole(10**5, "frontier"))
    assert run.status().levels_seen > 0.45 * run.status().episodes


@pytest.fixture
def large_run():
    run = trained(rarely_learnable, cartpole(4800, "frontier"))
    assert run.probabilities()[::25].sum() > 8 / 25, "it has learned something to keep"
    return run


def test_a_large_run_resumes_exactly(large_run):
    restored = seedsched.Scheduler.restore(large_run.snapshot())
    for run in (large_run, restored):
        play(run, [run.worker(0, 32)], 10)
    assert restored.snapshot() == large_run.snapshot()


def test_a_large_run_keeps_its_probabilities_when_it_is_reconfigured(large_run):
    before = large_run.probabilities()
    large_run.reconfigure({"strategy": {"name": "frontier", "window": 11}})
    assert large_run.probabilities() == pytest.approx(before)
    halves = [{"env_name": "CartPole-v1", "start_level": n, "num_levels": 2400} for n in (2400, 0)]
    large_run.reconfigure({"levels": halves})
    assert large_run.probabilities() == pytest.approx(np.roll(before, 2400))


@pytest.mark.parametrize("step", [0, 0.1])
def test_it_says_why_it_has_turned_uniform(step):
    with pytest.warns(seedsched.SeedschedWarning, match="like uniform.*no level's return varies"):
        run = trained(lambda level, rng: outcome(step * level), rounds=100)
    assert run.status().effective_levels == pytest.approx(LEVELS, abs=0.01)


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning", "error::RuntimeWarning")
@given(
    st.lists(st.tuples(st.floats(-1e100, 1e100), st.integers(1, 10**6)), min_size=1, max_size=40),
    st.integers(1, 5),
    st.integers(1, 4),
)
@example([(0.0, 1), (1e-262, 1), (-1e54, 1)], 3, 1)  # a variance that dwarfs the range of returns
def test_any_returns_give_a_distribution_with_its_uniform_share(episodes, levels, per_round):
    run = seedsched.Scheduler(cartpole(levels, "frontier"))
    outcomes = (outcome(*episode) for episode in episodes * 20)
    rounds = max(20, len(episodes)) // per_round
    play(run, [run.worker(0)], rounds, per_round, lambda _: next(outcomes))
    assert probabilities(run).sum() == pytest.approx(1)
    assert probabilities(run).min() >= (UNIFORM_SHARE - 0.001) / levels
