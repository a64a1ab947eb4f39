"""Compare uniform, frontier and the paper's plr on bigfish, at the PLR paper's settings.

  python benchmarks/gpu.py --out runs/gpu      # for nine minutes; run it again to go on

The suite's PPO trains the IMPALA network for 6M steps on one GPU, with no Ray and no network
access. The runs of two seeds train side by side, and then those of the next two.
`seedsched report runs/gpu/finished` reads the seeds that are complete.
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import shutil
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import torch

import seedsched
from seedsched.core.levels import Pool
from seedsched.experiments.tables import markdown
from seedsched.files import write_atomically
from seedsched.processes import usable_cores
from seedsched.suite.ppo import PPOSettings
from seedsched.suite.procgen import pixel_agent
from seedsched.suite.tasks import SuiteTask
from seedsched.suite.training import TaskTraining

PAPER = PPOSettings(
    iterations=366,  # 6M steps
    rollout_steps=256,
    minibatch_size=2048,
    epochs=3,
    lr=0.0005,
    gamma=0.999,
    value_coeff=0.25,
    adam_eps=1e-5,
    normalize_returns=True,
)
POOL = Pool(env_name="bigfish", distribution_mode="easy", num_levels=200)
TOY = dataclasses.replace(PAPER, iterations=2, lanes=4, rollout_steps=8, minibatch_size=16)
STRATEGIES = {
    "uniform": {"name": "uniform"},
    "frontier": {"name": "frontier"},
    "plr": {"name": "plr", "preset": "paper", "score_unfinished": True},
}
EVALUATE_EVERY = 61  # iterations: a million steps
SECONDS_TO_STOP = 25  # for an iteration or an evaluation that has begun, and then to save

# Uniform sampling's held-out return in the Procgen paper (Cobbe et al., 2020), by millions of
# steps. Each is a mean over 0.5M steps of the three easy-200 runs in OpenAI's train-procgen.
PUBLISHED = {1: 1.57, 2: 2.03, 3: 2.31, 4: 2.38, 5: 2.71, 6: 2.76}


class Resumable(TaskTraining):
    """A run that goes on from the state that it saved beside its folder."""

    def __init__(self, task: SuiteTask, name: str, seed: int, folder: Path) -> None:
        super().__init__(task, STRATEGIES[name], seed, folder / name)
        self.file, network = folder / f"{name}.pt", self.agent.network
        self.parts = [self.run, self.agent.envs, self.ppo, network.model, network.optimizer]
        if self.file.exists():
            states = torch.load(self.file, weights_only=False)
            for part, state in zip(self.parts, states, strict=True):
                part.load_state_dict(state)
            self.agent.reset()

    @property
    def finished(self) -> bool:
        return self.run.round == self.task.ppo.iterations

    def train(self, deadline: float, stop: threading.Event) -> None:
        """Train for at least one iteration, and save."""
        with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
            while not (self.finished or stop.is_set()):
                self.iterate()
                if self.finished or self.run.round % EVALUATE_EVERY == 0:
                    self.evaluate(final=self.finished)
                if time.monotonic() > deadline:
                    break
            saved = io.BytesIO()
            torch.save([part.state_dict() for part in self.parts], saved)
        write_atomically(self.file, saved.getvalue())


def train_side_by_side(runs: list[Resumable], deadline: float) -> None:
    """Each has a thread and a CUDA stream. Processes would have to take turns on the GPU."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # the threads' streams would not wait for the first weights
    stop = threading.Event()
    with ThreadPoolExecutor(len(runs)) as pool:
        futures = [pool.submit(run.train, deadline, stop) for run in runs]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()  # after an error or Ctrl-C, the others save and stop too
    for future in futures:
        future.result()


def train_seeds(task: SuiteTask, seeds: list[int], out: Path, deadline: float) -> None:
    folders = {seed: out / "running" / f"seed_{seed}" for seed in seeds}
    with contextlib.ExitStack() as stack:
        runs = {
            (seed, name): stack.enter_context(Resumable(task, name, seed, folder))
            for seed, folder in folders.items()
            for name in STRATEGIES
        }
        train_side_by_side(list(runs.values()), deadline)
    for seed, folder in folders.items():
        rounds = {name: runs[seed, name].run.round for name in STRATEGIES}
        print(f"seed {seed}, iterations of {task.ppo.iterations}: {rounds}", flush=True)
        if min(rounds.values()) == task.ppo.iterations:
            (out / "finished").mkdir(exist_ok=True)
            shutil.move(folder, out / "finished")


def show(folder: Path) -> None:
    study = seedsched.load_study(folder)
    rows = study.evaluations.assign(millions=lambda rows: (rows["env_steps"] / 1e6).round(1))
    curves = rows.pivot_table("mean", "millions", "strategy")
    curves["published"] = curves.index.map(PUBLISHED)
    print(f"\nHeld-out return\n{curves.round(2).to_string(na_rep='')}\n\n{markdown(study)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each run")
    parser.add_argument("--minutes", type=float, default=9, help="for this piece (default: 9)")
    parser.add_argument("--seeds", type=int, default=10, help="the most in all (default: 10)")
    parser.add_argument("--at-once", type=int, default=2, help="seeds side by side (default: 2)")
    parser.add_argument("--toy", action="store_true", help="a few steps, to try it with no GPU")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes - SECONDS_TO_STOP
    if not (args.toy or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --toy tries the command without one")
    torch.backends.cudnn.benchmark = True
    threads = min(3, max(0, usable_cores() // (args.at_once * len(STRATEGIES)) - 1))
    agent = partial(pixel_agent, "impala", {"num_threads": threads})
    task = SuiteTask((POOL,), agent, TOY, 4) if args.toy else SuiteTask((POOL,), agent, PAPER, 1000)
    finished = args.out / "finished"
    left = (seed for seed in range(args.seeds) if not (finished / f"seed_{seed}").exists())
    while seeds := list(itertools.islice(left, args.at_once)):
        train_seeds(task, seeds, args.out, deadline)
        if time.monotonic() > deadline:
            break
    if finished.exists():
        show(finished)


if __name__ == "__main__":
    main()
