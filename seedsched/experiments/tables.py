"""A study's table as Markdown, LaTeX, CSV or JSON: each game, and then the aggregates."""

from __future__ import annotations

import contextlib
import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from seedsched.errors import InvalidArgumentError, SeedschedWarning
from seedsched.experiments.grouping import HOW_TO_EVALUATE
from seedsched.experiments.ranking import SPEEDUPS
from seedsched.experiments.study import PathLike, Study, load_study
from seedsched.experiments.summary import Comparison
from seedsched.logs.csv_log import write_rows

# The title and the format of each figure of `Study.table()`.
AGGREGATES = {
    "normalized_mean": ("Normalised mean", ".3f"),
    "normalized_iqm": ("Normalised IQM", ".3f"),
    "gap": ("Normalised gap", ".3f"),
    "gain": ("Gain over uniform", "+.3f"),
    "probability_of_improvement": ("Probability of improvement", ".2f"),
    "share_of_uniform": ("Share of uniform's return", ".0%"),
    "speedup": ("Speed-up", ".2f"),
    "train_speedup": ("Training speed-up", ".2f"),
}
_NONE = "–"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"±": r"$\pm$", "−": "$-$", "–": "--", "`": ""}
)


class TextTable(NamedTuple):
    """Cells of plain text."""

    header: list[str]
    games: list[list[str]]
    aggregates: list[list[str]]
    caption: str
    notes: list[str]

    @classmethod
    def of(cls, study: Study) -> TextTable:
        games, names = study.games(), study.strategies
        rows = []
        for game, arms in games.dropna(subset="mean").groupby("game"):
            cells = {arm["strategy"]: _with_spread(arm) for arm in arms.to_dict("records")}
            title = f"{game} (normalised)" if arms["normalized"].any() else game
            rows.append([title, *(cells.get(name, _NONE) for name in names)])
        aggregates = [
            [title, *(_with_interval(arm, key, form) for arm in study.aggregate.to_dict("records"))]
            for key, (title, form) in AGGREGATES.items()
            if study.aggregate[key].notna().any()
        ]
        runs = _span(games["runs"].min(), games["runs"].max())
        steps = _span(games["env_steps"].min(), games["env_steps"].max())
        caption = f"{'Held-out return after' if rows else 'Training for'} {steps} steps"
        if runs == "1":
            caption += ", of one run each."
        else:
            caption += f"{': mean ± standard deviation' if rows else ','} over {runs} runs."
            caption += " Brackets are 95% stratified bootstrap intervals."
        if study.aggregate[[*SPEEDUPS]].notna().any(axis=None):
            caption += " A speed-up is uniform's steps over a strategy's, to reach the same return."
        if study.aggregate["gap"].notna().any():
            caption += " The gap is the return on training levels less that on held-out ones."
        return cls(["Game", *names], rows, aggregates, caption, [f"{x}." for x in study.notes()])


def _span(low: float, high: float) -> str:
    return f"{low:,.0f}" if low == high else f"{low:,.0f} to {high:,.0f}"


def _text(value: float, form: str) -> str:
    text = format(value, form)
    return text.replace("-", "−" if re.search("[1-9]", text) else "")


def _with_spread(arm: dict[str, float]) -> str:
    spread = "" if math.isnan(arm["std"]) else f" ± {arm['std']:.2f}"
    return _text(arm["mean"], ".2f") + spread


def _with_interval(arm: dict[str, float], key: str, form: str) -> str:
    if math.isnan(arm[key]):
        return _NONE
    value, low, high = (_text(arm[key + end], form) for end in ("", "_low", "_high"))
    return value if math.isnan(arm[f"{key}_low"]) else f"{value} [{low}, {high}]"


def _markdown_rows(rows: list[list[str]]) -> str:
    """Return a table of a header and its rows, with all columns but the first to the right."""
    rows = [[*map(_for_markdown, row)] for row in rows]
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    padded = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\|*<`$&~]|(?<![^\W_])_|_(?![^\W_])|\](?=\()", r"\\\g<0>", text)


def markdown(study: Study) -> str:
    table = TextTable.of(study)
    texts = map(_for_markdown, (table.caption, *table.notes))
    return (
        "\n\n".join([_markdown_rows([table.header, *table.games, *table.aggregates]), *texts])
        + "\n"
    )


def latex(study: Study) -> str:
    table = TextTable.of(study)

    def lines(rows: list[list[str]]) -> list[str]:
        return [" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in rows]

    caption = " ".join([table.caption, *table.notes]).translate(_LATEX)
    return "\n".join(
        [
            r"\begin{table}  % needs \usepackage{booktabs}",
            r"\centering\small",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\toprule", *lines([table.header])),
            *(r"\midrule", *lines(table.games)),
            *(r"\midrule", *lines(table.aggregates)),
            r"\bottomrule",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def csv(study: Study) -> str:
    """Return the rows of `games()`, and then those of `table()` with "all" for their game."""
    aggregate = study.aggregate.rename(columns=lambda key: re.sub("^gap", "normalized_gap", key))
    rows = pd.concat([study.games().astype(object), aggregate.assign(game="all").astype(object)])
    text = io.StringIO()
    write_rows(text, [[*rows.columns], *rows.where(rows.notna(), None).to_numpy().tolist()])
    return text.getvalue()


def compare_folders(
    paths: Sequence[PathLike], *, ignore: Sequence[str] = (), evaluation: str | None = None
) -> dict[str, dict[str, object]]:
    """Return, by strategy, the figures that `seedsched report --json` prints.

    Each entry has the strategy's row of `Study.table()` as `aggregate`, or None if the runs make no
    one table; and as `experiments`, the figures of `summary.json` for each set of runs that differ
    only in strategy and seed. If there is just one set, the entry has those too, and else None.
    """
    study = load_study(paths, ignore=ignore, evaluation=evaluation)
    if unevaluated := [str(run.path) for run in study.all_runs if run.last is None]:
        message = f"no evaluation was logged in {', '.join(unevaluated)}. {HOW_TO_EVALUATE}"
        if len(unevaluated) == len(study.all_runs):
            raise InvalidArgumentError(message)
        warnings.warn(message, SeedschedWarning, stacklevel=2)
    for run in study.all_runs:
        if run.last and run.why_idle:
            message = f"{run.path} and runs like it are left out, because {run.why_idle}"
            warnings.warn(message, SeedschedWarning, stacklevel=2)
    aggregates = {}
    with contextlib.suppress(InvalidArgumentError):
        known = study.aggregate.astype(object).where(study.aggregate.notna(), None)
        aggregates = known.set_index("strategy").to_dict("index")
    evaluated = {name: each for name, each in study.experiments.items() if each.evaluated}
    experiments = defaultdict(list)
    for name, experiment in evaluated.items():
        run = experiment.runs[0]
        facts = {"game": study.game_of(run), "levels": len(run.levels), "env_steps": run.steps}
        for strategy, figures in experiment.summary().items():
            experiments[strategy].append({**facts, "description": name, **figures})
    return {
        strategy: {
            **{
                key: own[0][key] if len(evaluated) == 1 else None
                for key in Comparison.__annotations__
            },
            "aggregate": aggregates.get(strategy),
            "experiments": own,
        }
        for strategy, own in experiments.items()
    }
