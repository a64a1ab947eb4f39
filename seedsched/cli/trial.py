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
    from seedsched.experiments.ranking import Result, Standing, VersusUniform
    from seedsched.experiments.speedup import Speedup
    from seedsched.suite.training import Trial

    Results = dict[str, dict[str, list[Result]]]  # by task and strategy


def trial(
    strategies: Annotated[
        list[str] | None,
        typer.Argument(
            help="Strategy names or module:Class, with any options, as in plr:temperature=1. "
            "uniform is always added, and so is frontier if you name no built-in strategy."
        ),
    ] = None,
    tasks: Annotated[
        str | None,
        typer.Option(
            help="The tasks, such as lava,rooms. A Procgen task, such as ninja_hard, takes minutes "
            "for each run. [default: all the quick tasks]"
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each strategy on each task.")] = 3,
    first_seed: Annotated[int, typer.Option(min=0, help="The seed of the first run.")] = 0,
    levels: Annotated[
        int, typer.Option(min=1, help="The number of training levels in each task.")
    ] = 200,
    longer: Annotated[
        int, typer.Option(min=1, help="Multiply the training steps by this factor.")
    ] = 1,
    lr: Annotated[
        float | None, typer.Option(min=1e-9, max=1, help="PPO's learning rate. [default: 0.001]")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Keep the run folders here. Finished runs of built-in strategies are reused.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="How many runs train at once. [default: one for each core]"),
    ] = None,
    json: common.Json = False,
) -> None:
    """Rank strategies on small tasks, in a few minutes.

    This needs neither Ray nor torch.
    """
    common.allow_local_imports()
    from seedsched.experiments.ranking import rank
    from seedsched.suite.tasks import QUICK
    from seedsched.suite.training import Trial, check_no_older_code

    task_names = list(dict.fromkeys(common.split_commas(tasks or "") or QUICK))
    requested = common.split_commas(",".join(strategies or ()))
    configs = [Trial(task_names[0], name, first_seed).config() for name in requested]
    names = ["uniform", *requested]
    if all(config.strategy.custom_names() for config in configs):  # none is built in
        names.append("frontier")
    names = list(dict.fromkeys(names))
    trials = [
        Trial(task, name, seed, levels, out, longer, lr)
        for task in task_names
        for seed in range(first_seed, first_seed + seeds)
        for name in names
    ]
    if out:
        check_no_older_code(trials, out)
    results: Results = {task: {name: [] for name in names} for task in task_names}
    for run, result in _train_all(trials, jobs or usable_cores()).items():
        results[run.task][run.strategy].append(result)
    standings = rank(results)
    if json:
        ranking = [_standing_json(name, standing, results) for name, standing in standings.items()]
        common.print_json({"ranking": ranking})
    else:
        _show(standings, results, seeds)


def _start_job() -> None:
    """Make this job's process exit when the command's process does, even after a kill."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _train_all(trials: Sequence[Trial], jobs: int) -> dict[Trial, Result]:
    """Return every trial's result, in order. Only trials with no stored result are trained."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    stored = {run: run.stored_result() for run in trials}
    results = {run: result for run, result in stored.items() if result is not None}
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each job
    console = Console(stderr=True, markup=False, highlight=False)
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, spawn, _start_job)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            running = {pool.submit(run.train): run for run in trials if run not in results}
            for job in bar.track(as_completed(running), len(running), description="Training"):
                run = running[job]
                results[run] = job.result()
                if not console.is_terminal:
                    name = f"{run.task}, {run.strategy}, seed {run.seed}"
                    mean = results[run].figures.mean
                    console.print(f"{len(results)}/{len(trials)} {name}: {mean:.3g}")
    except BrokenProcessPool:
        raise SeedschedError(
            "a run's process was killed or crashed, perhaps for lack of memory. Try fewer --jobs; "
            "with --out, the runs that finish are kept"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return {run: results[run] for run in trials}


def _show(standings: dict[str, Standing], results: Results, seeds: int) -> None:
    rivals = {name: standing for name, standing in standings.items() if name != "uniform"}
    task_rows = []
    for task, by_strategy in results.items():
        uniform_return = fmean(run.figures.mean for run in by_strategy["uniform"])
        ratios = [standing.games[task].ratio for standing in rivals.values()]
        task_rows.append([task, f"{uniform_return:.2f}", *ratios])
    ranking_rows = [
        (
            f"{standing.rank}. {name}",
            standing.overall.ratio,
            _speedup_text(standing.overall.speedup),
            _speedup_text(standing.overall.train_speedup),
        )
        for name, standing in standings.items()
    ]
    if seeds == 1:
        caution = "On one seed, any lead may be luck."
    else:
        caution = "± is a standard error, and a lead of less than two standard errors may be luck."
    common.show(
        common.table(["task", "uniform's return", *rivals], task_rows),
        "",
        common.table(["ranking", "geometric mean", "speed-up", "training speed-up"], ranking_rows),
        "",
        f"Each strategy's held-out return is shown as a multiple of uniform's. {caution}",
        "A speed-up is uniform's steps divided by the strategy's steps, to reach the same return "
        "on each task. With fewer than ten seeds, its 95% interval is too narrow.",
        "To confirm a lead, add --first-seed 100 --seeds 12",
    )


def _speedup_text(speedup: Speedup) -> str:
    value, low, high = speedup.estimate()
    if math.isnan(value):
        return "-"
    return f"{value:.2f}" if math.isnan(low) else f"{value:.2f} [{low:.2f}, {high:.2f}]"


def _standing_json(strategy: str, standing: Standing, results: Results) -> dict[str, object]:
    tasks = {}
    for task, against in standing.games.items():
        returns = [run.figures.mean for run in results[task][strategy]]
        tasks[task] = {**_figures_json(against), "returns": returns}
    return {"strategy": strategy, **_figures_json(standing.overall), "tasks": tasks}


def _figures_json(against: VersusUniform) -> dict[str, float | None]:
    figures = {"ratio": against.ratio.value, "standard_error": against.ratio.error}
    for name, speedup in (("speedup", against.speedup), ("train_speedup", against.train_speedup)):
        value, low, high = speedup.estimate()
        figures |= {name: value, f"{name}_low": low, f"{name}_high": high}
    return {key: None if math.isnan(value) else value for key, value in figures.items()}
