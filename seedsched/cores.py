"""How many cores this process may use, which in a job is fewer than the machine has."""

from __future__ import annotations

import os


def usable_cores() -> int:
    import loky

    cores = loky.cpu_count()  # within the affinity mask and a container's quota
    # Slurm enforces its grant only where the cluster is set up to.
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    return max(1, min(cores, int(granted))) if granted.isdecimal() else cores
