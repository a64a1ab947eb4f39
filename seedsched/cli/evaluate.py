from __future__ import annotations

import contextlib
import sys
from typing import Annotated

import typer

import seedsched
from seedsched.cli import common


def evaluate(
    path: common.Checkpoint,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="[default: 100, or one for each level given]")
    ] = None,
    levels: Annotated[
        str, typer.Option(help="held_out, train, a level file, seeds such as 0-9,17, or tasks.")
    ] = "held_out",
    greedy: common.Greedy = False,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the sampled actions.")] = 0,
    num_envs: Annotated[int, typer.Option(min=1, help="Changes only the speed.")] = 16,
    gap: Annotated[
        bool, typer.Option(help="Play training levels too, for the train-test gap.")
    ] = True,
    json: common.Json = False,
) -> None:
    """Play a checkpoint, on held-out levels by default."""
    common.prepare_checkpoint(path)
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        result = seedsched.evaluate(
            path, episodes, levels=levels, greedy=greedy, seed=seed, num_envs=num_envs, gap=gap
        )
    if json:
        common.print_json(result.to_dict())
        return
    interval = (
        " (95% interval {:.4g} to {:.4g})".format(*result.interval) if result.interval else ""
    )
    figure = "normalised return" if result.normalized else "mean return"
    print(f"{figure:<18} {result.mean:.4g}{interval}, over {len(result.returns)} episodes")
    for label, value in (
        ("worst tenth", result.worst_tenth),
        ("normalised return", None if result.normalized else result.normalized_return),
        ("on training levels", result.train_mean),
        ("train-test gap", result.gap),
    ):
        if value is not None:
            print(f"{label:<18} {value:.4g}")
    if result.look_alikes:
        print(
            f"{result.look_alikes} of the {len(set(result.levels))} held-out levels start exactly "
            "as a training level does"
        )
    if len(result.pools) > 1:
        rows = (
            (
                name,
                pool.episodes,
                common.number(pool.mean, ".4g"),
                common.number(pool.worst_tenth, ".4g"),
                common.number(pool.success_rate, ".0%"),
            )
            for name, pool in result.pools.items()
        )
        common.show("", common.table(["pool", "episodes", "mean", "worst tenth", "solved"], rows))
