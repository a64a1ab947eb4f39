"""Upgrades snapshots, the curricula in them, and the daemon's state.

Snapshot versions:
    2 adds `journal`, in the export of a run that a daemon cannot load.
    3 adds `extensions`: steering, probes, and the catalog of a reconfigured run.
    6 has every key at the top, and spells out every option of the config. It adds each level's
      recent return, `environments`, `begun` and `logged`, and keeps `frontier`'s levels in slots.
    7 has one key for each part of the run. It has `steps` and `histories` in place of `logged`, and
      lets each of `environments` list the wrappers that training used. `frontier` has a row for
      each level that it has seen.

Daemon state has the same tables in every version. Its version rises when their contents change.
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
# Before version 7, `frontier` stored a "grant" for each level in place of a priority. This is about
# the priority of a level that had a grant of 1.
_PRIORITY_OF_A_GRANT = 0.1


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
    may_have_had_level_files = any("seeds" in pool for pool in config["levels"])
    return origin_of(config) if may_have_had_level_files else ""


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
    if version < 6:
        tree = _with_arrays_of_version_6(tree)
    if version < 7:
        logged = tree.pop("logged")  # the log's position, as JSON
        steps = 0
        history = ""
        if logged:
            _, steps, history = json.loads(str(logged))
        has_position = steps or history
        tree["steps"] = steps if has_position else _steps_of_ended_rounds(tree)
        tree["histories"] = [history] if history else []
        _group_by_part(tree)
        _upgrade_frontiers(tree["config"]["strategy"], tree["strategy"], version)
    return tree


def _with_arrays_of_version_6(tree: Tree) -> Tree:
    statistics = tree["statistics"]
    episodes = statistics["episodes"]
    # Each level's recent return starts from its mean over the whole run.
    statistics["recent_return"] = statistics["return_sum"] / episodes.clip(1)
    statistics["last_played"] = np.zeros_like(episodes)
    statistics["waited"] = np.zeros(len(episodes), np.float32)
    empty = np.empty(0, np.int64)
    added: Tree = {
        "abandons": empty,
        "begun": np.packbits(np.zeros(len(episodes), bool)),
        "probes": np.empty(0, np.uint8),
        "spent": empty,
        "steering": {
            "pins": empty.reshape(0, 3),
            "pinned": empty,
            "weighted": empty,
            "weights": np.empty(0),
        },
    }
    return added | tree


def _group_by_part(tree: Tree) -> None:
    """Move the keys of version 6 under version 7's key for each part of the run."""
    episodes = tree["statistics"]["episodes"]
    metric_count = len(tree["config"]["metrics"])
    waiting_outcomes = from_bytes(tree["outcomes"], with_metrics(OUTCOME, metric_count))
    abandoned_levels = tree["abandons"].reshape(-1, 2)[:, 0]
    # `begun` left out the levels that the other keys showed to have been trained on.
    started = np.unpackbits(tree.pop("begun"), count=len(episodes)).astype(bool)
    started |= episodes > 0
    started[tree.pop("spent")] = True
    started[abandoned_levels] = True
    started[waiting_outcomes["level"]] = True
    tree["budget"] = {"started": np.packbits(started)}
    tree["waiting"] = {key: tree.pop(key) for key in ("outcomes", "fragments", "probes")}
    tree["abandons"] = {"streaks": tree["abandons"]}
    tree["diagnostics"] = tree.pop("health")


def _steps_of_ended_rounds(tree: Tree) -> int:
    steps = int(tree["statistics"]["steps"].sum())
    config = tree["config"]
    if config["updates"] == "live":  # a live run's statistics include the current round
        steps -= _steps_in(tree["outcomes"], len(config["metrics"]))
    return max(0, steps)


def _steps_in(outcomes: np.ndarray, metric_count: int) -> int:
    return int(from_bytes(outcomes, with_metrics(OUTCOME, metric_count))["length"].sum())


def _upgrade_frontiers(strategy: Tree, state: Tree, version: int) -> None:
    if strategy["name"] == "frontier":
        _upgrade_frontier(state, version)
    elif strategy["name"] == "stages":
        for stage, part in zip(strategy["stages"], state["parts"], strict=True):
            _upgrade_frontiers(stage["strategy"], part, version)


def _upgrade_frontier(state: Tree, version: int) -> None:
    """Keep each level's sums. A level's grant stands for its priority until it is played again."""
    kept = {name: state[name] for name in ("seen", "records", "holders")}
    kept["longest"] = np.zeros((len(state["records"]), 2))
    episode_counts = state["history"][0]
    columns = np.flatnonzero(episode_counts)  # the columns of the old tables that are in use
    if version == 6:  # levels shared the columns, and grants were stored as multiples of `now`
        levels = state["owners"][columns]
        grants = state["grants"][columns] / state["now"]
    else:
        levels = columns
        grants = state["grants"][columns]
    seen = np.flatnonzero(state["seen"])
    rows = seen.searchsorted(levels)
    played_returns = _frontier_returns(state["recent"][:, columns], state["history"][:, columns])
    returns = np.zeros((len(seen), played_returns.shape[1]))
    returns[rows] = played_returns
    priorities = np.zeros(len(seen))
    priorities[rows] = _PRIORITY_OF_A_GRANT * grants
    state.clear()
    state.update(kept, returns=returns, priorities=priorities)


def _frontier_returns(recent: np.ndarray, history: np.ndarray) -> np.ndarray:
    """Return rows of `frontier.Returns`, with the same means, variances and correlations.

    y is an episode's return. `recent` has a decayed count, Σy and Σy². `history` has the count, Σy
    and Σy², and then three sums each for u = log(1 + length) and for v = log(1 + episodes before).
    Today's sums are of the length and the episodes before themselves, so they are estimated.
    """
    recent_count, recent_y, recent_yy = recent[:3]
    mean = recent_y / recent_count
    variance = np.maximum(recent_yy / recent_count - mean**2, 0)
    count, y, yy, u, uu, uy, v, vv, vy = history

    # A scatter is a sum of squared deviations from the mean.
    mean_u = u / count
    u_scatter = np.maximum(uu - count * mean_u**2, 0)
    length = np.expm1(mean_u)
    slope = 1 + length  # of the length against u
    x = count * length
    xx = count * length**2 + slope**2 * u_scatter
    xy = length * y + slope * (uy - mean_u * y)

    mean_v = v / count
    v_scatter = np.maximum(vv - count * mean_v**2, 0)
    time_scatter = count * (count**2 - 1) / 12
    stretch = np.sqrt(time_scatter / np.maximum(v_scatter, 1e-6))
    ty = y * (count - 1) / 2 + stretch * (vy - mean_v * y)
    return np.transpose([mean, variance, count, y, yy, x, xx, xy, ty])


def upgrade_handles(saved: Tree, steps: int, was_logged: bool) -> Tree:
    """Upgrade what a daemon stores of a run beside its snapshot: a `RunHost.state_dict()`.

    `steps` is the snapshot's count. If a log stored that count, the count leaves out the rounds in
    `unlogged`; otherwise it includes them.
    """
    if "recent" in saved:
        return saved
    last_round, last_outcomes, warnings = saved["last"]
    unlogged = saved.get("unlogged", [])
    if not was_logged:
        steps -= sum(_steps_in(outcomes, metric_count) for _, outcomes, metric_count in unlogged)
    rounds = unlogged
    if not unlogged:  # keep the last round, whose steps are counted already
        rounds = [(last_round, last_outcomes, saved.get("last_metrics", 0))]
    recent = []
    for round, outcomes, metric_count in rounds:
        steps_before = steps
        if unlogged:
            steps += _steps_in(outcomes, metric_count)
        ended_round = {
            "round": round,
            "iteration": round,
            "outcomes": outcomes,
            "warnings": warnings,
            "steps_before": steps_before,
            "steps": steps,
            "exact": False,
        }
        recent.append((ended_round, metric_count))
    return {"answered": [], "reserved": [], "recent": recent} | saved


def upgrade_entry(kind: str, payload: bytes) -> tuple[str, bytes]:
    """Upgrade an entry of a journal. Before version 6, a log's position was an entry too."""
    if kind == "advance":
        return "round", json.dumps({"request_id": payload.decode()}).encode()
    if kind == "log":
        iteration, steps, history = json.loads(snapshot.decode(payload)["position"])
        if not steps and not history:  # the log had no position yet
            iteration = -1
        position = {"iteration": iteration, "steps": steps, "history": history}
        return "recount", json.dumps(position).encode()
    return kind, payload
