"""Upgrades checkpoints, and the `state_dict()`s in them. pickles.py handles classes that moved.

Versions of an RLlib checkpoint:
    2 adds the hyperparameters, and the scale of the scorer's rewards.
    4 adds the other settings, the replay buffer, the state of DQN and SAC, and `procgen_engine`. It
      holds waiting scores as arrays, and pickles only public names. It changes the strategy and the
      preset that a curriculum gets if it names none.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.core.config import plr_options
from seedsched.core.reports import FRAGMENT, OUTCOME
from seedsched.migrations import refuse_unreleased

State = dict[str, Any]
_NO_DRAW = (-1, 0, False)  # a lane's last draw, where a ticket of -1 stands for none


def upgrade_manifest(saved: State) -> State:
    """Upgrade a manifest, or the keys that a job's state shares with it."""
    refuse_unreleased("the checkpoint", saved["version"], (3,))
    if saved["version"] < 4:
        return saved | {"procgen_engine": _procgen_engine(saved)}
    return saved


def _procgen_engine(saved: State) -> str | None:
    """Return the Procgen engine that a checkpoint from before version 4 used, if it can be told."""
    engine = (saved["layout"]["engine"] or "").partition(",")[0]
    if engine in ("procgen", "envpool"):
        return engine
    # The layout does not show which engine a user's own environment was built around, but `auto`
    # takes EnvPool only where the official Procgen library is missing.
    if "envpool" in saved["system"] and "procgen" not in saved["system"]:
        return "envpool"
    return None


def upgrade_job_state(state: State, hyperparameters: State) -> State:
    """Upgrade a `JobState`. It gets these `hyperparameters` if it has none."""
    if state["version"] < 4:
        added = {"hyperparameters": hyperparameters, "settings": None, "replay_buffer": None}
        learners = [_upgrade_learner(learner) for learner in state["learners"]]
        state = added | upgrade_manifest(state) | {"learners": learners}
    return state


def _upgrade_learner(state: State) -> State:
    if "fragments" not in state:
        return state
    state = dict(state)
    fragments = [
        (ticket, first_step, steps, total)
        for ticket, total, steps, first_step in state.pop("fragments")
    ]
    state["scores"] = [(np.empty(0, OUTCOME), np.array(fragments, FRAGMENT))]
    state["schedules"] = {"target_updates": {}, "log_alpha": {}} | state["schedules"]
    if "scorer" in state:
        state["scorer"] = upgrade_scorer(state["scorer"])
    return state


def upgrade_written_curriculum(curriculum: State, version: int) -> State:
    """Upgrade the curriculum on an RLlib config. If Tune searched it, its defaults are left out."""
    if version < 4:
        return curriculum | {"strategy": _with_implied_preset(curriculum.get("strategy", "plr"))}
    return curriculum


def _with_implied_preset(strategy: object) -> object:
    """Add `preset: paper`, which a temperature or a transform other than power implied."""
    if not isinstance(strategy, dict):
        return strategy
    if strategy.get("stages"):
        stages = [
            stage | {"strategy": _with_implied_preset(stage.get("strategy", "uniform"))}
            for stage in strategy["stages"]
        ]
        return strategy | {"stages": stages}
    tuned = "temperature" in strategy or strategy.get("transform", "power") != "power"
    is_plr = strategy.get("name") in ("plr", "robust_plr")
    if is_plr and tuned:
        return {"preset": "paper"} | strategy
    return strategy


def preset_changed_meaning(saved: State, given: State, version: int) -> bool:
    """Return whether two strategies may differ only because `plr` no longer implies a preset."""

    def preset_options(strategy: State) -> list[tuple[object, object]]:
        return [(options["smoothing"], options["transform"]) for options in plr_options(strategy)]

    return version < 4 and preset_options(saved) != preset_options(given)


def upgrade_rllib_options(state: State) -> State:
    """Upgrade a pickle of `CurriculumOptions`. Before version 4, `make_env` could normalise."""
    state = {"version": 2} | state
    return {"allows_running_statistics": state["version"] < 4} | state


def upgrade_pickled_worker(state: State) -> State:
    """Add each lane's last draw, if the pickle lacks it."""
    return {"_running": [_NO_DRAW] * state["lanes"]} | state


def upgrade_scorer(state: State) -> State:
    """Add the scale of the rewards, which version 1 lacks."""
    return {"scale": None} | state


def upgrade_worker(state: State) -> State:
    """Add each lane's last draw, which version 1 lacks."""
    if state["version"] < 2:
        state = state | {"running": [_NO_DRAW] * len(state["ordinals"])}
    return state


def upgrade_environment(state: State) -> State:
    """Add the keys that came with versions 2 to 4. `settings` of None fit any environment."""
    state = {"steps": None, "settings": None, "repeats": True, "counted": None} | state
    if state["version"] < 4:
        engine = state["engine"].partition(",")[0]
        state["procgen_engine"] = None if engine == "gymnasium" else engine
        state |= {"started": all(state["slots"]), "cuts": []}
    steps = state["steps"]
    if isinstance(steps, dict):  # `report_values` may leave out any of the stored steps
        state["steps"] = {"unneeded": steps.get("count"), "has_reported": True} | steps
    return state


def upgrade_drop_in(state: State, lanes: int, worker: int) -> State:
    """Add what version 1 lacks: each lane's last step, and the workers that have stepped.

    Before version 3, unlimited levels came from a `seed` and `streams`, and not from the lanes.
    """
    if state["version"] < 2:
        state = state | {"last_steps": [(0.0, None)] * lanes, "stepping": [worker]}
    if state["version"] < 3 and "envs" in state:
        stepping = state.get("stepping", ())
        steps = 0
        if worker in stepping:  # the workers that have stepped share the steps equally
            steps = state.get("steps", 0) * lanes // len(stepping)
        added = {"repeats": False, "counted": {"new": steps}}
        state = state | {"envs": state["envs"] | added}
    return state


def upgrade_sb3_checkpoint(state: State) -> State:
    """Add `memory` and `settings`, which came with version 2, and `callbacks`, which came with 3.

    None stands for an unknown value.
    """
    return {"memory": None, "settings": None, "callbacks": []} | state
