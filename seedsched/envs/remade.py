"""Keeps an episode from depending on the ones that its lane played before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym

REUSE_OPTION = "reuse_env"  # the user vouches that `reset` forgets everything


class Remade(gym.Wrapper[Any, Any, Any, Any]):
    """Makes its environment anew for each episode. Some, such as BabyAI's, outlive a `reset`."""

    def __init__(self, env: gym.Env[Any, Any], make: Callable[[], gym.Env[Any, Any]]) -> None:
        super().__init__(env)
        self._make, self._used = make, False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self._used:
            self.env.close()
            self.env = self._make()
        self._used = True
        return self.env.reset(seed=seed, options=options)
