"""`seedsched train` and `seedsched compare`."""

from __future__ import annotations

import enum
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer

from seedsched.cli import common
from seedsched.core.games import GAMES
from seedsched.errors import ConfigError, suggest

if TYPE_CHECKING:
    from seedsched.evaluation.results import Evaluation
    from seedsched.experiments.summary import Comparison
    from seedsched.rllib.train import TrainingJob

_SAME_SIGNAL_SECONDS = 1  # Slurm and a job's own script may each pass on one SIGTERM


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
    from seedsched.config.config import ConfigFile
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
    from seedsched.rllib.train import TrainingJob

    local_ray.quiet_rllib()
    training = TrainingJob(loaded, out, resume=resume, address=address, start_from=start_from)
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


def _iterate(training: TrainingJob, stop: StopRequest) -> None:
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


def _summarise(training: TrainingJob) -> None:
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


class StopRequest:
    """The first signal ends the run after its iteration, with a checkpoint; a second, at once."""

    def __init__(self, wait_for_loss: Callable[[], None]) -> None:
        """Take over both signals. `wait_for_loss` returns once the iteration cannot be finished."""
        self.signal, self._since, self._wait_for_loss = 0, 0.0, wait_for_loss
        self._training = True
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
            print("\nStopping after this iteration. Ctrl-C again stops now.", file=sys.stderr)
            threading.Thread(target=self._exit_on_loss, daemon=True).start()
        elif number == signal.SIGINT or time.monotonic() - self._since > _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def done(self) -> None:
        """Note that no iteration is running any more, so that Ray may go."""
        self._training = False

    def _exit_on_loss(self) -> None:
        self._wait_for_loss()
        if not self._training:
            return
        print(
            "Ray was stopped too, so this iteration is lost. --resume continues from the last "
            "checkpoint",
            file=sys.stderr,
            flush=True,
        )
        os._exit(128 + self.signal)  # any call on Ray would now wait for a minute


def compare(
    file: common.ConfigPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a run folder for each trial.")],
    strategies: Annotated[
        str | None,
        typer.Option(
            help="Names or module:Class, each with any :option=value. [default: uniform, and the "
            "file's own; or frontier, if that is uniform too]"
        ),
    ] = None,
    games: Annotated[
        str | None,
        typer.Option(help="Procgen games, or `all`. Each in turn replaces the file's own."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each strategy.")] = 5,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    overrides: common.Overrides = None,
    ray_address: common.RayAddress = None,
) -> None:
    """Compare strategies by held-out return, over several seeds. Run it again to resume."""
    from seedsched.rllib import local_ray

    local_ray.prepare(ray_address)
    common.allow_local_imports()
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")  # each run has its own logs
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # its banner names a scratch folder
    from seedsched.config.config import ConfigFile
    from seedsched.experiments.trials import list_trials, write_summary
    from seedsched.rllib.train import train_all

    local_ray.quiet_rllib()
    if strategies is None:
        own = ConfigFile.load(file, overrides or ()).curriculum.strategy.name
        strategies = f"uniform,{'frontier' if own == 'uniform' else own}"
    chosen, numbers = _games(games), range(first_seed, first_seed + seeds)
    trials = list_trials(file, common.listed(strategies), numbers, out, overrides or (), chosen)
    if chosen:  # before the training, in case that its extra is missing
        from seedsched.experiments.study import load_study
        from seedsched.experiments.tables import markdown
    try:
        train_all(trials, out, ray_address)
    except KeyboardInterrupt:
        done = sum(trial.is_finished() for trial in trials)
        print(
            f"Stopped with {done} of {len(trials)} runs finished. The same command continues.",
            file=sys.stderr,
        )
        raise
    for game in chosen:
        write_summary([trial for trial in trials if trial.game == game], out / game)
    if chosen:
        print(markdown(load_study([trial.folder for trial in trials])))
        common.show(f"Next: seedsched report {out}, perhaps with --table latex --figures figures")
    else:
        _show_comparison(write_summary(trials, out))
        common.show(f"Wrote {out / 'summary.json'}. Next: seedsched report {out}")


def _games(text: str | None) -> list[str]:
    if text is None:
        return []
    games = [*GAMES] if text.strip().lower() == "all" else common.listed(text.lower())
    for game in set(games or [text]) - GAMES.keys():
        raise ConfigError(f"--games: unknown game {game!r}; {suggest(game, GAMES)}")
    return list(dict.fromkeys(games))


def _show_comparison(summary: dict[str, Comparison]) -> None:
    from seedsched.experiments.summary import interval_text, verdicts

    rows = (
        (
            name,
            common.number(found["mean"]),
            interval_text(found["mean_interval"]) or "-",
            common.number(found["iqm"]),
            interval_text(found["iqm_interval"]) or "-",
            common.number(found["probability_of_beating_uniform"], ".0%"),
            common.number(found["worst_tenth"]),
        )
        for name, found in summary.items()
    )
    first = next(iter(summary.values()))  # every trial plays the same levels
    mean = "normalised held-out mean" if first["normalized"] else "held-out mean"
    columns = ["strategy", mean, "95% interval", "IQM", "95% interval", "beats uniform"]
    common.show(common.table([*columns, "worst tenth"], rows))

    speeds = (
        (
            f"{found['rank']}. {name}",
            common.number(found["speedup"], ".2f"),
            interval_text(found["speedup_interval"]) or "-",
            common.number(found["train_speedup"], ".2f"),
            interval_text(found["train_speedup_interval"]) or "-",
        )
        for name, found in sorted(summary.items(), key=lambda item: item[1]["rank"])
    )
    columns = ["ranking", "speed-up", "95% interval", "training speed-up", "95% interval"]
    common.show("", common.table(columns, speeds))

    pools = first["pools"]
    if len(pools) > 1:
        pool_rows = (
            (
                pool,
                name,
                common.number(found["pools"][pool]["mean"]),
                interval_text(found["pools"][pool]["mean_interval"]) or "-",
                common.number(found["pools"][pool]["worst_tenth"]),
            )
            for pool in pools
            for name, found in summary.items()
        )
        columns = ["pool", "strategy", "held-out mean", "95% interval", "worst tenth"]
        common.show("", common.table(columns, pool_rows))
    for verdict in verdicts(summary):
        common.show("", f"{verdict.answer} {verdict.reason} {verdict.speed}".rstrip())
