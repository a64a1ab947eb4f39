"""Makes torch repeatable, and records the versions and hardware that exact results depend on."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import seedsched
from seedsched.core.validation import differences

_PACKAGES = ("numpy", "torch", "ray", "gymnasium", "procgen", "envpool")
_TORCH_FACTS = (
    "cpu_instructions",
    "threads",
    "deterministic_algorithms",
    "cudnn_deterministic",
    "cudnn_benchmark",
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

    cudnn = torch.backends.cudnn
    debugging = torch.utils.deterministic
    with contextlib.ExitStack() as undo:
        if _CUBLAS not in os.environ:
            undo.callback(os.environ.pop, _CUBLAS, None)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        fills_memory = debugging.fill_uninitialized_memory
        undo.callback(setattr, debugging, "fill_uninitialized_memory", fills_memory)
        make_deterministic(threads)
        yield


def processor() -> str:
    """Return the CPU's model name."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def system_differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """Compare two results of `describe_system`.

    If only one of the two processes had imported torch, torch's settings are not compared.
    """
    only_one_has_torch = ("threads" in first) != ("threads" in second)
    ignored = _TORCH_FACTS if only_one_has_torch else ()
    return differences(
        {name: value for name, value in first.items() if name not in ignored},
        {name: value for name, value in second.items() if name not in ignored},
    )


def describe_system() -> dict[str, object]:
    """Return versions, hardware and numerical settings of this process."""
    facts: dict[str, object] = {
        "seedsched": seedsched.__version__,
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts |= {"system": f"{platform.system()} {platform.machine()}", "cpu": processor()}
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    torch = sys.modules.get("torch")
    if torch is not None:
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
