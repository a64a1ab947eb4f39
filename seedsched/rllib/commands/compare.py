"""The loop behind `seedsched compare`: one Tune trial for each strategy and seed."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from seedsched.config.strategy_classes import packed_classes
from seedsched.cores import usable_cores
from seedsched.errors import SeedschedError
from seedsched.experiments.comparison import Trial
from seedsched.rllib.commands.train import Training
from seedsched.rllib.local_ray import quiet_rllib, ray_session


def _train(trial: Trial) -> None:
    training = Training(trial.file, trial.folder, resume=True)
    with training.running():
        training.evaluate_if_due()
        last = [step.evaluation for step in training.iterate()][-1:]
        found = (last and last[0]) or training.evaluate()
    trial.finish(found, training.env_steps)


def train_all(trials: Sequence[Trial], out: Path, ray_address: str | None = None) -> None:
    """Train the trials that have no result yet. Each resumes from its own run folder."""
    # Building each job here finds every mistake before any of them starts.
    waiting = {f"{t.strategy} seed {t.seed}": t for t in trials if not t.is_finished()}
    jobs = [Training(trial.file, trial.folder, resume=True) for trial in waiting.values()]
    if not jobs:
        return

    print(f"Training {len(jobs)} of the {len(trials)} runs", flush=True)
    classes = packed_classes()

    def train(config: dict[str, str]) -> None:
        quiet_rllib()
        for packed in classes:
            packed.register()
        _train(waiting[config["trial"]])

    with ray_session(ray_address, num_cpus=max(usable_cores(), jobs[0].cpus())):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tune-", dir=out.absolute()) as scratch:
            results = tune.Tuner(
                tune.with_resources(train, jobs[0].resources()),
                param_space={"trial": tune.grid_search(list(waiting))},
                run_config=tune.RunConfig("compare", scratch, verbose=0, callbacks=[_Announce()]),
            ).fit()
            if results.errors:
                cause = getattr(results.errors[0], "cause", results.errors[0])
                raise SeedschedError(
                    f"{len(results.errors)} trial(s) failed, the first with: {cause!r}"
                )
    if not all(trial.is_finished() for trial in trials):  # Tune returns quietly after Ctrl-C
        raise KeyboardInterrupt


class _Announce(tune.Callback):
    def on_trial_complete(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: object
    ) -> None:
        done = sum(each is trial or each.is_finished() for each in trials)
        print(f"finished {trial.config['trial']} ({done} so far)", flush=True)
