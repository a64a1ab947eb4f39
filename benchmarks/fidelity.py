"""Do frozen rounds play what sequential PLR plays, given the same stream of scores?

Sequential PLR draws independently, and updates staleness at each draw. As in the paper's code,
its scores arrive once a rollout. A level's score drifts, and each episode observes it with noise.
"""

import numpy as np
from measure import config

import seedsched

LEVELS, LANES, EACH, ROUNDS, WARM_UP = 200, 64, 2, 400, 20


def scores(seed):
    """For each round and level."""
    rng = np.random.default_rng(seed)
    drift = np.exp(
        0.05 * rng.normal(size=(ROUNDS, LEVELS)).cumsum(axis=0) + 0.3 * rng.normal(size=LEVELS)
    )
    return drift * np.exp(0.3 * rng.normal(size=drift.shape))


def sequential(temperature, stream, seed):
    rng, known, last, clock = np.random.default_rng(seed), np.zeros(LEVELS), np.zeros(LEVELS), 0
    by_rank = np.arange(1.0, LEVELS + 1) ** (-1 / temperature)
    for row in stream:
        weights, played = np.empty(LEVELS), []
        weights[np.argsort(-known)] = by_rank / by_rank.sum()
        for _ in range(LANES * EACH):
            clock += 1
            stale = clock - last
            p = (
                (last == 0) / (last == 0).sum()
                if (last == 0).any()
                else 0.9 * weights + 0.1 * stale / stale.sum()
            )
            played.append(rng.choice(LEVELS, p=p))
            last[played[-1]] = clock
        known[played] = row[played]
        yield played


def rounds(temperature, stream, seed):
    settings = config(
        LEVELS, {"name": "plr", "preset": "paper", "temperature": temperature}
    ).to_dict() | {"seed": seed}
    run = seedsched.Scheduler(settings)
    worker = run.worker(0, LANES)
    for row in stream:
        with worker.rollout():
            drawn = [worker.next_level(lane) for _ in range(EACH) for lane in range(LANES)]
            for assignment in drawn:
                worker.report(assignment, 0.0, 1, row[assignment.level_index])
        run.advance()
        yield [assignment.level_index for assignment in drawn]


def describe(method, temperature, seed):
    stream, known, last = scores(seed), np.zeros(LEVELS), np.zeros(LEVELS)
    ranks, distinct, gaps = [], [], []
    for round, played in enumerate(method(temperature, stream, seed)):
        levels = np.unique(played)
        if round >= WARM_UP:
            ranks += np.argsort(np.argsort(-known))[played].tolist()
            distinct.append(len(levels))
            gaps += (round - last[levels]).tolist()
        known[levels], last[levels] = stream[round, levels], round
    shares = np.histogram(ranks, [0, 1, 10, LEVELS])[0] / len(ranks)
    return [*100 * shares, np.mean(distinct), np.mean(gaps), np.quantile(gaps, 0.99)]


print("temperature | method | % on rank 1, 2-10, others | distinct a round | rounds apart, p99")
for temperature in (0.1, 0.3, 1.0):
    for method in (sequential, rounds):
        figures = np.mean([describe(method, temperature, seed) for seed in range(3)], axis=0)
        print(temperature, method.__name__, *(f"{value:.1f}" for value in figures), sep=" | ")
