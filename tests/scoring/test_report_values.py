"""`envs.report_values` against `RolloutScorer`, which test_scores.py holds to the definitions."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cartpole

import seedsched
from seedsched.envs import LevelVectorEnv, step_memory
from seedsched.scoring.scores import SCORES

SETTINGS, LANES = {"gamma": 0.9, "gae_lambda": 0.8}, 3


def scores(run):
    return [episode.score for episode in run.advance(episodes=True).episodes]


@given(
    st.sampled_from(SCORES),
    st.integers(3, 25),
    st.sampled_from(["next_step", "same_step"]),
    st.booleans(),
)
def test_the_scores_are_the_rollout_scorers(score, length, mode, scaled):
    own, other = (seedsched.Scheduler(cartpole(3, {"name": "plr", "score": score})) for _ in "ab")
    envs, twin = (
        LevelVectorEnv(run.worker(0, LANES), autoreset_mode=mode, max_episode_steps=15)
        for run in (own, other)
    )
    scorer = seedsched.RolloutScorer(other, autoreset_mode=mode, **SETTINGS)
    (_, info), _, rng, found = twin.reset(), envs.reset(), np.random.default_rng(length), []
    for _ in range(60 // length):
        rows = []
        for step in range(length):
            actions, before = rng.integers(2, size=LANES), info
            envs.step(actions)
            _, reward, terminated, cut, info = twin.step(actions)
            ends = (terminated | cut, cut & ~terminated)
            rows.append((before["ticket"], before["level_index"], reward, *ends))
            if step == 1:  # a checkpoint in the middle of a rollout
                envs.load_state_dict(envs.state_dict())
        names = ("tickets", "levels", "raw_rewards", "dones", "truncated")
        arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
        values, logits = rng.random((length + 1, LANES)), rng.normal(size=(length, LANES, 2))
        rewards = arrays["raw_rewards"] / 4 if scaled else "raw"

        envs.report_values(values[:-1], values[-1], rewards=rewards, logits=logits, **SETTINGS)
        rewards = rewards if scaled else arrays.pop("raw_rewards")
        scorer.report(**arrays, rewards=rewards, values=values, logits=logits)

        found += (new := scores(own))
        assert new == scores(other)
    assert len(found) > 3
    assert None not in found


def played(count, wrap=lambda envs: envs, run=None):
    run = run or seedsched.Scheduler(cartpole())
    envs = wrap(LevelVectorEnv(run.worker(0, LANES)))
    envs.reset()
    return run, envs, np.array([envs.step(np.zeros(LANES, int))[1] for _ in range(count)])


def test_it_works_under_gymnasiums_wrappers_with_tensors(backend):
    wrappers = gym.wrappers.vector
    run, envs, rewards = played(
        30,
        lambda envs: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(envs)),
        backend.open(cartpole()),
    )
    values = torch.zeros(30, LANES, 1, requires_grad=True)
    envs.unwrapped.report_values(values, values[0].T, rewards=rewards, gamma=0, gae_lambda=0)
    first = run.advance(episodes=True).episodes[0]
    assert first.score == pytest.approx(rewards[: first.length, first.lane].mean())
    assert first.score != 1


def test_values_of_another_length_are_refused_and_nothing_is_lost():
    run, envs, _ = played(30)
    with pytest.raises(seedsched.InvalidArgumentError, match="has taken 30 steps"):
        envs.report_values(np.zeros((20, LANES)), np.zeros(LANES), gamma=0, gae_lambda=1)
    with pytest.raises(seedsched.InvalidArgumentError, match="last_values"):
        envs.report_values(np.zeros((30, LANES)), gamma=0, gae_lambda=1, rewards="raw")
    for named, missing in (({}, "gamma= and gae_lambda=$"), ({"gamma": 0}, "its gae_lambda=$")):
        with pytest.raises(seedsched.InvalidArgumentError, match=missing):
            envs.report_values(np.zeros((31, LANES)), **named)
    for rewards in (None, "scaled"):
        with pytest.raises(seedsched.InvalidArgumentError, match='rewards="raw"'):
            envs.report_values(np.zeros((31, LANES)), gamma=0, gae_lambda=1, rewards=rewards)
    envs.report_values(np.zeros((31, LANES)), gamma=0, gae_lambda=1, rewards="raw")
    assert set(scores(run)) == {1}


def test_a_script_that_never_reports_does_not_fill_memory(monkeypatch):
    monkeypatch.setattr(step_memory, "_MOST_STEPS", 30)
    _, envs, _ = played(30)
    assert not envs._lanes._steps._steps
    with pytest.raises(seedsched.LimitError, match="after every rollout"):
        envs.report_values(np.zeros((31, LANES)))


def test_a_scorer_does_not_guess_that_an_episodes_first_step_only_resets():
    scorer = seedsched.RolloutScorer(played(1)[0], gamma=0.9, gae_lambda=0.9)
    same_step = {"tickets": [[50], [51], [51]], "dones": [[True], [False], [False]]}
    with pytest.raises(seedsched.InvalidArgumentError, match="autoreset_mode='same_step'"):
        scorer.report(**same_step, rewards=np.ones((3, 1)), values=np.zeros((4, 1)))
