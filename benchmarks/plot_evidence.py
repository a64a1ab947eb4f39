"""Draw docs/evidence.png from docs/evidence.csv, and print the figures of docs/evidence.md."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from seedsched.experiments.statistics import summarize

DOCS = Path(__file__).parents[1] / "docs"
QUARTERS = ["quarter_1", "quarter_2", "quarter_3", "quarter_4"]
PANELS = ["rooms: RLlib"] + [
    f"{task}: fresh seeds" for task in ("rooms", "longer rooms", "lava", "keys", "coinrun")
]
DRAWN = ["uniform", "plr", "learnability", "plr:temperature=0.1"]


def summary(trials, quarter):
    return summarize({name: arm[quarter].tolist() for name, arm in trials.groupby("strategy")})


studies = dict(list(pd.read_csv(DOCS / "evidence.csv").groupby("study", sort=False)))
for study, trials in studies.items():
    print(study)
    for name, found in summary(trials, QUARTERS[-1]).items():
        figures = "{:.2f} ({:.2f} to {:.2f})".format(found["mean"], *found["mean_interval"])
        print(f"| `{name}` | {len(found['returns'])} | {figures} |")

figure, lines = Figure(figsize=(11, 6.5), layout="constrained"), {}
for axes, study in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
    curves, shares = [summary(studies[study], q) for q in QUARTERS], (25, 50, 75, 100)
    for name in (name for name in DRAWN if name in curves[0]):
        color = f"C{DRAWN.index(name)}"
        [lines[name]] = axes.plot(shares, [c[name]["mean"] for c in curves], "o-", color=color)
        band = zip(*(c[name]["mean_interval"] for c in curves), strict=True)
        axes.fill_between(shares, *band, color=color, alpha=0.12, linewidth=0)
    axes.set(title=study, xlabel="% of training", ylabel="held-out return", xticks=shares)
figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
figure.savefig(DOCS / "evidence.png", dpi=90)
