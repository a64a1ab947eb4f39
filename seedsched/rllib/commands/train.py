"""The loop behind `seedsched train`."""

from __future__ import annotations

import contextlib
import math
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from ray.rllib.utils.typing import ResultDict
from ray.tune import PlacementGroupFactory

from seedsched.client.client import Client
from seedsched.config.config_file import ConfigFile
from seedsched.config.train import BOOKKEEPING, SweepConfig
from seedsched.core.limits import MAX_NAME_LENGTH
from seedsched.core.model import differences
from seedsched.core.sequence import derive
from seedsched.cores import usable_cores
from seedsched.errors import ConfigError, RunExistsError, SeedschedError
from seedsched.experiments import checkpoints, resume
from seedsched.experiments.evaluation import evaluate_player
from seedsched.experiments.results import Evaluation
from seedsched.experiments.round_writer import RoundWriter, check_held_out
from seedsched.experiments.run_folder import RunFolder
from seedsched.experiments.sweep import sweep
from seedsched.rllib import internals
from seedsched.rllib.commands.from_file import build_config
from seedsched.rllib.integration import warm_start
from seedsched.rllib.local_ray import ray_session
from seedsched.transport import access


@dataclass(frozen=True)
class Progress:
    iteration: int
    env_steps: int
    metrics: dict[str, float]
    evaluation: Evaluation | None


class Training:
    """Checks everything that can be checked on creation; `running()` then starts the processes."""

    def __init__(
        self,
        file: ConfigFile,
        out: Path,
        *,
        resume: bool = False,
        address: str | None = None,
        start_from: Path | None = None,
    ) -> None:
        if file.train.iterations is None and file.train.total_steps is None:
            raise ConfigError("say how long to train: set train.iterations, or pass --iterations")
        self.file, self.folder, self._address, self._resume = file, RunFolder(out), address, resume
        label = "".join(filter(str.isprintable, out.resolve().name))[: MAX_NAME_LENGTH - 7]
        self.run_name = f"{label}-{secrets.token_hex(3)}"
        self.checkpoint: Path | None = None
        self._engine: str | None = None
        self._applies_retired_keys = True
        self._kept_defaults: dict[str, object] = {}
        self._evaluation_changed = False
        self.start_from = start_from
        self._inspect()
        if self.start_from is not None and self.checkpoint is None:
            self.start_from = checkpoints.locate(self.start_from).absolute()
            checkpoints.read_manifest(self.start_from)
        self.config = build_config(
            file,
            self._engine,
            address,
            self.run_name,
            apply_retired_keys=self._applies_retired_keys,
            kept_defaults=self._kept_defaults,
        )

    def _inspect(self) -> None:
        if not self.folder.holds_run():
            if self._resume and self.start_from is None:
                with contextlib.suppress(SeedschedError):  # it may have failed in its first round
                    self._keep_start(self.folder.record())
            return
        if not self._resume:
            raise RunExistsError(
                f"{self.folder.path} already holds a run. Pass --resume to continue it, "
                "or choose another --out"
            )
        record, now = self.folder.record(), self.file.to_dict()
        now["train"]["config"] = access.redacted(now["train"]["config"])  # as the record's is
        if record.get("own_script"):
            raise RunExistsError(f"{self.folder.path} is a script's own log; choose another --out")
        before = ConfigFile.from_dict(record["config"]).to_dict()
        resume.check_curriculum(before["curriculum"], now["curriculum"])
        for config in (before, now):
            config["train"]["config"] = record["kept_defaults"] | config["train"]["config"]
        self._evaluation_changed = before["train"]["evaluation"] != now["train"]["evaluation"]
        old, new = (
            {k: v for k, v in c["train"].items() if k not in BOOKKEEPING} for c in (before, now)
        )
        changes = [f"the config changed ({change})" for change in differences(old, new, "train")]
        resume.inexact(changes, self.file.train.inexact, refuse_by_default=True)
        self._keep_start(record)
        # A copy takes another name: on a shared daemon, the original may still be training.
        if record.get("place") == self.folder.place():
            self.run_name = record["run_name"]
        if found := checkpoints.in_folder(self.folder.path):
            self._applies_retired_keys = record.get("applies_retired_keys", False)
            self._kept_defaults = record["kept_defaults"]
            self.checkpoint = found[max(found)]
            self._engine = resume.engine_of(checkpoints.read_manifest(self.checkpoint))

    def _keep_start(self, record: dict[str, Any]) -> None:
        """A job that is started again begins from the same checkpoint, even if its run went on."""
        if "started_from" in record:
            self.start_from = Path(record["started_from"])
        elif self.start_from is not None:
            raise RunExistsError(
                f"{self.folder.path} holds a run that did not start --from another; leave that "
                "out to resume it, or choose another --out"
            )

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
                ray_session(ray_address, shielded=True, num_cpus=max(usable_cores(), self.cpus()))
            )
            with internals.runners_given_their_config_by_value():
                self.algorithm = self.config.build_algo()
            stack.callback(self.algorithm.stop)
            if self.checkpoint is not None:
                self.algorithm.restore_from_path(self.checkpoint)
            elif self.start_from is not None:
                warm_start.start_from(self.algorithm.seedsched, self.start_from)
            if self.file.train.evaluation:  # refused now, and not after hours of training
                self.algorithm.seedsched.arena().held_out(1)
            self.folder.begin(
                self.file,
                self.run_name,
                self.iteration,
                self.algorithm.system(),
                self._applies_retired_keys,
                lineage={"started_from": str(self.start_from)} if self.start_from else None,
                kept_defaults=self._kept_defaults,
            )
            self.folder.prune(self.file.train.keep_checkpoints)
            self._log = RoundWriter(self.folder, self.algorithm.curriculum, draws_make_env=True)
            stack.callback(self._log.close)
            self._log.start_at(self.env_steps)
            yield

    @property
    def iteration(self) -> int:
        return self.algorithm.iteration

    @property
    def env_steps(self) -> int:
        return self.algorithm.seedsched.env_steps

    @property
    def finished(self) -> bool:
        return self.file.train.is_over(self.iteration, self.env_steps)

    @property
    def saved(self) -> bool:
        """Whether the current iteration has a checkpoint."""
        return self.iteration in checkpoints.in_folder(self.folder.path)

    def evaluate_if_due(self) -> Evaluation | None:
        """Evaluate the present weights, if the config asks for that and the log lacks it."""
        wanted = self.file.train.evaluation
        if wanted is None:
            return None
        on_schedule = self.iteration % wanted.every == 0 if self.iteration else wanted.before
        logged = {int(row["iteration"]) for row in self.folder.evaluations.rows()}
        outdated = self.finished and self._evaluation_changed
        if not (on_schedule or self.finished) or (self.iteration in logged and not outdated):
            return None
        return self.evaluate()

    def evaluate(self) -> Evaluation:
        """Evaluate the present weights, and log the result."""
        wanted = self.file.train.evaluation
        assert wanted is not None
        policy = self.algorithm.policy(greedy=wanted.greedy)
        found = evaluate_player(
            policy.player(), policy.arena, wanted.episodes, gap=False, look_alikes=False
        )
        check_held_out(found, self.algorithm.curriculum)
        self._log.evaluation(self.iteration, self.env_steps, found)
        return found

    def iterate(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[Progress]:
        """Train to the end, or until `stopping()`, and checkpoint the last iteration."""
        train, stop, saved_at = self.file.train, stopping(), time.monotonic()
        while not (self.finished or stop):
            lost = self.algorithm.seedsched.runners_lost
            result = self.algorithm.train()
            if stopping() and self.algorithm.seedsched.runners_lost > lost:
                return  # the signal reached the runners too; the last checkpoint is still exact
            self._write(result)
            if train.sweep and self.iteration % train.sweep.every == 0:
                self._sweep(train.sweep)
            stop = stopping()
            overdue = time.monotonic() - saved_at >= 60 * (train.checkpoint_minutes or math.inf)
            if stop or overdue or self.finished or self.iteration % train.checkpoint_every == 0:
                self.checkpoint = self.folder.next_checkpoint(self.iteration)
                self.algorithm.save_to_path(self.checkpoint)
                self.folder.prune(train.keep_checkpoints)
                saved_at = time.monotonic()
            # After the save, so that an evaluation that fails or is killed costs no training.
            evaluation = self.evaluate_if_due()
            yield Progress(self.iteration, self.env_steps, result["curriculum"], evaluation)

    def _sweep(self, wanted: SweepConfig) -> None:
        number, policy = self.iteration // wanted.every - 1, self.algorithm.policy()
        policy.seed = derive(self.file.curriculum.seed, "sweep", number)
        played = sweep(
            policy.player(), policy.arena.recipe, self.algorithm.curriculum, wanted, number
        )
        steps = self.folder.log_sweep(self.iteration, played)
        self._log.scalars(self.env_steps, {"sweep/steps": steps})

    def _write(self, result: ResultDict) -> None:
        learner = result.get("learners", {}).get("default_policy", {})
        self._log.round(
            self.iteration,
            self.env_steps,
            self.algorithm.last_episodes,
            result["curriculum"],
            self.algorithm.curriculum.status(top=0).steering(),
            result["fingerprints"],
        )
        numbers = {name: float(x) for name, x in learner.items() if isinstance(x, Real)}
        self._log.scalars(self.env_steps, {f"learner/{name}": x for name, x in numbers.items()})
