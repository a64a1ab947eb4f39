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
_LONGEST_LABEL = 40  # characters
_UNIFORM_GREY = "#555555"
_OKABE_ITO_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_TOL_COLOURS = ("#882255", "#999933", "#332288")
_COLOURS = _OKABE_ITO_COLOURS + _TOL_COLOURS


def spelled_out(strategy: Mapping[str, object]) -> str:
    """Name a stored strategy as `compare --strategies` takes it."""
    return _spelled_out(json.dumps(strategy))


@functools.lru_cache(256)  # finding the shortest form takes longer than reading a run
def _spelled_out(strategy: str) -> str:
    options = shortest_form(json.loads(strategy))
    words = [str(options.pop("name")), *(f"{key}={value}" for key, value in options.items())]
    return ":".join(words)


def short_labels(strategies: Iterable[Mapping[str, object]]) -> dict[str, str]:
    """Return a label for each strategy, by its `spelled_out` form.

    A form that is too long is replaced by the strategy's name and a number, as in "plr #2".
    """
    # Of "module:Class", the name is "Class".
    names = {
        spelled_out(strategy): str(strategy["name"]).rpartition(":")[2] for strategy in strategies
    }
    labels = {form: form for form in names if len(form) <= _LONGEST_LABEL}
    long_forms_by_name = defaultdict(list)
    for form in sorted(names.keys() - labels.keys()):
        long_forms_by_name[names[form]].append(form)
    for name, long_forms in long_forms_by_name.items():
        # A bare name means a strategy with its default options. That cannot mislead if no option
        # is given, or for `stages`, which has no default schedule.
        bare_name_fits = name == "stages" or long_forms[0].endswith(f":{name}")
        is_unique = list(names.values()).count(name) == 1
        for number, form in enumerate(long_forms, 1):
            labels[form] = name if bare_name_fits and is_unique else f"{name} #{number}"
    return labels


def split_by_release(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Return each run's label, with its release if that label has runs of several releases.

    `runs` has each run's label and its run.json. A release may change an adaptive strategy's rule,
    so such runs are never pooled.
    """
    releases = [" then ".join(releases_of(record)) for _, record in runs]
    releases_by_label = defaultdict(set)
    for (label, record), release in zip(runs, releases, strict=True):
        if record["config"]["curriculum"]["strategy"]["name"] not in NOT_ADAPTIVE:
            releases_by_label[label].add(release)
    return [
        f"{label} in {release}" if len(releases_by_label[label]) > 1 else label
        for (label, _), release in zip(runs, releases, strict=True)
    ]


def places(labels: Iterable[str]) -> dict[str, int]:
    """Number a study's strategies for their colours and dashes. Uniform is always 0."""
    curricula = sorted(set(labels) - {BASELINE})
    return {label: place for place, label in enumerate([BASELINE, *curricula])}


def colour(place: int) -> str:
    if place == 0:
        return _UNIFORM_GREY
    return _COLOURS[(place - 1) % len(_COLOURS)]


def levels_label(levels: LevelSet) -> str:
    kind = "tasks" if all(pool.tasks for pool in levels.pools) else "levels"
    return f"{len(levels):,} {kind} of " + ", ".join(game_label(*game) for game in levels.games)
