"""Stepping 64 lanes of Procgen with a curriculum, against Procgen picking its own levels.

A turn is what a trainer does: a whole rollout of 256 steps, and then `advance()`.
"""

import itertools
import statistics
import sys

import numpy as np
import procgen
from measure import LANES, config, in_turns, ratios, report

import seedsched
from seedsched import compat
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv

STEPS, REPEATS = 256, 7
ACTIONS = np.random.default_rng(0).integers(15, size=(8, STEPS, LANES), dtype=np.int32)
LEVELS = {"distribution_mode": "easy", "num_levels": 200}


def in_rollouts(step):
    """The same actions for every contender, and other ones for each repeat."""
    rollouts = itertools.cycle(ACTIONS)

    def work():
        for actions in next(rollouts):
            step(actions)
        return STEPS * LANES

    return work


def native(game, threads):
    env = procgen.ProcgenGym3Env(LANES, game, num_threads=threads, **LEVELS)
    return in_rollouts(lambda actions: (env.act(actions), env.observe()))


def ours(client, game, levels=200, **options):
    run = client.open_run(f"{game} {levels} {options}", config(levels, "uniform", game))
    worker, rollouts = run.worker(0, LANES), itertools.cycle(ACTIONS)
    envs = ProcgenVectorEnv(worker, **options)
    envs.reset()

    def work():
        with worker.rollout():
            for actions in next(rollouts):
                envs.step(actions)
        # The step that only starts the next episode plays nothing, so it does not count.
        return STEPS * LANES - len(run.advance(episodes=True).episodes)

    return work


def rebuilding(game):
    """Close and rebuild for each episode, with Procgen's own wrapper."""
    rng = np.random.default_rng(0)

    def build():
        level = int(rng.integers(200))
        return procgen.ProcgenGym3Env(
            1, game, distribution_mode="easy", num_levels=1, start_level=level, num_threads=0
        )

    def step(actions):
        for lane, env in enumerate(envs):
            env.act(actions[lane : lane + 1])
            if env.observe()[2][0]:
                env.close()
                envs[lane] = build()

    envs = [build() for _ in range(LANES)]
    return in_rollouts(step)


def warm_cache(game):
    """Returns an environment that keeps the process's cache alive, and the cache's bytes."""
    holder, size = ProcgenEnv(env_name=game, distribution_mode="easy"), 0
    for level in range(200):
        holder.reset(options={"start_level": level})
        size += len(holder.state_dict()["slots"][0]["engine"]["state"])
    return holder, size


def shares_of_native(client, game):
    _holder, size = warm_cache(game)
    natives = {threads: native(game, threads) for threads in (0, 2, 4)}
    rates = in_turns(natives | {"ours": ours(client, game)}, REPEATS)
    best = max(natives, key=lambda threads: statistics.median(rates[threads]))
    yield "warm cache", ratios(rates["ours"], rates[best])

    modules = {"ours": compat, "theirs": procgen}
    envs = {name: module.ProcgenEnv(LANES, game, **LEVELS) for name, module in modules.items()}
    rates = in_turns({name: in_rollouts(env.step) for name, env in envs.items()}, REPEATS)
    yield "the drop-in, against procgen.ProcgenEnv", ratios(rates["ours"], rates["theirs"])

    others = {
        "cold cache, every level new": ours(client, game, 10**6, cache_bytes=64 << 20),
        "cache of a tenth of the budget": ours(client, game, cache_bytes=size // 10),
        "close and rebuild": rebuilding(game),
    }
    rates = in_turns({best: natives[best]} | others, 1)
    for name in others:
        yield name, ratios(rates[name], rates[best])


if __name__ == "__main__":
    medians = {}
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        for game in sys.argv[1:] or GAMES:
            for name, values in shares_of_native(client, game):
                medians.setdefault(name, []).append(statistics.median(values))
                if len(values) > 1:
                    report(f"{game}: {name}", values)
    for name, values in medians.items():
        report(f"all games: {name}", values)
