"""Upgrades checkpoints, and the `state_dict()`s in them. pickles.py has their classes' names.

Versions of an RLlib checkpoint:
    2 adds the hyperparameters, and the scale of the scorer's rewards.
    4 adds the other settings, the replay buffer, the state of DQN and SAC, and `procgen_engine`. It
      holds waiting scores as arrays, and pickles only public names. A curriculum that leaves out
      its strategy or preset means other ones from here on.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from seedsched.core.config import plr_options
from seedsched.core.reports import FRAGMENT, OUTCOME
from seedsched.migrations import refuse_unreleased

State = dict[str, Any]


def upgrade_manifest(saved: State) -> State:
    """Upgrade a manifest, or the keys that a job's state shares with it."""
    refuse_unreleased("the checkpoint", saved["version"], (3,))
    if saved["version"] < 4:
        engine = (saved["layout"]["engine"] or "").partition(",")[0]
        if engine not in ("procgen", "envpool"):
            # The layout does not show what a user's own environment was built around, but `auto`
            # takes EnvPool only where the official library is missing.
            only_envpool = "envpool" in saved["system"] and "procgen" not in saved["system"]
            engine = "envpool" if only_envpool else ""
        saved = saved | {"procgen_engine": engine or None}
    return saved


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
    waiting = [(ticket, first, n, total) for ticket, total, n, first in state.pop("fragments")]
    state["scores"] = [(np.empty(0, OUTCOME), np.array(waiting, FRAGMENT))]
    state["schedules"] = {"target_updates": {}, "log_alpha": {}} | state["schedules"]
    if "scorer" in state:
        state["scorer"] = upgrade_scorer(state["scorer"])
    return state


def upgrade_written_curriculum(curriculum: State, version: int) -> State:
    """Upgrade the curriculum on an RLlib config. One that Tune searched has no defaults in it."""
    if version < 4:
        return curriculum | {"strategy": _with_implied_preset(curriculum.get("strategy", "plr"))}
    return curriculum


def _with_implied_preset(strategy: object) -> object:
    """Add `preset: paper`, which a temperature or a transform other than power implied."""
    if not isinstance(strategy, dict):
        return strategy
    if stages := strategy.get("stages"):
        stages = [
            stage | {"strategy": _with_implied_preset(stage.get("strategy", "uniform"))}
            for stage in stages
        ]
        return strategy | {"stages": stages}
    tuned = "temperature" in strategy or strategy.get("transform", "power") != "power"
    is_plr = strategy.get("name") in ("plr", "robust_plr")
    return {"preset": "paper"} | strategy if is_plr and tuned else strategy


def preset_changed_meaning(saved: State, given: State, version: int) -> bool:
    """Return whether two strategies' options may differ though a config has the same words."""

    def of_preset(strategy: State) -> list[tuple[object, object]]:
        return [(each["smoothing"], each["transform"]) for each in plr_options(strategy)]

    return version < 4 and of_preset(saved) != of_preset(given)


def upgrade_rllib_options(state: State) -> State:
    """Upgrade a pickle of `CurriculumOptions`. Before version 4, `make_env` could normalise."""
    state = {"version": 2} | state
    return {"allows_running_statistics": state["version"] < 4} | state


def upgrade_pickled_worker(state: State) -> State:
    """Add each lane's last draw. A ticket of -1 stands for none."""
    return {"_running": [(-1, 0, False)] * state["lanes"]} | state


def upgrade_scorer(state: State) -> State:
    """Add the scale of the rewards, which version 1 lacks."""
    return {"scale": None} | state


def upgrade_worker(state: State) -> State:
    """Add each lane's last draw, which version 1 lacks. A ticket of -1 stands for none."""
    if state["version"] < 2:
        state = state | {"running": [(-1, 0, False)] * len(state["ordinals"])}
    return state


def upgrade_environment(state: State) -> State:
    """Add the keys that came with versions 2 to 4. Settings of None are unknown, so any fit."""
    state = {"steps": None, "settings": None, "repeats": True, "counted": None} | state
    if state["version"] < 4:
        engine = state["engine"].partition(",")[0]
        state["procgen_engine"] = None if engine == "gymnasium" else engine
        state |= {"started": all(state["slots"]), "cuts": []}
    if isinstance(steps := state["steps"], dict):  # a report may leave out any of these steps
        state["steps"] = {"unneeded": steps.get("count"), "has_reported": True} | steps
    return state


def upgrade_drop_in(state: State, lanes: int, worker: int) -> State:
    """Add what version 1 lacks: each lane's last step, and who has stepped.

    Before version 3, unlimited levels came from a `seed` and `streams`, and not from the lanes.
    """
    if state["version"] < 2:
        state = state | {"last_steps": [(0.0, None)] * lanes, "stepping": [worker]}
    if state["version"] < 3 and "envs" in state:
        stepping = state.get("stepping", ())
        steps = state.get("steps", 0) * lanes // len(stepping) if worker in stepping else 0
        added = {"repeats": False, "counted": {"new": steps}}
        state = state | {"envs": state["envs"] | added}
    return state


def upgrade_sb3_checkpoint(state: State) -> State:
    """Add `memory` and `settings`, which version 1 lacks, and `callbacks`, which 3 adds.

    None stands for not known.
    """
    return {"memory": None, "settings": None, "callbacks": []} | state
