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
    contenders["frontier", size] = ours(size, "frontier")
    for temperature in (0.1, 1):
        contenders[temperature, size] = ours(
            size, {"name": "plr", "preset": "paper", "temperature": temperature}
        )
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
small, large = (rates["frontier", size] for size in (200, 10**6))
report("frontier: cost against plr at 200 levels", ratios(rates["seedsched", 200], small))
report("frontier: cost at a million levels against 200", ratios(small, large))
for temperature in (0.1, 1):
    label, small, large = (
        f"by rank at {temperature}",
        *(rates[temperature, n] for n in (200, 10**6)),
    )
    report(f"{label}: one episode at 200 levels", [1e6 / r for r in small], "µs")
    report(f"{label}: speed against dense PLR at 200", ratios(small, rates["dense PLR", 200]))
    report(f"{label}: the same at a million", ratios(large, rates["dense PLR", 10**6]))
    report(f"{label}: cost at a million levels against 200", ratios(small, large))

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
