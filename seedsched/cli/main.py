"""The `seedsched` command. To start quickly, each command delays its imports until it runs."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Annotated

import typer

import seedsched
from seedsched.cli.config import check, init
from seedsched.cli.daemon import runs_app, serve
from seedsched.cli.doctor import doctor, install_procgen
from seedsched.cli.results import diff, evaluate, levels, replay, report
from seedsched.cli.status import status
from seedsched.cli.train import compare, train
from seedsched.cli.trial import trial

app = typer.Typer(
    help="Decides which level each reinforcement-learning worker plays next.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    init,
    check,
    train,
    evaluate,
    diff,
    compare,
    trial,
    report,
    replay,
    levels,
    serve,
    status,
    install_procgen,
    doctor,
):
    app.command()(command)
app.add_typer(runs_app, name="runs")


def _show_version(requested: bool) -> None:
    if requested:
        print(f"seedsched {seedsched.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _show_warning(
    message: Warning | str, category: type[Warning], *args: object, **kwargs: object
) -> None:
    # Deprecations within Ray and its dependencies are nothing that a user can act on.
    if not issubclass(category, DeprecationWarning | FutureWarning):
        print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app(prog_name="seedsched")
    except seedsched.SeedschedError as error:
        cause = getattr(error, "cause", error)  # Ray wraps an error with the remote traceback
        print(f"error: {cause}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Keep Python's last flush from failing as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.strerror is None:
            raise
        print(f"error: {error.filename or 'cannot continue'}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
