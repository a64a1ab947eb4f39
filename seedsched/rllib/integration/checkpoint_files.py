"""The `curriculum` folder that seedsched adds to RLlib's checkpoints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cloudpickle

from seedsched.experiments import checkpoints
from seedsched.rllib import internals
from seedsched.rllib.integration.saving import JobState, hyperparameters

# Left out of the policy's config, so that evaluation works where the user's classes do not import.
_ONLY_FOR_TRAINING = (
    "env_runner_cls",
    internals.LEARNER_CLASS_KEY,
    "custom_evaluation_function",
    "evaluation_config",
)


def write(checkpoint: Path, state: JobState, config: dict[str, Any]) -> None:
    """Add our files to a checkpoint that RLlib has written. `config` is for `load_policy`."""
    trainer = {key: value for key, value in state.items() if key != "snapshot"}
    config = {
        key: value
        for key, value in config.items()
        if key not in _ONLY_FOR_TRAINING and not key.startswith("callbacks_")
    }
    policy = {"config": config, "connectors": state["connectors"]}
    (checkpoint / checkpoints.FOLDER).mkdir()
    (checkpoint / checkpoints.SNAPSHOT).write_bytes(state["snapshot"])
    (checkpoint / checkpoints.TRAINER).write_bytes(cloudpickle.dumps(trainer))
    (checkpoint / checkpoints.POLICY).write_bytes(cloudpickle.dumps(policy))
    checkpoints.write_manifest(
        checkpoint, {key: trainer[key] for key in ("iteration", "layout", "system")}
    )


def read(checkpoint: Path) -> JobState:
    checkpoints.read_manifest(checkpoint)
    state: JobState = cloudpickle.loads((checkpoint / checkpoints.TRAINER).read_bytes())
    state["snapshot"] = (checkpoint / checkpoints.SNAPSHOT).read_bytes()
    if state["version"] == 1:
        config = cloudpickle.loads((checkpoint / checkpoints.POLICY).read_bytes())["config"]
        state["hyperparameters"] = hyperparameters(config)
    return state
