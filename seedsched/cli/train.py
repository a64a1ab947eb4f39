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
_SIGNAL_EXIT_BASE = 128  # as in a shell, the exit status is this plus the signal's number


class Inexact(str, enum.Enum):
    refuse = "refuse"
    allow = "allow"


def train(
    file: common.ConfigPath,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The run folder, for logs and checkpoints.")
    ],
    iterations: Annotated[
        int | None, typer.Option(min=1, help="The total iterations, including any before a resume.")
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
        typer.Option(
            metavar="HOST:PORT", help="Use this daemon instead of starting a private daemon."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Seed the curriculum and RLlib.")] = None,
    overrides: common.Overrides = None,
    inexact: Annotated[
        Inexact | None,
        typer.Option(help="What to do if a resumed run could differ from an uninterrupted run."),
    ] = None,
    ray_address: common.RayAddress = None,
) -> None:
    """Train with RLlib, on levels from the curriculum."""
    from seedsched.config.config import ConfigFile
    from seedsched.rllib import local_ray

    changes = list(overrides or ())
    if iterations is not None:
        changes.append(f"train.iterations={iterations}")
    if seed is not None:
        changes.append(f"curriculum.seed={seed}")
    if inexact is not None:
        changes.append(f"train.inexact={inexact.value}")
    config_file = ConfigFile.load(file, changes)
    if seed is not None and "seed" in config_file.train.config:  # or RLlib would keep the file's
        config_file = ConfigFile.load(file, [*changes, f"train.config.seed={seed}"])
    local_ray.prepare(ray_address)
    common.allow_local_imports()
    from seedsched.rllib.train import TrainingJob

    local_ray.quiet_rllib()
    training = TrainingJob(config_file, out, resume=resume, address=address, start_from=start_from)
    if resume and training.checkpoint:
        print(f"Resuming from {training.checkpoint}", file=sys.stderr)
    elif resume:
        print("Resuming from the start: there is no checkpoint", file=sys.stderr)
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
    resume_point = training.checkpoint or "the start"
    print(f"Stopped. --resume continues from {resume_point}", file=sys.stderr)
    raise typer.Exit(_SIGNAL_EXIT_BASE + stop.signal)


def _iterate(training: TrainingJob, stop: StopRequest) -> None:
    """Train until the run ends or is stopped, and show the progress on stderr."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    settings = training.file.train
    console = Console(stderr=True, highlight=False, soft_wrap=True)

    def completed() -> int:
        return training.iteration if settings.iterations else training.env_steps

    evaluation = training.evaluate_if_due()
    if evaluation:
        when = f"iteration {training.iteration}" if training.iteration else "before training"
        console.print(f"{when}, {_evaluation_text(evaluation)}")
    normalized = training.algorithm.curriculum.status(top=0).normalized
    label = common.return_label("train return", normalized)
    out_of = f"/{settings.iterations}" if settings.iterations else ""
    total = settings.iterations or settings.total_steps
    columns = (BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=total, completed=completed())
        for step in training.iterate(lambda: bool(stop.signal)):
            line = (
                f"iteration {step.iteration}{out_of}, {step.env_steps:,} steps, "
                f"{label} {common.number(step.metrics['train_return'])}"
            )
            bar.update(task, completed=completed(), description=line)
            if step.evaluation:
                console.print(f"{line}, {_evaluation_text(step.evaluation)}")
            elif not console.is_terminal:
                console.print(line)


def _evaluation_text(evaluation: Evaluation) -> str:
    return f"{common.return_label('held-out return', evaluation.normalized)} {evaluation.mean:.3g}"


def _summarise(training: TrainingJob) -> None:
    run = training.algorithm.curriculum
    status = run.status(top=8)
    steps = f"{training.env_steps:,} steps"
    sweep_steps = training.folder.sweep_steps()
    if sweep_steps:
        steps += f", and {sweep_steps:,} more in sweeps"
    episodes = f"{status.episodes:,} episodes on {status.levels_seen:,} of {status.levels:,} levels"
    if training.start_from:
        episodes += ", including any episodes of the earlier run on these levels"
    has_scores = bool(run.config.strategy.learner_score())
    common.show(
        f"Trained {training.iteration} iterations ({steps}). Checkpoint: {training.checkpoint}",
        f"{episodes}. The most favoured levels, by their chance in the next draw:",
        common.level_table(status.top_levels, with_scores=has_scores),
    )

    evaluations = training.folder.evaluations.rows()
    if not evaluations:
        return
    common.show("")
    if len(evaluations) > 1 and evaluations[0]["iteration"] == "0":
        common.show(_logged_evaluation_text(evaluations[0]))
    common.show(_logged_evaluation_text(evaluations[-1]))


def _logged_evaluation_text(row: dict[str, str]) -> str:
    """Describe a row of evaluations.csv."""
    label = "Normalised held-out return" if row["normalized"] == "1" else "Held-out return"
    when = "before training" if row["iteration"] == "0" else f"after iteration {row['iteration']}"
    text = f"{label} {when}: {float(row['mean']):.3g}"
    if row["low"] and row["high"]:
        text += f" (95% interval {float(row['low']):.3g} to {float(row['high']):.3g})"
    return text


class StopRequest:
    """Handles SIGINT and SIGTERM during training.

    The first signal ends the run after its current iteration, with a checkpoint. A second signal
    ends the run at once.
    """

    def __init__(self, wait_for_ray_loss: Callable[[], None]) -> None:
        """Take over both signals. `wait_for_ray_loss` returns once Ray or a node has gone."""
        self.signal = 0  # the first signal's number, once there has been a signal
        self._signal_time = 0.0
        self._wait_for_ray_loss = wait_for_ray_loss
        self._training = True
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal = signal_number
            self._signal_time = time.monotonic()
            print("\nStopping after this iteration. Ctrl-C again stops now.", file=sys.stderr)
            threading.Thread(target=self._exit_if_ray_stops, daemon=True).start()
            return
        seconds_since_first = time.monotonic() - self._signal_time
        if signal_number == signal.SIGINT or seconds_since_first > _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def done(self) -> None:
        """Note that no iteration is running any more, so stopping Ray loses nothing."""
        self._training = False

    def _exit_if_ray_stops(self) -> None:
        self._wait_for_ray_loss()
        if not self._training:
            return
        print(
            "Ray was stopped too, so this iteration is lost. --resume continues from the last "
            "checkpoint",
            file=sys.stderr,
            flush=True,
        )
        os._exit(_SIGNAL_EXIT_BASE + self.signal)  # any call on Ray would now wait for a minute


def compare(
    file: common.ConfigPath,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="Where to write a run folder for each strategy and seed."),
    ],
    strategies: Annotated[
        str | None,
        typer.Option(
            help="Strategy names or module:Class, with any options, as in "
            "uniform,plr:temperature=1. [default: uniform and the config's strategy; uniform and "
            "frontier if the config has uniform]"
        ),
    ] = None,
    games: Annotated[
        str | None,
        typer.Option(help="Procgen games, or `all`. Each in turn replaces the config's game."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each strategy.")] = 5,
    first_seed: Annotated[int, typer.Option(min=0, help="The seed of the first run.")] = 0,
    overrides: common.Overrides = None,
    ray_address: common.RayAddress = None,
) -> None:
    """Compare strategies on the same held-out levels.

    Each strategy trains on several seeds. Run the command again to resume, or to add more runs.
    """
    from seedsched.rllib import local_ray

    local_ray.prepare(ray_address)
    common.allow_local_imports()
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")  # each run has its own logs
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # Tune's banner names a scratch folder
    from seedsched.config.config import ConfigFile
    from seedsched.experiments.trials import list_trials, write_summary
    from seedsched.rllib.train import train_all

    local_ray.quiet_rllib()
    if strategies is None:
        configured = ConfigFile.load(file, overrides or ()).curriculum.strategy.name
        rival = "frontier" if configured == "uniform" else configured
        strategies = f"uniform,{rival}"
    game_names = _parse_games(games)
    run_seeds = range(first_seed, first_seed + seeds)
    strategy_names = common.split_commas(strategies)
    trials = list_trials(file, strategy_names, run_seeds, out, overrides or (), game_names)
    if game_names:  # import now, so that a missing extra shows before the training
        from seedsched.experiments.study import load_study
        from seedsched.experiments.tables import markdown
    try:
        train_all(trials, out, ray_address)
    except KeyboardInterrupt:
        finished = sum(trial.is_finished() for trial in trials)
        print(
            f"Stopped with {finished} of {len(trials)} runs finished. The same command continues.",
            file=sys.stderr,
        )
        raise
    if game_names:
        for game in game_names:
            write_summary([trial for trial in trials if trial.game == game], out / game)
        print(markdown(load_study([trial.folder for trial in trials])))
        common.show(
            f"Next: seedsched report {out}. For a paper, add --table latex --figures figures"
        )
    else:
        _show_comparison(write_summary(trials, out))
        common.show(f"Wrote {out / 'summary.json'}. Next: seedsched report {out}")


def _parse_games(text: str | None) -> list[str]:
    if text is None:
        return []
    if text.strip().lower() == "all":
        return list(GAMES)
    games = common.split_commas(text.lower())
    if not games:
        games = [text]  # blank, and so refused below
    for game in games:
        if game not in GAMES:
            raise ConfigError(f"--games: unknown game {game!r}; {suggest(game, GAMES)}")
    return list(dict.fromkeys(games))


def _show_comparison(summary: dict[str, Comparison]) -> None:
    from seedsched.experiments.summary import interval_text, verdicts

    first = next(iter(summary.values()))  # every trial plays the same levels
    mean_label = common.return_label("held-out mean", first["normalized"])
    columns = ["strategy", mean_label, "95% interval", "IQM", "95% interval"]
    columns += ["beats uniform", "worst tenth"]
    return_rows = [
        (
            name,
            common.number(figures["mean"]),
            interval_text(figures["mean_interval"]) or "-",
            common.number(figures["iqm"]),
            interval_text(figures["iqm_interval"]) or "-",
            common.number(figures["probability_of_beating_uniform"], ".0%"),
            common.number(figures["worst_tenth"]),
        )
        for name, figures in summary.items()
    ]
    common.show(common.table(columns, return_rows))

    columns = ["ranking", "speed-up", "95% interval", "training speed-up", "95% interval"]
    speedup_rows = [
        (
            f"{figures['rank']}. {name}",
            common.number(figures["speedup"], ".2f"),
            interval_text(figures["speedup_interval"]) or "-",
            common.number(figures["train_speedup"], ".2f"),
            interval_text(figures["train_speedup_interval"]) or "-",
        )
        for name, figures in sorted(summary.items(), key=lambda item: item[1]["rank"])
    ]
    common.show("", common.table(columns, speedup_rows))

    pools = first["pools"]
    if len(pools) > 1:
        columns = ["pool", "strategy", "held-out mean", "95% interval", "worst tenth"]
        pool_rows = [
            (
                pool,
                name,
                common.number(figures["pools"][pool]["mean"]),
                interval_text(figures["pools"][pool]["mean_interval"]) or "-",
                common.number(figures["pools"][pool]["worst_tenth"]),
            )
            for pool in pools
            for name, figures in summary.items()
        ]
        common.show("", common.table(columns, pool_rows))
    for verdict in verdicts(summary):
        common.show("", f"{verdict.answer} {verdict.reason} {verdict.speed}".rstrip())
