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
_LONGEST_VALUE = 256  # characters of JSON, in a stored option
_PROCGEN_SPEED_OPTIONS = ("num_threads", "cache_bytes")  # these do not change what is played
# Every other option of Procgen is False by default.
_PROCGEN_DEFAULTS = {"center_agent": True, "use_backgrounds": True, "engine": "auto"}


class EnvironmentSpec(Model):
    """How environments were built. Code is only named, so that a run never holds or runs any."""

    model_config = pydantic.ConfigDict(allow_inf_nan=True)

    # The options that change what is played.
    options: dict[str, pydantic.JsonValue] = pydantic.Field({})
    opaque: tuple[str, ...] = ()  # the names of other options, whose values are not plain data
    make_env: str | None = None
    wrap: str | None = None
    # The surroundings: what training put around seedsched's environment.
    cut_at: int | None = None  # the steps after which a wrapper or a loop cut the episodes
    # The wrappers that changed what a Stable-Baselines3 model saw or did. None if no such model
    # has trained.
    wrappers: tuple[str, ...] | None = None
    recurrent: bool = False  # whether the Stable-Baselines3 model is recurrent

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
            kept = {name: value for name, value in kept.items() if _changes_procgen(name, value)}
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
        if self.make_env:
            parts.append(f"make_env={self.make_env}")
        if self.wrap:
            parts.append(f"wrap={self.wrap}")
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
        """Return whether this environment may be the same as the `training` environment.

        Functions cannot be compared, so only their presence counts.
        """
        if self.make_env and not training.make_env:
            return True
        if training.make_env and not self.make_env:
            return False
        if training.wrap and not self.wrap:
            return False
        # If training cut its episodes from outside, the limit option may stand in for that cut.
        ignored = {LIMIT_OPTION: None} if training.cut_at else {}
        same_options = (self.options | ignored) == (training.options | ignored)
        return same_options and self.opaque == training.opaque


def _changes_procgen(name: str, value: object) -> bool:
    """Return whether an option makes a Procgen game differ from its default."""
    return name not in _PROCGEN_SPEED_OPTIONS and value != _PROCGEN_DEFAULTS.get(name, False)


def _is_plain(name: str, value: object) -> bool:
    """Return whether an option can be stored: its value is short, no secret, and survives JSON.

    A tuple does not survive, because it would come back as a list.
    """
    try:
        is_short = len(json.dumps(value)) <= _LONGEST_VALUE
    except (TypeError, ValueError):
        return False
    option = {name: value}
    return is_short and repr(tokens.redacted(option)) == repr(option)


def _name_of(function: object) -> str | None:
    """Return a function's name without its module, which differs in a script's subprocesses."""
    if function is None:
        return None
    function = getattr(function, "func", function)  # unwraps a functools.partial
    return str(getattr(function, "__name__", type(function).__name__))
