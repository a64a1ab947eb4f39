"""The loop behind `seedsched train`."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ray.rllib.utils.typing import ResultDict
from ray.tune import PlacementGroupFactory
from tensorboardX import SummaryWriter

from seedsched.client.client import Client
from seedsched.config.config_file import ConfigFile
from seedsched.core.limits import MAX_NAME_LENGTH
from seedsched.core.model import differences
from seedsched.errors import ConfigError, RunExistsError
from seedsched.experiments import checkpoints, resume
from seedsched.experiments.evaluation import evaluate_player
from seedsched.experiments.results import Evaluation
from seedsched.experiments.run_folder import RunFolder
from seedsched.rllib.commands.from_file import build_config
from seedsched.rllib.local_ray import ray_session

# These may change on resume: the weights do not depend on them.
_HARMLESS = (
    "iterations",
    "total_steps",
    "checkpoint_every",
    "keep_checkpoints",
    "evaluation",
    "inexact",
)
_STEPS = ("env_runners", "num_env_steps_sampled_lifetime")


@dataclass(frozen=True)
class Progress:
    iteration: int
    env_steps: int
    metrics: dict[str, float]
    evaluation: Evaluation | None


class Training:
    """Checks everything that can be checked on creation; `running()` then starts the processes."""

    def __init__(
        self, file: ConfigFile, out: Path, *, resume: bool = False, address: str | None = None
    ) -> None:
        if file.train.iterations is None and file.train.total_steps is None:
            raise ConfigError("say how long to train: set train.iterations, or pass --iterations")
        self.file, self.folder, self._address, self._resume = file, RunFolder(out), address, resume
        label = "".join(filter(str.isprintable, out.resolve().name))[: MAX_NAME_LENGTH - 7]
        self.run_name = f"{label}-{secrets.token_hex(3)}"
        self.checkpoint: Path | None = None
        self._engine: str | None = None
        self._inspect()
        self.config = build_config(file, self._engine, address=address, run_name=self.run_name)

    def _inspect(self) -> None:
        if not self.folder.holds_run():
            return
        if not self._resume:
            raise RunExistsError(
                f"{self.folder.path} already holds a run. Pass --resume to continue it, "
                "or choose another --out"
            )
        record, now = self.folder.record(), self.file.to_dict()
        before = ConfigFile.from_dict(record["config"]).to_dict()
        resume.check_curriculum(before["curriculum"], now["curriculum"])
        old, new = (
            {k: v for k, v in c["train"].items() if k not in _HARMLESS} for c in (before, now)
        )
        changes = [f"the config changed ({change})" for change in differences(old, new, "train")]
        resume.inexact(changes, self.file.train.inexact, refuse_by_default=True)
        self.run_name = record["run_name"]
        if found := checkpoints.in_folder(self.folder.path):
            self.checkpoint = found[max(found)]
            self._engine = resume.engine_of(checkpoints.read_manifest(self.checkpoint))

    def resources(self) -> PlacementGroupFactory:
        """What the job asks of Ray."""
        return self.config.algo_class.default_resource_request(self.config.to_dict())

    def cpus(self) -> int:
        return math.ceil(self.resources().required_resources.get("CPU", 1))

    @contextlib.contextmanager
    def running(self, ray_address: str | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            if self._address is not None:
                # Stays open: Ray's forks could deadlock with gRPC shutting down after a close.
                client = stack.enter_context(Client(self._address))
                # Listing also finds a daemon that is down, before Ray's slow start.
                names = [run.name for run in client.list_runs()]
                if self.checkpoint is None and self.run_name in names:
                    client.delete_run(self.run_name)
            # Ray would wait forever for more runners than there are cores; let them share.
            stack.enter_context(
                ray_session(ray_address, num_cpus=max(os.cpu_count() or 1, self.cpus()))
            )
            self.algorithm = self.config.build_algo()
            stack.callback(self.algorithm.stop)
            if self.checkpoint is not None:
                self.algorithm.restore_from_path(self.checkpoint)
            self.folder.begin(self.file, self.run_name, self.iteration, self.algorithm.system())
            self.folder.prune(self.file.train.keep_checkpoints)
            self._board = SummaryWriter(
                str(self.folder.path / "tensorboard"), purge_step=self.env_steps + 1
            )
            stack.callback(self._board.close)
            yield

    @property
    def iteration(self) -> int:
        return self.algorithm.iteration

    @property
    def env_steps(self) -> int:
        return int(self.algorithm.metrics.peek(_STEPS, default=0))

    @property
    def finished(self) -> bool:
        train = self.file.train
        return self.iteration >= (train.iterations or math.inf) or self.env_steps >= (
            train.total_steps or math.inf
        )

    def iterate(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[Progress]:
        """Train to the end, or until `stopping()`. The last iteration is always checkpointed."""
        train, stop = self.file.train, stopping()
        while not (self.finished or stop):
            result = self.algorithm.train()
            due = train.evaluation is not None and self.iteration % train.evaluation.every == 0
            progress = Progress(
                self.iteration,
                self.env_steps,
                result["curriculum"],
                self.evaluate() if due else None,
            )
            self._log(progress, result)
            stop = stopping()
            if stop or self.finished or self.iteration % train.checkpoint_every == 0:
                self.checkpoint = self.folder.next_checkpoint(self.iteration)
                self.algorithm.save_to_path(self.checkpoint)
                self.folder.prune(train.keep_checkpoints)
            yield progress

    def evaluate(self) -> Evaluation:
        wanted = self.file.train.evaluation
        assert wanted is not None
        policy = self.algorithm.policy(greedy=wanted.greedy)
        return evaluate_player(policy.player(), policy.arena, wanted.episodes, gap=False)

    def _log(self, progress: Progress, result: ResultDict) -> None:
        iteration, steps, found = progress.iteration, progress.env_steps, progress.evaluation
        self.folder.log_episodes(iteration - 1, steps, self.algorithm.last_episodes)
        self.folder.log_progress(iteration, steps, progress.metrics)
        self.folder.fingerprints.write(iteration, result["fingerprints"])
        scalars = {f"curriculum/{name}": value for name, value in progress.metrics.items()}
        scalars |= {
            f"learner/{k}": v
            for k, v in result.get("learners", {}).get("default_policy", {}).items()
        }
        if found is not None:
            self.folder.log_evaluation(iteration, steps, found)
            scalars["evaluation/mean_return"] = found.mean
        for tag, value in scalars.items():
            with contextlib.suppress(TypeError, ValueError):  # some of RLlib's are not scalars
                if math.isfinite(value):
                    self._board.add_scalar(tag, float(value), steps)
        self._board.flush()
