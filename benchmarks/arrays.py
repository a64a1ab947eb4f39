"""An episode by arrays: a draw, a report and its share of advance(), with 4,096 lanes.

`frontier` has 10,000 levels. A round has 16,384 episodes, or as many as the argument says, in calls
of several sizes.
"""

import functools
import itertools
import sys
import tempfile

import numpy as np
from measure import config, in_turns, rate, ratios, report

import seedsched

LANES, LEVELS = 4096, 10_000
ROUND = int(sys.argv[1]) if sys.argv[1:] else 16_384
SIZES = (4096, 1024, 256, 32)
ENDING = 200
rng = np.random.default_rng(0)
WIN_RATES = rng.random(LEVELS)


@functools.cache
def _rounds(size):
    def call():
        return np.sort(rng.permutation(LANES)[:size]), rng.random(size), rng.integers(1, 500, size)

    return itertools.cycle([[call() for _ in range(ROUND // size)] for _ in range(4)])


def calls(size):
    """The next round's lanes that end together, their luck and their lengths."""
    return next(_rounds(size))


def warmed(round, rounds, episodes=ROUND):
    for _ in range(4):  # until every level is known
        round()
    return lambda: len([round() for _ in range(rounds)]) * episodes


def by_arrays(run, size):
    worker = run.worker(0, LANES)
    levels = worker.next_levels().level_indices

    def round():
        with worker.rollout():
            for lanes, luck, lengths in calls(size):
                worker.report_lanes(lanes, luck < WIN_RATES[levels[lanes]], lengths)
                levels[lanes] = worker.next_levels(lanes).level_indices
        run.advance()

    return warmed(round, 10)


def by_masks(run):
    """A vectorised loop: every lane takes each step, and about a twentieth of the episodes end."""
    worker = run.worker(0, LANES)
    levels = worker.next_levels().level_indices
    ends = rng.random((10, ROUND // ENDING, LANES)) < ENDING / LANES
    rounds = itertools.cycle(ends)
    luck, lengths = rng.random(LANES), rng.integers(1, 500, LANES)
    returns = (luck < WIN_RATES[levels]).astype(float)  # the environment's work, so not timed

    def round():
        with worker.rollout():
            for done in next(rounds):
                worker.report_lanes(done, returns, lengths)
                levels[done] = worker.next_levels(done).level_indices
        run.advance()

    return warmed(round, len(ends), ends.sum() / len(ends))


def singly(run):
    worker, win_rates = run.worker(0, LANES), WIN_RATES.tolist()
    running = [worker.next_level(lane) for lane in range(LANES)]
    episodes = np.concatenate(calls(LANES), axis=1).T.tolist()
    episodes = [(int(lane), luck, int(length)) for lane, luck, length in episodes]

    def round():
        with worker.rollout():
            for lane, luck, length in episodes:
                won = luck < win_rates[running[lane].level_index]
                worker.report(running[lane], float(won), length)
                running[lane] = worker.next_level(lane)
        run.advance()

    return warmed(round, 2)


def plain_numpy():
    """What users would write themselves: running success rates, and draws by p(1 - p)."""
    rates, levels = np.full(LEVELS, 0.5), rng.integers(LEVELS, size=LANES)

    def round():
        weights = rates * (1 - rates) + 0.01
        for lanes, luck, _ in calls(LANES):
            played = levels[lanes]
            np.add.at(rates, played, 0.1 * ((luck < WIN_RATES[played]) - rates[played]))
            levels[lanes] = rng.choice(LEVELS, len(lanes), p=weights / weights.sum())
        rates.clip(0, 1, out=rates)

    return warmed(round, 10)


def frontier():
    return config(LEVELS, "frontier")


def measure(place, open_run):
    ours = {f"arrays of {size}": by_arrays(open_run(f"by {size}"), size) for size in SIZES}
    ours[f"masks, with about {ENDING} ending"] = by_masks(open_run("masks"))
    ours["single calls"] = singly(open_run("single"))
    rates = in_turns(ours | {"plain NumPy": plain_numpy()}, 7)
    for name, values in rates.items():
        report(f"{place}, {name}: one episode", [1e6 / value for value in values], "µs")
    for name in ours:
        costs = ratios(rates["plain NumPy"], rates[name])
        report(f"{place}, {name}: cost against plain NumPy", costs)
    report(f"{place}: probabilities()", probabilities_after_advance(open_run("read")), "ms")


def probabilities_after_advance(run):
    worker, times = run.worker(0, LANES), []
    for lanes, luck, lengths in calls(LANES) * 5:
        worker.report_lanes(lanes, luck < WIN_RATES[worker.next_levels().level_indices], lengths)
        run.advance()
        times.append(1e3 / rate(lambda: run.probabilities().ndim))
    return times


if __name__ == "__main__":
    measure("in process", lambda name: seedsched.Scheduler(frontier()))
    with tempfile.TemporaryDirectory() as folder, seedsched.serve(state_dir=folder) as daemon:
        client = seedsched.Client(daemon.address)
        measure("durable daemon", lambda name: client.open_run(name, frontier()))
