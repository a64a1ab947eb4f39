"""The peak memory of RLlib iterations at the PLR paper's batch, against what they must hold."""

import re
from pathlib import Path

from measure import report

from seedsched.config.config import ConfigFile
from seedsched.rllib import local_ray

BATCH, MINIBATCH, FRAME = 16_384, 2048, (64, 64, 3)
CHANGES = [
    "train.model=impala",
    "train.threads=2",
    "train.config.num_envs_per_env_runner=64",
    f"train.config.train_batch_size_per_learner={BATCH}",
    f"train.config.minibatch_size={MINIBATCH}",
    "train.config.num_epochs=2",
]


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_of(work):
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the earlier peak
    work()
    return megabytes("VmHWM")


local_ray.prepare()
with local_ray.ray_session(num_cpus=2):
    import torch

    from seedsched.rllib import ImpalaCNN
    from seedsched.rllib.train import build_config

    file = ConfigFile.load(Path(__file__).with_name("training.yaml"), CHANGES)
    algorithm = build_config(file).build_algo()
    frames = torch.ones(BATCH, *FRAME, dtype=torch.uint8)
    idle = megabytes("VmRSS") - frames.nbytes / 2**20
    needed = peak_of(lambda: ImpalaCNN()(frames[:MINIBATCH]).sum().backward()) - idle
    frames = None
    used = peak_of(lambda: [algorithm.train() for _ in range(2)]) - idle
    algorithm.stop()
report("one minibatch of impala, and a batch's frames", [needed], "MB")
report("two iterations at their peak", [used], "MB")
report("peak against what is needed", [used / needed])
