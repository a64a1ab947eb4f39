"""How far is `train_return` from the true mean return over all levels?

A simulated agent wins 10 or nothing, with a known chance on each level. It either stays as it is,
or improves from a mean of about 2 to about 8. Errors are averaged over the second half of each run.
"""

import numpy as np
from measure import config

import seedsched

LANES, EPISODES, SEEDS = 64, 128, 8


def errors(levels, rounds, strategy, improving, seed):
    """Of `train_return`, and of the mean of the played episodes."""
    run = seedsched.Scheduler(config(levels, strategy).model_copy(update={"seed": seed}))
    worker, rng = run.worker(0, LANES), np.random.default_rng(seed)
    difficulty, found = rng.normal(0, 2, levels), []
    for round in range(rounds):
        skill = 4 * round / rounds - 2 if improving else 0.5
        chances = 1 / (1 + np.exp(difficulty - skill))
        with worker.rollout():
            for episode in range(EPISODES):
                assignment = worker.next_level(episode % LANES)
                chance = chances[assignment.level_index]
                won = rng.random() < chance
                worker.report(assignment, 10.0 * won, 30 if won else 200, score=abs(won - chance))
        played = np.mean([each.episode_return for each in run.advance(episodes=True).episodes])
        found.append(np.array([run.status(0).train_return, played]) - 10 * chances.mean())
    return np.mean(found[rounds // 2 :], axis=0)


print("strategy | levels | rounds | fixed: train_return, played | improving: train_return, played")
for name, strategy, levels, rounds in (
    ("uniform", "uniform", 200, 60),
    ("uniform", "uniform", 200, 20),
    ("frontier", "frontier", 200, 20),
    ("frontier", "frontier", 200, 60),
    ("frontier", "frontier", 200, 300),
    ("frontier", "frontier", 2000, 300),
    ("frontier", "frontier", 100_000, 100),
    ("plr", "plr", 200, 300),
    ("plr, preset: paper", {"name": "plr", "preset": "paper"}, 200, 60),
    ("plr, preset: paper", {"name": "plr", "preset": "paper"}, 200, 300),
):
    cells = (
        np.mean([errors(levels, rounds, strategy, improving, s) for s in range(SEEDS)], axis=0)
        for improving in (False, True)
    )
    print(name, levels, rounds, *("{:+.2f}, {:+.2f}".format(*cell) for cell in cells), sep=" | ")
