"""What each feature costs through each interface, on a small input and on a large one.

    python benchmarks/interfaces.py [--toy] [WORD ...]

With words, it runs only the cases whose names have them all. RLlib is in training.py.
"""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import yaml

import seedsched
from seedsched import compat, envs

LEVELS = (200, 2_000_000)  # twice the budget that the manual gives for unlimited levels
LANES = (8, 640)  # the PLR paper has 64
ROUNDS = (10, 1000)
STRATEGIES = ("frontier", "plr", "robust_plr", "learnability", "learning_progress")
STRATEGIES += ("teacher_student", "round_robin", "uniform")
rng, numbers = np.random.default_rng(0), itertools.count()


def config(levels, strategy="frontier", env_name="CartPole-v1", **more):
    pool = {"env_name": env_name, "num_levels": levels}
    return {"levels": [pool], "strategy": strategy, **more}


def by_arrays(worker, calls=4):
    with worker.rollout():
        for _ in range(calls):
            odds = worker.next_levels().level_indices % 7 / 6
            won = rng.random(worker.lanes) < odds
            lengths = rng.integers(10, 100, worker.lanes) + 100 * ~won
            worker.report_lanes(None, won, lengths, won, abs(won - odds))
    return calls * worker.lanes


def played(run, lanes=64, rounds=10):
    worker = run.worker(0, lanes)
    for _ in range(rounds):
        by_arrays(worker)
        run.advance()
    return worker


def once(function):
    """Turn a call into work of one unit."""
    return lambda: (function(), 1)[1]


# A case takes the size of its input, and returns a function that does some units of work.


def episodes_singly(open_run, levels, **settings):
    worker = played(run := open_run(config(levels, **settings)))

    def work():
        with worker.rollout():
            for lane in list(range(64)) * 4:
                value = rng.random()
                worker.report(worker.next_level(lane), value, 100, value, value > 0.5)
        run.advance()
        return 256

    return work


def episodes_by_arrays(open_run, levels, make_log=None):
    worker = played(run := open_run(config(levels)), 1024, 3)
    log = make_log and make_log(run)

    def work():
        count = by_arrays(worker)
        log.advance(new_steps=1) if log else run.advance()
        return count

    return work


def after_a_round(open_run, call, levels):
    """The round keeps the call from reusing what it computed before, and is not timed."""
    worker = played(run := open_run(config(levels)))
    return once(partial(call, run)), lambda: (by_arrays(worker), run.advance())


CALLS = {
    "status": lambda run: run.status(),
    "probabilities": lambda run: run.probabilities(),
    "the first 100 of iter_levels": lambda run: list(itertools.islice(run.iter_levels(), 100)),
    "snapshot": lambda run: run.snapshot(),
    "snapshot and Scheduler.restore": lambda run: seedsched.Scheduler.restore(run.snapshot()),
    "pin and unpin": lambda run: (run.pin(0, [1, 2]), run.pin(0, None)),
    "set_weights and clear them": lambda run: (run.set_weights({1: 1}), run.set_weights(None)),
    "100 probes": lambda run: run.report_probes((level, 1.0, 5) for level in range(100)),
    "reconfigure": lambda run: run.reconfigure(
        {"strategy": {"name": "frontier", "window": 3 + next(numbers)}}
    ),
}


def scoring(lanes):
    run = seedsched.Scheduler(config(200, "plr"))
    worker = run.worker(0, lanes)
    scorer = seedsched.RolloutScorer(run, gamma=0.99, gae_lambda=0.95, autoreset_mode="same_step")
    dones, noise = np.zeros((256, lanes), bool), rng.random((256, lanes))
    dones[63::64], tickets = True, []

    def play():
        run.advance()
        tickets.clear()
        for _ in range(4):
            tickets.append(worker.next_levels().tickets)
            worker.report_lanes(None, np.ones(lanes), np.full(lanes, 64))

    def work():
        steps = np.repeat(tickets, 64, axis=0)
        scorer.report(tickets=steps, dones=dones, rewards=noise, values=noise, last_values=noise[0])
        return dones.size

    return work, play


def stepping(make, lanes):
    vector = make(lanes)
    vector.reset()
    actions = rng.integers(2, size=(32, lanes))
    return lambda: len([vector.step(row) for row in actions]) * lanes


def saving(make, lanes):
    vector = make(lanes)
    vector.reset()
    return once(vector.state_dict), lambda: vector.step(np.zeros(lanes, int))


def on_worker(kind, env_name):
    return lambda lanes: kind(seedsched.Scheduler(config(200, env_name=env_name)).worker(0, lanes))


def of_sb3(name):
    from seedsched import sb3  # it loads torch

    return getattr(sb3, name)


ADAPTERS = {
    "LevelVectorEnv": on_worker(envs.LevelVectorEnv, "CartPole-v1"),
    "ProcgenVectorEnv": on_worker(envs.ProcgenVectorEnv, "bigfish"),
    "sb3.LevelVecEnv": on_worker(lambda worker: of_sb3("LevelVecEnv")(worker), "CartPole-v1"),
    "sb3.ProcgenVecEnv": on_worker(lambda worker: of_sb3("ProcgenVecEnv")(worker), "bigfish"),
    "compat.ProcgenEnv": lambda n: compat.ProcgenEnv(
        n, "bigfish", num_levels=200, strategy="frontier"
    ),
}


def drop_in(folder, levels, call):
    out = Path(folder, f"drop-in {next(numbers)}")
    venv = compat.ProcgenEnv(8, "bigfish", num_levels=levels, out=out, steps_per_round=None)
    return once(partial(call, venv.log)), lambda: [venv.step(np.arange(8)) for _ in range(32)]


def saving_made(levels):
    options = {"num_levels": levels, "strategy": "frontier"}
    made = [compat.make("procgen:procgen-bigfish-v0", **options) for _ in range(32)]

    def play():
        for env, _ in itertools.product(made, range(20)):
            env.step(1)

    return once(lambda: [env.state_dict() for env in made]), play


def evaluating(episodes):
    def policy(observations):
        return np.zeros(len(observations), int)

    curriculum = seedsched.Config(**config(200))
    evaluate = partial(seedsched.evaluate, policy, config=curriculum, env_config={})
    return lambda: (evaluate(episodes=episodes), episodes)[1]


def command(folder, words, levels=200, rounds=10):
    path = Path(folder, f"{levels} levels, {rounds} rounds")
    if not path.exists():
        worker = (run := seedsched.Scheduler(config(levels))).worker(0, 64)
        with seedsched.RunLog(path, run) as log:
            for _ in range(rounds):
                log.advance(new_steps=100 * by_arrays(worker))
        (path / "run.yaml").write_text(yaml.safe_dump({"curriculum": config(levels)}))
    line = [sys.executable, "-m", "seedsched", *words.split()]
    return once(partial(subprocess.run, line, cwd=path, check=True, capture_output=True))


def cases(folder, daemon):
    """Yield each case's name, its unit, what grows, its two sizes, and its function."""

    def on_daemon(curriculum):
        client = seedsched.Client(daemon.address)
        with contextlib.suppress(seedsched.RunNotFoundError):
            client.delete_run("timed")
        return client.open_run("timed", curriculum)

    def to_folder(run):
        return seedsched.RunLog(Path(folder, f"log {next(numbers)}"), run)

    def to_function(run):
        return seedsched.RunLog(None, run, on_scalars=lambda figures: None)

    for place, open_run in (("Python", seedsched.Scheduler), ("daemon", on_daemon)):
        of_episodes = {
            **{x: partial(episodes_singly, open_run, strategy=x) for x in STRATEGIES},
            "frontier, live": partial(episodes_singly, open_run, updates="live"),
            "arrays": partial(episodes_by_arrays, open_run),
            "arrays, on_scalars": partial(episodes_by_arrays, open_run, make_log=to_function),
            "arrays, a folder": partial(episodes_by_arrays, open_run, make_log=to_folder),
        }
        for name, case in of_episodes.items():
            yield f"{place}: {name}", "episode", "levels", LEVELS, case
        opening = partial(lambda opens, size: once(lambda: opens(config(size))), open_run)
        yield f"{place}: a new run", "call", "levels", LEVELS, opening
        for name, call in CALLS.items():
            yield (
                f"{place}: {name}",
                "call",
                "levels",
                LEVELS,
                partial(after_a_round, open_run, call),
            )

    yield "RolloutScorer: report", "step", "lanes", LANES, scoring
    yield "evaluate: CartPole", "episode", "episodes", (10, 1000), evaluating
    for name, make in ADAPTERS.items():
        yield f"{name}: step", "step", "lanes", LANES, partial(stepping, make)
        yield f"{name}: state_dict", "call", "lanes", LANES, partial(saving, make)
    for name, call in (
        ("log.scalars", lambda log: log.scalars({"loss": 0.5})),
        ("a round's end", lambda log: log.advance()),
    ):
        case = partial(drop_in, folder, call=call)
        yield f"compat.ProcgenEnv: {name}", "call", "levels", LEVELS, case
    yield "compat.make: state_dict of 32", "call", "levels", LEVELS, saving_made

    for words in ("check run.yaml", "status .", "levels . -o out.csv", "report . -o out.html"):
        yield f"seedsched {words}", "call", "levels", LEVELS, partial(command, folder, words)
    for words in ("status .", "diff . .", "report . -o out.html"):
        yield f"seedsched {words}", "call", "rounds", ROUNDS, partial(command, folder, words, 200)


def cost(case, size, seconds):
    """Return the mean seconds of a unit. A median would hide work that is done now and then."""
    work = case(size)
    work, prepare = work if isinstance(work, tuple) else (work, lambda: None)
    costs, deadline = [], time.perf_counter() + seconds
    while len(costs) < 2 or time.perf_counter() < deadline:
        prepare()
        began, units = time.perf_counter(), work()
        costs.append((time.perf_counter() - began) / units)
    return statistics.fmean(costs[1:])  # the first warms up


def duration(seconds):
    scale, unit = next(x for x in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= x[0])
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--toy", action="store_true", help="only see that the small cases run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", seedsched.SeedschedWarning)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        daemon = stack.enter_context(seedsched.serve(state_dir=Path(folder, "daemon")))
        print("case | for each | small input | cost | large input | cost | growth")
        for name, unit, grows, sizes, case in cases(folder, daemon):
            if all(word in name for word in arguments.words):
                sizes = sizes[:1] if arguments.toy else sizes
                costs = [cost(case, size, 0 if arguments.toy else 1.5) for size in sizes]
                cells = [
                    f"{n:,} {grows} | {duration(x)}" for n, x in zip(sizes, costs, strict=True)
                ]
                print(name, unit, *cells, f"{costs[-1] / costs[0]:.1f}", sep=" | ", flush=True)
