"""Starts a new job from another's weights, optimiser, normalisers and level statistics."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.typing import StateDict

from seedsched.core import loading, succession
from seedsched.core.model import differences
from seedsched.errors import SnapshotError
from seedsched.repro import generators
from seedsched.rllib import internals
from seedsched.rllib.integration import checkpoint_files, saving
from seedsched.rllib.integration.driver import DriverPart
from seedsched.rllib.integration.group import on_learners, on_runners
from seedsched.rllib.integration.learner import LearnerPart
from seedsched.rllib.integration.policy import MODULE_FOLDER, ConnectorStates


def start_from(driver: DriverPart, checkpoint: Path) -> None:
    """Counters, schedules, generators and running episodes stay those of the new job."""
    algorithm, saved = driver.algorithm, checkpoint_files.read(checkpoint)
    _check_fit(driver, checkpoint, saved["connectors"])
    old = loading.load_to_read(saved["snapshot"])
    state = succession.successor(old, driver.plan.curriculum)
    learners, groups = algorithm.learner_group, algorithm.env_runner_group
    own = on_learners(learners, lambda part: part.state_dict())
    normalizer = saved["learners"][0].get("normalizer")
    scale = {"normalizer": normalizer | {"running": {}}} if normalizer else {}
    every_setting = set(saving.hyperparameters({}))

    def keep_own(part: LearnerPart) -> None:
        part.load_state_dict(own[part.rank] | scale, every_setting, 0)

    on_learners(learners, lambda part: internals.accept_any_weights(part.learner))
    learners.restore_from_path(str(checkpoint / "learner_group"))
    on_learners(learners, keep_own)
    driver.job.restore(state.snapshot())
    driver.bind_runners()
    for pipeline, connectors in zip(driver.pipelines(), saved["connectors"], strict=True):
        pipeline.set_state(connectors)
    for group in filter(None, (groups, algorithm.eval_env_runner_group)):
        on_runners(group, lambda part: internals.accept_any_weights(part.runner))
        on_runners(group, lambda part: part.load_connector_states(saved["connectors"]))
        group.sync_weights(from_worker_or_learner_group=learners, inference_only=True)


def _check_fit(driver: DriverPart, checkpoint: Path, connectors: ConnectorStates) -> None:
    """RLlib would skip the weights that it cannot place, and say so only in a log."""

    def described(weights: StateDict, states: ConnectorStates) -> dict[str, object]:
        shapes = {name: np.shape(value) for name, value in weights.items()}
        return shapes | {"preprocessing": sorted(name for name, own in states[0].items() if own)}

    with generators.preserved():
        old = RLModule.from_checkpoint(str(checkpoint / MODULE_FOLDER)).get_state()
    new = driver.algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID]
    changes = differences(described(old, connectors), described(new, driver.connector_states()))
    if changes:
        raise SnapshotError(
            f"--from: the network of {checkpoint} does not fit this config (there -> here: "
            f"{'; '.join(changes[:3])}). Keep its algorithm, model, spaces and "
            "normalize_observations"
        )
