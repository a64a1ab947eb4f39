"""Puts the report together as one file that needs no network."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from seedsched.core.percent import formatted
from seedsched.experiments.grouping import experiments
from seedsched.experiments.report import data, figures, mastery
from seedsched.experiments.report.advice import advice
from seedsched.experiments.report.comparing import run_folders
from seedsched.experiments.report.data import RunData
from seedsched.experiments.report.pictures import Pictures
from seedsched.experiments.verdict import interval_text
from seedsched.storage import atomic

_EXAMPLES = 4  # levels of each group


class _Row(NamedTuple):
    cells: Any  # of a run's table
    picture: int | None


def _examples(run: RunData, rows: list[_Row]) -> dict[str, list[_Row]]:
    if not run.judged:
        return {"lowest returns": sorted(rows, key=lambda row: row.cells.mean_return)[:_EXAMPLES]}
    return {
        name: [row for row in rows if row.cells.group == place][:_EXAMPLES]
        for place, name in enumerate(mastery.GROUPS)
    }


def _number(value: float | None, form: str = ".3g") -> str:
    return "–" if value is None or math.isnan(value) else formatted(value, form)


def _chart(figure: go.Figure) -> object:
    return json.loads(figure.to_json())


def write_report(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str]) -> None:
    """Write one HTML file about these run folders, as `seedsched report` does."""
    paths = run_folders(folders)
    base = os.path.commonpath([path.parent for path in paths])
    found, runs = experiments(paths), []
    strategies: dict[str, list[RunData]] = {}  # each entry's runs are seeds of one experiment
    for name, experiment in found.items():
        for each in (*experiment.runs, *experiment.repeats):
            runs.append(data.load(each.path, os.path.relpath(each.path, base), each.strategy))
            if each.path in (counted.path for counted in experiment.runs):
                label = f"{each.strategy} on {name}" if len(found) > 1 else each.strategy
                strategies.setdefault(label, []).append(runs[-1])
    pictures, shown = Pictures(), []
    for run in runs:
        rows = [*map(_Row, run.table.itertuples(), pictures.numbers(run))]
        shown.append((run, rows, _examples(run, rows)))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seedsched.experiments.report", "."), autoescape=True
    )
    environment.filters |= {"number": _number, "interval": interval_text, "chart": _chart}
    page = environment.get_template("page.html").render(
        experiments=found,
        strategies=strategies,
        runs=shown,
        advice=advice,
        figures=figures,
        mastery=mastery,
        pictures=pictures.urls,
        plotly=get_plotlyjs(),
    )
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(Path(output), page.encode(errors="replace"))
