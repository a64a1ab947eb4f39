"""ProcgenVectorEnv on the official library, against the same on EnvPool. It needs both."""

import statistics

import numpy as np
from measure import LANES, config, in_slices, ratios, report

import seedsched
from seedsched.envs import ProcgenVectorEnv

GAMES, SLICES, SLICE, REPEATS = ("coinrun", "maze", "starpilot"), 8, 32, 3


def playing(game, engine):
    run, rng = seedsched.Scheduler(config(200, "uniform", game)), np.random.default_rng(0)
    worker = run.worker(0, LANES)
    envs = ProcgenVectorEnv(worker, engine=engine)
    envs.reset()

    def work():
        with worker.rollout():
            for steps in rng.integers(15, size=(SLICES, SLICE, LANES)):
                for actions in steps:
                    envs.step(actions)
                yield steps.size
        run.advance()

    return work


for game in GAMES:
    rates = in_slices({engine: playing(game, engine) for engine in ("procgen", "envpool")}, REPEATS)
    report(
        f"{game}: the official library against EnvPool's "
        f"{statistics.median(rates['envpool']):,.0f} steps/s",
        ratios(rates["procgen"], rates["envpool"]),
    )
