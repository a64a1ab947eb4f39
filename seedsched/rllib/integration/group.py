"""Calls on all runners or learners that raise their errors, where RLlib's would log and skip."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from ray.rllib.core.learner import LearnerGroup
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from seedsched.errors import SeedschedError
from seedsched.rllib.integration.learner import LearnerPart
from seedsched.rllib.integration.runner import RunnerPart

T = TypeVar("T")


def on_runners(
    group: EnvRunnerGroup | None,
    call: Callable[[RunnerPart], T],
    indices: Iterable[int] | None = None,
) -> dict[int, T]:
    """Results by worker index, 0 being the local runner. Runners that died are left out."""

    def guarded(runner: SingleAgentEnvRunner) -> tuple[int, T | None, SeedschedError | None]:
        try:
            return runner.seedsched.index, call(runner.seedsched), None
        except SeedschedError as error:
            return 0, None, error

    if group is None:
        return {}
    chosen = None if indices is None else list(indices)
    answers = group.foreach_env_runner(
        guarded,
        local_env_runner=chosen is None,
        remote_worker_ids=chosen,
        healthy_only=chosen is None,
    )
    for _, _, error in answers:
        if error is not None:
            raise error
    return {index: result for index, result, _ in sorted(answers, key=lambda answer: answer[0])}


def on_learners(group: LearnerGroup, call: Callable[[LearnerPart], T]) -> list[T]:
    results = []
    for answer in group.foreach_learner(lambda learner: call(learner.seedsched)):
        if not answer.ok:
            raise answer.get()
        results.append(answer.get())
    return results
