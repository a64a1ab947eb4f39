"""Sorts levels into never solved, being learned and mastered, as the episodes come in."""

from __future__ import annotations

import numpy as np
import pandas as pd

GROUPS = NEVER_SOLVED, BEING_LEARNED, MASTERED = ("never solved", "being learned", "mastered")
RECENT, TO_MASTER = 5, 4  # a level is mastered while it wins this many of so many episodes


def add_groups(episodes: pd.DataFrame) -> None:
    """Give each episode its level's `recent_wins`, and its `group` as a place in `GROUPS`."""
    levels = episodes["level"]
    wins = episodes["success"].fillna(0).groupby(levels).cumsum()
    recent_wins = wins - wins.groupby(levels).shift(RECENT, fill_value=0)
    episodes["recent_wins"] = recent_wins
    episodes["group"] = np.where(recent_wins >= TO_MASTER, 2, np.where(wins > 0, 1, 0))


def over_time(episodes: pd.DataFrame) -> pd.DataFrame:
    """How many levels each group has, by pool and time bin. The episodes have their `group`."""
    before = episodes.groupby("level")["group"].shift(fill_value=-1)
    moves = pd.DataFrame(
        {
            name: (episodes["group"] == place).astype(int) - (before == place)
            for place, name in enumerate(GROUPS)
        }
    )
    keys = ["pool", "bin"]
    every = pd.MultiIndex.from_product([np.unique(episodes[key]) for key in keys], names=keys)
    totals = moves.groupby([episodes[key] for key in keys]).sum().reindex(every, fill_value=0)
    return totals.groupby("pool").cumsum()
