"""The episodes that a test environment has played, summed up as an `Evaluation`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

from seedsched.config.training import HeldOutLevels
from seedsched.core.games import GAMES
from seedsched.core.levels import HELD_OUT_START, LevelSet
from seedsched.envs.factory import EnvFactory
from seedsched.envs.playlist import Playlist
from seedsched.errors import InvalidArgumentError
from seedsched.evaluation.results import Evaluation, Played, equal_shares, list_fingerprint

_MOST_EPISODES = 100_000  # beyond a list; a script that never evaluates must not fill memory


class EpisodeRecord:
    """The episodes of the latest evaluation.

    Fast lanes finish more episodes than slow ones, so counting all would favour short episodes.
    Only whole passes over a list count, or else as many episodes of each lane as the slowest has.
    """

    def __init__(
        self,
        factory: EnvFactory,
        playlist: Playlist,
        held_out: HeldOutLevels | None = None,
        listed: str | None = None,
    ) -> None:
        """`held_out` is the playlist's list, if it is such. `listed` is as in `Evaluation`."""
        self._factory, self._playlist = factory, playlist
        self._held_out, self._listed = held_out, listed
        self._training = held_out.training if held_out else None
        self._most_of_each = (len(playlist.listed) + _MOST_EPISODES) // len(playlist.order) + 1
        self.begin(())

    def begin(self, under_way: Iterable[int]) -> None:
        """Start the next evaluation. The episodes that are `under_way` on these slots stay out."""
        self._played: dict[int, list[Played]] = {slot: [] for slot in self._playlist.order}
        self._left_out = set(under_way)
        self._cut_at = 0  # the longest episode that a reset has ended
        self.is_over = False

    def end(self) -> None:
        """Keep the episodes only until the next step."""
        self.is_over = True

    def add(self, slot: int, episode: Played, cut: bool = False) -> None:
        if slot in self._left_out or self.is_over:
            self._left_out.discard(slot)
        elif len(self._played[slot]) < self._most_of_each:
            self._played[slot].append(episode)
            if cut:
                self._cut_at = max(self._cut_at, episode.length)

    def forget(self, slot: int) -> None:
        """Note that the slot's episode has ended, and does not count."""
        self._left_out.discard(slot)

    def check_environment(self) -> None:
        """Refuse to play unless the run's environment was known when this one was built."""
        name = self._playlist.samples[0].env_name
        if self._training is not None:
            trained = self._factory.as_in(self._training).spec(name)
            if trained != self._factory.spec(name):
                raise InvalidArgumentError(
                    f"the run's environment has {trained}, but was built after this one, which so "
                    "lacks that. Build the test environment after the training environment"
                )

    def evaluation(self, running: Mapping[int, Played]) -> Evaluation:
        """Sum up the episodes. Those of `running` count if a time limit outside has ended them."""
        trained_limit = self._training.cut_at if self._training else None
        by_slot = {slot: list(episodes) for slot, episodes in self._played.items()}
        longest = max((x.length for episodes in by_slot.values() for x in episodes), default=0)
        limits = (trained_limit, self._cut_at if self._cut_at == longest else None)
        for slot, episode in running.items():
            if slot in self._left_out:
                continue
            if episode.length in limits:
                by_slot[slot].append(episode)
            elif len(by_slot) == 1 and episode.length > longest:
                raise InvalidArgumentError(
                    f"the longest episode is still running, after {episode.length} steps. If you "
                    "have cut it there, call reset() to count it. To leave it out, call abandon()"
                )
        result = self._summed_up(self._fair_share(by_slot))
        self.end()
        return result

    def _fair_share(self, by_slot: Mapping[int, list[Played]]) -> list[Played]:
        dealt = itertools.chain.from_iterable(itertools.zip_longest(*by_slot.values()))
        finished = list(itertools.takewhile(lambda episode: episode is not None, dealt))
        size = len(self._playlist.listed)
        unit = size if 0 < size <= len(finished) else len(by_slot)
        if len(finished) < unit:
            waiting = sum(not episodes for episodes in by_slot.values())
            raise InvalidArgumentError(
                f"{waiting} of the {len(by_slot)} lane(s) have not played a whole episode in this "
                "evaluation, and leaving those out would favour short episodes. Play on until "
                "each has, or give the environment max_episode_steps"
            )
        return finished[: len(finished) // unit * unit]

    def _summed_up(self, played: list[Played]) -> Evaluation:
        levels, held_out, listed = [x.level for x in played], self._held_out, self._listed
        chosen = self._playlist.listed or any(x.start_level < HELD_OUT_START for x in levels)
        if chosen and not (held_out or listed):
            listed = list_fingerprint(self._playlist.listed or levels)
        pools = held_out.pools if held_out else LevelSet([])
        result = Evaluation.of(played, pools, None if listed else equal_shares(levels))
        spec = self._factory.spec(levels[0].env_name)
        if self._training:
            self._training.check_length(max(result.lengths), spec)
        # Another environment may be slow to build, or allow only the instance that is playing.
        can_look = held_out and levels[0].env_name in GAMES and not self._factory.make_env
        return dataclasses.replace(
            result,
            environment=spec.to_json(),
            listed=listed,
            look_alikes=self._factory.look_alikes(levels, pools) if can_look else None,
        )
