"""Train a small PPO on quick tasks, and print each strategy's held-out return against uniform's.

  python benchmarks/curricula.py                         every shipped strategy, every quick task
  python benchmarks/curricula.py frontier plr:staleness=0.5 --tasks lava,rooms --seeds 8
  python benchmarks/curricula.py my_idea --load my_idea.py

A strategy is a name, then any :option=value.
"""

import argparse
import functools
import multiprocessing
import os
import runpy
import sys
import warnings
from pathlib import Path

from suite import results
from suite.ppo import train
from suite.results import BASELINE, Trial
from suite.tasks import NAMED_TASKS, TASKS

import seedsched
from seedsched.config.config import ConfigFile
from seedsched.core.registry import built_in_names
from seedsched.experiments.trials import load_arm
from seedsched.processes import usable_cores

NEED_A_PLAN = {"stages", "fixed_weights"}  # which no default can supply


def arguments() -> argparse.Namespace:
    listed = [f"  {n:<12}{t.about}{'' if t.quick else ' (slow)'}" for n, t in NAMED_TASKS.items()]
    listed.append("  GAME_MODE   any Procgen game in monochrome: easy, hard or mixed (slow)")
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="tasks:\n" + "\n".join(listed),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("strategies", nargs="*", default=sorted(built_in_names() - NEED_A_PLAN))
    quick = [name for name, task in TASKS.items() if task.quick]
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=quick, metavar="A,B")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each strategy on each task")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--load", type=Path, metavar="FILE", help="registers strategies of yours")
    parser.add_argument(
        "--results", type=Path, metavar="CSV", help="keeps shipped strategies' runs for next time"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no task is named {min(unknown)!r}; --help lists them")
    if min(args.seeds, args.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if args.set and args.results:
        parser.error("--results does not record --set, so it would mix unlike runs; give only one")
    return args


@functools.cache
def load(path: Path | None) -> None:
    if path:
        runpy.run_path(str(path))


def file_of(trial: Trial, changes: list[str]) -> ConfigFile:
    task = TASKS[trial.task]
    return load_arm(task.file, trial.strategy, trial.seed, [*task.changes, *changes])


_built = {}  # a MiniGrid task gets faster as its table fills, so a process keeps it


def run(args: argparse.Namespace, trial: Trial) -> tuple[Trial, list[float]]:
    load(args.load)
    warnings.simplefilter("ignore", seedsched.SeedschedWarning)  # the tasks are meant to be awkward
    file = file_of(trial, args.set)
    if trial.task not in _built:
        _built.clear()
        _built[trial.task] = TASKS[trial.task].build(file)
    return trial, [round(value, 4) for value in train(file, _built[trial.task])]


def main(args: argparse.Namespace) -> None:
    load(args.load)
    names = list(dict.fromkeys([BASELINE, *args.strategies]))
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    trials = [Trial(task, name, seed) for task in args.tasks for seed in seeds for name in names]
    for name in names:  # find a mistake before the wait
        try:
            file_of(Trial(args.tasks[0], name, args.first_seed), args.set)
        except seedsched.ConfigError as error:
            cause = str(error).rpartition("strategy: ")[2]
            raise seedsched.ConfigError(f"{name}: {cause} (--load registers your own)") from None
    curves = results.read(args.results) if args.results else {}
    waiting = [trial for trial in trials if trial not in curves]
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each job
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        finished = pool.imap_unordered(functools.partial(run, args), waiting)
        for count, (trial, curve) in enumerate(finished, 1):
            curves[trial] = curve
            shipped = trial.strategy.partition(":")[0] in built_in_names()
            if args.results and shipped:  # one of your own may be edited before the next run
                results.append(args.results, trial, curve)
            print(f"{count}/{len(waiting)}", *trial, curve[-1], file=sys.stderr)
    print(results.table({trial: curves[trial] for trial in trials}))


if __name__ == "__main__":
    try:
        main(arguments())
    except (seedsched.SeedschedError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
