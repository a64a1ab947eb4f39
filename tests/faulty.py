"""A strategy that misbehaves on demand. Importing this registers it as `faulty`."""

import os
import time
from pathlib import Path

import numpy as np
from support import config

import seedsched

BAD_WEIGHTS = {"inf": np.inf, "nan": np.nan, "negative": -1.0}


@seedsched.register_strategy("faulty")
class Faulty(seedsched.Strategy):
    """While the file `switch` holds a fault's name, that fault strikes once a level was played."""

    class Options(seedsched.StrategyOptions):
        switch: str

    def setup(self):
        self.plays = np.zeros(self.context.size)

    def fault(self):
        return Path(self.options.switch).read_text() if self.plays.any() else ""

    def update(self, batch):
        self.plays[batch.played] += batch.counts
        if self.fault() == "update raises":
            raise RuntimeError("a bug in update")
        if self.fault() == "interrupt":
            raise KeyboardInterrupt
        if self.fault() == "leak":
            self.kept = np.zeros(len(getattr(self, "kept", ())) + (1 << 20))
        if self.fault() == "unsavable":
            self.extra = {1, 2}

    def weights(self):
        fault, weights = self.fault(), 1 / (1 + self.plays)
        if fault == "weights raise":
            raise RuntimeError("a bug in weights")
        if fault == "hang":
            time.sleep(600)
        if fault == "crash":
            os._exit(7)
        weights[3] = BAD_WEIGHTS.get(fault, weights[3])
        return weights[1:] if fault == "too few" else weights


class Switch:
    def __init__(self, folder):
        self.path = folder / "switch"
        self.set("")

    def set(self, fault):
        self.path.write_text(fault)

    def config(self, staged=False, **settings):
        strategy = {"name": "faulty", "switch": str(self.path)}
        if staged:
            strategy = {"name": "stages", "stages": [{"pools": [0], "strategy": strategy}]}
        return config(strategy=strategy, **settings)
