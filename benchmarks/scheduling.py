"""An episode in process: a draw, a report, and its share of advance() at 256 a round."""

import statistics
import sys

from measure import config, in_turns, play_rounds, ratios, report, warmed
from peers import DensePLR, Syllabus

import seedsched

SIZES = (200, 10_000, 100_000, 1_000_000)


def ours(size, strategy="plr"):
    run = seedsched.Scheduler(config(size, strategy))
    worker = warmed(run)
    return lambda: play_rounds(run, worker, 100)


def peer(cls, size):
    sampler = cls(size)
    return lambda: sampler.episodes(max(3, 1_000_000 // size))


contenders = {}
for size in SIZES:
    contenders["seedsched", size] = ours(size)
    contenders["dense PLR", size] = peer(DensePLR, size)
    contenders["Syllabus", size] = peer(Syllabus, size)
for size in (SIZES[0], SIZES[-1]):
    contenders["warm", size] = ours(size, {"name": "plr", "temperature": 1})
rates = in_turns(contenders, 7)

for size in SIZES:
    report(f"{size:,} levels: one episode", [1e6 / r for r in rates["seedsched", size]], "µs")
    for name in ("dense PLR", "Syllabus"):
        report(
            f"{size:,} levels: speed against {name}",
            ratios(rates["seedsched", size], rates[name, size]),
        )
report(
    "cost at a million levels against 200",
    ratios(rates["seedsched", 200], rates["seedsched", 10**6]),
)
report("the same at temperature 1", ratios(rates["warm", 200], rates["warm", 10**6]))

if len(sys.argv) > 1:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in ("Syllabus", "dense PLR", "seedsched"):
        axes.loglog(
            SIZES, [1e6 / statistics.median(rates[name, s]) for s in SIZES], "o-", label=name
        )
    axes.set(xlabel="levels in the budget", ylabel="µs for one episode")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(sys.argv[1], dpi=110)
