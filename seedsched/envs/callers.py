"""Finds out about the wrappers around an environment, which tell it nothing, from the stack."""

from __future__ import annotations

import math
import sys
import traceback


def under_torchrl() -> bool:
    """Return whether this call comes from TorchRL."""
    return "torchrl" in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith("torchrl.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def outer_time_limit() -> float:
    """Within a reset, return the least limit of a `TimeLimit`, or of TorchRL's `StepCounter`."""
    limits = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("reset", "_reset"):
            wrapper = frame.f_locals.get("self")
            if type(wrapper).__name__ == "TimeLimit":
                limits.append(getattr(wrapper, "_max_episode_steps", None))
            elif type(wrapper).__name__ == "TransformedEnv":
                parts = frame.f_locals["self"].transform.modules()
                limits += [x.max_steps for x in parts if type(x).__name__ == "StepCounter"]
    return min(filter(None, limits), default=math.inf)
