"""`Lanes`, the core of every environment: it draws levels, plays them and reports the outcomes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from seedsched.config.config import Inexact
from seedsched.core import games
from seedsched.core.levels import Level, one_of_each_game
from seedsched.core.validation import differences
from seedsched.envs import saving
from seedsched.envs.engines.base import Engine, Info, Outcome, lanes_where
from seedsched.envs.engines.gym_engine import NO_TICKET, refuse_running_statistics
from seedsched.envs.episode_record import EpisodeRecord
from seedsched.envs.factory import EnvFactory
from seedsched.envs.outer_limit import OuterLimit
from seedsched.envs.playlist import Playlist
from seedsched.envs.saving import State
from seedsched.envs.step_memory import StepMemory
from seedsched.errors import (
    DaemonError,
    InexactError,
    InvalidArgumentError,
    SeedschedError,
)
from seedsched.evaluation.results import Evaluation, Played
from seedsched.migrations.checkpoints import upgrade_environment
from seedsched.processes import defer_interrupts
from seedsched.run import arguments
from seedsched.run.worker import Assignment, Worker

Autoreset = Literal["next_step", "same_step", "disabled"]

_MIN_ARRAY_LANES = 8  # for fewer lanes at once, single calls to the worker are faster
_LOOK_AHEAD_INTERVAL = 8
_INCONSISTENT = "the last step() or reset() raised half way, so the lanes are inconsistent"
# The facts are the keys of an info that say what is played.
_FACT_DTYPES = {
    "env_name": object,
    "distribution_mode": object,
    "start_level": np.int64,
    "ticket": np.int64,
    "level_index": np.int64,
    "replay": bool,
    "level_id": np.int64,
}


class ResetNeededError(SeedschedError, gym.error.ResetNeeded):
    """`step` was called with no episode running."""


class Ended(NamedTuple):
    """An episode that a step has ended."""

    info: Info  # of its last step, with `Lanes.info` and `success`
    observation: Any  # its last observation, if the slot has already started the next episode


class Stepped(NamedTuple):
    """The result of a step, by slot. `infos` has the environments' latest infos, with no facts."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[int, Info]
    ended: dict[int, Ended]


def _facts(assignment: Assignment) -> Info:
    """Return the keys of an info that say what is played."""
    level = assignment.level
    facts: Info = {
        "env_name": level.env_name,
        "distribution_mode": level.distribution_mode,
        "start_level": level.start_level,
        "ticket": assignment.ticket,
        "level_index": assignment.level_index,
        "replay": assignment.replay,
        "level_id": assignment.level_id,
    }
    if level.name is not None:
        facts["task"] = level.name
    return facts


def declared_metrics(info: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Return the metrics that an episode's last info holds. A NaN counts as a missing metric."""
    # Only NaN differs from itself. Unlike `np.isnan`, this test takes a value of any type.
    return {name: info[name] for name in names if name in info and np.all(info[name] == info[name])}


class Lanes:
    """An environment's episodes. Slot i of its engine plays lane `numbers[i]` of its worker.

    Each outside API is a class that holds a `Lanes`. Such a class may read the attributes, but only
    the methods here change them.

    Attributes:
        numbers: The worker's lane that each slot plays.
        playing: Whether each slot has a running episode.
        lengths: The steps of each slot's episode so far.
        facts: For each key of `info` that says what is played, an array with an entry per slot.
        started: Whether the slots have episodes, so that `step` needs no reset first.
        inconsistent: True during a step or reset, and after a step or reset that raised.
        just_loaded: Whether there has been no step or reset since a state was loaded.
    """

    def __init__(
        self,
        factory: EnvFactory,
        source: Worker | Playlist,
        lane_numbers: Sequence[int],
        autoreset: Autoreset | None,
        *,
        record: EpisodeRecord | None = None,
        settings: Mapping[str, object] | None = None,
        takes_values: bool = False,
        shows_final: bool = True,
    ) -> None:
        """Build the engine.

        Args:
            factory: How to make the environments.
            source: What chooses the levels.
            lane_numbers: The lanes to play.
            autoreset: When a slot starts its next episode. None for a single environment.
            record: Where a test environment keeps its episodes.
            settings: Settings that a loaded state must share, beside the factory's options.
            takes_values: Whether to remember steps for `report_values`.
            shows_final: Whether the caller needs the last observation of each episode.
        """
        self.worker = source if isinstance(source, Worker) else None
        self.playlist = source if isinstance(source, Playlist) else None
        self.numbers = list(lane_numbers)
        self._autoreset = autoreset
        self._record = record
        self._shows_final = shows_final
        self._samples = source.levels.samples() if isinstance(source, Worker) else source.samples
        self._factory = factory
        self._use_engine(factory.engine(self._samples, len(lane_numbers)))
        self._settings = factory.settings(self._samples[0].env_name) | dict(settings or {})
        if autoreset is not None:
            self._settings["autoreset_mode"] = autoreset

        self._limit: OuterLimit | None = None
        self._steps: StepMemory | None = None
        # Each step adds to this entry. With no run, it is a dummy that nothing reads.
        self._count_key = (0, 0)
        self._step_counts = {self._count_key: 0}
        if self.worker is not None:
            refuse_running_statistics(self.engine)
            self._factory.describe_to(self.worker.view)
            self._limit = OuterLimit(self.worker.view)
            self._count_steps_for(self.worker)
            if takes_values:
                no_gaps = autoreset != "next_step"
                self._steps = StepMemory(self.worker.view, len(lane_numbers), no_gaps)

        self.playing = np.zeros(len(lane_numbers), bool)
        self.lengths = np.zeros(len(lane_numbers), np.int64)
        self.facts = {
            key: np.zeros(len(lane_numbers), dtype) for key, dtype in _FACT_DTYPES.items()
        }
        self._reward_sums = np.zeros(len(lane_numbers))
        self._ones = np.ones_like(self.lengths)  # adding an array is faster than adding 1
        self._steps_since_look_ahead = 0
        self.inconsistent = False
        self._forget_episodes()

    def _use_engine(self, engine: Engine) -> None:
        """Play on this engine, and have any later engine be of the same kind."""
        self.engine = engine
        self.closed = False
        self._factory = dataclasses.replace(self._factory, preferred=engine.spec.procgen)

    def _count_steps_for(self, worker: Worker) -> None:
        """From here on, add each step to the step count of the worker's run."""
        steps = worker.view.steps
        self._step_counts = steps.in_round
        self._count_key = steps.join(worker.number, self.numbers)

    def _forget_episodes(self) -> None:
        self._assignments: list[Assignment | None] = [None] * len(self.numbers)
        self._facts_of: list[Info] = [{} for _ in self.numbers]  # kept, since each step copies them
        self.playing[:] = False
        self.started = False
        self.just_loaded = False

    def bind(self, worker: Worker, lane_numbers: Sequence[int]) -> None:
        """Play these lanes of `worker`. The running episodes are dropped, and not reported."""
        self.worker = worker
        self.playlist = None
        self.numbers = list(lane_numbers)
        self._limit = OuterLimit(worker.view)
        self._count_steps_for(worker)
        self._forget_episodes()

    def _batched(self) -> contextlib.AbstractContextManager[object]:
        """Return a context that batches the calls to the worker, if this is a vector."""
        # A single environment shares its worker with others, whose levels it must not fetch.
        if self.worker is None or self._autoreset is None:
            return contextlib.nullcontext()
        return self.worker.rollout()

    def reset(
        self,
        seeds: Sequence[int | None] | None = None,
        options: Sequence[Mapping[str, Any]] | None = None,
        mask: Sequence[bool] | None = None,
    ) -> dict[int, Info]:
        """Start an episode on every slot, or where `mask` is true. Return the environments' infos.

        An episode that has taken a step counts as truncated. The first plain reset after a load
        keeps the running episodes. Each argument has an entry for every slot.
        """
        count = len(self.numbers)
        seeds = seeds or [None] * count
        options = options or [{}] * count
        if self.worker is not None and any(options):
            raise InvalidArgumentError(
                "with a worker, the curriculum chooses the levels, within its budget; "
                "to play a chosen level, make an environment without a worker"
            )
        slots = [slot for slot in range(count) if mask is None or mask[slot] or not self.started]
        is_plain = mask is None and not any(options)
        keeps_episodes = self.just_loaded and is_plain and not self._at_limit()
        if keeps_episodes:
            # With "next_step", the next step restarts the slots whose episodes have ended.
            slots = [] if self._autoreset == "next_step" else lanes_where(self.playing, False)
            seeds = [None] * count
        levels = None
        if self.playlist is not None:
            previous = [
                assignment.level if assignment else None for assignment in self._assignments
            ]
            levels = self.playlist.at_reset(previous, slots, seeds, options)
        if self._record and not self.started:
            self._record.check_environment()
        if self.closed:  # Stable-Baselines3's checker, for example, resets after a close
            self._use_engine(self._factory.engine(self._samples, count))

        with defer_interrupts(), self._batched():
            if mask is None and not keeps_episodes:
                # A single environment is reset for each episode, so it starts a new evaluation only
                # on a second reset with no step between.
                is_vector = self._autoreset is not None
                interrupts = self.playing.any() and (is_vector or not self.lengths.any())
                self.begin_rollout(new_evaluation=bool(interrupts))
            was_inconsistent = self.inconsistent
            self.inconsistent = True
            if not was_inconsistent:
                self._truncate([slot for slot in self._under_way() if slot in slots])
            self._abandon(slots)
            infos = self._start(slots, levels)
            self.inconsistent = was_inconsistent and len(slots) < count  # only a full reset repairs
            self.started = True
            self.just_loaded = False
        if keeps_episodes:
            return {slot: self.outcome(slot).info for slot in range(count)}
        return infos

    def _at_limit(self) -> bool:
        """Return whether the episodes stand where the script's time limit always cuts them."""
        return self._limit is not None and self._limit.length == self.lengths.max()

    def _under_way(self) -> list[int]:
        """Return the slots whose episodes have taken a step, and not ended."""
        return lanes_where(self.playing & (self.lengths > 0))

    def _truncate(self, slots: list[int]) -> None:
        if slots:
            self._finish(slots, cut=True)
            if self._limit:
                self._limit.note_cut(self.lengths[slots].max().item())

    def abandon(self) -> None:
        """Give up the running episodes, so that they do not count. A reset must follow."""
        with defer_interrupts(), self._batched():
            self._abandon(range(len(self.numbers)))
            self.started = False
            self.just_loaded = False

    def _abandon(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if self.playing[slot]:
                self.playing[slot] = False
                if self.worker is not None:
                    self.worker.abandon(self._running(slot))
                if self._record:
                    self._record.forget(slot)

    def _start(
        self, slots: list[int], levels: Mapping[int, Level] | None = None
    ) -> dict[int, Info]:
        """Start the next episode on these slots, and return the environments' infos."""
        drawn: dict[int, Assignment] = {}
        self._draw(slots, drawn, levels)
        infos = {}
        for slot, assignment in drawn.items():
            infos[slot] = self.engine.start(slot, assignment.level)
            self._assign(slot, assignment)
        return infos

    def _draw(
        self,
        slots: list[int],
        drawn: dict[int, Assignment],
        levels: Mapping[int, Level] | None = None,
    ) -> None:
        """Put each slot's next assignment in `drawn`.

        The caller passes `drawn` in, so that it knows the draws so far if this raises.
        """
        if self.worker is None:
            for slot in slots:
                level = levels[slot] if levels else self._following(slot)
                drawn[slot] = Assignment(level, NO_TICKET, slot, False, NO_TICKET)
            return
        assignment_of = self.worker.next_level
        if len(slots) >= _MIN_ARRAY_LANES:
            self.worker.draw_for(np.array([self.numbers[slot] for slot in slots]))
            assignment_of = self.worker.running
        for slot in slots:
            drawn[slot] = assignment_of(self.numbers[slot])
            self._make_room_for(drawn[slot].level)

    def _following(self, slot: int) -> Level:
        assert self.playlist is not None
        previous = self._assignments[slot]
        return self.playlist.following(previous.level if previous else None, slot)

    def _samples_with(self, levels: Iterable[Level]) -> Sequence[Level]:
        """Return the samples, with the games of these levels that `reconfigure` has added."""
        if self.worker is None or self._samples[0].env_name not in games.GAMES:
            return self._samples
        return one_of_each_game([*self._samples, *levels])

    def _make_room_for(self, level: Level) -> None:
        """If the level is of a new game, move the episodes to an engine that also plays it."""
        samples = self._samples_with([level])
        if len(samples) > len(self._samples):
            old_engine = self.engine
            self._samples = samples
            self._use_engine(self._factory.engine(samples, len(self.numbers)))
            for slot, assignment in enumerate(self._assignments):
                if assignment is not None:
                    self.engine.load(slot, assignment.level, old_engine.save(slot))
            old_engine.close()

    def _assign(self, slot: int, assignment: Assignment) -> None:
        """Record that the slot plays a new episode, which the engine has already started."""
        facts = _facts(assignment)
        self._assignments[slot] = assignment
        self._facts_of[slot] = facts
        self.playing[slot] = True
        self._reward_sums[slot] = 0.0
        self.lengths[slot] = 0
        if "task" in facts and "task" not in self.facts:
            self.facts["task"] = np.full(len(self.numbers), None, object)
        for key, column in self.facts.items():
            column[slot] = facts.get(key)

    def _running(self, slot: int) -> Assignment:
        assignment = self._assignments[slot]
        assert assignment is not None
        return assignment

    def outcome(self, slot: int) -> Outcome:
        """Return how the slot's episode has gone so far."""
        return self.engine.outcome(slot, self._reward_sums.item(slot))

    def info(self, slot: int) -> Info:
        """Return the keys of an info that say what the slot plays."""
        return dict(self._facts_of[slot])

    def infos(self, env_infos: Mapping[int, Info]) -> list[Info]:
        """Return a whole info for each slot: its environment's info, with the facts added."""
        return [env_infos.get(slot, {}) | facts for slot, facts in enumerate(self._facts_of)]

    def step(self, actions: object, then: Callable[[Stepped], None] | None = None) -> Stepped:
        """Take a step, and report the episodes that it ends. Ctrl-C waits until the step is done.

        `then` is called with the result, as part of the step: if `then` raises, the lanes are
        inconsistent.
        """
        if self.inconsistent:
            raise ResetNeededError(f"{_INCONSISTENT}. Call reset(), or load a state")
        idle = lanes_where(self.playing, False)
        if not self.started or (idle and self._autoreset is None):
            raise ResetNeededError("no episode is running; call reset() first")
        if idle and self._autoreset == "disabled":
            raise ResetNeededError('an episode has ended; call reset(options={"reset_mask": ...})')
        actions = self.engine.checked(actions)
        with defer_interrupts(), self._batched():
            if self.engine.builds_levels:
                self._look_ahead()
            if self._record and self._record.is_over:
                self._record.begin(self._under_way())
            self.inconsistent = True
            stepped = self._step(actions, idle)
            if then is not None:
                then(stepped)
            self.inconsistent = False
            self.just_loaded = False
        return stepped

    def _step(self, actions: object, idle: list[int]) -> Stepped:
        """Step the running episodes, and start new episodes on the `idle` slots."""
        drawn: dict[int, Assignment] = {}
        try:
            if idle:
                self._draw(idle, drawn)
        except DaemonError:
            self.inconsistent = bool(drawn)  # if nothing was drawn, the step can be tried again
            raise
        starts = {slot: assignment.level for slot, assignment in drawn.items()}
        step = self.engine.step(actions, self.playing, starts, self._shows_final)
        self._reward_sums += step.rewards
        self.lengths += self._ones
        self._step_counts[self._count_key] += len(self.numbers)
        for slot, assignment in drawn.items():
            self._assign(slot, assignment)
        if self._limit:
            self._limit.note_step(self.lengths)

        ended_slots = sorted({*lanes_where(step.terminated), *lanes_where(step.truncated)})
        restarts = self._autoreset == "same_step"
        ended = {}
        for slot, outcome in zip(ended_slots, self._finish(ended_slots), strict=True):
            if outcome.success is not None:
                step.infos[slot] = outcome.info | {"success": outcome.success}
            final = self.engine.observe_lane(slot) if restarts and self._shows_final else None
            ended[slot] = Ended(step.infos.get(slot, {}) | self.info(slot), final)
        if self._steps:
            self._steps.add(
                self.facts["ticket"],
                self.facts["level_id"],
                self.lengths,
                step.rewards,
                self.playing,
                step.terminated,
            )
        if ended_slots and restarts:
            step.infos.update(self._start(ended_slots))
        return Stepped(*step, ended)

    def _look_ahead(self) -> None:
        """Every few steps, tell the engine which level each slot will play next."""
        self._steps_since_look_ahead += 1
        if self._steps_since_look_ahead < _LOOK_AHEAD_INTERVAL:
            return
        self._steps_since_look_ahead = 0
        worker = self.worker
        if worker is None:
            self.engine.prepare([self._following(slot) for slot in range(len(self.numbers))])
        elif not worker.view.live:
            level_ids = worker.peek(1)["level"][self.numbers, 0]
            levels_by_id = worker.view.catalog.ever
            self.engine.prepare([levels_by_id[level_id] for level_id in level_ids.tolist()])

    def _finish(self, slots: list[int], cut: bool = False) -> list[Outcome]:
        """End these slots' episodes, and report them. With `cut`, a reset has ended them."""
        outcomes = [self.outcome(slot) for slot in slots]
        for slot in slots:
            self.playing[slot] = False
            if self._record:
                self._record.add(slot, self._played(slot), cut)
        if slots and self.worker is not None:
            self._report(self.worker, slots, outcomes)
        return outcomes

    def _played(self, slot: int) -> Played:
        episode_return, success, _ = self.outcome(slot)
        level = self._running(slot).level
        return Played(0, level, episode_return, self.lengths.item(slot), success)

    def _report(self, worker: Worker, slots: list[int], outcomes: list[Outcome]) -> None:
        names = worker.metrics
        metrics = [declared_metrics(outcome.info, names) for outcome in outcomes]
        if len(slots) < _MIN_ARRAY_LANES:
            for slot, outcome, values in zip(slots, outcomes, metrics, strict=True):
                worker.report(
                    self._running(slot),
                    outcome.episode_return,
                    self.lengths.item(slot),
                    success=outcome.success,
                    metrics=values,
                )
            return
        for slot in slots:
            worker.resume(self._running(slot))  # the user may have drawn for this lane too
        columns = np.array([arguments.checked_metrics(values, names) for values in metrics]).T
        worker.report_lanes(
            [self.numbers[slot] for slot in slots],
            [outcome.episode_return for outcome in outcomes],
            self.lengths[slots],
            np.array([outcome.success for outcome in outcomes], float),  # None becomes NaN
            metrics=dict(zip(names, columns, strict=True)),
        )

    def begin_rollout(self, new_evaluation: bool) -> None:
        """Have the next `report_values` cover the steps from here on."""
        if self._steps:
            self._steps.clear()
        if self._record and new_evaluation:
            self._record.end()

    def report_values(
        self,
        values: ArrayLike | None = None,
        last_values: ArrayLike | None = None,
        *,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        rewards: ArrayLike | None = None,
        logits: ArrayLike | None = None,
    ) -> None:
        """Do as `LevelVectorEnv.report_values`."""
        if self._steps is None:
            raise InvalidArgumentError("this environment has no curriculum to report values to")
        with defer_interrupts():
            self._steps.report(
                values,
                last_values,
                gamma=gamma,
                gae_lambda=gae_lambda,
                rewards=rewards,
                logits=logits,
            )

    def evaluation(self) -> Evaluation:
        """Do as `LevelVectorEnv.evaluation`."""
        if self._record is None:
            raise InvalidArgumentError(
                "this environment plays a curriculum's training levels, so it has no evaluation. "
                "Build a test environment with no worker, and levels=run.config.held_out(100)"
            )
        return self._record.evaluation({slot: self._played(slot) for slot in self._under_way()})

    def state_dict(self) -> State:
        if self.closed:
            raise InvalidArgumentError("the environment is closed; save its state before close()")
        if self.inconsistent:
            raise InexactError(
                f"{_INCONSISTENT}, and there is no state to save. Keep your last checkpoint"
            )
        slots = [self._slot_state(slot) for slot in range(len(self.numbers))]
        return {
            "kind": saving.KIND,
            "version": saving.VERSION,
            "engine": self.engine.spec.label,
            "procgen_engine": self.engine.spec.procgen,
            "settings": dict(self._settings),
            "slots": slots,
            "started": self.started,
            "repeats": self.playlist is not None and self.playlist.repeats,
            "cuts": sorted(self._limit.cuts) if self._limit else [],
            "counted": self.worker.view.steps.state_dict(self._count_key) if self.worker else None,
            "worker": self.worker.state_dict(self.numbers) if self.worker else None,
            "steps": self._steps.state_dict() if self._steps else None,
        }

    def _slot_state(self, slot: int) -> State | None:
        assignment = self._assignments[slot]
        if assignment is None:
            return None
        state = self.info(slot)
        if assignment.level.name:
            state["params"] = dict(assignment.level.params)
        state["playing"] = bool(self.playing[slot])
        state["episode_return"] = self._reward_sums.item(slot)
        state["length"] = self.lengths.item(slot)
        state["engine"] = self.engine.save(slot)
        return state

    def load_state_dict(
        self, state: State, inexact: Inexact | None, lane_numbers: Sequence[int] | None = None
    ) -> None:
        """Continue from a `state_dict()`, on these lanes. If this raises, nothing has changed."""
        with self.loading(state, inexact, lane_numbers, run_is_loaded=True) as commit:
            commit()

    @contextlib.contextmanager
    def loading(
        self,
        state: State,
        inexact: Inexact | None,
        lane_numbers: Sequence[int] | None = None,
        run_is_loaded: bool = False,
    ) -> Iterator[Callable[[], bool]]:
        """Check a state, and yield a function that puts it in place once the run is loaded.

        The function returns whether the saved episodes go on. Until then, nothing has changed.
        """
        arguments.saved_state(state, saving.KIND, saving.VERSION)
        lane_numbers = list(lane_numbers or self.numbers)
        # On exit, this closes the engine that is not in use: the new, or after a commit the old.
        with contextlib.ExitStack() as cleanup:
            with saving.reading():
                state = upgrade_environment(state)
                episodes = saving.episodes_in(state, self.worker, lane_numbers, run_is_loaded)
                levels = [episode.assignment.level for episode in episodes.values()]
                samples = self._samples_with(levels)
                engine = saving.engine_for(state, self._factory, samples)
                cleanup.callback(engine.close)
                for episode in episodes.values():
                    engine.check(episode.assignment.level, episode.engine_state)
            if state["settings"] is None:  # an older format, which holds no settings
                state = state | {"settings": self._settings}
            saving.check_settings(differences(state["settings"], self._settings), inexact)
            steps = self._steps.loaded(state["steps"]) if self._steps else None
            exact = saving.replay(engine, episodes, inexact)

            def commit() -> bool:
                with defer_interrupts():
                    if self.worker is not None:
                        self.worker.load_state_dict(state["worker"])
                    self.inconsistent = True
                    cleanup.pop_all()
                    cleanup.callback(self.engine.close)
                    self._use_engine(engine)
                    self.numbers = lane_numbers
                    self._samples = samples
                    self._steps = steps
                    self._restore(state, episodes, exact)
                    self.inconsistent = False
                return exact

            yield commit

    def _restore(
        self, state: State, episodes: Mapping[int, saving.SavedEpisode], exact: bool
    ) -> None:
        """Take over the saved episodes. If they did not replay exactly, start new episodes."""
        self._forget_episodes()
        if self.worker is not None:
            # The run's state may have been saved before these environments were built.
            self._factory.describe_to(self.worker.view)
            self._limit = OuterLimit(self.worker.view, state["cuts"])
            self._count_steps_for(self.worker)
            self.worker.view.steps.load_state_dict(self._count_key, state["counted"])
        if self.playlist is not None:
            self.playlist.repeats = bool(state["repeats"])
        if self._record:
            self._record.begin(())
        for slot, episode in episodes.items():
            assignment = episode.assignment
            if self.worker is not None:
                assignment = assignment._replace(level_id=self.worker.checked_id(assignment))
                self.worker.resume(assignment)
            self._assign(slot, assignment)
            self.playing[slot] = episode.playing
            self._reward_sums[slot] = episode.reward_sum
            self.lengths[slot] = episode.length
        if not exact:
            with self._batched():
                self._abandon(episodes)
                self._start(list(episodes))
        self.started = bool(state["started"])
        self.just_loaded = self.started

    def close(self) -> None:
        self.closed = True
        self._forget_episodes()
        self.engine.close()
