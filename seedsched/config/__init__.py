"""Configs, as users write them: in Python or in YAML, with level lists in files."""

from seedsched.config.curriculum import Config

__all__ = ["Config"]
