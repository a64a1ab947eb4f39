"""`seedsched trial`, which ranks strategies on the quick tasks."""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from seedsched.cli import common
from seedsched.processes import usable_cores

if TYPE_CHECKING:
    from seedsched.suite.ranking import Ratio, Standing
    from seedsched.suite.training import Trial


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
            help="Such as lava,rooms; or ninja_hard, which takes minutes a run. [default: the ten "
            "quick ones]"
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each strategy on each task.")] = 3,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    levels: Annotated[int, typer.Option(min=1, help="The training levels of a task.")] = 200,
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
    from seedsched.suite.ranking import rank
    from seedsched.suite.tasks import QUICK
    from seedsched.suite.training import Trial, check_no_older_code

    chosen = list(dict.fromkeys(common.listed(tasks or "") or QUICK))
    names = common.listed(",".join(strategies or ()))
    configs = [Trial(chosen[0], name, first_seed).config() for name in names]
    shipped = any(not config.strategy.custom_names() for config in configs)
    names = list(dict.fromkeys(["uniform", *names, *["frontier"] * (not shipped)]))
    trials = [
        Trial(task, name, seed, levels, out)
        for task in chosen
        for seed in range(first_seed, first_seed + seeds)
        for name in names
    ]
    if out:
        check_no_older_code(trials, out)
    standings = rank(_results(trials, jobs or usable_cores()))
    if json:
        common.print_json({"ranking": [*map(_as_json, standings)]})
    else:
        _show(standings, seeds)


def _results(trials: Sequence[Trial], jobs: int) -> dict[Trial, float]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    stored = {each: each.stored_return() for each in trials}
    found = {each: value for each, value in stored.items() if value is not None}
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each job
    console = Console(stderr=True, markup=False, highlight=False)
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, spawn, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            running = {pool.submit(each.train): each for each in trials if each not in found}
            for job in bar.track(as_completed(running), len(running), description="Training"):
                done = running[job]
                found[done] = job.result()
                if not console.is_terminal:
                    name = f"{done.task}, {done.strategy}, seed {done.seed}"
                    console.print(f"{len(found)}/{len(trials)} {name}: {found[done]:.3g}")
    finally:
        pool.shutdown(cancel_futures=True)
    return {each: found[each] for each in trials}


def _show(standings: list[Standing], seeds: int) -> None:
    [uniform] = (each for each in standings if each.strategy == "uniform")
    others = [each for each in standings if each is not uniform]
    rows = (
        (task, f"{fmean(returns):.2f}", *(each.ratios[task] for each in others))
        for task, returns in uniform.returns.items()
    )
    ranks = ((f"{n}. {each.strategy}", each.overall) for n, each in enumerate(standings, 1))
    caution = "± is a standard error, and a lead of less than two may be luck."
    if seeds == 1:
        caution = "On one seed, any lead may be luck."
    common.show(
        common.table(["task", "uniform's return", *(each.strategy for each in others)], rows),
        "",
        common.table(["ranking", "geometric mean"], ranks),
        "",
        f"Held-out return as a multiple of uniform's. {caution}",
        "To confirm a lead, add --first-seed 100 --seeds 12",
    )


def _as_json(standing: Standing) -> dict[str, object]:
    def figures(ratio: Ratio) -> dict[str, float | None]:
        pairs = zip(("ratio", "standard_error"), ratio, strict=True)
        return {key: None if math.isnan(value) else value for key, value in pairs}

    tasks = {
        task: figures(ratio) | {"returns": standing.returns[task]}
        for task, ratio in standing.ratios.items()
    }
    return {"strategy": standing.strategy, **figures(standing.overall), "tasks": tasks}
