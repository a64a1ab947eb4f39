"""Check that RLlib's training is exact on this machine's GPU.

  python benchmarks/gpu_exactness.py --out runs/exactness

It trains the PLR paper's settings for four iterations twice, and once more with a resume. It exits
with 1 unless all three are equal bit for bit.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

CONFIG = Path(__file__).parents[1] / "examples/plr_paper.yaml"
SEEDSCHED = [sys.executable, "-m", "seedsched"]
ON_GPU = [
    "train.config.num_env_runners=1",  # each process on the GPU slows all the others
    "train.config.num_envs_per_env_runner=64",
    "train.config.num_cpus_per_env_runner=2",
    "train.config.num_gpus_per_env_runner=0.5",
    "train.config.num_gpus_per_learner=0.5",
    "train.evaluation={every: 2, episodes: 32}",
]
TOY = [
    "train.config.num_env_runners=0",
    "train.config.num_envs_per_env_runner=4",
    "train.config.train_batch_size_per_learner=64",
    "train.config.minibatch_size=32",
    "train.evaluation={every: 2, episodes: 2}",
]


def train(folders: dict[Path, int], changes: list[str]) -> None:
    """Train each to so many iterations, on a share of the cores: Ray starts a process for each."""
    cores, running = sorted(os.sched_getaffinity(0)), []
    for place, (folder, iterations) in enumerate(folders.items()):
        own = cores[place :: len(folders)] or cores
        command = [*SEEDSCHED, "train", CONFIG, "--out", folder, "--resume"]
        command += [f"--set={change}" for change in (*changes, f"train.iterations={iterations}")]
        running.append(
            subprocess.Popen(
                command, stdout=sys.stderr, preexec_fn=lambda own=own: os.sched_setaffinity(0, own)
            )
        )
    codes = [process.wait() for process in running]
    if any(codes):
        sys.exit("A run failed.")


parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--out", type=Path, required=True, help="gets a folder for each run")
parser.add_argument("--toy", action="store_true", help="a few steps, to try it with no GPU")
args = parser.parse_args()
first, repeated, resumed = (args.out / name for name in ("first", "repeated", "resumed"))
for lengths in ({first: 4, repeated: 4, resumed: 2}, {resumed: 4}):
    train(lengths, TOY if args.toy else ON_GPU)
for other in (repeated, resumed):
    print(f"The {other.name} run against the first:", end=" ", flush=True)
    if subprocess.run([*SEEDSCHED, "diff", first, other]).returncode:
        sys.exit("Training is not exact on this machine.")
