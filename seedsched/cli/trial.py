"""`seedsched trial`, which ranks strategies on the quick tasks."""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from seedsched.cli import common
from seedsched.errors import SeedschedError
from seedsched.processes import usable_cores

if TYPE_CHECKING:
    from seedsched.experiments.ranking import Against, Result, Standing
    from seedsched.experiments.speedup import Speedup
    from seedsched.suite.training import Trial

    Results = dict[str, dict[str, list[Result]]]  # by task and strategy


def trial(
    strategies: Annotated[
        list[str] | None,
        typer.Argument(
            help="Names or module:Class, each with any :option=value. uniform always runs, and "
            "frontier if you name only your own."
        ),
    ] = None,
    tasks: Annotated[
        str | None,
        typer.Option(
            help="Such as lava,rooms; or ninja_hard, which takes minutes a run. [default: all "
            "the quick ones]"
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each strategy on each task.")] = 3,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    levels: Annotated[int, typer.Option(min=1, help="The training levels of a task.")] = 200,
    longer: Annotated[int, typer.Option(min=1, help="Train for so many times the steps.")] = 1,
    lr: Annotated[
        float | None, typer.Option(min=1e-9, max=1, help="PPO's learning rate. [default: 0.001]")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep run folders, and reuse those of shipped strategies."
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time. [default: cores]")
    ] = None,
    json: common.Json = False,
) -> None:
    """Rank strategies on small tasks, in a few minutes and with no Ray."""
    common.allow_local_imports()
    from seedsched.experiments.ranking import rank
    from seedsched.suite.tasks import QUICK
    from seedsched.suite.training import Trial, check_no_older_code

    chosen = list(dict.fromkeys(common.listed(tasks or "") or QUICK))
    names = common.listed(",".join(strategies or ()))
    configs = [Trial(chosen[0], name, first_seed).config() for name in names]
    shipped = any(not config.strategy.custom_names() for config in configs)
    names = list(dict.fromkeys(["uniform", *names, *["frontier"] * (not shipped)]))
    trials = [
        Trial(task, name, seed, levels, out, longer, lr)
        for task in chosen
        for seed in range(first_seed, first_seed + seeds)
        for name in names
    ]
    if out:
        check_no_older_code(trials, out)
    results: Results = {task: {name: [] for name in names} for task in chosen}
    for each, result in _results(trials, jobs or usable_cores()).items():
        results[each.task][each.strategy].append(result)
    standings = rank(results)
    if json:
        common.print_json({"ranking": [_as_json(*each, results) for each in standings.items()]})
    else:
        _show(standings, results, seeds)


def _start_job() -> None:
    """Have this process end with the command, even if that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def watch() -> None:
        command = multiprocessing.parent_process()
        assert command is not None
        command.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _results(trials: Sequence[Trial], jobs: int) -> dict[Trial, Result]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    stored = {each: each.stored_result() for each in trials}
    found = {each: value for each, value in stored.items() if value is not None}
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each job
    console = Console(stderr=True, markup=False, highlight=False)
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, spawn, _start_job)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            running = {pool.submit(each.train): each for each in trials if each not in found}
            for job in bar.track(as_completed(running), len(running), description="Training"):
                done = running[job]
                found[done] = job.result()
                if not console.is_terminal:
                    name = f"{done.task}, {done.strategy}, seed {done.seed}"
                    mean = found[done].figures.mean
                    console.print(f"{len(found)}/{len(trials)} {name}: {mean:.3g}")
    except BrokenProcessPool:
        raise SeedschedError(
            "a run's process was killed or crashed, perhaps for lack of memory. Try fewer --jobs; "
            "with --out, the runs that finish are kept"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return {each: found[each] for each in trials}


def _show(standings: dict[str, Standing], results: Results, seeds: int) -> None:
    others = {name: each for name, each in standings.items() if name != "uniform"}
    rows = (
        (
            task,
            f"{fmean(run.figures.mean for run in arms['uniform']):.2f}",
            *(each.games[task].ratio for each in others.values()),
        )
        for task, arms in results.items()
    )
    ranks = (
        (f"{rank}. {name}", overall.ratio, _text(overall.speedup), _text(overall.train_speedup))
        for name, (rank, overall, _) in standings.items()
    )
    caution = "± is a standard error, and a lead of less than two may be luck."
    if seeds == 1:
        caution = "On one seed, any lead may be luck."
    common.show(
        common.table(["task", "uniform's return", *others], rows),
        "",
        common.table(["ranking", "geometric mean", "speed-up", "training speed-up"], ranks),
        "",
        f"Held-out return as a multiple of uniform's. {caution}",
        "A speed-up is uniform's steps over the strategy's, to reach the same return on each task. "
        "Its 95% interval is too narrow on under ten seeds.",
        "To confirm a lead, add --first-seed 100 --seeds 12",
    )


def _text(speedup: Speedup) -> str:
    value, low, high = speedup.estimate()
    if math.isnan(value):
        return "-"
    return f"{value:.2f}" if math.isnan(low) else f"{value:.2f} [{low:.2f}, {high:.2f}]"


def _as_json(strategy: str, standing: Standing, results: Results) -> dict[str, object]:
    def figures(against: Against) -> dict[str, float | None]:
        found = dict(zip(("ratio", "standard_error"), against.ratio, strict=True))
        for name in ("speedup", "train_speedup"):
            keys = (name, f"{name}_low", f"{name}_high")
            found.update(zip(keys, getattr(against, name).estimate(), strict=True))
        return {key: None if math.isnan(value) else value for key, value in found.items()}

    tasks = {
        task: figures(against) | {"returns": [x.figures.mean for x in results[task][strategy]]}
        for task, against in standing.games.items()
    }
    return {"strategy": strategy, **figures(standing.overall), "tasks": tasks}
