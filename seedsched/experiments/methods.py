"""Says what a study ran, in a paragraph for a paper."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from seedsched.core.levels import Pool, game_label
from seedsched.experiments.labels import NOT_ADAPTIVE
from seedsched.experiments.logged_run import LoggedRun
from seedsched.experiments.speedup import NEARLY
from seedsched.logs.run_folder import releases_of

_PLR = (
    "favours levels with a high score, which is {score} over an episode's steps, and mixes in "
    "levels that have not been played for long"
)
# By name: what follows "the strategy", and the rule's source.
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
_OF_TRANSFORMS = {  # the options of `plr` that only these transforms read
    "temperature": ("power", "rank", "softmax"),
    "epsilon": ("epsilon_greedy",),
    "k": ("top_k",),
}
_MOST_LISTED = 12  # values of one option


def paragraph(games: Mapping[str, Mapping[str, Sequence[LoggedRun]]], has_speedup: bool) -> str:
    """Describe the runs, which are by game and strategy."""
    arms = [(label, runs) for each in games.values() for label, runs in each.items()]
    runs = [run for _, each in arms for run in each]
    versions = {version for run in runs for version in releases_of(run.record)}
    count = _span(len(each) for _, each in arms)
    sentences = [
        _training([next(iter(each.values()))[0] for each in games.values()], runs),
        f"Each strategy had {count} run{'s' * (count != '1')}{' on each game' * (len(games) > 1)}, "
        f"and seedsched {_and(sorted(versions))} chose each episode's level.",
        *(_rule(label, each[0]) for label, each in dict(arms).items()),
        *_updates(runs),
        *_evaluation(runs),
    ]
    if has_speedup:
        sentences.append(
            "The speed-up is the steps of uniform over those of a strategy, for the running "
            f"maximum of the mean curve to climb {NEARLY:.0%} of the way to the lower of their two "
            f"highest returns{', as a geometric mean over games' * (len(games) > 1)}."
        )
    return " ".join(sentences)


def _training(firsts: Sequence[LoggedRun], runs: Sequence[LoggedRun]) -> str:
    sets = [_and(map(_pool, run.levels.pools)) for run in firsts]
    described = [_pool(run.levels.pools[0], "{}") for run in firsts]
    if len(firsts) == 1:
        levels = sets[0]
    elif len({*described}) == 1 and all(len(run.levels.pools) == 1 for run in firsts):
        names = _and(game_label(*run.levels.pools[0].game) for run in firsts)
        levels = described[0].format(f"each of {names}")
    else:
        levels = f"one of these sets each: {'; '.join(sets)}"
    options = {str(run.conditions["environment"]) for run in runs} - {"no options"}
    counted = "" if all(run.counts_steps for run in runs) else " in finished episodes"
    steps = _span(run.trained_steps for run in runs)
    return (
        f"We trained agents for {steps} environment steps{counted} on "
        f"{levels}{f', with {_and(sorted(options))}' if options else ''}."
    )


def _pool(pool: Pool, game: str = "") -> str:
    game = game or game_label(*pool.game)
    if pool.tasks:
        return f"{pool.size:,} tasks of {game}"
    seeds = pool.start_levels()
    is_range = seeds.max() - seeds.min() + 1 == len(seeds)
    which = f"seeds {seeds.min()} to {seeds.max()}" if is_range else "listed seeds"
    return f"{pool.size:,} levels ({which}) of {game}"


def _rule(label: str, run: LoggedRun) -> str:
    text = f"The strategy {label}{_described(run.curriculum['strategy'])}."
    if run.steered:
        text += " Its draws were also steered by hand, as each run's steering.csv records."
    if run.sweeps:
        text += " It also learned from sweeps of the levels, whose steps are not counted."
    return text


def _described(strategy: Mapping[str, Any]) -> str:
    name, options = strategy["name"], {k: v for k, v in strategy.items() if k != "name"}
    rule, source = _RULES.get(name, ("is a rule of our own", ""))
    rule = rule.format(score=_SCORES.get(str(options.get("score"))))
    text = f" ({source}) {rule}" if source else f" {rule}"
    if name == "stages":
        return f"{text}: " + "; then ".join(map(_stage, options["stages"]))
    if "transform" in options and name in _RULES:
        unused = {
            key for key, used_by in _OF_TRANSFORMS.items() if options["transform"] not in used_by
        }
        options = {key: x for key, x in options.items() if key not in unused}
    given = [f"{key}={_value(x)}" for key, x in options.items() if x is not None]
    return text + f" ({', '.join(given)})" * bool(given)


def _stage(stage: Mapping[str, Any]) -> str:
    until = {key: x for key, x in (stage.get("until") or {}).items() if x is not None}
    if "success_rate" not in until:
        until.pop("episodes", None)
    ends = f" until {', '.join(f'{key}={x}' for key, x in until.items())}," * bool(until)
    own = stage["strategy"]
    return f"on the pools {_and(map(str, stage['pools']))},{ends} {own['name']}{_described(own)}"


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


def _evaluation(runs: Sequence[LoggedRun]) -> Iterator[str]:
    lasts = [run.last for run in runs if run.last]
    if not lasts:
        yield "We report the training return, in which every training level weighs the same."
        return
    policy = "final policy"
    steps = _span(last.env_steps for last in lasts)
    if name := runs[0].evaluation_name:
        policy = f'policy that we logged as "{name}", after {steps} steps,'
    elif any(run.last and run.trained_steps > run.last.env_steps for run in runs):
        policy = f"checkpoint after {steps} steps"
    levels = "listed levels" if any(last.listed for last in lasts) else "levels"
    yield (
        f"Each run's {policy} was evaluated{' greedily' * all(last.greedy for last in lasts)} for "
        f"{_span(last.episodes for last in lasts)} episodes on {levels} that it was never trained "
        "on, with every level weighed equally."
    )


def _span(values: Iterable[int]) -> str:
    low, *others = sorted(set(values))
    return f"{low:,} to {others[-1]:,}" if others else f"{low:,}"


def _and(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
