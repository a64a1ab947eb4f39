from __future__ import annotations

import importlib.util

from seedsched.cli import common


def check(
    file: common.ConfigFile, overrides: common.Overrides = None, json: common.Json = False
) -> None:
    """Validate a config, and list its levels."""
    from seedsched.config.run_file import RunFile
    from seedsched.core.games import GAMES
    from seedsched.core.levels import game_label

    loaded = RunFile.load(file, overrides or ())
    config, train = loaded.curriculum, loaded.train
    # Importing RLlib takes seconds, so it is asked only about what it alone can judge.
    if train.model_fields_set & {"config", "algorithm", "make_env"} and _installed("ray", "torch"):
        from seedsched.errors import MissingDependencyError
        from seedsched.rllib.from_file import build_config
        from seedsched.training import local_ray

        local_ray.quiet_rllib()
        common.allow_local_imports()
        try:
            build_config(loaded)
        except MissingDependencyError as error:
            common.warn(f"this machine cannot train it: {error}")
    elif (
        any(pool.env_name not in GAMES for pool in config.levels)
        and not train.make_env
        and _installed("gymnasium")
    ):
        from seedsched.envs.recipe import Recipe, samples_of

        Recipe().engine(samples_of(config.level_set()), 1).close()

    if json:
        fields = ("env_name", "distribution_mode", "start_level")
        levels = [
            {field: getattr(level, field) for field in fields} for level in config.level_set()
        ]
        common.print_json(config.to_dict() | {"levels": levels})
        return
    count = sum(pool.size for pool in config.levels)
    print(
        f"{file} is valid: {count} levels of a budget of {config.budget}, "
        f"strategy {config.strategy.name}"
    )
    for pool in config.levels:
        seeds = pool.start_levels()
        print(
            f"  {game_label(*pool.game)}: {pool.size} levels, from {seeds.min()} to {seeds.max()}"
        )


def _installed(*packages: str) -> bool:
    try:
        return all(map(importlib.util.find_spec, packages))
    except (ImportError, ValueError):
        return False
