from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common


def replay(
    path: common.Checkpoint,
    level: Annotated[
        str, typer.Option("--level", "--start-level", help="A start_level, or a task's name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The GIF file.")] = Path(
        "replay.gif"
    ),
    env_name: Annotated[str | None, typer.Option(help="If the run mixes games.")] = None,
    distribution_mode: Annotated[str | None, typer.Option(help="If the run mixes modes.")] = None,
    greedy: common.Greedy = False,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the sampled actions.")] = 0,
) -> None:
    """Save a GIF of a checkpoint playing one level."""
    common.prepare_checkpoint(path)
    from seedsched.evaluation import load_policy
    from seedsched.experiments.film import save_gif

    policy = load_policy(path, greedy=greedy, seed=seed)
    chosen = policy.arena.level(level, env_name, distribution_mode)
    played = save_gif(policy.player(), policy.arena.recipe, chosen, output)
    print(
        f"Wrote {output}: {played.level}, return {played.episode_return:g} in {played.length} steps"
    )
