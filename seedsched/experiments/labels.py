"""What a study calls its strategies and levels, and the colour of each strategy."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seedsched.core.levels import LevelSet, game_label
from seedsched.core.registry import shortest_form
from seedsched.evaluation.statistics import BASELINE
from seedsched.logs.run_folder import releases_of

NOT_ADAPTIVE = ("uniform", "fixed_weights", "round_robin")
_LONGEST = 40  # characters
# Grey is uniform's. Okabe and Ito's colours follow, and then three of Tol's.
_COLOURS = (
    *("#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#882255", "#999933", "#332288"),
)


def spelled_out(strategy: Mapping[str, object]) -> str:
    """Name a stored strategy as `compare --strategies` takes it."""
    return _spelled_out(json.dumps(strategy))


@functools.lru_cache(256)  # finding the shortest form takes longer than reading a run
def _spelled_out(strategy: str) -> str:
    options = shortest_form(json.loads(strategy))
    words = [str(options.pop("name")), *(f"{key}={value}" for key, value in options.items())]
    return ":".join(words)


def short_labels(strategies: Iterable[Mapping[str, object]]) -> dict[str, str]:
    """Return a label for each `spelled_out` strategy. A long one gets its name and a number."""
    names = {spelled_out(each): str(each["name"]).rpartition(":")[2] for each in strategies}
    labels = {full: full for full in names if len(full) <= _LONGEST}
    namesakes = defaultdict(list)
    for full in sorted(names.keys() - labels.keys()):
        namesakes[names[full]].append(full)
    for name, long in namesakes.items():
        # A bare name would stand for a strategy's defaults, which a schedule does not have.
        is_plain = name == "stages" or long[0].endswith(f":{name}")
        is_alone = is_plain and [*names.values()].count(name) == 1
        labels |= {full: name if is_alone else f"{name} #{n}" for n, full in enumerate(long, 1)}
    return labels


def split_by_release(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Return each run's label, with its release if that label has runs of several releases.

    `runs` has each run's label and its run.json. A release may change an adaptive strategy's rule,
    so such runs are never pooled.
    """
    releases = [" then ".join(releases_of(record)) for _, record in runs]
    by_label = defaultdict(set)
    for (label, record), release in zip(runs, releases, strict=True):
        if record["config"]["curriculum"]["strategy"]["name"] not in NOT_ADAPTIVE:
            by_label[label].add(release)
    return [
        f"{label} in {release}" if len(by_label[label]) > 1 else label
        for (label, _), release in zip(runs, releases, strict=True)
    ]


def places(labels: Iterable[str]) -> dict[str, int]:
    """Number a study's strategies for their colours and dashes. Uniform is always 0."""
    return {label: n for n, label in enumerate([BASELINE, *sorted({*labels} - {BASELINE})])}


def colour(place: int) -> str:
    uniform, *others = _COLOURS
    return others[(place - 1) % len(others)] if place else uniform


def levels_label(levels: LevelSet) -> str:
    kind = "tasks" if all(pool.tasks for pool in levels.pools) else "levels"
    return f"{len(levels):,} {kind} of " + ", ".join(game_label(*game) for game in levels.games)
