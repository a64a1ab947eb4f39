"""Every error and warning that seedsched raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_CHOICES_LISTED = 30  # in a message about an unknown word


class SeedschedError(Exception):
    """Base of all errors. The message names the cause and, where one exists, the fix."""


class ConfigError(SeedschedError):
    """A config, a level file, an option, or what a strategy returned is not valid.

    Attributes:
        path: The key that is at fault, such as "levels[0].seeds"; empty if it is unknown.
    """

    def __init__(self, message: str = "", path: str = "") -> None:
        super().__init__(message)
        self.path = path


class InvalidArgumentError(SeedschedError, ValueError):
    """A call got a value that it cannot use. Nothing was changed."""


class SnapshotError(SeedschedError):
    """A snapshot, checkpoint or saved state is damaged, foreign or too new."""


class MissingDependencyError(SeedschedError, ImportError):
    """An extra or a system library is not installed."""


class RunNotFoundError(SeedschedError):
    """The daemon has no run of the given name."""


class RunExistsError(SeedschedError):
    """The name or folder belongs to another run."""


class FencedError(SeedschedError):
    """The handle was replaced: by a restore, or by a newer worker of the same number."""


class LimitError(SeedschedError):
    """A request is past one of the documented limits."""


class StorageError(SeedschedError):
    """State could not be read from disk or written to it, or the daemon has set the run aside."""


class AuthenticationError(SeedschedError):
    """The daemon refused the token."""


class DaemonError(SeedschedError):
    """The daemon could not start, or failed on a call."""


class DaemonUnavailableError(DaemonError):
    """The daemon did not answer within the client's timeout."""


class WorkersMissingError(SeedschedError, TimeoutError):
    """Other workers did not finish the round within the `timeout` of `finish_round`."""


class InexactError(SeedschedError):
    """The resumed run would differ from a run that was never interrupted."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(f"{reason}. {fix}" if fix else reason)
        self.reason = reason


class OtherSettingsError(SnapshotError, InexactError):
    """A state was saved with settings that differ from the current settings."""


class SeedschedWarning(UserWarning):
    """Something is going wrong that would otherwise pass unnoticed."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the nearest choice, or all of them."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(str(word)[:100].lower(), options, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    if not options:
        return "there is nothing to choose from"
    listed = ", ".join(options[:_CHOICES_LISTED])
    if len(options) > _CHOICES_LISTED:
        listed += ", ..."
    return f"choose from {listed}"


def missing_extra(what: str, extra: str) -> MissingDependencyError:
    return MissingDependencyError(
        f"{what} is not installed. Install seedsched's `{extra}` extra: "
        f'run `pip install ".[{extra}]"` in a clone of the project.'
    )
