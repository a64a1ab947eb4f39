"""What a snapshot holds of a run's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from seedsched.core import limits, snapshot
from seedsched.core.abandons import Abandons
from seedsched.core.catalog import Catalog
from seedsched.core.curriculum import Curriculum
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.health import Health
from seedsched.core.ledger import Ledger
from seedsched.core.log_position import LogPosition
from seedsched.core.reports import FRAGMENT, Reports, from_bytes, to_bytes
from seedsched.core.statistics import Statistics
from seedsched.core.steering import Steering
from seedsched.core.strategies import registry
from seedsched.core.strategies.sampler import Sampler
from seedsched.core.waiting import Waiting

_COUNTERS = ("round", "episodes", "live_reports", "draws_per_round")


class Storable(Protocol):
    """The parts of a `RunState` that are saved."""

    config: Curriculum
    catalog: Catalog
    live: bool
    round: int
    waiting: Waiting
    health: Health
    ledger: Ledger
    statistics: Statistics
    abandons: Abandons
    steering: Steering
    spent: np.ndarray
    begun: np.ndarray
    environments: tuple[str, ...]
    logged: LogPosition | None
    strategy: Sampler
    shares: np.ndarray | None


def tree_of(state: Storable, begun: np.ndarray) -> dict[str, Any]:
    """`begun` flags the levels that have been started, and that no report shows yet."""
    held, config = state.waiting.reports(), state.config.to_dict()
    outcomes, fragments = held.outcomes, held.fragments
    if not state.live:  # equal states give equal bytes, whatever arrived first or twice
        outcomes = outcomes[np.unique(outcomes["ticket"], return_index=True)[1]]
        keys = fragments[["ticket", "first_step"]]
        fragments = fragments[np.unique(keys, return_index=True)[1]]
    return {
        "config": config,
        **{key: getattr(state, key) for key in _COUNTERS},
        "outcomes": to_bytes(outcomes),
        "fragments": to_bytes(fragments),
        "health": dataclasses.asdict(state.health),
        "ledger": state.ledger.state_dict(),
        "statistics": state.statistics.state_dict(),
        "strategy": snapshot.keeping_scalars(state.strategy.state_dict()),
        **({"abandons": state.abandons.to_array()} if state.abandons else {}),
        "environments": state.environments,
        **({"begun": np.packbits(begun)} if begun.any() else {}),
        **({"logged": state.logged.to_json()} if state.logged else {}),
        snapshot.EXTENSIONS: _extensions(state, config),
    }


def _extensions(state: Storable, config: dict[str, Any]) -> dict[str, Any]:
    extensions: dict[str, Any] = {}
    if history := state.catalog.history():
        extensions |= {"catalog": history, "spent": state.spent}
    if state.steering:
        extensions["steering"] = state.steering.state_dict()
    if state.waiting.probes:
        extensions["probes"] = to_bytes(state.waiting.sorted_probes())
    if any(":" in name for name in registry.names_in(config["strategy"])):
        extensions["probabilities"] = state.shares  # for commands that read without the class
    return extensions


def history_in(tree: dict[str, Any]) -> dict[str, Any]:
    """`Catalog.history()`, from a decoded snapshot or its outline."""
    return tree.get(snapshot.EXTENSIONS, {}).get("catalog", {})


def _with_recent_returns(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Before version 4 there are none, so each level starts from its mean over the whole run."""
    if "recent_return" in statistics:
        return statistics
    episodes = statistics["episodes"]
    return statistics | {
        "recent_return": statistics["return_sum"] / episodes.clip(1),
        "last_played": np.zeros_like(episodes),
        "waited": np.zeros(len(episodes), np.float32),
    }


def checked_environments(descriptions: Sequence[str]) -> tuple[str, ...]:
    """Sorted, so that it does not matter which worker came first."""
    for text in descriptions:
        EnvironmentSpec.from_json(text)
    return tuple(sorted(set(descriptions))[: limits.MAX_ENVIRONMENTS])


def fill(state: Storable, tree: dict[str, Any]) -> None:
    """Load all but the config, the catalog and the strategy into a new state."""
    for key in _COUNTERS:
        setattr(state, key, snapshot.like(tree[key], 0, key))
    if state.round >= 1 << 40:
        raise ValueError("the round is out of range")
    extensions, waiting = tree.get(snapshot.EXTENSIONS, {}), state.waiting
    size = len(state.catalog.ever)
    held = Reports(
        from_bytes(tree["outcomes"], waiting.dtype), from_bytes(tree["fragments"], FRAGMENT)
    )
    probes = from_bytes(extensions.get("probes", np.empty(0)), waiting.dtype)
    for reports in (held, Reports(probes)):
        reports.check(size, waiting.metrics)
    waiting.add(held)
    waiting.add_probes(probes)
    state.health = Health(**{k: snapshot.like(v, 0, k) for k, v in tree["health"].items()})
    state.ledger.load_state_dict(tree["ledger"], size)
    state.statistics.load_state_dict(_with_recent_returns(tree["statistics"]))
    state.environments = checked_environments(tree.get("environments", []))
    if "begun" in tree:
        bits = snapshot.like(tree["begun"], np.packbits(state.begun), "begun")
        state.begun = np.unpackbits(bits, count=size).astype(bool)
    if "logged" in tree:
        state.logged = LogPosition.from_json(tree["logged"])
    if "abandons" in tree:
        state.abandons.load(tree["abandons"], size)
    if "steering" in extensions:
        state.steering = Steering.load(extensions["steering"], len(state.catalog.current))
    if "spent" in extensions:
        state.spent = extensions["spent"].astype(np.int64, casting="equiv")
        if ((state.spent < 0) | (state.spent >= size)).any():
            raise ValueError("a retired level is outside the run")
