"""Upgrades snapshots, the curricula in them, and the daemon's state.

Snapshot versions:
    2 adds `journal`, in the export of a run that a daemon cannot load.
    3 adds `extensions`: steering, probes, and the catalog of a reconfigured run.
    6 has every key at the top, and spells out every option of the config. It adds each level's
      recent return, `environments`, `begun` and `logged`, and keeps `frontier`'s levels in slots.
    7 has one key for each part of the run. It has `steps` and `histories` in place of `logged`, and
      lets each of `environments` say what training put around it. `frontier` has a row for each
      level that it has seen.

Daemon state has the same tables in every version. Its version rises with that of its contents.
"""

from __future__ import annotations

import copy
import json
from typing import Any

import numpy as np

from seedsched.core import snapshot
from seedsched.core.config import origin_of, plr_options
from seedsched.core.reports import OUTCOME, from_bytes, with_metrics
from seedsched.migrations import refuse_unreleased

Tree = dict[str, Any]
_PRIORITY_OF_A_GRANT = 0.1  # about what version 7 gives a level that had a grant of 1


def upgrade_strategy(strategy: Tree) -> Tree:
    """Return a stored strategy with the options that were added since."""
    strategy = copy.deepcopy(strategy)
    for options in plr_options(strategy):
        options.setdefault("score_unfinished", False)
    return strategy


def upgrade_curriculum(config: Tree) -> Tree:
    """Return a stored curriculum as `Curriculum.to_dict()` now spells it."""
    return {"metrics": []} | config | {"strategy": upgrade_strategy(config["strategy"])}


def upgrade_described_run(config: Tree) -> Tree:
    """Upgrade the config at the head of a fingerprint log, unless it is the user's own JSON."""
    try:
        return config | {"curriculum": upgrade_curriculum(config["curriculum"])}
    except (KeyError, TypeError):
        return config


def origin_without_columns(config: Tree) -> str:
    """Return the origin of a version 1 run, which kept none of its level files' columns.

    An origin ignores columns, so the run's own config goes on fitting it.
    """
    return origin_of(config) if any("seeds" in pool for pool in config["levels"]) else ""


def upgrade_outline(tree: Tree, version: int) -> Tree:
    """Upgrade a snapshot's JSON values. They are also read alone, as `snapshot.outline`."""
    refuse_unreleased("the snapshot", version, (4, 5))
    if version < 6:
        config = upgrade_curriculum(tree["config"])
        origin = origin_without_columns(config) if version < 3 else ""
        added: Tree = {
            "catalog": {"generation": 0, "origin": origin, "pools": []},
            "environments": [],
            "logged": None,
            "journal": [],
            "probabilities": None,
        }
        extensions = tree.pop("extensions", {})
        tree = added | tree | extensions | {"config": config}
    return tree


def upgrade_snapshot(tree: Tree, version: int) -> Tree:
    """Upgrade a whole snapshot: its JSON values, and then its arrays."""
    tree = upgrade_outline(tree, version)
    statistics, strategy = tree["statistics"], tree["config"]["strategy"]
    episodes = statistics["episodes"]
    if version < 6:
        # Each level starts from its mean over the whole run.
        statistics["recent_return"] = statistics["return_sum"] / episodes.clip(1)
        statistics["last_played"] = np.zeros_like(episodes)
        statistics["waited"] = np.zeros(len(episodes), np.float32)
        none = np.empty(0, np.int64)
        unsteered = {"pins": none.reshape(0, 3), "pinned": none, "weighted": none}
        added: Tree = {
            "abandons": none,
            "begun": np.packbits(np.zeros(len(episodes), bool)),
            "probes": np.empty(0, np.uint8),
            "spent": none,
            "steering": unsteered | {"weights": np.empty(0)},
        }
        tree = added | tree
    if version < 7:
        _, steps, history = json.loads(str(tree.pop("logged") or '[0, 0, ""]'))
        tree["steps"] = steps if steps or history else _steps_of_ended_rounds(tree)
        tree["histories"] = [history] if history else []
        _group_by_part(tree)
        _upgrade_frontiers(strategy, tree["strategy"], version)
    return tree


def _group_by_part(tree: Tree) -> None:
    """`begun` left out the levels that the other keys showed to have been trained on."""
    episodes, metrics = tree["statistics"]["episodes"], len(tree["config"]["metrics"])
    started = np.unpackbits(tree.pop("begun"), count=len(episodes)).astype(bool) | (episodes > 0)
    started[tree.pop("spent")] = True
    started[tree["abandons"].reshape(-1, 2)[:, 0]] = True
    started[from_bytes(tree["outcomes"], with_metrics(OUTCOME, metrics))["level"]] = True
    tree["budget"] = {"started": np.packbits(started)}
    tree["waiting"] = {key: tree.pop(key) for key in ("outcomes", "fragments", "probes")}
    tree["abandons"] = {"streaks": tree["abandons"]}
    tree["diagnostics"] = tree.pop("health")


def _steps_of_ended_rounds(tree: Tree) -> int:
    steps, config = int(tree["statistics"]["steps"].sum()), tree["config"]
    if config["updates"] == "live":  # its statistics also have the episodes of this round
        steps -= _steps_in(tree["outcomes"], len(config["metrics"]))
    return max(0, steps)


def _steps_in(outcomes: np.ndarray, metrics: int) -> int:
    return int(from_bytes(outcomes, with_metrics(OUTCOME, metrics))["length"].sum())


def _upgrade_frontiers(strategy: Tree, state: Tree, version: int) -> None:
    if strategy["name"] == "frontier":
        _upgrade_frontier(state, version)
    elif strategy["name"] == "stages":
        for stage, part in zip(strategy["stages"], state["parts"], strict=True):
            _upgrade_frontiers(stage["strategy"], part, version)


def _upgrade_frontier(state: Tree, version: int) -> None:
    """Keep each level's sums. Its grant stands for its priority until it is played again."""
    kept = {name: state[name] for name in ("seen", "records", "holders")}
    kept["longest"] = np.zeros((len(state["records"]), 2))
    slots = np.flatnonzero(state["history"][0])
    levels, grants = slots, state["grants"][slots]
    if version == 6:  # levels shared slots, and grants were stored as multiples of `now`
        levels, grants = state["owners"][slots], grants / state["now"]
    seen = np.flatnonzero(state["seen"])
    rows = seen.searchsorted(levels)
    returns, priorities = np.zeros((len(seen), 9)), np.zeros(len(seen))
    returns[rows] = _frontier_returns(state["recent"][:, slots], state["history"][:, slots])
    priorities[rows] = _PRIORITY_OF_A_GRANT * grants
    state.clear()
    state.update(kept, returns=returns, priorities=priorities)


def _frontier_returns(recent: np.ndarray, history: np.ndarray) -> np.ndarray:
    """Return rows of `frontier.Returns`, with the same means, variances and correlations.

    `recent` has a decayed count, Σy and Σy². `history` has the count, Σy and Σy², and then Σx, Σx²
    and Σxy twice: for log(1 + length), and for log(1 + episodes before).
    """
    mean = recent[1] / recent[0]
    variance = np.maximum(recent[2] / recent[0] - mean**2, 0)
    count, y, yy = history[:3]
    means = history[3::3] / count
    length_scatter, time_scatter = np.maximum(history[4::3] - count * means**2, 0)
    with_length, with_time = history[5::3] - means * y

    length = np.expm1(means[0])
    slope = 1 + length  # of the length against its logarithm
    x, xx = count * length, count * length**2 + slope**2 * length_scatter
    xy = length * y + slope * with_length
    stretch = np.sqrt(count * (count**2 - 1) / 12 / np.maximum(time_scatter, 1e-6))
    ty = y * (count - 1) / 2 + stretch * with_time
    return np.transpose([mean, variance, count, y, yy, x, xx, xy, ty])


def upgrade_handles(saved: Tree, steps: int, was_logged: bool) -> Tree:
    """Upgrade what a daemon stores of a run beside its snapshot: a `RunHost.state_dict()`.

    `steps` are the snapshot's. If a log had stored them, they came before the rounds in `unlogged`.
    """
    if "recent" in saved:
        return saved
    last, outcomes, warnings = saved["last"]
    unlogged, recent = saved.get("unlogged", []), []
    if not was_logged:
        steps -= sum(_steps_in(data, metrics) for _, data, metrics in unlogged)
    for round, data, metrics in unlogged or [(last, outcomes, saved.get("last_metrics", 0))]:
        ended = {"round": round, "iteration": round, "outcomes": data, "warnings": warnings}
        before, steps = steps, steps + _steps_in(data, metrics) * bool(unlogged)
        recent.append((ended | {"steps_before": before, "steps": steps, "exact": False}, metrics))
    return {"answered": [], "reserved": [], "recent": recent} | saved


def upgrade_entry(kind: str, payload: bytes) -> tuple[str, bytes]:
    """Upgrade an entry of a journal. Before version 6, a log stored its position there."""
    if kind == "advance":
        return "round", json.dumps({"request_id": payload.decode()}).encode()
    if kind == "log":
        iteration, steps, history = json.loads(snapshot.decode(payload)["position"])
        known = {"iteration": iteration if steps or history else -1, "steps": steps}
        return "recount", json.dumps(known | {"history": history}).encode()
    return kind, payload
