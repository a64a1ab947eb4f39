"""Sets what makes torch repeatable, and records what else a run's bits depend on."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import seedsched
from seedsched.core.validation import differences

_PACKAGES = ("numpy", "torch", "ray", "gymnasium", "procgen", "envpool")
_OF_TORCH = (
    *("cpu_instructions", "threads", "deterministic_algorithms"),
    *("cudnn_deterministic", "cudnn_benchmark"),
)
_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_VARIABLES = (_CUBLAS, "MKL_CBWR", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA")


def make_deterministic(threads: int = 1) -> None:
    """Fix torch's thread count and choose its deterministic algorithms, for this process.

    An operation that has no deterministic form warns. Call this before CUDA is first used.
    """
    import torch

    os.environ.setdefault(_CUBLAS, ":4096:8")
    torch.set_num_threads(threads)
    if not torch.are_deterministic_algorithms_enabled():
        torch.set_deterministic_debug_mode("warn")
    torch.utils.deterministic.fill_uninitialized_memory = False  # a debugging aid, and slow
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


@contextlib.contextmanager
def deterministic(threads: int = 1) -> Iterator[None]:
    """Do as `make_deterministic` within the block, and then put the process's settings back."""
    import torch

    cudnn, debugging = torch.backends.cudnn, torch.utils.deterministic
    with contextlib.ExitStack() as undo:
        if _CUBLAS not in os.environ:
            undo.callback(os.environ.pop, _CUBLAS, None)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        fills = debugging.fill_uninitialized_memory
        undo.callback(setattr, debugging, "fill_uninitialized_memory", fills)
        make_deterministic(threads)
        yield


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def system_differences(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    """Compare two results of `describe_system`. Only a process that loaded torch describes it."""
    if ("threads" in one) != ("threads" in other):
        one, other = ({k: x[k] for k in x if k not in _OF_TORCH} for x in (one, other))
    return differences(dict(one), dict(other))


def describe_system() -> dict[str, Any]:
    """Return versions, hardware and numerical settings of this process."""
    facts: dict[str, Any] = {
        "seedsched": seedsched.__version__,
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts |= {"system": f"{platform.system()} {platform.machine()}", "cpu": processor()}
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    if torch := sys.modules.get("torch"):
        facts |= {
            "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
            "cudnn_deterministic": torch.backends.cudnn.deterministic,
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
        }
        if torch.cuda.is_initialized():
            facts["gpu"] = torch.cuda.get_device_name()
            facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return facts
