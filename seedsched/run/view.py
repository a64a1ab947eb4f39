"""`RunView`: the part of a run that environments, scorers, logs and trainers' adapters use."""

from __future__ import annotations

from seedsched.config.training import Training
from seedsched.core.commands import DescribeEnvironment, Probe, Steps
from seedsched.core.environment import EnvironmentSpec
from seedsched.core.level_ids import Catalog
from seedsched.core.registry import LearnerNeeds
from seedsched.core.reports import Reports
from seedsched.core.run_host import already_trained
from seedsched.core.run_state import Advanced, Progress
from seedsched.run.link import Link, StepCount, warn

_FRAGMENTS_PER_CALL = 1 << 16


class RunView:
    """A run in level ids and record arrays. Get it as `run.view` or `worker.view`.

    Its properties make no call to a daemon, so they are as of the last answer.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def catalog(self) -> Catalog:
        """The run's levels, current and retired, with their ids."""
        return self._link.catalog

    @property
    def training(self) -> Training:
        """The levels and environments that the run has been trained on."""
        return self._link.training

    @property
    def epoch(self) -> str:
        """A string that changes when a state is loaded."""
        return self._link.epoch

    @property
    def live(self) -> bool:
        """Whether the run has `updates: live`."""
        return self._link.live

    @property
    def in_process(self) -> bool:
        """Whether the run is a `Scheduler`."""
        return self._link.in_process

    @property
    def steps(self) -> StepCount:
        """Where environments count their steps."""
        return self._link.steps

    @property
    def loaded(self) -> bool:
        """Whether this handle has loaded a state."""
        return self._link.loaded

    def progress(self) -> Progress:
        """Ask how far the run has got."""
        return self._link.progress()

    def refresh(self) -> Catalog:
        """Learn what other handles have changed, and return the catalog."""
        return self._link.synced()

    def reachable(self) -> bool:
        """Return whether a call would be answered now."""
        return self._link.reachable()

    def learner_needs(self) -> LearnerNeeds:
        """Return what the strategy asks of a learner. This is cheap enough for every step."""
        return self._link.learner_needs()

    def describe_environment(self, spec: EnvironmentSpec) -> None:
        """Record how the run's environments are built, so that an evaluation plays the same."""
        self.refresh()  # or this could replace the surroundings that another process has recorded
        recorded = [known.without_surroundings().to_json() for known in self.training.specs]
        if spec.to_json() not in recorded:
            self._link.steer(DescribeEnvironment(spec.to_json()))
            self.refresh()

    def describe_surroundings(self, **facts: object) -> None:
        """Record what training puts around the environments, by the keys of `EnvironmentSpec`."""
        self.refresh()
        for spec in self.training.specs:
            description = spec.model_copy(update=facts).to_json()
            if description != spec.to_json():
                self._link.steer(DescribeEnvironment(description))
        self.refresh()

    def report_scores(self, scores: Reports) -> None:
        """Send a learner's fragments of scores. The `outcomes` of `scores` are sent as probes."""
        link = self._link
        probes = scores.outcomes
        if len(probes):
            in_pools = self.refresh().indices(probes["level"]) >= 0  # false for a retired level
            warn(link.name, link.steer(Probe(probes[in_pools])))
        for start in range(0, len(scores.fragments), _FRAGMENTS_PER_CALL):
            reports = Reports(fragments=scores.fragments[start : start + _FRAGMENTS_PER_CALL])
            _, warnings = link.report(link.epoch, None, reports)
            warn(link.name, warnings)

    def reported_lengths(self) -> dict[int, int]:
        """Return, by ticket, the lengths of the last episodes that this process reported."""
        return self._link.reported_lengths.by_ticket()

    def rounds_between(self, first: int, last: int) -> list[Advanced]:
        """Return the iterations from `first` to `last` that the run remembers, oldest first."""
        newest_first = []
        while last >= first:
            # That round has ended, so this only reads it.
            ended = self._link.advance(episodes=True, round=last - 1, steps=Steps())
            if ended.iteration < first:
                break
            newest_first.append(ended)
            last = ended.iteration - 1
        return newest_first[::-1]

    def recount(self, iteration: int, env_steps: int) -> None:
        """Correct the steps at the end of the last round, which is `iteration`."""
        self._link.advance(episodes=False, round=iteration - 1, steps=Steps(env_steps))
        self._link.steps.recount(iteration, env_steps)

    def already_trained_message(self) -> str | None:
        """Return an error message if the run had been trained before this job opened it.

        Once a state is loaded, the job is known to be a resume, and this returns None.
        """
        earlier = self._link.earlier_job
        if earlier is None or earlier.epoch != self.epoch:
            return None
        return already_trained(self._link.name)
