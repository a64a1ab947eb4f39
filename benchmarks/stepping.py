"""Stepping 64 lanes of Procgen with a curriculum, against Procgen picking its own levels.

A turn is what a trainer does: a whole rollout of 256 steps, and then `advance()`. Games may be
named as arguments.
"""

import itertools
import statistics
import sys

import numpy as np
import procgen
from measure import LANES, config, in_slices, in_turns, ratios, report

import seedsched
from seedsched import compat
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv

STEPS, SLICE, REPEATS = 256, 32, 3
ACTIONS = np.random.default_rng(0).integers(15, size=(8, STEPS, LANES), dtype=np.int32)
LEVELS = {"distribution_mode": "easy", "num_levels": 200}


def in_rollouts(step):
    """The same actions for every contender, and other ones for each repeat."""
    rollouts = itertools.cycle(ACTIONS)

    def work():
        for part in np.split(next(rollouts), STEPS // SLICE):
            for actions in part:
                step(actions)
            yield SLICE * LANES

    return work


def whole(work):
    """For a contender whose threads would go on building levels in the others' slices."""
    return lambda: sum(work())


def native(game, threads):
    env = procgen.ProcgenGym3Env(LANES, game, num_threads=threads, **LEVELS)
    return in_rollouts(lambda actions: (env.act(actions), env.observe()))


def ours(client, game, levels=200, **options):
    run = client.open_run(f"{game} {levels} {options}", config(levels, "uniform", game))
    envs = ProcgenVectorEnv(run.worker(0, LANES), **options)
    envs.reset()
    rollout = in_rollouts(envs.step)

    def work():
        with envs.worker.rollout():
            yield from rollout()
        # The step that only starts the next episode plays nothing, so it does not count.
        yield -len(run.advance(episodes=True).episodes)

    return work


def drop_in(module, game, **options):
    return in_rollouts(module.ProcgenEnv(LANES, game, **LEVELS, **options).step)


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
    contenders = natives | {
        "alone": ours(client, game, num_threads=0),
        "threads": ours(client, game),
        "drop-in alone": drop_in(compat, game, num_threads=0),
        "theirs alone": drop_in(procgen, game, num_threads=0),
        "drop-in": drop_in(compat, game),
        "theirs": drop_in(procgen, game),
    }
    rates = in_slices(contenders, REPEATS)
    best = max(natives, key=lambda threads: statistics.median(rates[threads]))
    yield "one thread", ratios(rates["alone"], rates[0])
    yield "threads", ratios(rates["threads"], rates[best])
    yield "the drop-in, one thread", ratios(rates["drop-in alone"], rates["theirs alone"])
    yield "the drop-in, both with their defaults", ratios(rates["drop-in"], rates["theirs"])

    cold = {"levels": 10**6, "cache_bytes": 64 << 20}
    alone = {
        "every level new, one thread": ours(client, game, num_threads=0, **cold),
        "close and rebuild, one thread": rebuilding(game),
    }
    threads = {
        "every level new, threads": ours(client, game, **cold),
        "a cache of a tenth of the budget, threads": ours(client, game, cache_bytes=size // 10),
    }
    for others, baseline in ((alone, 0), (threads, best)):
        turns = {name: whole(work) for name, work in (others | {0: natives[baseline]}).items()}
        rates = in_turns(turns, REPEATS if others is threads else 1)
        for name in others:
            yield name, ratios(rates[name], rates[0])


if __name__ == "__main__":
    medians = {}
    with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
        for game in sys.argv[1:] or GAMES:
            for name, values in shares_of_native(client, game):
                medians.setdefault(name, []).append(statistics.median(values))
                report(f"{game}: {name}", values)
    for name, values in medians.items():
        report(f"all games: {name}", values)
