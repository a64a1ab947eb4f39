from __future__ import annotations

import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedsched.cli import common
from seedsched.cli.stopping import StopRequest

if TYPE_CHECKING:
    from seedsched.experiments.results import Evaluation
    from seedsched.rllib.commands.train import Training


class Inexact(str, enum.Enum):
    refuse = "refuse"
    allow = "allow"


def train(
    file: common.ConfigPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")],
    iterations: Annotated[
        int | None, typer.Option(min=1, help="In all, those before a resume included.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the last checkpoint.")
    ] = False,
    start_from: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="PATH",
            help="Begin with the weights and level statistics of this run folder or checkpoint.",
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Use this daemon, not one of the job's own."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Seed the curriculum and RLlib.")] = None,
    overrides: common.Overrides = None,
    inexact: Annotated[
        Inexact | None, typer.Option(help="Where the run cannot equal the unbroken one.")
    ] = None,
    ray_address: common.RayAddress = None,
) -> None:
    """Train with RLlib, on levels from the curriculum."""
    from seedsched.config.config_file import ConfigFile
    from seedsched.rllib import local_ray

    flags = {
        "train.iterations": iterations,
        "curriculum.seed": seed,
        "train.inexact": inexact and inexact.value,
    }
    changes = [
        *(overrides or ()),
        *(f"{key}={value}" for key, value in flags.items() if value is not None),
    ]
    loaded = ConfigFile.load(file, changes)
    if seed is not None and "seed" in loaded.train.config:
        loaded = ConfigFile.load(file, [*changes, f"train.config.seed={seed}"])
    local_ray.prepare(ray_address)
    common.allow_local_imports()
    from seedsched.rllib.commands.train import Training

    local_ray.quiet_rllib()
    training = Training(loaded, out, resume=resume, address=address, start_from=start_from)
    if resume:
        start = (
            f"from {training.checkpoint}"
            if training.checkpoint
            else "from the start: there is no checkpoint"
        )
        print(f"Resuming {start}", file=sys.stderr)
    if training.start_from and not training.checkpoint:
        print(f"Starting from {training.start_from}", file=sys.stderr)
    with training.running(ray_address):
        if address:
            print(f"The run is {training.run_name!r} on {address}", file=sys.stderr)
        stop = StopRequest(local_ray.wait_for_loss)
        try:
            _iterate(training, stop)
        finally:
            stop.done()
        if training.finished and training.saved:
            _summarise(training)
            return
    point = f"from {training.checkpoint}" if training.checkpoint else "from the start"
    print(f"Stopped. --resume continues {point}", file=sys.stderr)
    raise typer.Exit(128 + stop.signal)


def _iterate(training: Training, stop: StopRequest) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    train, console = training.file.train, Console(stderr=True, highlight=False, soft_wrap=True)

    def done() -> int:
        return training.iteration if train.iterations else training.env_steps

    def held_out(found: Evaluation) -> str:
        return f"{'normalised ' * found.normalized}held-out return {found.mean:.3g}"

    if found := training.evaluate_if_due():
        when = f"iteration {training.iteration}" if training.iteration else "before training"
        console.print(f"{when}, {held_out(found)}")
    figure = "normalised " * training.algorithm.curriculum.status(top=0).normalized + "train return"
    columns = (BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(
            "starting", total=train.iterations or train.total_steps, completed=done()
        )
        for step in training.iterate(lambda: bool(stop.signal)):
            line = (
                f"iteration {step.iteration}{f'/{train.iterations}' if train.iterations else ''}, "
                f"{step.env_steps:,} steps, {figure} {common.number(step.metrics['train_return'])}"
            )
            bar.update(task, completed=done(), description=line)
            if step.evaluation:
                console.print(f"{line}, {held_out(step.evaluation)}")
            elif not console.is_terminal:
                console.print(line)


def _summarise(training: Training) -> None:
    run = training.algorithm.curriculum
    status = run.status(top=8)
    swept = training.folder.sweep_steps()
    apart = f", and {swept:,} more in sweeps" if swept else ""
    common.show(
        f"Trained {training.iteration} iterations ({training.env_steps:,} steps{apart}). "
        f"Checkpoint: {training.checkpoint}",
        f"{status.episodes:,} episodes on {status.levels_seen:,} of {status.levels:,} levels"
        f"{', with any that the run before had on them' if training.start_from else ''}. "
        "The most favoured levels, by their chance in the next draw:",
        common.level_table(status.top_levels, scores=bool(run.config.strategy.learner_score())),
    )
    if evaluations := training.folder.evaluations.rows():
        first, last = evaluations[0], evaluations[-1]
        shown = [first, last] if first["iteration"] == "0" and first is not last else [last]
        common.show("", *map(_held_out, shown))


def _held_out(row: dict[str, str]) -> str:
    when = "before training" if row["iteration"] == "0" else f"after iteration {row['iteration']}"
    mean, *ends = (float(row[column]) for column in ("mean", "low", "high") if row[column])
    interval = " (95% interval {:.3g} to {:.3g})".format(*ends) if ends else ""
    figure = "Normalised held-out return" if row["normalized"] == "1" else "Held-out return"
    return f"{figure} {when}: {mean:.3g}{interval}"
