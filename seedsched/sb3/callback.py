"""The callback that scores a Stable-Baselines3 model's rollouts and ends its rounds."""

from __future__ import annotations

import os
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.utils import obs_as_tensor

from seedsched.core.strategies import POLICY_SCORES
from seedsched.errors import ConfigError
from seedsched.logs.run_log import RunLog
from seedsched.run import arguments
from seedsched.run.run import Run
from seedsched.sb3.checkpoints import save, settings_of
from seedsched.sb3.player import surroundings
from seedsched.sb3.progress import ModelProgress, isolate_evaluations
from seedsched.sb3.resuming import ModelEnvs
from seedsched.scoring.rollouts import RolloutScorer


class CurriculumCallback(BaseCallback):
    """Scores each rollout and advances the round: `model.learn(n, CurriculumCallback(run))`.

    The model's environment is a `ProcgenVecEnv` or `LevelVecEnv` of `run`, or one of
    Stable-Baselines3's own that holds `seedsched.envs.ProcgenEnv`s or `LevelEnv`s.

    An `EvalCallback` beside it draws none of training's random numbers, and a checkpoint holds its
    timing and its best return.

    Args:
        run: The run that the environments play.
        advance_every: An off-policy model has no rollouts to score, and ends a round after this
            many environment steps, and when `learn` returns.
        log: A `seedsched.RunLog` of the run, to write each round to.
        checkpoint: A file for `seedsched.sb3.save`. It is written between rollouts, and at the end.
        checkpoint_every: The rollouts from one such checkpoint to the next.
    """

    def __init__(
        self,
        run: Run,
        advance_every: int = 2048,
        *,
        log: RunLog | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 10,
    ) -> None:
        super().__init__()
        self._run, self._advance_every, self._log = run, advance_every, log
        self._checkpoint = checkpoint
        self._checkpoint_every = arguments.whole("checkpoint_every", checkpoint_every, 1)
        self._scorer: RolloutScorer | None = None
        self._steps: list[tuple[list[int], list[int], Any]] = []
        self._raw_rewards: list[np.ndarray] = []  # under VecNormalize
        self._new_steps = self._rollouts = 0  # since the last round ended; since the last save
        self._in_rollout = False

    def _init_callback(self) -> None:
        view = self._run.view
        self._generation, needs = view.refresh().generation, view.learner_needs()
        if needs.replays_only:
            raise ConfigError("robust_plr needs a learner that can skip episodes; use plr")
        discrete = isinstance(self.model.action_space, gym.spaces.Discrete)
        if needs.score in POLICY_SCORES and not discrete:
            raise ConfigError(f"the {needs.score} score needs a Discrete action space")
        if hasattr(self.model, "rollout_buffer"):
            self._scorer = ModelProgress.of(self.model).new_scorer(self.model, self._run)
        elif needs.score:
            raise ConfigError(
                f"{self._run.status(top=0).strategy} needs scores, which only an on-policy model "
                "gives; frontier works with any"
            )
        if self._checkpoint is not None:
            ModelEnvs(self.model)  # refused now, and not at the first checkpoint
            if self.model.use_sde:  # its noise is drawn before any callback can save
                raise ConfigError(
                    "with use_sde, a checkpoint during learn() would not resume exactly; "
                    "call seedsched.sb3.save between calls of learn()"
                )

    def _on_training_start(self) -> None:
        facts = surroundings(self.model)._asdict()
        self._run.view.describe_surroundings(**{k: x for k, x in facts.items() if x is not None})
        self._run.view.training.trainer = settings_of(self.model) | {
            "seed": self.model.seed,
            "policy": self.model.policy_class.__name__,
            "n_envs": self.model.n_envs,
        }
        self._root = self.locals["callback"]  # all the callbacks of this `learn()`
        isolate_evaluations(self._root)
        ModelProgress.of(self.model).resume_callbacks(self._root)

    def _note_whole_update(self) -> ModelProgress:
        progress = ModelProgress.of(self.model)
        progress.between_rollouts = True
        progress.note_callbacks(self._root)
        return progress

    def _on_rollout_start(self) -> None:
        if self._run.view.catalog.generation != self._generation:
            self._init_callback()  # the new strategy may need what this model cannot give
        progress = self._note_whole_update()
        if self._rollouts >= self._checkpoint_every:
            self._save()
        progress.between_rollouts = False
        self._steps, self._raw_rewards, self._in_rollout = [], [], True

    def _on_step(self) -> bool:
        infos = self.locals["infos"]  # at an episode's end, these are still that episode's
        if "ticket" not in infos[0]:
            raise ConfigError(
                "the model's environments are not from seedsched.sb3 or seedsched.envs; "
                "see docs/recipes/stable-baselines3.md"
            )
        self._new_steps += len(infos)
        if self._scorer is not None:
            tickets = [info["ticket"] for info in infos]
            levels = [info["level_id"] for info in infos]
            self._steps.append((tickets, levels, self.locals["dones"].copy()))
            if normalizer := self.model.get_vec_normalize_env():
                self._raw_rewards.append(normalizer.get_original_reward())
        return True

    def _on_rollout_end(self) -> None:
        self._rollouts, self._in_rollout = self._rollouts + 1, False
        if self._scorer is not None:
            self._score(self._scorer, self.model.rollout_buffer)
        elif self._new_steps < self._advance_every:
            return
        self._end_round()

    def _end_round(self) -> None:
        if self._log is None:
            self._run.advance()
        else:
            weights = {"weights": self.model.policy}
            self._log.advance(new_steps=self._new_steps, fingerprints=weights)
        self._new_steps, status = 0, self._run.status(top=0)
        for name in ("round", "train_return", "coverage", "effective_levels", "top_probability"):
            if (value := getattr(status, name)) is not None:
                self.logger.record(f"curriculum/{name}", value)

    def _on_training_end(self) -> None:
        if self._scorer is None and self._new_steps:
            self._end_round()
        self._note_whole_update()
        if self._rollouts and not self._in_rollout:  # another callback may have cut one short
            self._save()

    def _save(self) -> None:
        if self._checkpoint is not None:
            save(self.model, self._checkpoint)
        self._rollouts = 0

    def _score(self, scorer: RolloutScorer, buffer: RolloutBuffer) -> None:
        tickets, levels, dones = map(np.array, zip(*self._steps, strict=True))
        # The buffer's rewards already include the bootstrap of truncated episodes.
        scorer.report(
            tickets=tickets,
            levels=levels,
            dones=dones,
            rewards=buffer.rewards,
            raw_rewards=self._raw_rewards or None,
            values=buffer.values,
            last_values=_last_values(buffer),
            logits=self._logits(buffer) if scorer.score in POLICY_SCORES else None,
        )

    def _logits(self, buffer: RolloutBuffer) -> list[torch.Tensor]:
        with torch.no_grad():
            steps = range(buffer.buffer_size)
            return [self._acting_distribution(buffer, step).distribution.logits for step in steps]

    def _acting_distribution(self, buffer: RolloutBuffer, step: int) -> Distribution:
        """Return what the policy drew that step's actions from, with sb3-contrib's extra inputs."""
        rows, policy = buffer.observations, self.model.policy
        row = {key: rows[key][step] for key in rows} if isinstance(rows, dict) else rows[step]
        observations = obs_as_tensor(row, self.model.device)
        if hasattr(buffer, "hidden_states_pi"):
            inputs = buffer.hidden_states_pi, buffer.cell_states_pi, buffer.episode_starts
            hidden, cell, starts = (buffer.to_torch(each[step]) for each in inputs)
            return policy.get_distribution(observations, (hidden, cell), starts)[0]
        if hasattr(buffer, "action_masks"):
            return policy.get_distribution(observations, buffer.action_masks[step])
        return policy.get_distribution(observations)


def _last_values(buffer: RolloutBuffer) -> np.ndarray:
    """Return the values after the last step, which sb3-contrib's models show to no callback.

    That step's return is its reward plus the discounted value. Where an episode ended, this is 0.
    """
    return (buffer.returns[-1] - buffer.rewards[-1]) / (buffer.gamma or 1)
