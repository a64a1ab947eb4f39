"""`RolloutScorer` against the definitions of the scores."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cartpole

import seedsched
from seedsched.core.strategies import POLICY_SCORES
from seedsched.envs import LevelVectorEnv
from seedsched.scoring.scores import SCORES, EpisodePart, PartScorer, Signals

GAMMA, LAMBDA = 0.9, 0.8


def expected_score(score, steps, best):
    """From the definitions, for an episode's (reward, value, next value, logits, rollout)."""
    rewards, values, next_values, logits, rollouts = map(np.array, zip(*steps, strict=True))
    errors = rewards + GAMMA * next_values - values
    gae = np.array(
        [
            sum(
                (GAMMA * LAMBDA) ** (k - t) * errors[k]
                for k in range(t, len(errors))
                if rollouts[k] == rollouts[t]
            )
            for t in range(len(errors))
        ]
    )
    p = np.sort(np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True))
    return {
        "value_l1": abs(gae),
        "gae": gae,
        "one_step_td_error": abs(errors),
        "positive_value_loss": gae.clip(0),
        "max_mc": best - values,
        "policy_entropy": -(p * np.log(p)).sum(axis=1),
        "least_confidence": 1 - p[:, -1],
        "min_margin": 1 - (p[:, -1] - p[:, -2]),
    }[score].mean()


@given(
    st.sampled_from(SCORES),
    st.integers(1, 25),
    st.sampled_from(["next_step", "same_step"]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*ever been reported")  # an episode may last 40 rounds here
def test_scores_follow_their_definitions_across_rollouts(score, length, autoreset, as_torch):
    run = seedsched.Scheduler(cartpole(3, {"name": "plr", "score": score}))
    envs = LevelVectorEnv(run.worker(0, 1), autoreset_mode=autoreset)
    rng = np.random.default_rng(0)
    _, info = envs.reset()
    value = rng.random(1)
    only_resets = False
    steps = []  # of the running episode
    best = {}  # the best return on each level
    state = None
    checked = 0
    for rollout in range(100 // length):
        rows = []
        expected = []
        for _ in range(length):
            logits = rng.normal(size=(1, 3))
            before = info
            _, reward, done, _, info = envs.step(rng.integers(2, size=1))
            rows.append((before["ticket"], done, reward, value, logits, before["level_index"]))
            next_value = rng.random(1)
            if not only_resets:
                bootstrap = 0.0 if done[0] else next_value[0]
                steps.append((reward[0], value[0], bootstrap, logits[0], rollout))
            if done[0]:
                level = before["level_index"][0]
                best[level] = max(best.get(level, 0), len(steps))  # each step's reward is 1
                expected.append(expected_score(score, steps, best[level]))
                steps = []
            value = next_value
            only_resets = done[0] and autoreset == "next_step"
        convert = torch.as_tensor if as_torch else np.asarray
        names = ("tickets", "dones", "rewards", "values", "logits", "levels")
        columns = [convert(np.array(column)) for column in zip(*rows, strict=True)]
        arrays = dict(zip(names, columns, strict=True))
        # A new scorer each time: its state alone must carry the unfinished episode.
        scorer = seedsched.RolloutScorer(
            run, gamma=GAMMA, gae_lambda=LAMBDA, autoreset_mode=autoreset
        )
        if state:
            scorer.load_state_dict(state)
        scorer.report(**arrays, last_values=value)
        state = scorer.state_dict()
        assert [e.score for e in run.advance(episodes=True).episodes] == pytest.approx(expected)
        checked += len(expected)
    assert checked >= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.full((3, 1), np.nan)}, "NaN"),
        ({"values": np.zeros((2, 1))}, "last_values"),
        ({"rewards": np.zeros((1, 2))}, "shape"),
        ({"tickets": np.zeros((2, 1))}, "int64"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    scorer = seedsched.RolloutScorer(seedsched.Scheduler(cartpole()), gamma=0.9, gae_lambda=0.9)
    zeros = np.zeros((2, 1), int)
    arrays = {"tickets": zeros, "dones": zeros, "rewards": zeros, "values": np.zeros((3, 1))}
    with pytest.raises(seedsched.InvalidArgumentError, match=message):
        scorer.report(**(arrays | change))


def one_step_episodes(run, scorer, rewards, values, **arrays):
    """Play an episode of one step on each lane, and score them."""
    worker = run.worker(0, len(rewards))
    assignments = [worker.next_level(lane) for lane in range(len(rewards))]
    for assignment in assignments:
        worker.report(assignment, 1.0, 1)
    scorer.report(
        tickets=[[assignment.ticket for assignment in assignments]],
        levels=[[assignment.level_index for assignment in assignments]],
        dones=[[True] * len(rewards)],
        rewards=[rewards],
        values=[values, values],
        **arrays,
    )


@pytest.mark.parametrize("score", ["value_l1", "max_mc"])
def test_a_nan_on_one_lane_costs_the_others_nothing(score):
    run = seedsched.Scheduler(cartpole(1, {"name": "plr", "score": score}))
    scorer = seedsched.RolloutScorer(run, gamma=0.9, gae_lambda=0.9, autoreset_mode="same_step")
    with pytest.raises(seedsched.InvalidArgumentError, match=r"lane\(s\) \[1\]"):
        one_step_episodes(run, scorer, [1, np.nan, 1], [0.25, 0, 0.5])
    one_step_episodes(run, scorer, [1, 1, 1], [0, 0, 0])
    assert [e.score for e in run.advance(episodes=True).episodes] == [0.75, 1, None, 1, 0.5, 1]


def test_max_mc_of_a_mastered_level_stays_zero_as_the_reward_scale_drifts():
    run = seedsched.Scheduler(cartpole(1, {"name": "plr", "score": "max_mc"}))
    scorer = seedsched.RolloutScorer(run, gamma=0.9, gae_lambda=0.9, autoreset_mode="same_step")
    for scaled in (3.0, 1.5, 0.8):
        one_step_episodes(run, scorer, [scaled], [scaled], raw_rewards=[[10.0]])
    scores = [episode.score for episode in run.advance(episodes=True).episodes]
    assert scores == pytest.approx([0, 0, 0])


def scored_rollouts(mode, mistake=None, told=None, steps=16):
    """The scores of 96 steps, in rollouts of `steps`, perhaps with a porting mistake."""
    run = seedsched.Scheduler(cartpole())
    envs = LevelVectorEnv(run.worker(0, 3), autoreset_mode=mode)
    told = told or envs.metadata["autoreset_mode"]
    scorer = seedsched.RolloutScorer(run, gamma=GAMMA, gae_lambda=LAMBDA, autoreset_mode=told)
    _, info = envs.reset()
    rng = np.random.default_rng(0)
    done = np.zeros(3, bool)
    scores = []
    for _ in range(96 // steps):
        rows = []
        for _ in range(steps):
            ticket = info["ticket"]
            done_before = done
            _, reward, done, _, info = envs.step(rng.integers(2, size=3))
            if mistake == "tickets after the step":
                ticket = info["ticket"]
            rows.append((ticket, reward, done_before if mistake == "dones before it" else done))
        tickets, rewards, dones = map(np.array, zip(*rows, strict=True))
        scorer.report(tickets=tickets, rewards=rewards, dones=dones, values=np.ones((steps + 1, 3)))
        scores += [episode.score for episode in run.advance(episodes=True).episodes]
    return scores


@pytest.mark.parametrize("steps", [5, 16, 96])
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of rounds with no episode
def test_arrays_that_are_in_step_give_every_episode_a_score(mode, steps):
    assert None not in scored_rollouts(mode, steps=steps)


@pytest.mark.parametrize("steps", [5, 16, 96])
@pytest.mark.parametrize(
    ("mode", "mistake", "told"),
    [
        ("same_step", "dones before it", None),
        ("same_step", "tickets after the step", None),
        ("same_step", None, "next_step"),
        ("next_step", "dones before it", None),
        ("next_step", None, "same_step"),
    ],
)
@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")  # of rounds with no episode
def test_arrays_that_are_a_step_off_are_refused(mode, mistake, told, steps):
    with pytest.raises(seedsched.InvalidArgumentError, match=r"a step off.*report_values"):
        scored_rollouts(mode, mistake, told, steps)


def test_with_next_step_autoreset_tickets_may_be_read_after_the_step():
    assert scored_rollouts("next_step", "tickets after the step") == scored_rollouts("next_step")


def test_a_scorer_follows_the_strategy_unless_its_score_was_named():
    run = seedsched.Scheduler(cartpole())
    following = seedsched.RolloutScorer(run, gamma=1, gae_lambda=1)
    named = seedsched.RolloutScorer(run, gamma=1, gae_lambda=1, score="gae")
    run.reconfigure({"strategy": {"name": "plr", "score": "max_mc"}})
    assert (following.score, named.score) == ("max_mc", "gae")


@pytest.mark.parametrize("score", SCORES)
def test_a_score_is_in_units_of_reward_or_has_none(score):
    """Or else dividing by each game's range of returns would favour some games."""

    def total(scale):
        signals = Signals(rewards * scale, values * scale, logits, None)
        part = EpisodePart(
            ticket=0, level=0, first_step=0, start=0, steps=5, ends=True, terminal=True
        )
        return PartScorer(score, GAMMA, LAMBDA).scores([part], signals).fragments["total"][0]

    rng = np.random.default_rng(0)
    rewards, values, logits = rng.random(6), rng.random(6), rng.random((6, 3))
    assert total(4) == pytest.approx(total(1) * (1 if score in POLICY_SCORES else 4))
