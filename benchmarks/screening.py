"""Screen many strategies quickly, with a small PPO in place of RLlib.

python benchmarks/screening.py examples/compare.yaml uniform plr:temperature=1 --seeds 8

The file is one of examples/compare*.yaml. Each row printed is: strategy, seed, then the held-out
return after each quarter of training.
"""

import argparse
from pathlib import Path

import torch
from grid_task import GridTask
from procgen_task import ProcgenTask
from small_ppo import train

from seedsched.config.config_file import ConfigFile
from seedsched.experiments.comparison import load_arm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("strategies", nargs="+")
parser.add_argument("--seeds", type=int, default=8)
parser.add_argument("--first-seed", type=int, default=100)
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
args = parser.parse_args()

torch.set_num_threads(1)
file = ConfigFile.load(args.file, args.set)
task = GridTask(file) if file.train.make_env else ProcgenTask(file)
for seed in range(args.first_seed, args.first_seed + args.seeds):
    for arm in args.strategies:
        returns = train(load_arm(args.file, arm, seed, args.set), task)
        print(arm, seed, *[f"{value:.3f}" for value in returns], sep=",", flush=True)
