"""Train the small PPO of curricula.py on one config file, and print every run.

python benchmarks/screening.py examples/compare.yaml uniform plr:temperature=1 --seeds 8

The file is one of examples/compare*.yaml. Each row printed is: strategy, seed, then the held-out
return after each quarter of training.
"""

import argparse
from pathlib import Path

from suite.ppo import train
from suite.procgen_task import ProcgenTask
from suite.tasks import on_grids

from seedsched.config.config import ConfigFile
from seedsched.experiments.trials import load_arm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("strategies", nargs="+")
parser.add_argument("--seeds", type=int, default=8)
parser.add_argument("--first-seed", type=int, default=100)
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
args = parser.parse_args()

file = ConfigFile.load(args.file, args.set)
task = on_grids(file) if file.train.make_env else ProcgenTask(file)
for seed in range(args.first_seed, args.first_seed + args.seeds):
    for arm in args.strategies:
        returns = train(load_arm(args.file, arm, seed, args.set), task)
        print(arm, seed, *[f"{value:.3f}" for value in returns], sep=",", flush=True)
