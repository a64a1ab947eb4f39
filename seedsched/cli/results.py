"""`seedsched evaluate`, `replay`, `report`, `diff` and `levels`, which read what a run stored."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import json as json_module
import math
import os
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import seedsched
from seedsched.cli import common

if TYPE_CHECKING:
    from seedsched.evaluation.results import Evaluation
    from seedsched.repro.fingerprints import RunComparison
    from seedsched.run.rows import LevelRow

    Getter = Callable[[LevelRow], object]

Folder = Annotated[Path, typer.Argument(help="A run folder.")]

_ABSENT = object()  # a parameter that a task lacks, which is not the same as null


class TableFormat(str, enum.Enum):
    markdown = "markdown"
    latex = "latex"
    csv = "csv"


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of run folders.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file. [default: report.html]")
    ] = None,
    table: Annotated[
        TableFormat | None,
        typer.Option(help="Print a table of each game's results and their aggregates."),
    ] = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write figures for a paper here, as PDF and SVG."),
    ] = None,
    ignore: Annotated[
        str, typer.Option(metavar="A,B", help="Settings that may differ between compared runs.")
    ] = "",
    evaluation: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Compare the evaluations logged under this name."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Write one HTML file that shows and compares runs.

    With --table, --figures or --json, the HTML file is written only if you also give --output.
    """
    if table and json:
        raise seedsched.InvalidArgumentError("give either --table or --json")
    if table and output and output.suffix.lower() not in (".html", ".htm"):
        raise seedsched.InvalidArgumentError(
            f"-o names the HTML file; save the table with > {output}"
        )
    ignored = common.split_commas(ignore)
    if table or figures:
        study = seedsched.load_study(folders, ignore=ignored, evaluation=evaluation)
        _write_for_paper(study, table, figures)
    if json:
        from seedsched.experiments.tables import compare_folders

        common.print_json(compare_folders(folders, ignore=ignored, evaluation=evaluation))
    only_html = not (table or figures or json)
    if output or only_html:
        from seedsched.experiments.report import write_report

        _render_without_a_screen()
        output = output or Path("report.html")
        write_report(folders, output, ignore=ignored, evaluation=evaluation)
        print(f"Wrote {output}", file=sys.stdout if only_html else sys.stderr)


def _write_for_paper(
    study: seedsched.Study, table: TableFormat | None, figures: Path | None
) -> None:
    # A Markdown table ends with the notes, so a terminal would show them twice.
    table_shows_notes = table is TableFormat.markdown and sys.stdout.isatty()
    if not table_shows_notes:
        for note in study.notes():
            common.warn(note)
    if table:
        from seedsched.experiments import tables

        format_table = getattr(tables, table.value)
        sys.stdout.write(format_table(study))
    if figures:
        from seedsched.experiments.plots import write_figures

        names = dict.fromkeys(path.stem for path in write_figures(study, figures))
        print(f"Wrote {', '.join(names)} in {figures}, as PDF and SVG", file=sys.stderr)


def diff(first: Folder, second: Folder, json: common.Json = False) -> None:
    """Find the first iteration at which two runs differ.

    The exit status is 0 if the runs are equal, and 1 if not.
    """
    from seedsched.repro.fingerprints import compare

    comparison = compare(first, second)
    equal = comparison.iteration is None
    if json:
        common.print_json(dataclasses.asdict(comparison) | {"equal": equal})
    else:
        print(_diff_verdict(comparison))
        if comparison.config:
            print("Differences in config:", *comparison.config, sep="\n  ")
        if comparison.system:
            print("Differences in versions and hardware:", *comparison.system, sep="\n  ")
    raise typer.Exit(0 if equal else 1)


def _diff_verdict(comparison: RunComparison) -> str:
    if comparison.iteration is None:
        return f"The runs are equal over {comparison.compared} iterations."
    if comparison.only_in and not comparison.compared:
        return "The runs have no iteration in common."
    if comparison.only_in:
        return (
            f"The runs are equal over {comparison.compared} iterations, "
            f"but only {comparison.only_in} has iteration {comparison.iteration}."
        )
    cause, *effects = comparison.components
    also = f" (also: {', '.join(effects)})" if effects else ""
    return f"The runs first differ at iteration {comparison.iteration}, in {cause}{also}."


def levels(
    path: Annotated[
        Path | None, typer.Argument(help="A run folder, a checkpoint or a snapshot.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .csv or .json file to write. [default: stdout]"),
    ] = None,
    retired: Annotated[
        bool, typer.Option("--all", help="Include levels that were trained on and later retired.")
    ] = False,
    address: common.Address = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="A daemon's run, in place of PATH.")
    ] = None,
    token_file: common.TokenFile = None,
    tls_ca: common.TlsCa = None,
    timeout: common.Timeout = 60,
    json: common.Json = False,
) -> None:
    """Export each level's statistics as CSV or JSON.

    A pool's `file:` or `tasks_file:` can read either format back.
    """
    from seedsched.logs import checkpoints
    from seedsched.logs.csv_log import write_rows
    from seedsched.run.scheduler import open_to_read

    with contextlib.ExitStack() as stack:
        source: seedsched.Run
        if path is None:
            client = stack.enter_context(common.connect(address, token_file, tls_ca, timeout))
            names = [run] if run else [listed.name for listed in client.list_runs()]
            if len(names) != 1:
                raise seedsched.InvalidArgumentError(
                    f"the daemon has {len(names)} runs; name one with --run"
                )
            source = client.open_run(names[0])
        elif run or address:
            raise seedsched.InvalidArgumentError("give either PATH, or --address and --run")
        elif not path.exists():
            raise seedsched.InvalidArgumentError(
                f"{path} does not exist. Give a run folder, a checkpoint or a snapshot, or name a "
                "daemon's run with --run"
            )
        else:
            source = open_to_read(checkpoints.snapshot_in(path).read_bytes())
        as_json = json or (output is not None and output.suffix.lower() == ".json")
        columns = _columns(source, retired, as_json)
        rows = (
            [get_cell(row) for get_cell in columns.values()]
            for row in source.iter_levels(retired=retired)
        )
        out = sys.stdout
        if output:
            out = stack.enter_context(open(output, "w", encoding="utf-8", newline=""))
        if as_json:
            objects = [
                {key: cell for key, cell in zip(columns, row, strict=True) if cell is not _ABSENT}
                for row in rows
            ]
            out.write(json_module.dumps({"levels": objects}) + "\n")
        else:
            write_rows(out, [list(columns)])
            write_rows(out, rows)


def _columns(run: seedsched.Run, retired: bool, as_json: bool) -> dict[str, Getter]:
    """Return the export's columns: by heading, a function from a level's row to its cell.

    The run's statistics come first, then its metrics, the pools' columns and the tasks' parameters.
    """
    catalog = run.view.refresh()
    columns: dict[str, Getter] = {
        "env_name": lambda row: _name(row.level.env_name, as_json),
        "distribution_mode": lambda row: row.level.distribution_mode,
        "start_level": lambda row: None if row.level.name else row.level.start_level,
        "episodes": lambda row: row.episodes,
        "score": lambda row: row.score if row.scored else None,
        "probability": lambda row: None if math.isnan(row.probability) else row.probability,
        "mean_return": lambda row: row.mean_return,
        "mean_length": lambda row: row.mean_length,
        "success_rate": lambda row: row.success_rate,
    }
    if catalog.ever.has_tasks:
        columns = {"name": lambda row: _name(row.level.name, as_json), **columns}
    if run.status(top=0).probes:
        columns["probes"] = lambda row: row.probes
    if retired:
        columns["retired"] = lambda row: row.retired

    # Without this divider, a reader could not tell the metrics from an older export's parameters.
    if catalog.metrics and catalog.ever.has_tasks:
        columns["metrics:"] = lambda row: None
    for key in catalog.metrics:
        columns[_heading(key, "metrics:", columns)] = functools.partial(_metric, key)

    if catalog.current.column_names:
        columns["columns:"] = lambda row: None
    for key in catalog.current.column_names:
        cells = (
            cell for pool in catalog.current.pools for cell in (pool.columns or {}).get(key, ())
        )
        all_text = not any(type(cell) is float for cell in cells)
        getter = functools.partial(_column, key, as_json, all_text)
        columns[_heading(key, "columns:", columns)] = getter

    parameters = [item for task in catalog.ever.tasks() for item in task.params.items()]
    keys_with_non_text = {key for key, value in parameters if not isinstance(value, str)}
    if parameters:
        columns["parameters:"] = lambda row: None
    for key in dict(parameters):
        all_text = key not in keys_with_non_text
        getter = functools.partial(_parameter, key, as_json, all_text)
        columns[_heading(key, "parameters:", columns)] = getter
    return columns


def _heading(name: str, divider: str, taken: Container[str]) -> str:
    """Return `name`, with a prefix if the bare name is taken or would be misread on import."""
    from seedsched.config.tables import PREFIXES, is_index

    like_a_divider = name in PREFIXES
    like_an_escaped_name = name.startswith((*PREFIXES.values(), "'"))
    like_task_names = divider == "metrics:" and name == "name"
    if name in taken or like_a_divider or like_an_escaped_name or like_task_names or is_index(name):
        return PREFIXES[divider] + name
    return name


def _name(name: str | None, as_json: bool) -> str | None:
    """Return a name as a cell. Only a name with a leading quote could be misread in a CSV file."""
    if name and name[0] in "'\"" and not as_json:
        return json_module.dumps(name, ensure_ascii=False)
    return name


def _metric(key: str, row: LevelRow) -> float | None:
    return row.metrics.get(key)


def _column(key: str, as_json: bool, all_text: bool, row: LevelRow) -> object:
    value = row.columns.get(key)
    return value if as_json or value is None else _csv_cell(value, all_text)


def _parameter(key: str, as_json: bool, all_text: bool, row: LevelRow) -> object:
    if key not in row.level.params:
        return _ABSENT if as_json else None
    value = row.level.params[key]
    return value if as_json else _csv_cell(value, all_text)


def _csv_cell(value: object, all_text: bool) -> object:
    """Return the value unchanged, or as JSON if the bare value would be misread on import."""
    from seedsched.config.tables import is_plain_text

    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, str) and all_text and is_plain_text(value):
        return value
    return json_module.dumps(value, ensure_ascii=not str(value).isprintable())


def evaluate(
    path: common.Checkpoint,
    episodes: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Episodes to play. [default: as in the run's last evaluation; otherwise 100, "
            "or one for each level in --levels]",
        ),
    ] = None,
    levels: Annotated[
        str | None,
        typer.Option(
            help="The levels to play: held_out, train, a level file, seeds such as 0-9,17, or task "
            "names."
        ),
    ] = None,
    greedy: Annotated[
        bool | None,
        typer.Option("--greedy/--sample", help="Take the most likely action, or sample."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Seeds the sampled actions.")] = None,
    num_envs: Annotated[
        int | None,
        typer.Option(min=1, help="Episodes to play side by side. Changes only the speed."),
    ] = None,
    gap: Annotated[
        bool, typer.Option(help="Play training levels too, for the train-test gap.")
    ] = True,
    json: common.Json = False,
) -> None:
    """Measure a checkpoint's return.

    By default, this repeats the held-out evaluation of the checkpoint's run.
    """
    common.prepare_checkpoint(path)
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        result = seedsched.evaluate(
            path, episodes, levels=levels, greedy=greedy, seed=seed, num_envs=num_envs, gap=gap
        )
    if json:
        common.print_json(result.to_dict())
    else:
        _print_evaluation(result)


def _print_evaluation(result: Evaluation) -> None:
    interval = ""
    if result.interval:
        low, high = result.interval
        interval = f" (95% interval {low:.4g} to {high:.4g})"
    mean_label = "normalised return" if result.normalized else "mean return"
    print(f"{mean_label:<18} {result.mean:.4g}{interval}, over {len(result.returns)} episodes")
    for label, value in (
        ("worst tenth", result.worst_tenth),
        ("normalised return", None if result.normalized else result.normalized_return),
        ("on training levels", result.train_mean),
        ("train-test gap", result.gap),
    ):
        if value is not None:
            print(f"{label:<18} {value:.4g}")
    if result.look_alikes:
        print(
            f"{result.look_alikes} of the {len(set(result.levels))} held-out levels start exactly "
            "as a training level does"
        )
    if len(result.pools) > 1:
        rows = (
            (
                name,
                pool.episodes,
                common.number(pool.mean, ".4g"),
                common.number(pool.worst_tenth, ".4g"),
                common.number(pool.success_rate, ".0%"),
            )
            for name, pool in result.pools.items()
        )
        common.show("", common.table(["pool", "episodes", "mean", "worst tenth", "solved"], rows))


def replay(
    path: common.Checkpoint,
    level: Annotated[
        str,
        typer.Option(
            "--level", "--start-level", help="The level's seed (start_level), or a task's name."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The GIF file to write.")] = Path(
        "replay.gif"
    ),
    env_name: Annotated[
        str | None, typer.Option(help="The level's game, if the run has several.")
    ] = None,
    distribution_mode: Annotated[
        str | None, typer.Option(help="The level's mode, if the run has several.")
    ] = None,
    greedy: common.Greedy = False,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the sampled actions.")] = 0,
) -> None:
    """Save a GIF of a checkpoint playing one level."""
    common.prepare_checkpoint(path)
    _render_without_a_screen()
    from seedsched.evaluation.loop import save_gif
    from seedsched.policies import load_policy

    policy = load_policy(path, greedy=greedy, seed=seed)
    setup = policy.evaluation_setup
    chosen_level = setup.level(level, env_name, distribution_mode)
    played = save_gif(policy.player(), setup.factory, chosen_level, output)
    print(
        f"Wrote {output}: {played.level}, return {played.episode_return:g} in {played.length} steps"
    )


def _render_without_a_screen() -> None:
    """Keep pygame from looking for a display and a sound card, and from printing errors."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
