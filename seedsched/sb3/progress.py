"""What `learn()` keeps outside the model, and a checkpoint must hold too."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback

from seedsched.repro import generators
from seedsched.run.run import Run
from seedsched.scoring.rollouts import RolloutScorer

CallbackStates = list[tuple[str, dict[str, object]]]  # each callback's class and counters

# What training changes on Stable-Baselines3's own callbacks.
_COUNTERS = (
    "n_calls",
    "last_time_trigger",
    "n_episodes",
    "best_mean_reward",
    "last_mean_reward",
    "last_best_mean_reward",
    "no_improvement_evals",
    "evaluations_timesteps",
    "evaluations_results",
    "evaluations_length",
    "evaluations_successes",
)


@dataclass
class ModelProgress:
    """`CurriculumCallback` keeps this up to date, and `save` and `load` find it by the model."""

    scorer: RolloutScorer | None = None
    between_rollouts: bool = True  # false from a rollout's start to the end of its update
    callbacks: CallbackStates = field(default_factory=list)
    just_loaded: bool = False

    @classmethod
    def of(cls, model: BaseAlgorithm) -> ModelProgress:
        # On the model or a wrapper, their own `save` would pickle it.
        return vars(model.env.unwrapped).setdefault("seedsched_progress", cls())

    def new_scorer(self, model: BaseAlgorithm, run: Run) -> RolloutScorer:
        """Return a scorer with the model's present settings, and what the last one carried over."""
        earlier = self.scorer
        self.scorer = RolloutScorer(
            run, gamma=model.gamma, gae_lambda=model.gae_lambda, autoreset_mode="same_step"
        )
        if earlier is not None:
            self.scorer.load_state_dict(earlier.state_dict())
        return self.scorer

    def note_callbacks(self, root: BaseCallback) -> None:
        self.callbacks = [
            (
                type(each).__name__,
                {k: copy.copy(x) for k, x in vars(each).items() if k in _COUNTERS},
            )
            for each in _callbacks_in(root)
        ]

    def resume_callbacks(self, root: BaseCallback) -> None:
        """After a load, have `EvalCallback` and others keep their timing and their best return."""
        saved = list(self.callbacks) if self.just_loaded else []
        self.just_loaded = False
        for each in _callbacks_in(root):
            names = [name for name, _ in saved]
            if type(each).__name__ in names:
                vars(each).update(saved.pop(names.index(type(each).__name__))[1])


def _callbacks_in(callback: BaseCallback) -> Iterator[BaseCallback]:
    yield callback
    events = (getattr(callback, name, None) for name in ("callback", "callback_on_new_best"))
    for child in (*getattr(callback, "callbacks", ()), *events):
        if isinstance(child, BaseCallback):
            yield from _callbacks_in(child)


class _KeepsGenerators(CallbackList):
    def _on_step(self) -> bool:
        [inner] = self.callbacks
        if inner.eval_freq <= 0 or (inner.n_calls + 1) % inner.eval_freq:
            return inner.on_step()
        with generators.preserved():
            return inner.on_step()


def isolate_evaluations(root: BaseCallback) -> None:
    """Keep each `EvalCallback` from using up the random numbers that training would draw."""
    for group in list(_callbacks_in(root)):
        if type(group) is CallbackList:
            group.callbacks = [_isolated(each, group) for each in group.callbacks]


def _isolated(callback: BaseCallback, group: CallbackList) -> BaseCallback:
    if not isinstance(callback, EvalCallback):
        return callback
    isolated = _KeepsGenerators([callback])
    isolated.model = group.model
    return isolated
