"""The global random generators of Python, NumPy and, where it is loaded, torch."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from seedsched.run import arguments


def generator_state() -> dict[str, Any]:
    """Return the state of the global random generators of Python, NumPy and, if loaded, torch.

    Put the state in your checkpoint. It is plain data, so `torch.load(weights_only=True)` works.
    """
    numpy_state: Any = np.random.get_state()  # a tuple, which NumPy annotates as a dict
    name, key, position, has_gauss, gauss = numpy_state
    state = {
        "kind": "generator set",
        "version": 1,
        "python": random.getstate(),
        "numpy": (name, key.tobytes(), position, has_gauss, gauss),
    }
    torch = sys.modules.get("torch")
    if torch is not None:
        state["torch"] = torch.get_rng_state().numpy().tobytes()
        if torch.cuda.is_initialized():
            state["cuda"] = [gpu.numpy().tobytes() for gpu in torch.cuda.get_rng_state_all()]
    return state


def set_generator_state(state: dict[str, Any]) -> None:
    """Restore the global generators from a `generator_state()`. Do this last in a resume."""
    arguments.saved_state(state, "generator set", 1)
    random.setstate(state["python"])
    name, key, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.frombuffer(key, np.uint32), position, has_gauss, gauss))
    if "torch" in state:
        import torch

        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        gpu_states = state.get("cuda", [])[: torch.cuda.device_count()]
        for device, saved in enumerate(gpu_states):
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), device)


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is loaded, torch."""
    seed_reversibly(seed)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(seed)


def seed_reversibly(seed: int) -> None:
    """Seed the global generators in a way that `preserved` can undo.

    CUDA is seeded only if it has started. Before then torch only queues a seed, which would replace
    the user's seed for good.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def _rewind_cuda() -> None:
    """Undo all draws on the GPUs, if CUDA has started."""
    torch = sys.modules.get("torch")
    if torch is not None:
        for generator in torch.cuda.default_generators:
            generator.manual_seed(generator.initial_seed())


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the generators back after the block, whatever the block draws."""
    before = generator_state()
    try:
        yield
    finally:
        _go_back_to(before)


def _go_back_to(state: dict[str, Any]) -> None:
    set_generator_state(state)
    if "cuda" not in state:
        _rewind_cuda()


class OwnGenerators:
    """A private copy of the global generators, for code that can use only the global generators.

    Inside `with`, the globals continue this copy. Whatever else runs in the process, such as a
    second trainer or the user's own code, neither disturbs this copy nor is disturbed by it.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        with preserved():
            seed_reversibly(seed)
            self.state = generator_state()
        self.state.pop("cuda", None)

    def __enter__(self) -> None:
        self._outside = generator_state()
        set_generator_state(self.state)
        self._unused_cuda = None  # the state of CUDA's generators when freshly seeded
        if "cuda" in self._outside and "cuda" not in self.state:
            sys.modules["torch"].cuda.manual_seed_all(self._seed)
            self._unused_cuda = generator_state()["cuda"]

    def __exit__(self, *exception: object) -> None:
        # CUDA's generators join the state with their first draw. So it does not matter to the
        # state, or to its fingerprint, whether an evaluation has started CUDA in this process.
        state = generator_state()
        if "cuda" in self.state:
            state.setdefault("cuda", self.state["cuda"])
        elif self._unused_cuda is None or self._unused_cuda == state.get("cuda"):
            state.pop("cuda", None)
        self.state = state
        _go_back_to(self._outside)
