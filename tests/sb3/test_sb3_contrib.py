"""sb3-contrib's `RecurrentPPO` and `MaskablePPO`: their scores, evaluation and resume."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor
from support import cartpole

import seedsched
from seedsched import sb3

ROLLOUT = 64  # environment steps: 32 on each of two lanes
each_model = pytest.mark.parametrize("algorithm", [RecurrentPPO, MaskablePPO])


class Masked(gym.Wrapper):
    """On every third step only one action is legal, and the other action raises."""

    def reset(self, **options):
        self.steps = 0
        return super().reset(**options)

    def action_masks(self):
        return np.array([self.steps % 3 != 1, True])

    def step(self, action):
        assert self.action_masks()[action]
        self.steps += 1
        return super().step(action)


def build(algorithm, score="value_l1"):
    strategy = {"name": "plr", "score": score, "score_unfinished": True}
    run = seedsched.Scheduler(cartpole(5, strategy))
    envs = sb3.LevelVecEnv(run.worker(0, 2), wrap=Masked if algorithm is MaskablePPO else None)
    policy = "MlpPolicy"
    network = {"net_arch": [8]}
    if algorithm is RecurrentPPO:
        policy = "MlpLstmPolicy"
        network["lstm_hidden_size"] = 8
    small = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.03, "device": "cpu"}
    return algorithm(policy, envs, seed=0, policy_kwargs=network, **small), run


@pytest.fixture
def reports(monkeypatch):
    """The arguments of each call of the scorer."""
    calls = []
    original = seedsched.RolloutScorer.report

    def report(self, **arguments):
        calls.append(arguments)
        return original(self, **arguments)

    monkeypatch.setattr(seedsched.RolloutScorer, "report", report)
    return calls


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO, MaskablePPO])
def test_scores_bootstrap_from_the_values_that_the_learner_does(algorithm, reports):
    model, run = build(algorithm)
    expected = []
    original = model.rollout_buffer.compute_returns_and_advantage

    def compute(last_values, dones):
        expected.append(last_values.numpy().ravel() * ~dones)
        original(last_values=last_values, dones=dones)

    model.rollout_buffer.compute_returns_and_advantage = compute
    model.learn(3 * ROLLOUT, sb3.CurriculumCallback(run))
    np.testing.assert_allclose([report["last_values"] for report in reports], expected, atol=1e-5)
    assert np.abs(expected).max() > 0.05


@each_model
def test_policy_scores_are_of_the_policy_that_acted(algorithm, reports):
    class Checking(sb3.CurriculumCallback):
        def _on_rollout_end(self):
            super()._on_rollout_end()
            buffer = self.model.rollout_buffer
            log_probs = torch.stack(reports[-1]["logits"]).log_softmax(-1).numpy()
            taken = np.take_along_axis(log_probs, buffer.actions.astype(int), -1)
            np.testing.assert_allclose(taken[..., 0], buffer.log_probs, atol=1e-5)

    model, run = build(algorithm, "policy_entropy")
    model.learn(3 * ROLLOUT, Checking(run))
    assert len(reports) == 3
    assert all(0 < row.score < np.log(2) for row in run.levels() if row.scored)


@each_model
def test_training_resumes_exactly(algorithm, tmp_path):
    whole, expected = build(algorithm)
    whole.learn(3 * ROLLOUT, sb3.CurriculumCallback(expected))
    half, run = build(algorithm)
    sb3.save(half.learn(ROLLOUT, sb3.CurriculumCallback(run)), tmp_path / "model.zip")
    resumed, run = build(algorithm)
    sb3.load(resumed, tmp_path / "model.zip")
    resumed.learn(2 * ROLLOUT, sb3.CurriculumCallback(run), reset_num_timesteps=False)
    assert seedsched.fingerprint(resumed.policy) == seedsched.fingerprint(whole.policy)
    assert run.snapshot() == expected.snapshot()


@each_model
def test_evaluation_plays_as_a_loop_by_hand_does(algorithm):
    def by_hand(level):
        env = gym.make("CartPole-v1")
        env = Masked(env) if algorithm is MaskablePPO else env
        observation, _ = env.reset(seed=level.start_level)
        state = None
        total = 0
        done = False
        while not done:
            masks = {"action_masks": env.action_masks()} if algorithm is MaskablePPO else {}
            action, state = model.predict(observation, state, deterministic=True, **masks)
            observation, reward, terminated, truncated, _ = env.step(action)
            total += reward
            done = terminated or truncated
        return total

    model, run = build(algorithm)
    model.learn(3 * ROLLOUT, sb3.CurriculumCallback(run))
    result = seedsched.evaluate(model, 20, config=run.config, greedy=True)
    assert result.returns == list(map(by_hand, result.levels))


@pytest.mark.parametrize(("algorithm", "lacks"), [(RecurrentPPO, "LSTM"), (MaskablePPO, "masks")])
def test_a_function_does_not_play_a_model_without_its_memory_or_masks(algorithm, lacks):
    model, run = build(algorithm)
    model.learn(ROLLOUT, sb3.CurriculumCallback(run))
    with pytest.raises(seedsched.InvalidArgumentError, match=lacks):
        seedsched.evaluate(lambda batch: model.predict(batch)[0], 2, config=run.config)


def test_the_masked_evaluator_reaches_an_evaluation():
    model, run = build(MaskablePPO)
    test = VecMonitor(sb3.LevelVecEnv(levels=run.config.held_out(6), num_envs=2))
    mean, _ = evaluate_policy(model, test, 6)
    assert test.evaluation().mean == pytest.approx(mean)
