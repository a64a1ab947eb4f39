"""What a run's state and history suggest changing. Each item names a cause and its cure."""

from __future__ import annotations

from collections.abc import Iterator

from seedsched.core.percent import percent
from seedsched.experiments.report.data import RunData
from seedsched.experiments.report.mastery import MASTERED, NEVER_SOLVED

_MOST, _STILL_LEARNING = 0.8, 0.03  # of the levels
_FEW_EPISODES = 3  # for each level
_NARROW, _EVEN = 0.05, 0.97  # effective levels, as a share of all
_NOT_ADAPTIVE = ("uniform", "round_robin", "fixed_weights", "stages")


def advice(run: RunData) -> list[str]:
    return [f"{text[0].upper()}{text[1:]}." for text in (*run.warnings, *_from_history(run))]


def _from_history(run: RunData) -> Iterator[str]:
    size, name = len(run.levels), run.config["curriculum"]["strategy"]["name"]
    if run.held_out.empty:
        yield (
            "nothing measures held-out return. Set train.evaluation, or in your own script call "
            "log.evaluation()"
        )
    if run.episodes < _FEW_EPISODES * size:
        yield (
            f"only {run.episodes:,} episodes have ended on {size:,} levels, which is too few to "
            "tell the levels apart. Train for longer, or use fewer levels"
        )
        return
    if run.judged:
        yield from _from_groups(run)
    effective = run.progress["effective_levels"].tail(10).mean()
    if name not in _NOT_ADAPTIVE and not run.steering:
        if effective < _NARROW * size:
            yield (
                f"the draws lately amount to only {effective:.3g} of {size:,} levels, so the agent "
                "may overfit. Set the strategy's max_probability, or raise plr's temperature"
            )
        elif effective > _EVEN * size and not any("like uniform" in w for w in run.warnings):
            yield (
                "the draws are nearly even, so expect uniform's result. A curriculum gains most "
                "where levels differ: try mixing easy and hard pools"
            )


def _from_groups(run: RunData) -> Iterator[str]:
    shares = run.pools[[NEVER_SOLVED, MASTERED]].sum() / run.pools["levels"].sum()
    if shares[NEVER_SOLVED] > _MOST:
        yield (
            f"{percent(shares[NEVER_SOLVED])} of the levels were never solved. Train for longer, "
            "or add easier levels. If the return matters more than finishing a level, set the "
            "pool's success_return"
        )
    mastered = run.groups[MASTERED].groupby("bin").sum()
    lately = mastered.iloc[-1] - mastered.iloc[len(mastered) * 3 // 4]
    if lately > _STILL_LEARNING * run.pools["levels"].sum():
        yield (
            f"the agent is still learning: it mastered {lately:,} more levels in the last quarter "
            "of the run. Train for longer before you judge the curriculum"
        )
    if shares[MASTERED] > _MOST:
        yield (
            f"{percent(shares[MASTERED])} of the levels are mastered, and have little left to "
            "teach. Add more levels, or harder ones"
        )
