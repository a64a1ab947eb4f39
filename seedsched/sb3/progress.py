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
    """The scorer's and the callbacks' state in one model's training.

    `CurriculumCallback` keeps this object up to date, and `save` and `load` find it with `of`.
    """

    scorer: RolloutScorer | None = None
    between_rollouts: bool = True  # false from a rollout's start to the end of its update
    callbacks: CallbackStates = field(default_factory=list)
    just_loaded: bool = False

    @classmethod
    def of(cls, model: BaseAlgorithm) -> ModelProgress:
        # Kept on the innermost environment, since a model or a wrapper pickles its attributes.
        return vars(model.env.unwrapped).setdefault("seedsched_progress", cls())

    def new_scorer(self, model: BaseAlgorithm, run: Run) -> RolloutScorer:
        """Return a scorer with the model's current settings and the previous scorer's state."""
        earlier = self.scorer
        self.scorer = RolloutScorer(
            run, gamma=model.gamma, gae_lambda=model.gae_lambda, autoreset_mode="same_step"
        )
        if earlier is not None:
            self.scorer.load_state_dict(earlier.state_dict())
        return self.scorer

    def note_callbacks(self, root: BaseCallback) -> None:
        self.callbacks = [
            (type(callback).__name__, _counters_of(callback)) for callback in _callbacks_in(root)
        ]

    def resume_callbacks(self, root: BaseCallback) -> None:
        """After a load, have `EvalCallback` and others keep their timing and their best return."""
        if not self.just_loaded:
            return
        self.just_loaded = False
        unclaimed = list(self.callbacks)
        for callback in _callbacks_in(root):
            # Callbacks of the same class get the saved counters in order.
            class_name = type(callback).__name__
            saved_names = [name for name, _ in unclaimed]
            if class_name in saved_names:
                _, counters = unclaimed.pop(saved_names.index(class_name))
                vars(callback).update(counters)


def _counters_of(callback: BaseCallback) -> dict[str, object]:
    return {name: copy.copy(value) for name, value in vars(callback).items() if name in _COUNTERS}


def _callbacks_in(callback: BaseCallback) -> Iterator[BaseCallback]:
    """Yield a callback, and all the callbacks that it holds or triggers."""
    yield callback
    children = [
        *getattr(callback, "callbacks", ()),
        getattr(callback, "callback", None),
        getattr(callback, "callback_on_new_best", None),
    ]
    for child in children:
        if isinstance(child, BaseCallback):
            yield from _callbacks_in(child)


class _KeepsGenerators(CallbackList):
    """Wraps one `EvalCallback`, and restores the random generators after each evaluation."""

    def _on_step(self) -> bool:
        [inner] = self.callbacks
        evaluates_now = inner.eval_freq > 0 and (inner.n_calls + 1) % inner.eval_freq == 0
        if not evaluates_now:
            return inner.on_step()
        with generators.preserved():
            return inner.on_step()


def isolate_evaluations(root: BaseCallback) -> None:
    """Keep each `EvalCallback` from using up the random numbers that training would draw."""
    for group in list(_callbacks_in(root)):
        if type(group) is CallbackList:
            group.callbacks = [_isolated(callback, group) for callback in group.callbacks]


def _isolated(callback: BaseCallback, group: CallbackList) -> BaseCallback:
    if not isinstance(callback, EvalCallback):
        return callback
    isolated = _KeepsGenerators([callback])
    isolated.model = group.model
    return isolated
