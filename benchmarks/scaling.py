"""How an episode's cost grows with the levels, and with what a run has been through."""

import functools
import random

from measure import LANES, config, in_turns, play_rollout, play_rounds, ratios, report, warmed

import seedsched
from seedsched.core import tickets
from seedsched.core.limits import CAPPED_LEVELS, CAPPED_LEVELS_LIVE

CAPPED = {
    "plr with max_probability": {"name": "plr", "max_probability": 0.1},
    "the same, by rank": {"name": "plr", "preset": "paper", "max_probability": 0.1},
}


def live_episodes(run, worker, count=200):
    """One at a time, with each score arriving after its episode, and no advance()."""
    for _ in range(count):
        assignment = worker.next_level(0)
        worker.report(assignment, 1.0, 100, success=assignment.ticket % 3 == 0)
        run.report_score(assignment.ticket, 0.5, steps=100)
    return count


def reported_on_all(run):
    """A live run draws one level a call, so playing a million would take minutes."""
    worker = run.worker(0, LANES)
    for start in range(0, len(worker.levels), 4096):
        round = run.round
        with worker.rollout():
            for index in range(start, min(start + 4096, len(worker.levels))):
                ticket, value = tickets.pack(round, 0, 0, index - start), random.random()
                assignment = seedsched.Assignment(worker.levels[index], ticket, 0, False, index)
                worker.report(assignment, value, 100, value, value > 0.5)
    run.advance()
    return worker


def episodes(size, strategy, updates):
    run = seedsched.Scheduler(config(size, strategy).to_dict() | {"updates": updates})
    if updates == "live":
        return functools.partial(live_episodes, run, reported_on_all(run))
    return functools.partial(play_rounds, run, warmed(run), 40)


for updates, limit in (("rounds", CAPPED_LEVELS), ("live", CAPPED_LEVELS_LIVE)):
    cases = [(name, name, 10**6) for name in ("learning_progress", "round_robin")]
    for label, strategy, size in cases + [(*case, limit) for case in CAPPED.items()]:
        rates = in_turns({n: episodes(n, strategy, updates) for n in (200, size)}, 7)
        report(f"{label}, {updates}: cost at {size:,} against 200", ratios(rates[200], rates[size]))

runs = {name: seedsched.Scheduler(config(200)) for name in ("usual", "large")}
workers = {name: warmed(run) for name, run in runs.items()}
play_rollout(workers["large"], 500_000 // LANES)
play_rounds(runs["large"], workers["large"], 2)
rates = in_turns({n: lambda n=n: play_rounds(runs[n], workers[n], 1) for n in runs}, 14)
report("cost of a round after one of 500,000 episodes", ratios(rates["usual"], rates["large"]))

live = config(200).to_dict() | {"updates": "live"}
runs = {name: seedsched.Scheduler(live) for name in ("new", "old")}
workers = {name: run.worker(0, LANES) for name, run in runs.items()}
for _ in range(300):
    play_rollout(workers["old"], 16)
rates = in_turns({n: lambda n=n: live_episodes(runs[n], workers[n]) for n in runs}, 7)
report("live: cost after 300,000 episodes with no advance()", ratios(rates["new"], rates["old"]))
