from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedsched.cli import common

if TYPE_CHECKING:
    from seedsched.experiments.summary import Comparison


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
    from seedsched.config.config_file import ConfigFile
    from seedsched.experiments import comparison
    from seedsched.rllib.commands.compare import train_all

    local_ray.quiet_rllib()
    if strategies is None:
        own = ConfigFile.load(file, overrides or ()).curriculum.strategy.name
        strategies = f"uniform,{'frontier' if own == 'uniform' else own}"
    names = [name.strip() for name in strategies.split(",") if name.strip()]
    trials = comparison.list_trials(
        file, names, range(first_seed, first_seed + seeds), out, overrides or ()
    )
    try:
        train_all(trials, out, ray_address)
    except KeyboardInterrupt:
        done = sum(trial.is_finished() for trial in trials)
        print(
            f"Stopped with {done} of {len(trials)} runs finished. The same command continues.",
            file=sys.stderr,
        )
        raise
    _show(comparison.write_summary(trials, out))
    common.show(f"Wrote {out / 'summary.json'}. Next: seedsched report {out}")


def _show(summary: dict[str, Comparison]) -> None:
    from seedsched.experiments.verdict import interval_text, verdicts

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
        common.show("", f"{verdict.answer} {verdict.reason}")
