"""ProcgenVectorEnv through a daemon, against Procgen picking its own levels. 64 lanes."""

import statistics
import sys

import numpy as np
from measure import LANES, config, in_slices, ratios, report
from procgen import ProcgenGym3Env

import seedsched
from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv, ProcgenVectorEnv

STEPS, SLICE, REPEATS = 256, 32, 7
ACTIONS = np.random.default_rng(0).integers(15, size=(STEPS * 8, LANES), dtype=np.int32)


def rollouts():
    """The same actions for every contender, and other ones for each repeat."""
    while True:
        yield from ACTIONS.reshape(-1, STEPS // SLICE, SLICE, LANES)


def native(game, threads):
    env, source = (
        ProcgenGym3Env(LANES, game, distribution_mode="easy", num_levels=200, num_threads=threads),
        rollouts(),
    )

    def work():
        for steps in next(source):
            for actions in steps:
                env.act(actions)
                env.observe()
            yield steps.size

    return work


def ours(client, game, levels=200, **options):
    run = client.open_run(f"{game} {levels} {options}", config(levels, "uniform", game))
    worker, source = run.worker(0, LANES), rollouts()
    envs = ProcgenVectorEnv(worker, **options)
    envs.reset()

    def work():
        with worker.rollout():
            for steps in next(source):
                ended = 0
                for actions in steps:
                    _, _, terminated, truncated, _ = envs.step(actions)
                    ended += np.count_nonzero(terminated | truncated)
                yield steps.size - ended  # an autoreset step plays nothing, so it does not count
        run.advance()

    return work


def rebuilding(game):
    """Close and rebuild for each episode, with Procgen's own wrapper."""
    rng, source = np.random.default_rng(0), rollouts()

    def build():
        level = int(rng.integers(200))
        return ProcgenGym3Env(
            1, game, distribution_mode="easy", num_levels=1, start_level=level, num_threads=0
        )

    envs = [build() for _ in range(LANES)]

    def work():
        for steps in next(source):
            for actions in steps:
                for lane, env in enumerate(envs):
                    env.act(actions[lane : lane + 1])
                    if env.observe()[2][0]:
                        env.close()
                        envs[lane] = build()
            yield steps.size

    return work


medians = {}
with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
    for game in sys.argv[1:] or GAMES:
        keeper = ProcgenEnv(env_name=game, distribution_mode="easy")  # the cache is shared
        keeper_bytes = 0
        for level in range(200):
            keeper.reset(options={"start_level": level})
            keeper_bytes += len(keeper.state_dict()["slots"][0]["engine"]["state"])
        natives = {threads: native(game, threads) for threads in (0, 2, 4)}
        rates = in_slices(natives | {"warm cache": ours(client, game)}, REPEATS)
        best = max(natives, key=lambda threads: statistics.median(rates[threads]))
        found = {"warm cache": ratios(rates["warm cache"], rates[best])}
        report(
            f"{game}: warm cache against native's {statistics.median(rates[best]):,.0f} steps/s",
            found["warm cache"],
        )
        others = {
            "cold cache, every level new": ours(client, game, 10**6, cache_bytes=64 << 20),
            "cache of a tenth of the budget": ours(client, game, cache_bytes=keeper_bytes // 10),
            "close and rebuild": rebuilding(game),
        }
        rates = in_slices({best: natives[best]} | others, 2)
        found |= {name: ratios(rates[name], rates[best]) for name in others}
        for name, values in found.items():
            medians.setdefault(name, []).append(statistics.median(values))
for name, values in medians.items():
    report(f"all games: {name}, against native", values)
