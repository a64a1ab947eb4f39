"""The callback that scores a Stable-Baselines3 model's rollouts and ends its rounds."""

from __future__ import annotations

import os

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

_LOGGED_FIGURES = ("round", "train_return", "coverage", "effective_levels", "top_probability")


class CurriculumCallback(BaseCallback):
    """Scores each rollout and advances the round: `model.learn(n, CurriculumCallback(run))`.

    The model's environment is a `ProcgenVecEnv` or `LevelVecEnv` of `run`, or a `VecEnv` of
    Stable-Baselines3's own that holds `seedsched.envs.ProcgenEnv`s or `LevelEnv`s.

    An `EvalCallback` in the same `learn()` draws none of training's random numbers, and a
    checkpoint holds that callback's timing and best return.

    Args:
        run: The run that the environments play.
        advance_every: An off-policy model has no rollouts to score, and ends a round after this
            many environment steps, and when `learn` returns.
        log: A `seedsched.RunLog` of the run, to write each round to.
        checkpoint: A file that `seedsched.sb3.save` writes between rollouts, and at the end.
        checkpoint_every: The number of rollouts between checkpoints.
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
        self._run = run
        self._advance_every = advance_every
        self._log = log
        self._checkpoint = checkpoint
        self._checkpoint_every = arguments.whole("checkpoint_every", checkpoint_every, 1)
        self._scorer: RolloutScorer | None = None
        # The tickets, level ids and dones of each step of this rollout.
        self._steps: list[tuple[list[int], list[int], np.ndarray]] = []
        self._raw_rewards: list[np.ndarray] = []  # under VecNormalize
        self._new_steps = 0  # since the last round ended
        self._rollouts = 0  # since the last save
        self._in_rollout = False

    def _init_callback(self) -> None:
        view = self._run.view
        self._generation = view.refresh().generation
        needs = view.learner_needs()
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
                "gives; frontier works with any model"
            )
        if self._checkpoint is not None:
            ModelEnvs(self.model)  # raises now if the model cannot be saved, not at the first save
            if self.model.use_sde:  # gSDE's noise is drawn before any callback can save
                raise ConfigError(
                    "with use_sde, a checkpoint during learn() would not resume exactly; "
                    "call seedsched.sb3.save between calls of learn()"
                )

    def _on_training_start(self) -> None:
        facts = surroundings(self.model)._asdict()
        known_facts = {name: value for name, value in facts.items() if value is not None}
        self._run.view.describe_surroundings(**known_facts)
        self._run.view.training.trainer = settings_of(self.model) | {
            "seed": self.model.seed,
            "policy": self.model.policy_class.__name__,
            "n_envs": self.model.n_envs,
        }
        self._root = self.locals["callback"]  # all the callbacks of this `learn()`
        isolate_evaluations(self._root)
        ModelProgress.of(self.model).resume_callbacks(self._root)

    def _mark_between_rollouts(self) -> ModelProgress:
        """Record that no update is under way, so the model may be saved."""
        progress = ModelProgress.of(self.model)
        progress.between_rollouts = True
        progress.note_callbacks(self._root)
        return progress

    def _on_rollout_start(self) -> None:
        if self._run.view.catalog.generation != self._generation:
            self._init_callback()  # the new strategy may need what this model cannot give
        progress = self._mark_between_rollouts()
        if self._rollouts >= self._checkpoint_every:
            self._save()
        progress.between_rollouts = False
        self._steps = []
        self._raw_rewards = []
        self._in_rollout = True

    def _on_step(self) -> bool:
        infos = self.locals["infos"]  # at an episode's end, an info is still that episode's
        if "ticket" not in infos[0]:
            raise ConfigError(
                "the model's environments are not from seedsched.sb3 or seedsched.envs; "
                "see docs/recipes/stable-baselines3.md"
            )
        self._new_steps += len(infos)
        if self._scorer is not None:
            tickets = [info["ticket"] for info in infos]
            level_ids = [info["level_id"] for info in infos]
            self._steps.append((tickets, level_ids, self.locals["dones"].copy()))
            normalizer = self.model.get_vec_normalize_env()
            if normalizer is not None:
                self._raw_rewards.append(normalizer.get_original_reward())
        return True

    def _on_rollout_end(self) -> None:
        self._rollouts += 1
        self._in_rollout = False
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
        self._new_steps = 0
        status = self._run.status(top=0)
        for name in _LOGGED_FIGURES:
            value = getattr(status, name)
            if value is not None:
                self.logger.record(f"curriculum/{name}", value)

    def _on_training_end(self) -> None:
        if self._scorer is None and self._new_steps:
            self._end_round()
        self._mark_between_rollouts()
        if self._rollouts and not self._in_rollout:  # another callback may have cut a rollout short
            self._save()

    def _save(self) -> None:
        if self._checkpoint is not None:
            save(self.model, self._checkpoint)
        self._rollouts = 0

    def _score(self, scorer: RolloutScorer, buffer: RolloutBuffer) -> None:
        tickets, level_ids, dones = map(np.array, zip(*self._steps, strict=True))
        # The buffer's rewards already include the bootstrap of truncated episodes.
        scorer.report(
            tickets=tickets,
            levels=level_ids,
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
        """Return the distribution that the policy drew this step's actions from.

        sb3-contrib's policies also need the step's LSTM state or action masks.
        """
        policy = self.model.policy
        if isinstance(buffer.observations, dict):
            batch = {key: values[step] for key, values in buffer.observations.items()}
        else:
            batch = buffer.observations[step]
        observations = obs_as_tensor(batch, self.model.device)
        if hasattr(buffer, "hidden_states_pi"):
            hidden = buffer.to_torch(buffer.hidden_states_pi[step])
            cell = buffer.to_torch(buffer.cell_states_pi[step])
            starts = buffer.to_torch(buffer.episode_starts[step])
            distribution, _ = policy.get_distribution(observations, (hidden, cell), starts)
            return distribution
        if hasattr(buffer, "action_masks"):
            return policy.get_distribution(observations, buffer.action_masks[step])
        return policy.get_distribution(observations)


def _last_values(buffer: RolloutBuffer) -> np.ndarray:
    """Return the values after the last step, which sb3-contrib's models show to no callback.

    The last step's return is its reward plus the discounted value, so the value can be solved for.
    Where an episode ended, the value is 0.
    """
    discounted_values = buffer.returns[-1] - buffer.rewards[-1]
    return discounted_values / (buffer.gamma or 1)  # with a gamma of 0, the values play no part
