"""Puts the report together as one file that needs no network."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from seedsched.experiments.report import data, figures
from seedsched.experiments.report.data import RunData
from seedsched.experiments.report.folders import run_folders
from seedsched.experiments.report.pictures import Pictures
from seedsched.experiments.statistics import mean_interval
from seedsched.storage import atomic


def _groups(runs: list[RunData]) -> dict[str, list[RunData]]:
    """Runs on different levels are not seeds of one experiment."""
    mixed = len({run.games for run in runs}) > 1
    groups: dict[str, list[RunData]] = {}
    for run in runs:
        groups.setdefault(f"{run.strategy} on {run.games}" if mixed else run.strategy, []).append(
            run
        )
    return groups


def _number(value: float, form: str = ".3g") -> str:
    return "–" if math.isnan(value) else format(value, form)


def _final(columns: list[Any]) -> str:
    values = [column.iloc[-1] for column in columns if len(column)]
    if not values:
        return "–"
    interval = mean_interval(values)
    return _number(float(np.mean(values))) + (
        " ({:.3g} to {:.3g})".format(*interval) if interval else ""
    )


def write_report(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str]) -> None:
    paths = run_folders(folders)
    base = os.path.commonpath([path.parent for path in paths])
    runs = [data.load(path, os.path.relpath(path, base)) for path in paths]
    groups, pictures = _groups(runs), Pictures()

    def chart(figure: Any) -> Any:
        return None if figure is None else json.loads(figure.to_json())

    def over_time(column: str, title: str, percent: bool = False) -> Any:
        return chart(
            figures.curves(
                groups, lambda r: (r.curve["env_steps"], r.curve[column]), title, percent
            )
        )

    held_out = figures.curves(
        groups, lambda r: (r.held_out["env_steps"], r.held_out["mean"]), "mean return"
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seedsched.experiments.report", "."), autoescape=True
    )
    environment.filters["number"] = _number
    page = environment.get_template("page.html").render(
        summary=[
            (
                label,
                members,
                _final([r.curve["mean_return"] for r in members]),
                _final([r.held_out["mean"] for r in members]),
            )
            for label, members in groups.items()
        ],
        charts={
            "Training return": over_time("mean_return", "mean return"),
            "Held-out return": chart(held_out),
            "Coverage": over_time("coverage", "levels played so far", percent=True),
        },
        runs=[
            (
                run,
                chart(figures.heat_map(run)),
                zip(
                    run.table.itertuples(),
                    pictures.numbers(run),
                    strict=True,
                ),
            )
            for run in runs
        ],
        pictures=pictures.urls,
        plotly=get_plotlyjs(),
    )
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(Path(output), page.encode(errors="replace"))
