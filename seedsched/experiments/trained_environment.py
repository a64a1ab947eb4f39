"""Finds the environment that a run was trained in, so that an evaluation plays the same."""

from __future__ import annotations

import dataclasses

from seedsched.core.environment import EnvironmentSpec
from seedsched.envs.recipe import Recipe
from seedsched.errors import InvalidArgumentError
from seedsched.run.training import Training


def as_in_training(given: Recipe, training: Training) -> Recipe:
    """Return `given`, with all that it leaves out as the run's environments have it."""
    specs = {text: EnvironmentSpec.from_json(text) for text in training.environments}
    recipes = [_completed(given, spec, training.recipes.get(text)) for text, spec in specs.items()]
    if len({recipe.spec(training.ever).to_json() for recipe in recipes}) > 1:
        listed = "; ".join(map(str, specs.values()))
        raise InvalidArgumentError(
            f"the run's environments were not all built alike ({listed}). Say which to evaluate "
            "in, with env_config=, make_env= or wrap="
        )
    return recipes[0] if recipes else given


def _completed(given: Recipe, spec: EnvironmentSpec, built_here: Recipe | None) -> Recipe:
    if given.make_env and not spec.make_env:
        return given  # the function stands for the whole environment
    trained = built_here or Recipe(dict(spec.options))
    recipe = dataclasses.replace(
        trained,
        options=trained.options | given.options,
        make_env=given.make_env or trained.make_env,
        wrap=given.wrap or trained.wrap,
        render_mode=None,
    )
    missing = [f"env_config[{name!r}]" for name in spec.opaque if name not in recipe.options]
    missing += ["make_env="] if spec.make_env and not recipe.make_env else []
    missing += ["wrap="] if spec.wrap and not recipe.wrap else []
    if missing:
        raise InvalidArgumentError(
            f"the run's environments were built in another process, with {spec}. A run stores no "
            f"code, so pass {' and '.join(missing)} as in training"
        )
    return recipe
