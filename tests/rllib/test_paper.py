"""The PLR paper's settings are the paper's."""

import numpy as np
import pytest
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from rllib_support import ppo, trace
from support import ROOT, built, cartpole

from seedsched.config.config import ConfigFile
from seedsched.rllib import PaperPPOLearner, with_curriculum
from seedsched.rllib.train import build_config


class Watched(PaperPPOLearner):
    """Checks each minibatch's loss against the paper's formula."""

    seen = ()

    def compute_loss_for_module(self, *, batch, fwd_out, **others):
        loss = super().compute_loss_for_module(batch=batch, fwd_out=fwd_out, **others)
        policy = torch.distributions.Categorical(logits=fwd_out["action_dist_inputs"])
        ratio = (policy.log_prob(batch["actions"]) - batch["action_logp"]).exp()
        gain = torch.min(ratio * batch["advantages"], ratio.clamp(0.8, 1.2) * batch["advantages"])
        values = self.module[DEFAULT_MODULE_ID].compute_values(batch)
        old = batch["vf_preds"]
        targets = batch["value_targets"]
        near = values.clamp(old - 0.2, old + 0.2)
        errors = torch.max((values - targets) ** 2, (near - targets) ** 2)
        expected = (0.25 * errors - gain - 0.01 * policy.entropy()).mean()
        torch.testing.assert_close(loss, expected)
        moved = (values - old).abs().max().item()
        record = (len(old), moved, errors.max().item(), targets)
        self.seen = (*self.seen, record)
        return loss


def test_the_loss_is_the_papers_on_whole_shuffled_minibatches():
    settings = {"clip_param": 0.2, "entropy_coeff": 0.01, "vf_loss_coeff": 0.25, "lr": 0.03}
    base = ppo(use_kl_loss=False, **settings).learners(learner_class=Watched)
    with built(with_curriculum(base, cartpole())) as algorithm:
        algorithm.train()
        [answer] = algorithm.learner_group.foreach_learner(lambda learner: learner.seen)
    sizes, moved, errors, targets = zip(*answer.get(), strict=True)
    assert sizes == (40,) * 6  # two epochs over a batch of 120 steps
    assert moved[0] < 1e-5
    assert max(moved) > 0.2, "the clip must come into play"
    assert max(errors) > 10, "and so would RLlib's cap"
    assert 0.3 < (targets[0].diff() < 0).float().mean() < 0.7, "in order, nearly all would fall"


def test_the_example_has_the_papers_first_weights_and_optimiser():
    file = ConfigFile.load(ROOT / "examples/plr_paper.yaml", ["train.config.num_env_runners=0"])
    with built(build_config(file)) as algorithm:
        weights = algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID]
        [epsilon] = algorithm.learner_group.foreach_learner(
            lambda learner: learner.get_optimizer().param_groups[0]["eps"]
        )
    assert epsilon.get() == 1e-5
    assert not any(array.any() for name, array in weights.items() if name.endswith("bias"))
    gains = {len(w): np.linalg.svd(w, compute_uv=False) for w in weights.values() if w.ndim == 2}
    # By their outputs: the dense layer, the policy's head and the value function's head.
    for outputs, gain in {256: 2**0.5, 15: 0.01, 1: 1}.items():
        np.testing.assert_allclose(gains[outputs], gain, rtol=1e-3)
    kernels = [array for array in weights.values() if array.ndim == 4]
    for kernel in kernels:
        fan_in_and_out = 3 * 3 * sum(kernel.shape[:2])
        xavier_bound = (6 / fan_in_and_out) ** 0.5
        assert kernel.max() == pytest.approx(xavier_bound, rel=0.05)


def test_unfinished_episodes_are_scored_and_the_run_resumes_exactly(tmp_path):
    curriculum = cartpole(4, {"name": "plr", "preset": "paper", "score_unfinished": True})
    base = ppo().learners(learner_class=PaperPPOLearner)
    with built(with_curriculum(base, curriculum)) as algorithm:
        algorithm.train()
        assert 1 <= sum(row.probes for row in algorithm.curriculum.levels()) <= 3
        algorithm.save_to_path(tmp_path / "saved")
        unbroken = trace(algorithm, 2)
        assert all(episode.score for episode in algorithm.last_episodes)
        algorithm.restore_from_path(tmp_path / "saved")
        assert trace(algorithm, 2) == unbroken
