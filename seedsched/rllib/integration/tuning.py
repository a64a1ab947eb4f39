"""What Ray Tune changes: it searches over a curriculum's options, and gives trials their seeds."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars

from seedsched.config.curriculum import Config, ConfigLike
from seedsched.config.pools import expand_pools
from seedsched.core.sequence import derive
from seedsched.repro import generators

_VARIANTS_CHECKED = 32


def _is_searched(value: object) -> bool:
    _, sampled, grids = parse_spec_vars({"value": value})
    return bool(sampled or grids)


def stored_form(curriculum: ConfigLike) -> tuple[dict[str, Any], list[Config]]:
    """The curriculum as an RLlib config keeps it, and the curricula that it can turn into.

    It has a `seed` only if the user gave one.
    """
    if not isinstance(curriculum, Mapping) or not _is_searched(_without_seed_lists(curriculum)):
        config = Config.of(curriculum)
        stored = config.to_dict()
        if "seed" not in config.model_fields_set:
            del stored["seed"]
        return stored, [config]
    stored = dict(curriculum)
    if not _is_searched(stored.get("levels")):  # trials run in other folders
        stored["levels"] = expand_pools(stored.get("levels"), Path())
    with generators.preserved():
        variants = itertools.islice(generate_variants({"curriculum": stored}), _VARIANTS_CHECKED)
        return stored, [Config.of(variant["curriculum"]) for _, variant in variants]


def _without_seed_lists(value: object) -> object:
    """Tune would take seconds to look through a million seeds."""
    if isinstance(value, Mapping):
        return {key: _without_seed_lists(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_seed_lists(item) for item in value if not isinstance(item, int)]
    return value


def is_unseeded(config: AlgorithmConfig) -> bool:
    return config.seed is None and "seed" not in config.curriculum


def trial_seed(trial_name: str | None) -> int:
    """The seed of a job that was given none: 0, or under Tune one for each trial."""
    return 0 if trial_name is None else derive("trial", trial_name) % 2**31


def record_seed(config: AlgorithmConfig, seed: int) -> None:
    """Changes even a frozen config, from which results and checkpoints then take the seed."""
    vars(config).update(seed=seed % 2**31, curriculum=config.curriculum | {"seed": seed})
