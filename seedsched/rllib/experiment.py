"""The loop behind `seedsched compare`: one Tune trial for each strategy and seed."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune

from seedsched.config.arms import load_arm
from seedsched.config.run_file import RunFile
from seedsched.errors import ConfigError, SeedschedError
from seedsched.rllib.train import Training
from seedsched.storage import atomic
from seedsched.training.local_ray import quiet_rllib, ray_session
from seedsched.training.summary import summarize

_RESULT = "result.json"


@dataclass(frozen=True)
class Trial:
    strategy: str
    seed: int
    file: RunFile
    folder: Path

    def result(self) -> float | None:
        """The held-out mean, if this very config was already trained to its end."""
        path = self.folder / _RESULT
        saved = json.loads(path.read_text()) if path.exists() else {}
        return saved["mean"] if saved.get("config") == self.file.to_dict() else None

    def run(self) -> float:
        training = Training(self.file, self.folder, resume=True)
        with training.running():
            last = [step.evaluation for step in training.iterate()][-1:]
            found = (last and last[0]) or training.evaluate()
        result = {"config": self.file.to_dict(), "env_steps": training.env_steps, **found.to_dict()}
        atomic.write_bytes(self.folder / _RESULT, json.dumps(result).encode())
        return found.mean


def plan(
    path: Path, strategies: Sequence[str], seeds: Sequence[int], out: Path, overrides: Sequence[str]
) -> list[Trial]:
    folders = [re.sub(r"[^\w.=-]+", "_", strategy) for strategy in strategies]
    if not strategies or len(set(folders)) < len(folders):
        raise ConfigError("--strategies should list each strategy once, such as uniform,plr")
    return [
        Trial(
            strategy,
            seed,
            load_arm(path, strategy, seed, overrides),
            out.absolute() / folder / f"seed_{seed}",
        )
        for seed in seeds
        for strategy, folder in zip(strategies, folders, strict=True)
    ]


def run(trials: Sequence[Trial], out: Path, ray_address: str | None = None) -> dict[str, Any]:
    """Train what is not yet trained. Each trial resumes from its own run folder."""
    # Building each job here finds every mistake before any of them starts.
    waiting = {f"{t.strategy} seed {t.seed}": t for t in trials if t.result() is None}
    jobs = [Training(trial.file, trial.folder, resume=True) for trial in waiting.values()]
    if jobs:

        def train(config: dict[str, str]) -> dict[str, Any]:
            quiet_rllib()
            return {"held_out_return": waiting[config["trial"]].run()}

        cpus = max(os.cpu_count() or 1, jobs[0].cpus())
        with ray_session(ray_address, num_cpus=cpus):
            out.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".tune-", dir=out.absolute()) as scratch:
                results = tune.Tuner(
                    tune.with_resources(train, jobs[0].resources()),
                    param_space={"trial": tune.grid_search(list(waiting))},
                    run_config=tune.RunConfig(
                        "compare", scratch, verbose=0, callbacks=[_Announce()]
                    ),
                ).fit()
                if results.errors:
                    cause = getattr(results.errors[0], "cause", results.errors[0])
                    raise SeedschedError(
                        f"{len(results.errors)} trial(s) failed, the first with: {cause!r}"
                    )
    returns: dict[str, list[float]] = {}
    for trial in trials:
        mean = trial.result()
        if mean is None:  # Tune returns quietly after Ctrl-C
            raise KeyboardInterrupt
        returns.setdefault(trial.strategy, []).append(mean)
    seeds = sorted({trial.seed for trial in trials})
    summary = {name: figures | {"seeds": seeds} for name, figures in summarize(returns).items()}
    atomic.write_bytes(out / "summary.json", json.dumps(summary, indent=1).encode())
    return summary


class _Announce(tune.Callback):
    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        done = sum(each is trial or each.is_finished() for each in trials)
        print(f"finished {trial.config['trial']} ({done} so far)", flush=True)
