"""An episode by arrays: a draw, a report and its share of advance(), with 4,096 lanes.

`frontier` has 10,000 levels. A round has 16,384 episodes, or as many as the argument says, in calls
of several sizes.
"""

import functools
import itertools
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from measure import config, in_turns, rate, ratios, report

import seedsched

LANES, LEVELS = 4096, 10_000
ROUND = int(sys.argv[1]) if sys.argv[1:] else 16_384
SIZES = (4096, 1024, 256, 32)
LAST_RELEASE = "4ef8b64"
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


def warmed(round, rounds):
    for _ in range(4):  # until every level is known
        round()
    return lambda: len([round() for _ in range(rounds)]) * ROUND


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


@functools.cache
def _released(folder, durable):
    assert seedsched.__file__.startswith(folder)
    if not durable:
        return singly(seedsched.Scheduler(frontier())), None
    daemon = seedsched.serve(state_dir=Path(folder, "state"))
    return singly(seedsched.Client(daemon.address).open_run("single", frontier())), daemon


def released_episodes(folder, durable):
    return _released(folder, durable)[0]()


def stop_released(folder):
    _released(folder, True)[1].stop()


def release_in(folder):
    """A process that imports the last release."""
    root = Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE, "seedsched"], cwd=root)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    sys.path.insert(0, folder)  # which a spawned process inherits
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(released_episodes, folder, False).result()
    sys.path.remove(folder)
    return process


def measure(place, open_run, released, others):
    ours = {f"arrays of {size}": by_arrays(open_run(f"by {size}"), size) for size in SIZES}
    ours["single calls"] = singly(open_run("single"))
    released()
    rates = in_turns(ours | others | {LAST_RELEASE: released}, 7)
    for name, values in rates.items():
        report(f"{place}, {name}: one episode", [1e6 / value for value in values], "µs")
    for name in ours:
        report(
            f"{place}, {name}: speed against {LAST_RELEASE}",
            ratios(rates[name], rates[LAST_RELEASE]),
        )
        for other in others:
            report(f"{place}, {name}: cost against {other}", ratios(rates[other], rates[name]))


def probabilities_after_advance(run):
    worker, times = run.worker(0, LANES), []
    for lanes, luck, lengths in calls(LANES) * 5:
        worker.report_lanes(lanes, luck < WIN_RATES[worker.next_levels().level_indices], lengths)
        run.advance()
        times.append(1e3 / rate(lambda: run.probabilities().ndim))
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, release_in(folder) as old:

        def released(durable):
            return lambda: old.submit(released_episodes, folder, durable).result()

        def local(name):
            return seedsched.Scheduler(frontier())

        measure("in process", local, released(False), {"plain NumPy": plain_numpy()})
        report("in process: probabilities()", probabilities_after_advance(local("")), "ms")
        with seedsched.serve(state_dir=Path(folder, "ours")) as daemon:
            durable = functools.partial(
                seedsched.Client(daemon.address).open_run, config=frontier()
            )
            measure("durable daemon", durable, released(True), {})
            report(
                "durable daemon: probabilities()", probabilities_after_advance(durable("p")), "ms"
            )
        old.submit(stop_released, folder).result()
