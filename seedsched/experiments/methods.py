"""Says what a study ran, in a paragraph for a paper."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from seedsched.core.levels import Pool, game_label
from seedsched.experiments.labels import NOT_ADAPTIVE
from seedsched.experiments.logged_run import LoggedRun
from seedsched.experiments.speedup import TARGET_SHARE
from seedsched.logs.run_folder import releases_of

_PLR = (
    "favours levels with a high score, which is {score} over an episode's steps, and mixes in "
    "levels that have not been played for long"
)
# For each strategy: the words that follow "The strategy <label>", and the rule's source.
_RULES = {
    "uniform": ("draws every level with the same chance", ""),
    "round_robin": ("plays each level in turn", ""),
    "fixed_weights": ("draws levels with fixed chances", ""),
    "stages": ("widens or changes the levels in stages", ""),
    "frontier": (
        "gives extra draws to levels whose recent returns vary and are below the best so far, as "
        "far as that variation seems to depend on the agent and not on chance, and draws the rest "
        "uniformly",
        "seedsched's own rule",
    ),
    "plr": (_PLR, "Prioritized Level Replay; Jiang, Grefenstette and Rocktäschel, 2021"),
    "robust_plr": (
        f"{_PLR}, and trains only on the levels that it replays",
        "Robust PLR; Jiang et al., 2021",
    ),
    "learnability": (
        "mixes uniform draws with the levels of highest p(1 − p), where p is a level's recent "
        "success rate",
        "Rutherford et al., 2024",
    ),
    "learning_progress": (
        "favours levels on which a fast and a slow average of success differ most",
        "Kanitscheider et al., 2021",
    ),
    "teacher_student": (
        "mostly draws the levels whose recent returns change fastest, and otherwise any",
        "Matiisen et al., 2017",
    ),
}
_SCORES = {
    "value_l1": "the mean absolute advantage (GAE)",
    "gae": "the mean advantage (GAE)",
    "positive_value_loss": "the mean positive advantage (GAE)",
    "one_step_td_error": "the mean absolute one-step TD error",
    "max_mc": "the mean of the level's best return less the value",
    "policy_entropy": "the policy's mean entropy",
    "least_confidence": "the mean of one less the top action's probability",
    "min_margin": "the mean of one less the gap between the top two actions' probabilities",
}
# Options of `plr` that only some transforms read, with those transforms.
_TRANSFORMS_OF_OPTION = {
    "temperature": ("power", "rank", "softmax"),
    "epsilon": ("epsilon_greedy",),
    "k": ("top_k",),
}
_MOST_LISTED = 12  # values of one option


def paragraph(games: Mapping[str, Mapping[str, Sequence[LoggedRun]]], has_speedup: bool) -> str:
    """Describe the runs, which are given by game and then by strategy."""
    arms = [(label, runs) for by_label in games.values() for label, runs in by_label.items()]
    runs = [run for _, arm_runs in arms for run in arm_runs]
    one_of_each_game = [next(iter(by_label.values()))[0] for by_label in games.values()]
    one_of_each_strategy = {label: arm_runs[0] for label, arm_runs in arms}
    versions = {version for run in runs for version in releases_of(run.record)}

    count = _span(len(arm_runs) for _, arm_runs in arms)
    run_count = "1 run" if count == "1" else f"{count} runs"
    on_each_game = " on each game" if len(games) > 1 else ""
    sentences = [
        _training(one_of_each_game, runs),
        f"Each strategy had {run_count}{on_each_game}, "
        f"and seedsched {_and(sorted(versions))} chose each episode's level.",
        *(_rule(label, run) for label, run in one_of_each_strategy.items()),
        *_updates(runs),
        _evaluation(runs),
    ]
    if has_speedup:
        over_games = ", as a geometric mean over games" if len(games) > 1 else ""
        sentences.append(
            "The speed-up is the steps of uniform over those of a strategy, for the running "
            f"maximum of the mean curve to climb {TARGET_SHARE:.0%} of the way to the lower of "
            f"their two highest returns{over_games}."
        )
    return " ".join(sentences)


def _training(one_of_each_game: Sequence[LoggedRun], runs: Sequence[LoggedRun]) -> str:
    steps = _span(run.trained_steps for run in runs)
    counted = "" if all(run.counts_steps for run in runs) else " in finished episodes"
    levels = _training_levels([run.levels.pools for run in one_of_each_game])
    options = {str(run.conditions["environment"]) for run in runs} - {"no options"}
    with_options = f", with {_and(sorted(options))}" if options else ""
    return f"We trained agents for {steps} environment steps{counted} on {levels}{with_options}."


def _training_levels(pools_by_game: Sequence[Sequence[Pool]]) -> str:
    sets = [_and(map(_pool, pools)) for pools in pools_by_game]
    if len(sets) == 1:
        return sets[0]
    first_pools = [pools[0] for pools in pools_by_game]
    contents = {_contents(pool) for pool in first_pools}
    if len(contents) == 1 and all(len(pools) == 1 for pools in pools_by_game):
        names = _and(game_label(*pool.game) for pool in first_pools)
        return f"{contents.pop()} of each of {names}"
    return f"one of these sets each: {'; '.join(sets)}"


def _pool(pool: Pool) -> str:
    return f"{_contents(pool)} of {game_label(*pool.game)}"


def _contents(pool: Pool) -> str:
    """Describe a pool's levels, without their game."""
    if pool.tasks:
        return f"{pool.size:,} tasks"
    seeds = pool.start_levels()
    is_range = seeds.max() - seeds.min() + 1 == len(seeds)
    which = f"seeds {seeds.min()} to {seeds.max()}" if is_range else "listed seeds"
    return f"{pool.size:,} levels ({which})"


def _rule(label: str, run: LoggedRun) -> str:
    text = f"The strategy {label}{_described(run.curriculum['strategy'])}."
    if run.steered:
        text += " Its draws were also steered by hand, as each run's steering.csv records."
    if run.sweeps:
        text += " It also learned from sweeps of the levels, whose steps are not counted."
    return text


def _described(strategy: Mapping[str, Any]) -> str:
    """Return the words that follow a stored strategy's name: its source, rule and options."""
    name = strategy["name"]
    options = {key: value for key, value in strategy.items() if key != "name"}
    rule, source = _RULES.get(name, ("is a rule of our own", ""))
    rule = rule.format(score=_SCORES.get(str(options.get("score"))))
    text = f" ({source}) {rule}" if source else f" {rule}"
    if name == "stages":
        return f"{text}: " + "; then ".join(map(_stage, options["stages"]))
    if "transform" in options and name in _RULES:
        for option, transforms in _TRANSFORMS_OF_OPTION.items():
            if options["transform"] not in transforms:
                options.pop(option, None)
    given = [f"{key}={_value(value)}" for key, value in options.items() if value is not None]
    if given:
        text += f" ({', '.join(given)})"
    return text


def _stage(stage: Mapping[str, Any]) -> str:
    text = f"on the pools {_and(map(str, stage['pools']))},"
    until = {key: value for key, value in (stage.get("until") or {}).items() if value is not None}
    if "success_rate" not in until:
        until.pop("episodes", None)  # it only says over how many episodes the rate is measured
    if until:
        conditions = ", ".join(f"{key}={value}" for key, value in until.items())
        text += f" until {conditions},"
    strategy = stage["strategy"]
    return f"{text} {strategy['name']}{_described(strategy)}"


def _value(value: object) -> str:
    if isinstance(value, list) and len(value) > _MOST_LISTED:
        return f"a list of {len(value):,}"
    return value if isinstance(value, str) else json.dumps(value)


def _updates(runs: Sequence[LoggedRun]) -> Iterator[str]:
    adaptive = [run for run in runs if run.curriculum["strategy"]["name"] not in NOT_ADAPTIVE]
    if any(run.curriculum["updates"] == "live" for run in adaptive):
        yield "The chances were updated as episodes ended."
    elif adaptive:
        steps = _span(run.round_steps for run in adaptive)
        yield f"The chances were updated every {steps} steps, and fixed in between."


def _evaluation(runs: Sequence[LoggedRun]) -> str:
    evaluations = [run.last for run in runs if run.last]
    if not evaluations:
        return "We report the training return, in which every training level weighs the same."
    steps = _span(last.env_steps for last in evaluations)
    name = runs[0].evaluation_name
    if name:
        policy = f'policy that we logged as "{name}", after {steps} steps,'
    elif any(run.last and run.trained_steps > run.last.env_steps for run in runs):
        policy = f"checkpoint after {steps} steps"
    else:
        policy = "final policy"
    greedily = " greedily" if all(last.greedy for last in evaluations) else ""
    episodes = _span(last.episodes for last in evaluations)
    levels = "listed levels" if any(last.listed for last in evaluations) else "levels"
    return (
        f"Each run's {policy} was evaluated{greedily} for {episodes} episodes on {levels} that it "
        "was never trained on, with every level weighed equally."
    )


def _span(values: Iterable[int]) -> str:
    """Return "3 to 5", or "3" if all the values are equal."""
    distinct = set(values)
    low, high = min(distinct), max(distinct)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _and(items: Iterable[str]) -> str:
    """Return "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
