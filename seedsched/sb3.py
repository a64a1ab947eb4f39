"""Stable-Baselines3 with a curriculum."""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.core.strategies.plr import POLICY_SCORES
from seedsched.errors import ConfigError, missing_extra
from seedsched.run.handle import Run
from seedsched.scoring.rollouts import RolloutScorer

try:
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
except ImportError:
    raise missing_extra("Stable-Baselines3", "sb3") from None


class CurriculumCallback(BaseCallback):
    """Scores each rollout and advances the round: `model.learn(n, CurriculumCallback(run))`.

    The model's vector environment must hold `ProcgenEnv`s or `LevelEnv`s of `run`. An off-policy
    model has no rollouts to score; it advances every `advance_every` environment steps.
    """

    def __init__(self, run: Run, advance_every: int = 2048) -> None:
        super().__init__()
        self._run, self._advance_every = run, advance_every
        self._scorer: RolloutScorer | None = None
        self._steps: list[tuple[list[int], list[int], Any]] = []
        self._raw_rewards: list[np.ndarray] = []  # under VecNormalize
        self._advanced_at = 0

    def _init_callback(self) -> None:
        strategy = self._run.config.strategy
        if strategy.parsed().replays_only():
            raise ConfigError("robust_plr needs a learner that can skip episodes; use plr")
        if hasattr(self.model, "rollout_buffer"):
            # Episodes run on from one `learn()` to the next, which may be given a new callback.
            env = self.training_env
            self._scorer = env.seedsched_scorer = vars(env).get(
                "seedsched_scorer"
            ) or RolloutScorer(
                self._run,
                gamma=self.model.gamma,
                gae_lambda=self.model.gae_lambda,
                autoreset="same_step",
            )
        elif strategy.learner_score():
            raise ConfigError(
                f"{strategy.name} needs scores, which only an on-policy model gives; "
                "frontier works with any"
            )

    def _on_step(self) -> bool:
        infos = self.locals["infos"]  # at an episode's end, these are still that episode's
        if "ticket" not in infos[0]:
            raise ConfigError("the model's environments are not seedsched's; see docs/own-loop.md")
        if self._scorer is not None:
            tickets, levels = ([info[key] for info in infos] for key in ("ticket", "level_index"))
            self._steps.append((tickets, levels, self.locals["dones"].copy()))
            if normalizer := self.model.get_vec_normalize_env():
                self._raw_rewards.append(normalizer.get_original_reward())
        return True

    def _on_rollout_end(self) -> None:
        if self._scorer is not None:
            self._score(self._scorer, self.model.rollout_buffer)
        elif abs(self.num_timesteps - self._advanced_at) < self._advance_every:
            return
        self._advanced_at = self.num_timesteps
        self._run.advance()
        status = self._run.status(top=0)
        for name in ("round", "coverage", "effective_levels", "top_probability"):
            self.logger.record(f"curriculum/{name}", getattr(status, name))

    def _on_rollout_start(self) -> None:
        self._steps, self._raw_rewards = [], []

    def _score(self, scorer: RolloutScorer, buffer: Any) -> None:
        tickets, levels, dones = map(np.array, zip(*self._steps, strict=True))
        logits = None
        if scorer.score in POLICY_SCORES:
            with torch.no_grad():
                rows = (
                    torch.as_tensor(row, device=self.model.device) for row in buffer.observations
                )
                logits = [
                    self.model.policy.get_distribution(row).distribution.logits for row in rows
                ]
        # The buffer's rewards already include the bootstrap of truncated episodes.
        scorer.report(
            tickets=tickets,
            levels=levels,
            dones=dones,
            rewards=buffer.rewards,
            raw_rewards=self._raw_rewards or None,
            values=buffer.values,
            last_values=self.locals["values"],
            logits=logits,
        )
