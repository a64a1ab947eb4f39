"""Decides which level each reinforcement-learning worker plays next."""

import lazy_loader

from seedsched import errors as errors
from seedsched.migrations.pickles import let_old_pickles_load

__version__ = "0.2.0"
# The names in __init__.pyi load on first use, so that a worker pays only for what it calls.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
let_old_pickles_load()
