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
_MISSING = "–"
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"±": r"$\pm$", "−": "$-$", "–": "--", "`": ""}
)
_MARKDOWN_SYNTAX = re.compile(
    r"[\\|*<`$&~]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore, unless it is between two letters or digits
    r"|\](?=\()"  # the middle of a link
)


class TextTable(NamedTuple):
    """A study's table in plain text, with a column for each strategy."""

    header: list[str]
    games: list[list[str]]
    aggregates: list[list[str]]
    caption: str
    notes: list[str]

    @classmethod
    def of(cls, study: Study) -> TextTable:
        games = study.games()
        names = study.strategies
        game_rows = []
        for game, arms in games.dropna(subset="mean").groupby("game"):
            cells = {arm["strategy"]: _with_deviation(arm) for arm in arms.to_dict("records")}
            title = f"{game} (normalised)" if arms["normalized"].any() else game
            game_rows.append([title, *(cells.get(name, _MISSING) for name in names)])
        strategies = study.aggregate.to_dict("records")
        aggregate_rows = [
            [title, *(_with_interval(arm, key, format_spec) for arm in strategies)]
            for key, (title, format_spec) in AGGREGATES.items()
            if study.aggregate[key].notna().any()
        ]
        caption = _caption(games, study.aggregate, has_returns=bool(game_rows))
        notes = [f"{note}." for note in study.notes()]
        return cls(["Game", *names], game_rows, aggregate_rows, caption, notes)


def _caption(games: pd.DataFrame, aggregate: pd.DataFrame, has_returns: bool) -> str:
    runs = _span(games["runs"].min(), games["runs"].max())
    steps = _span(games["env_steps"].min(), games["env_steps"].max())
    if has_returns:
        caption = f"Held-out return after {steps} steps"
        over_runs = f": mean ± standard deviation over {runs} runs."
    else:
        caption = f"Training for {steps} steps"
        over_runs = f", over {runs} runs."
    if runs == "1":
        caption += ", of one run each."
    else:
        caption += f"{over_runs} Brackets are 95% stratified bootstrap intervals."
    if aggregate[list(SPEEDUPS)].notna().any(axis=None):
        caption += " A speed-up is uniform's steps over a strategy's, to reach the same return."
    if aggregate["train_speedup"].notna().any():
        caption += " The training speed-up uses the training return, which lags in short runs."
    if aggregate["gap"].notna().any():
        caption += " The gap is the return on training levels less that on held-out ones."
    return caption


def _span(low: float, high: float) -> str:
    return f"{low:,.0f}" if low == high else f"{low:,.0f} to {high:,.0f}"


def _formatted(value: float, format_spec: str) -> str:
    """Format a number with a true minus sign, or with no minus sign if it rounds to zero."""
    text = format(value, format_spec)
    rounds_to_zero = not re.search("[1-9]", text)
    return text.replace("-", "" if rounds_to_zero else "−")


def _with_deviation(arm: dict[str, float]) -> str:
    mean = _formatted(arm["mean"], ".2f")
    return mean if math.isnan(arm["std"]) else f"{mean} ± {arm['std']:.2f}"


def _with_interval(arm: dict[str, float], key: str, format_spec: str) -> str:
    if math.isnan(arm[key]):
        return _MISSING
    value = _formatted(arm[key], format_spec)
    if math.isnan(arm[f"{key}_low"]):
        return value
    low = _formatted(arm[f"{key}_low"], format_spec)
    high = _formatted(arm[f"{key}_high"], format_spec)
    return f"{value} [{low}, {high}]"


def _markdown_rows(rows: list[list[str]]) -> str:
    """Return a table whose header is the first row. All columns but the first align right."""
    rows = [[_escape_markdown(cell) for cell in row] for row in rows]
    first_width, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first_width, *("-" * (width - 1) + ":" for width in widths)]
    rows.insert(1, rule)
    lines = []
    for title, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("| " + " | ".join([title.ljust(first_width), *padded]) + " |")
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def markdown(study: Study) -> str:
    table = TextTable.of(study)
    grid = _markdown_rows([table.header, *table.games, *table.aggregates])
    paragraphs = [_escape_markdown(text) for text in (table.caption, *table.notes)]
    return "\n\n".join([grid, *paragraphs]) + "\n"


def latex(study: Study) -> str:
    table = TextTable.of(study)

    def lines(rows: list[list[str]]) -> list[str]:
        return [" & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in rows]

    caption = " ".join([table.caption, *table.notes]).translate(_LATEX_ESCAPES)
    alignment = "l" + "r" * (len(table.header) - 1)
    return "\n".join(
        [
            r"\begin{table}  % needs \usepackage{booktabs}",
            r"\centering\small",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *lines([table.header]),
            r"\midrule",
            *lines(table.games),
            r"\midrule",
            *lines(table.aggregates),
            r"\bottomrule",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def csv(study: Study) -> str:
    """Return the rows of `games()`, and then the rows of `table()` with "all" for their game."""
    # In `games()` the column `gap` is raw, but in `table()` it is normalised.
    aggregate = study.aggregate.rename(columns=lambda key: re.sub("^gap", "normalized_gap", key))
    table = pd.concat([study.games().astype(object), aggregate.assign(game="all").astype(object)])
    rows = table.where(table.notna(), None).to_numpy().tolist()
    text = io.StringIO()
    write_rows(text, [list(table.columns), *rows])
    return text.getvalue()


def compare_folders(
    paths: Sequence[PathLike], *, ignore: Sequence[str] = (), evaluation: str | None = None
) -> dict[str, dict[str, object]]:
    """Return, by strategy, the figures that `seedsched report --json` prints.

    In each entry, `aggregate` is the strategy's row of `Study.table()`, or None if the runs cannot
    share a table. `experiments` has the figures of `summary.json` for each set of runs that differ
    only in strategy and seed. The entry also has the keys of `summary.json` itself: with their
    figures if there is just one such set, and with None if there are several.
    """
    study = load_study(paths, ignore=ignore, evaluation=evaluation)
    unevaluated = [str(run.path) for run in study.all_runs if run.last is None]
    if unevaluated:
        message = f"no evaluation was logged in {', '.join(unevaluated)}. {HOW_TO_EVALUATE}"
        if len(unevaluated) == len(study.all_runs):
            raise InvalidArgumentError(message)
        warnings.warn(message, SeedschedWarning, stacklevel=2)
    for run in study.all_runs:
        if run.last and run.why_idle:
            message = f"{run.path} and runs like it are left out, because {run.why_idle}"
            warnings.warn(message, SeedschedWarning, stacklevel=2)

    aggregates = {}
    with contextlib.suppress(InvalidArgumentError):  # the runs cannot share a table
        table = study.aggregate.astype(object).where(study.aggregate.notna(), None)
        aggregates = table.set_index("strategy").to_dict("index")

    evaluated = {
        name: experiment for name, experiment in study.experiments.items() if experiment.evaluated
    }
    summaries_by_strategy = defaultdict(list)
    for name, experiment in evaluated.items():
        run = experiment.runs[0]
        labels = {"game": study.game_of(run), "levels": len(run.levels), "env_steps": run.steps}
        for strategy, figures in experiment.summary().items():
            summaries_by_strategy[strategy].append({**labels, "description": name, **figures})

    entries = {}
    for strategy, summaries in summaries_by_strategy.items():
        entry: dict[str, object] = {}
        for key in Comparison.__annotations__:
            entry[key] = summaries[0][key] if len(evaluated) == 1 else None
        entry["aggregate"] = aggregates.get(strategy)
        entry["experiments"] = summaries
        entries[strategy] = entry
    return entries
