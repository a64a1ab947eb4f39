"""Compare uniform, frontier and the paper's plr on one GPU, at the PLR paper's settings.

  python benchmarks/gpu.py --out runs/gpu --minutes 30

The suite's PPO trains the IMPALA network, with no Ray and no network access. All runs train side by
side, and stop at one length when the minutes are up. `seedsched report` reads their folders.
"""

import argparse
import contextlib
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import seedsched
from seedsched.core.games import GAMES
from seedsched.core.levels import Pool
from seedsched.experiments.tables import markdown
from seedsched.processes import usable_cores
from seedsched.suite.ppo import Settings
from seedsched.suite.procgen import pixel_agent
from seedsched.suite.tasks import Task
from seedsched.suite.training import Training

PAPER = Settings(
    iterations=1526,  # 25M steps
    rollout_steps=256,
    minibatch_size=2048,
    epochs=3,
    lr=0.0005,
    gamma=0.999,
    value_coeff=0.25,
    adam_eps=1e-5,
    normalize_returns=True,
)
TOY = dataclasses.replace(PAPER, iterations=2, lanes=4, rollout_steps=8, minibatch_size=16)
STRATEGIES = {
    "uniform": {"name": "uniform"},
    "frontier": {"name": "frontier"},
    "plr": {"name": "plr", "preset": "paper", "score_unfinished": True},
}
EVALUATE_EVERY = 61  # iterations: a million steps
TO_FINISH = 0.08  # of the minutes, for the slower runs to catch up and for the last evaluation

# Uniform sampling's held-out return in the Procgen paper (Cobbe et al., 2020), by millions of
# steps. Each is a mean over 0.5M steps of the three easy-200 runs in OpenAI's train-procgen.
MILLIONS = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 25)
PUBLISHED = {
    "bigfish": (1.57, 2.03, 2.31, 2.38, 2.71, 2.76, 2.96, 3.26, 3.80, 4.43, 4.66),
    "leaper": (2.87, 2.73, 2.86, 2.98, 3.34, 3.55, 3.81, 4.37, 5.15, 5.26, 5.95),
}


def train_side_by_side(trainings: list[Training], deadline: float) -> None:
    """Each has a thread and a CUDA stream. Processes would have to take turns on the GPU."""
    begun = dict.fromkeys(trainings, 0)

    def train(training: Training) -> None:
        stream = torch.cuda.Stream() if torch.cuda.is_available() else None
        with torch.cuda.stream(stream):
            while begun[training] < training.task.ppo.iterations:
                if time.monotonic() > deadline and begun[training] == max(1, *begun.values()):
                    break
                done, begun[training] = begun[training], begun[training] + 1
                if done and done % EVALUATE_EVERY == 0:
                    training.evaluate(final=False)
                training.iterate()
            training.evaluate()

    with ThreadPoolExecutor(len(trainings)) as pool:
        try:
            list(pool.map(train, trainings))
        finally:
            deadline = 0  # after an error or Ctrl-C, the others stop too


def show_curves(study: seedsched.Study) -> None:
    for game, rows in study.evaluations.groupby("game"):
        rows = rows.assign(millions=(rows["env_steps"] / 1e6).round(1))
        curves = rows.pivot_table("mean", "millions", "strategy")
        published = dict(zip(MILLIONS, PUBLISHED.get(game, ()), strict=False))
        curves["published"] = curves.index.map(published)
        print(f"{game}, held-out return\n{curves.round(2).to_string(na_rep='')}\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each run")
    parser.add_argument("--minutes", type=float, default=30, help="in all (default: 30)")
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(PUBLISHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--toy", action="store_true", help="a few steps, to try it with no GPU")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes * (1 - TO_FINISH)
    if not (args.toy or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --toy tries the command without one")
    torch.backends.cudnn.benchmark = True
    runs = [(game, name, seed) for game in args.games for name in STRATEGIES for seed in args.seeds]
    threads = min(3, max(0, usable_cores() // len(runs) - 1))
    agent = partial(pixel_agent, "impala", {"num_threads": threads})
    with contextlib.ExitStack() as stack:
        trainings = []
        for game, name, seed in runs:
            pools = (Pool(env_name=game, distribution_mode="easy", num_levels=200),)
            task = Task(pools, agent, TOY, 4) if args.toy else Task(pools, agent, PAPER, 1000)
            folder = args.out / game / name / f"seed_{seed}"
            trainings.append(stack.enter_context(Training(task, STRATEGIES[name], seed, folder)))
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # the threads' streams would not wait for the first weights
        train_side_by_side(trainings, deadline)
    study = seedsched.load_study(args.out)
    show_curves(study)
    print(markdown(study))


if __name__ == "__main__":
    main()
