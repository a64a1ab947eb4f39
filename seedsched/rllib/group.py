"""Calls on all runners or learners that raise their errors, where RLlib's would log and skip."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from seedsched.errors import SeedschedError

T = TypeVar("T")


def on_runners(
    group: Any, call: Callable[[Any], T], indices: Iterable[int] | None = None
) -> dict[int, T]:
    """Results by worker index, 0 being the local runner. Runners that died are left out."""

    def guarded(runner: Any) -> tuple[int, Any, SeedschedError | None]:
        try:
            return runner.worker_index or 0, call(runner), None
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


def on_learners(group: Any, call: Callable[[Any], T]) -> list[T]:
    results = []
    for answer in group.foreach_learner(call):
        if not answer.ok:
            raise answer.get()
        results.append(answer.get())
    return results
