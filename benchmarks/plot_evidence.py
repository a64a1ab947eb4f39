"""Draw docs/evidence.png from docs/evidence.csv, and print the tables of docs/evidence.md."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from seedsched.training.summary import summarize

DOCS = Path(__file__).parents[1] / "docs"
QUARTERS = ["quarter_1", "quarter_2", "quarter_3", "quarter_4"]
DRAWN = ["uniform", "plr", "learnability", "plr:score=max_mc:temperature=1", "plr:temperature=0.1"]

studies = list(pd.read_csv(DOCS / "evidence.csv").groupby("study", sort=False))
rows = -(-len(studies) // 2)
figure = Figure(figsize=(9, 3 * rows + 0.5), layout="constrained")
panels, lines = list(figure.subplots(rows, 2, squeeze=False).flat), {}
for unused in panels[len(studies) :]:
    unused.remove()
for axes, (study, trials) in zip(panels, studies, strict=False):
    arms = dict(list(trials.groupby("strategy", sort=False)))
    curves = [summarize({name: arm[q].tolist() for name, arm in arms.items()}) for q in QUARTERS]
    print(study)
    for name, found in sorted(curves[-1].items(), key=lambda item: -item[1]["mean"]):
        low, high = found["mean_interval"]
        print(f"| `{name}` | {len(arms[name])} | {found['mean']:.2f} ({low:.2f} to {high:.2f}) |")
        if name in DRAWN:
            shares, color = (25, 50, 75, 100), f"C{DRAWN.index(name)}"
            [lines[name]] = axes.plot(shares, [c[name]["mean"] for c in curves], "o-", color=color)
            band = zip(*(c[name]["mean_interval"] for c in curves), strict=True)
            axes.fill_between(shares, *band, color=color, alpha=0.12, linewidth=0)
    axes.set(title=study, xlabel="% of training", ylabel="held-out return", xticks=shares)
figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
figure.savefig(DOCS / "evidence.png", dpi=90)
