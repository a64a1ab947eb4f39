"""Configs, as users write them: in Python or in YAML, with level lists in files."""

from seedsched.config.config import Config
from seedsched.config.imports import NamedFunction

__all__ = ["Config", "NamedFunction"]
