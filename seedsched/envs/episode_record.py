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

# Episodes kept beyond one pass over the list. A script that never evaluates must not fill memory.
_MAX_EXTRA_EPISODES = 100_000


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
        """Start with no episodes.

        Args:
            factory: How the test environment is made.
            playlist: What it plays.
            held_out: The playlist's levels, if they are from `config.held_out()`.
            listed: As in `Evaluation`.
        """
        self._factory = factory
        self._playlist = playlist
        self._held_out = held_out
        self._listed = listed
        self._training = held_out.training if held_out else None
        self._max_per_slot = (len(playlist.listed) + _MAX_EXTRA_EPISODES) // len(playlist.order) + 1
        self._played: dict[int, list[Played]] = {}  # by slot
        self._is_read = False  # whether `evaluation` has returned these episodes
        self.begin(())

    def begin(self, under_way: Iterable[int]) -> None:
        """Start the next evaluation, without the running episodes of the slots in `under_way`."""
        self._follows_unread = any(self._played.values()) and not self._is_read
        self._played = {slot: [] for slot in self._playlist.order}
        self._left_out = set(under_way)
        # For each episode that a reset has cut: its slot, and its position in that slot's list.
        self._cuts: list[tuple[int, int]] = []
        self.is_over = False
        self._is_read = False

    def end(self) -> None:
        """End this evaluation. Its episodes are kept until the next step."""
        self.is_over = True

    def add(self, slot: int, episode: Played, cut: bool = False) -> None:
        """Record an episode that has ended. With `cut`, a reset has ended it."""
        if slot in self._left_out or self.is_over:
            self._left_out.discard(slot)
        elif len(self._played[slot]) < self._max_per_slot:
            if cut:
                self._cuts.append((slot, len(self._played[slot])))
            self._played[slot].append(episode)

    def forget(self, slot: int) -> None:
        """Note that the slot's episode has ended, and does not count."""
        self._left_out.discard(slot)

    def check_environment(self) -> None:
        """Refuse to play if the test environment was built too early to copy training's options."""
        name = self._playlist.samples[0].env_name
        if self._training is not None:
            trained = self._factory.as_in(self._training).spec(name)
            if trained != self._factory.spec(name):
                raise InvalidArgumentError(
                    f"the run's environment has {trained}, but was built after this test "
                    "environment, which could not copy those settings. Build the test environment "
                    "after the training environment"
                )

    def evaluation(self, running: Mapping[int, Played]) -> Evaluation:
        """Sum up the episodes. A `running` episode counts if an outer time limit has ended it."""
        trained_limit = self._training.cut_at if self._training else None
        by_slot = {slot: list(episodes) for slot, episodes in self._played.items()}
        lengths = [episode.length for episodes in by_slot.values() for episode in episodes]
        longest = max(lengths, default=0)
        cut_at = None
        interrupted = self._follows_unread
        for slot, position in self._cuts:
            if self._played[slot][position].length == longest:
                cut_at = longest
            else:  # a time limit would not cut a shorter episode, so this reset began an evaluation
                by_slot[slot] = self._played[slot][position + 1 :]
                interrupted = True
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
        self.is_over = True
        self._is_read = True
        return result

    def _fair_share(self, by_slot: Mapping[int, list[Played]]) -> list[Played]:
        """Return the episodes that count: whole passes over the list, or else over the slots."""
        # The slots take turns, as they did in getting their levels, until a slot has no episode.
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_slot.values()))
        finished = list(itertools.takewhile(lambda episode: episode is not None, in_turns))
        list_size = len(self._playlist.listed)
        pass_size = list_size if 0 < list_size <= len(finished) else len(by_slot)
        if len(finished) < pass_size:
            waiting = sum(not episodes for episodes in by_slot.values())
            raise InvalidArgumentError(
                f"{waiting} of the {len(by_slot)} lane(s) have not played a whole episode in this "
                "evaluation, and leaving those lanes out would favour short episodes. Play more "
                "episodes, as by n_eval_episodes, or give the environment max_episode_steps"
            )
        whole_passes = len(finished) // pass_size
        return finished[: whole_passes * pass_size]

    def _check_coverage(self, played: list[Played], interrupted: bool) -> None:
        """Refuse episodes that cover only some levels, if the script probably meant more."""
        covered = len({(episode.level, episode.level.start_level) for episode in played})
        size = len(self._playlist.listed)
        if covered < min(size, len(played)) and len(self._played) == 1:
            raise InvalidArgumentError(
                f"these {len(played)} episodes were on only {covered} of the {size} levels, since "
                "a reset with a seed starts the list anew. Give a seed to the first reset alone"
            )
        expected = size if size else 2  # with no list, only a single level is suspect
        if interrupted and covered < expected:
            raise InvalidArgumentError(
                f"a reset began a new evaluation, which has played only {covered} level(s). Play "
                "all the levels in each evaluation, as by n_eval_episodes. Within an evaluation, "
                "reset a vector only at the start, and a single environment once for each episode. "
                "Pass a wrapper that ends episodes early as wrap="
            )

    def _summed_up(self, played: list[Played], cut_at: int | None) -> Evaluation:
        levels = [episode.level for episode in played]
        held_out = self._held_out
        listed = self._listed
        has_training_seeds = any(level.start_level < HELD_OUT_START for level in levels)
        user_chose_levels = bool(self._playlist.listed) or has_training_seeds
        if user_chose_levels and not held_out and not listed:
            listed = list_fingerprint(self._playlist.listed or levels)
        pools = held_out.pools if held_out else LevelSet([])
        shares = None if listed else equal_shares(levels)
        result = Evaluation.of(played, pools, shares)
        spec = dataclasses.replace(self._factory, cut_at=cut_at).spec(levels[0].env_name)
        if self._training:
            self._training.check_length(max(result.lengths), spec)
        # Only Procgen's levels are compared. Other environments may be slow to build, or allow
        # only the instance that is playing.
        look_alikes = None
        if held_out and levels[0].env_name in GAMES and not self._factory.make_env:
            look_alikes = self._factory.look_alikes(levels, pools)
        return dataclasses.replace(
            result, environment=spec.to_json(), listed=listed, look_alikes=look_alikes
        )
