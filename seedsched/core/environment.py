"""What a run stores of how its environments were built."""

from __future__ import annotations

import json
from collections.abc import Mapping

import pydantic

from seedsched import tokens
from seedsched.core.games import GAMES
from seedsched.core.levels import LevelSet
from seedsched.core.limits import MAX_ENVIRONMENT_BYTES
from seedsched.core.validation import Model, keywords
from seedsched.errors import ConfigError, InvalidArgumentError

REUSE_OPTION = "reuse_env"  # the user vouches that `reset` forgets everything
LIMIT_OPTION = "max_episode_steps"
_LONGEST_VALUE = 256  # as JSON
_PROCGEN_SPEED = ("num_threads", "cache_bytes")
_PROCGEN_DEFAULTS = {"center_agent": True, "use_backgrounds": True, "engine": "auto"}  # else false


class EnvironmentSpec(Model):
    """How environments were built. Code is only named, so that a run never holds or runs any."""

    model_config = pydantic.ConfigDict(allow_inf_nan=True)

    options: dict[str, pydantic.JsonValue] = pydantic.Field({})  # those that change what is played
    opaque: tuple[str, ...] = ()  # the names of other options, whose values are not plain data
    make_env: str | None = None
    wrap: str | None = None
    # The surroundings: what training put around seedsched's environment.
    cut_at: int | None = None  # the steps after which a wrapper or a loop cut the episodes
    # Those that changed what a Stable-Baselines3 model saw or did. None if none has trained.
    wrappers: tuple[str, ...] | None = None
    recurrent: bool = False  # whether that model has a memory

    @classmethod
    def of(cls, levels: LevelSet, options: Mapping[str, object]) -> EnvironmentSpec:
        """Describe the environment that these options of `LevelEnv` build for `levels`."""
        return cls.of_game(levels.pools[0].env_name, options)

    @classmethod
    def of_game(
        cls,
        env_name: str,
        options: Mapping[str, object],
        make_env: object = None,
        wrap: object = None,
        cut_at: int | None = None,
    ) -> EnvironmentSpec:
        kept = {name: options[name] for name in sorted(options) if name != REUSE_OPTION}
        if env_name in GAMES:
            kept = {
                name: value
                for name, value in kept.items()
                if name not in _PROCGEN_SPEED and value != _PROCGEN_DEFAULTS.get(name, False)
            }
        plain = {name: value for name, value in kept.items() if _is_plain(name, value)}
        return cls(
            options=plain,
            opaque=[name for name in kept if name not in plain],
            make_env=_name_of(make_env),
            wrap=_name_of(wrap),
            cut_at=cut_at,
        )

    def without_surroundings(self) -> EnvironmentSpec:
        return self.model_copy(update={"cut_at": None, "wrappers": None, "recurrent": False})

    def __str__(self) -> str:
        parts = [f"{name}={value!r:.60}" for name, value in self.options.items()]
        parts += [f"{name}=..." for name in self.opaque]
        parts += [f"{key}={name}" for key in ("make_env", "wrap") if (name := getattr(self, key))]
        return ", ".join(parts) or "no options"

    def to_json(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> EnvironmentSpec:
        try:
            if len(text) > MAX_ENVIRONMENT_BYTES:
                raise ValueError(f"it is longer than {MAX_ENVIRONMENT_BYTES:,} characters")
            return cls(**keywords(json.loads(text), "it"))
        except (ValueError, RecursionError, ConfigError) as error:
            raise InvalidArgumentError(f"this describes no environment: {error}") from None

    def repeats(self, training: EnvironmentSpec) -> bool:
        """Return whether this may be the environment of `training`.

        Functions cannot be compared.
        """
        if self.make_env and not training.make_env:
            return True
        cut = {LIMIT_OPTION: None} if training.cut_at else {}  # the option may stand for the cut
        same_options = (
            self.options | cut == training.options | cut and self.opaque == training.opaque
        )
        lacks_function = (training.make_env and not self.make_env) or (
            training.wrap and not self.wrap
        )
        return same_options and not lacks_function


def _is_plain(name: str, value: object) -> bool:
    """Return whether JSON gives it back as it is, and it is no secret.

    A tuple would become a list.
    """
    try:
        short = len(json.dumps(value)) <= _LONGEST_VALUE
    except (TypeError, ValueError):
        return False
    return short and repr(tokens.redacted({name: value})) == repr({name: value})


def _name_of(function: object) -> str | None:
    """Return a function's name without its module, which differs in a script's subprocesses."""
    if function is None:
        return None
    function = getattr(function, "func", function)  # a partial
    return str(getattr(function, "__name__", type(function).__name__))
