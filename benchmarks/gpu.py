"""On one GPU and 16 cores, with no network: check that training is exact there, then compare.

  python benchmarks/gpu.py --out runs/gpu --minutes 60

It trains the PLR paper's settings twice, and once more with a resume, and stops unless all three
are equal bit for bit. Then it trains uniform, the paper's plr and frontier side by side until the
minutes are up, and prints their curves. Run it again to go on from there.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from seedsched.logs.run_folder import RunFolder

CONFIG = Path(__file__).parents[1] / "examples/plr_paper.yaml"
SEEDSCHED = [sys.executable, "-m", "seedsched"]
STRATEGIES = {"uniform": ["strategy=uniform"], "plr": [], "frontier": ["strategy=frontier"]}
ON_GPU = [
    "train.config.num_env_runners=1",  # each process on the GPU slows all the others
    "train.config.num_envs_per_env_runner=64",
    "train.config.num_cpus_per_env_runner=2",
    "train.config.num_gpus_per_env_runner=0.5",
    "train.config.num_gpus_per_learner=0.5",
    "train.evaluation={every: 61, episodes: 300}",  # every million steps
]
TOY = [
    "train.total_steps=128",
    "train.config.num_env_runners=0",
    "train.config.num_envs_per_env_runner=4",
    "train.config.train_batch_size_per_learner=64",
    "train.config.minibatch_size=32",
    "train.evaluation={every: 2, episodes: 2}",
]
TO_STOP = 45  # seconds for an iteration, an evaluation and a checkpoint

# Uniform sampling's held-out return in the Procgen paper (Cobbe et al., 2020), by millions of
# steps. Each is a mean over 0.5M steps of the three easy-200 runs in OpenAI's train-procgen.
MILLIONS = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 25)
PUBLISHED = {
    "bigfish": (1.57, 2.03, 2.31, 2.38, 2.71, 2.76, 2.96, 3.26, 3.80, 4.43, 4.66),
    "leaper": (2.87, 2.73, 2.86, 2.98, 3.34, 3.55, 3.81, 4.37, 5.15, 5.26, 5.95),
}


class Job(NamedTuple):
    folder: Path
    changes: list[str]

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    def start(self, cores: list[int]) -> subprocess.Popen:
        """On a share of the cores, because Ray starts a process for each that it sees."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        command = [*SEEDSCHED, "train", CONFIG, "--out", self.folder, "--resume"]
        with self.log.open("a") as log:
            return subprocess.Popen(
                [*command, *(f"--set={change}" for change in self.changes)],
                stdout=log,
                stderr=log,
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )


def train(jobs: list[Job], deadline: float) -> bool:
    """Side by side, until the deadline at most. Returns whether all ran to their end."""
    cores = sorted(os.sched_getaffinity(0))
    running = [job.start(cores[i :: len(jobs)] or cores) for i, job in enumerate(jobs)]
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in running:
                if process.wait(max(0, deadline - TO_STOP - time.monotonic())):
                    break
    finally:
        codes = [process.poll() for process in running]
        for process in running:
            process.terminate()  # it then saves a checkpoint
        for process in running:
            process.wait()
    for job, code in zip(jobs, codes, strict=True):
        if code:
            sys.exit(f"{job.log.read_text()[-3000:]}\nThat is the end of {job.log}, which failed.")
    return None not in codes


def check_exactness(out: Path, changes: list[str], deadline: float) -> None:
    def job(name: str, iterations: int) -> Job:
        return Job(out / name, [*changes, f"train.iterations={iterations}"])

    verdict = out / "verdict.txt"
    if not verdict.exists():
        together = [job("first", 4), job("repeated", 4), job("resumed", 2)]
        if not (train(together, deadline) and train([job("resumed", 4)], deadline)):
            sys.exit("The minutes were up before the check of exactness had ended. Give more.")
        lines = []
        for name in ("repeated", "resumed"):
            command = [*SEEDSCHED, "diff", out / "first", out / name]
            found = subprocess.run(command, capture_output=True, text=True)
            lines.append(f"The {name} run against the first: {found.stdout}{found.stderr}")
            if found.returncode:
                sys.exit(f"{''.join(lines)}Training is not exact on this machine.")
        verdict.write_text("".join(lines))
    print(verdict.read_text(), flush=True)


def show_curves(game: str, out: Path) -> None:
    published = dict(zip(MILLIONS, PUBLISHED[game], strict=True))
    folders = [RunFolder(out / game / name) for name in STRATEGIES]
    curves = [folder.evaluations.rows() for folder in folders]
    print(
        f"{game}, held-out return\n{'steps':>8}", *(f"{n:>9}" for n in [*STRATEGIES, "published"])
    )
    for place, longest in enumerate(max(curves, key=len)):
        millions = int(longest["env_steps"]) / 1e6
        cells = [f"{float(c[place]['mean']):.2f}" if c[place:] else "" for c in curves]
        cells.append(str(published.get(round(millions), "")))
        print(f"{millions:7.1f}M", *(f"{cell:>9}" for cell in cells))
    reached = (max(folder.steps_logged(), default=0) / 1e6 for folder in folders)
    print(f"{'reached':>8}", *(f"{millions:8.1f}M" for millions in reached), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each run")
    parser.add_argument("--minutes", type=float, default=60, help="in all (default: 60)")
    parser.add_argument("--games", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--toy", action="store_true", help="a few steps on the CPU, to try it")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    if not args.toy:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; --toy tries the command without one")
    changes = [*(TOY if args.toy else ON_GPU), f"seed={args.seed}"]
    check_exactness(args.out / "check", changes, deadline)
    jobs = [
        Job(args.out / game / name, [*changes, *strategy, f"levels.0.env_name={game}"])
        for game in args.games
        for name, strategy in STRATEGIES.items()
    ]
    if time.monotonic() < deadline - 2 * TO_STOP:
        train(jobs, deadline)
    for game in args.games:
        show_curves(game, args.out)


if __name__ == "__main__":
    main()
