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
        self._played: dict[int, list[Played]] = {}
        self._is_read = False
        self.begin(())

    def begin(self, under_way: Iterable[int]) -> None:
        """Start the next evaluation. The episodes that are `under_way` on these slots stay out."""
        self._follows_unread = any(self._played.values()) and not self._is_read
        self._played = {slot: [] for slot in self._playlist.order}
        self._left_out = set(under_way)
        self._cuts: list[tuple[int, int]] = []  # the slot and place of each that a reset has ended
        self.is_over = self._is_read = False

    def end(self) -> None:
        """Keep the episodes only until the next step."""
        self.is_over = True

    def add(self, slot: int, episode: Played, cut: bool = False) -> None:
        if slot in self._left_out or self.is_over:
            self._left_out.discard(slot)
        elif len(self._played[slot]) < self._most_of_each:
            if cut:
                self._cuts.append((slot, len(self._played[slot])))
            self._played[slot].append(episode)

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
        cut_at, interrupted = None, self._follows_unread
        for slot, place in self._cuts:
            if self._played[slot][place].length == longest:
                cut_at = longest
            else:  # no time limit cuts a shorter one, so the evaluation began after it
                by_slot[slot], interrupted = self._played[slot][place + 1 :], True
        for slot, episode in running.items():
            if slot in self._left_out:
                continue
            if episode.length in (trained_limit, cut_at):
                by_slot[slot].append(episode)
                cut_at = episode.length
            elif len(by_slot) == 1 and episode.length > longest:
                raise InvalidArgumentError(
                    f"the longest episode is still running, after {episode.length} steps. If your "
                    "time limit has ended it, call reset() to count it. Otherwise call abandon()"
                )
        played = self._fair_share(by_slot)
        self._check_coverage(played, interrupted)
        result = self._summed_up(played, cut_at)
        self.is_over = self._is_read = True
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
                "evaluation, and leaving those out would favour short episodes. Play more "
                "episodes, as by n_eval_episodes, or give the environment max_episode_steps"
            )
        return finished[: len(finished) // unit * unit]

    def _check_coverage(self, played: list[Played], interrupted: bool) -> None:
        """Refuse a part of the levels if the script may well have meant to play more."""
        covered = len({(x.level, x.level.start_level) for x in played})
        size = len(self._playlist.listed)
        if covered < min(size, len(played)) and len(self._played) == 1:
            raise InvalidArgumentError(
                f"these {len(played)} episodes were on only {covered} of the {size} levels, since "
                "a reset with a seed starts the list anew. Give a seed to the first reset alone"
            )
        if interrupted and covered < (size or 2):
            raise InvalidArgumentError(
                f"a reset began a new evaluation, which has played only {covered} level(s). Play "
                "all the levels in each evaluation, as by n_eval_episodes. Within one, reset a "
                "vector only at the start, and a single environment once for each episode. Pass a "
                "wrapper that ends episodes early as wrap="
            )

    def _summed_up(self, played: list[Played], cut_at: int | None) -> Evaluation:
        levels, held_out, listed = [x.level for x in played], self._held_out, self._listed
        chosen = self._playlist.listed or any(x.start_level < HELD_OUT_START for x in levels)
        if chosen and not (held_out or listed):
            listed = list_fingerprint(self._playlist.listed or levels)
        pools = held_out.pools if held_out else LevelSet([])
        result = Evaluation.of(played, pools, None if listed else equal_shares(levels))
        spec = dataclasses.replace(self._factory, cut_at=cut_at).spec(levels[0].env_name)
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
