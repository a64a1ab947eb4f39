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

SETTINGS = {"gamma": 0.9, "gae_lambda": 0.8}
LANES = 3


def scores(run):
    return [episode.score for episode in run.advance(episodes=True).episodes]


@given(
    st.sampled_from(SCORES),
    st.integers(3, 25),
    st.sampled_from(["next_step", "same_step"]),
    st.booleans(),
)
def test_the_scores_are_the_rollout_scorers(score, length, mode, scaled):
    curriculum = cartpole(3, {"name": "plr", "score": score})
    envs_run, scorers_run = seedsched.Scheduler(curriculum), seedsched.Scheduler(curriculum)
    envs, twin = (
        LevelVectorEnv(run.worker(0, LANES), autoreset_mode=mode, max_episode_steps=15)
        for run in (envs_run, scorers_run)
    )
    scorer = seedsched.RolloutScorer(scorers_run, autoreset_mode=mode, **SETTINGS)
    _, info = twin.reset()
    envs.reset()
    rng = np.random.default_rng(length)
    all_scores = []
    for _ in range(60 // length):
        rows = []
        for step in range(length):
            actions = rng.integers(2, size=LANES)
            before = info
            envs.step(actions)
            _, reward, terminated, cut, info = twin.step(actions)
            ends = (terminated | cut, cut & ~terminated)
            rows.append((before["ticket"], before["level_index"], reward, *ends))
            if step == 1:  # a checkpoint in the middle of a rollout
                envs.load_state_dict(envs.state_dict())
        names = ("tickets", "levels", "raw_rewards", "dones", "truncated")
        arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
        values = rng.random((length + 1, LANES))
        logits = rng.normal(size=(length, LANES, 2))
        rewards = arrays["raw_rewards"] / 4 if scaled else "raw"

        envs.report_values(values[:-1], values[-1], rewards=rewards, logits=logits, **SETTINGS)
        rewards = rewards if scaled else arrays.pop("raw_rewards")
        scorer.report(**arrays, rewards=rewards, values=values, logits=logits)

        new_scores = scores(envs_run)
        assert new_scores == scores(scorers_run)
        all_scores += new_scores
    assert len(all_scores) > 3
    assert None not in all_scores


def played(count, wrap=lambda envs: envs, run=None):
    run = run or seedsched.Scheduler(cartpole())
    envs = wrap(LevelVectorEnv(run.worker(0, LANES)))
    envs.reset()
    rewards = np.array([envs.step(np.zeros(LANES, int))[1] for _ in range(count)])
    return run, envs, rewards


def test_report_values_takes_tensors_under_gymnasiums_wrappers(backend):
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


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (20, {"last_values": np.zeros(LANES), "gamma": 0, "gae_lambda": 1}, "has taken 30 steps"),
        (30, {"gamma": 0, "gae_lambda": 1, "rewards": "raw"}, "last_values"),
        (31, {}, "gamma= and gae_lambda=$"),
        (31, {"gamma": 0}, "its gae_lambda=$"),
        (31, {"gamma": 0, "gae_lambda": 1, "rewards": None}, 'rewards="raw"'),
        (31, {"gamma": 0, "gae_lambda": 1, "rewards": "scaled"}, 'rewards="raw"'),
    ],
)
def test_a_refused_call_loses_no_steps(rows, arguments, message):
    run, envs, _ = played(30)
    with pytest.raises(seedsched.InvalidArgumentError, match=message):
        envs.report_values(np.zeros((rows, LANES)), **arguments)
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
