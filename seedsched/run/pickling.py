"""Keeps a daemon's token out of the pickles that users save."""

from __future__ import annotations

import copy
from multiprocessing.context import get_spawning_popen

from seedsched.run.handle import Run
from seedsched.run.worker import Worker


class PicklesNoToken:
    """For an object that holds a run or a worker, and so may land in a file by accident.

    A handle's own pickle has the token that its client was given, because handles are pickled to
    be sent to other processes. Inside one of these objects it has none, and the loaded copy reads
    SEEDSCHED_TOKEN. The exception is a pickle that `multiprocessing` makes to start a child.
    """

    def __getstate__(self) -> dict[str, object]:
        if get_spawning_popen() is not None:
            return vars(self)
        return {name: _without_token(value) for name, value in vars(self).items()}


def _without_token(value: object) -> object:
    if not isinstance(value, Run | Worker) or (link := value._link.without_token()) is value._link:
        return value
    twin = copy.copy(value)
    twin._link = link
    return twin
