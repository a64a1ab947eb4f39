"""Keeps each vector environment's scorer, whose episodes run on from one `learn()` to the next.

It is not an attribute of the environment, because `VecNormalize.save` would pickle it.
"""

from __future__ import annotations

import weakref

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from seedsched.run.handle import Run
from seedsched.scoring.rollouts import RolloutScorer

_scorers: weakref.WeakKeyDictionary[VecEnv, RolloutScorer] = weakref.WeakKeyDictionary()


def scorer_of(model: OnPolicyAlgorithm, run: Run) -> RolloutScorer:
    """A scorer with the model's present settings, and what the last one carried over."""
    scorer = RolloutScorer(
        run, gamma=model.gamma, gae_lambda=model.gae_lambda, autoreset_mode="same_step"
    )
    if earlier := _scorers.get(model.env.unwrapped):
        scorer.load_state_dict(earlier.state_dict())
    _scorers[model.env.unwrapped] = scorer
    if normalizer := model.get_vec_normalize_env():  # a file of an earlier release brings one
        vars(normalizer).pop("seedsched_scorer", None)
    return scorer


def current_scorer(model: OnPolicyAlgorithm, run: Run) -> RolloutScorer:
    return _scorers.get(model.env.unwrapped) or scorer_of(model, run)
