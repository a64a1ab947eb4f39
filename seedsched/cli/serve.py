from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from seedsched.cli import common


class LogFormat(str, enum.Enum):
    json = "json"
    text = "text"


def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Or unix:PATH. Port 0 picks one.")
    ] = "127.0.0.1:7333",
    state_dir: Annotated[
        Path | None, typer.Option(help="Where to keep the runs. [default: under your home folder]")
    ] = None,
    in_memory: Annotated[
        bool, typer.Option("--in-memory", help="Keep nothing on disk: a restart forgets the runs.")
    ] = False,
    config: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Create a run, named after the file.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Another name for that run.")
    ] = None,
    token_file: common.TokenFile = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="With no token, let anyone in.")
    ] = False,
    allow_unencrypted: Annotated[
        bool, typer.Option("--allow-unencrypted", help="Listen beyond loopback without TLS.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate of your own.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its PEM key.")] = None,
    metrics_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics.")
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Refuse runs past this, such as 8GiB. [default: the machine's limit]",
        ),
    ] = None,
    strategy_timeout: Annotated[
        float, typer.Option(help="Seconds that a user's strategy may take over one call.")
    ] = 30,
    log_format: Annotated[LogFormat, typer.Option(help="Of the log on stderr.")] = LogFormat.json,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log every round.")] = False,
) -> None:
    """Run the daemon."""
    import logging

    import pydantic

    from seedsched import Config, ConfigError
    from seedsched.server import daemon, logs
    from seedsched.transport.access import find_token

    if in_memory and state_dir:
        raise ConfigError("--in-memory keeps nothing in --state-dir; leave one out")
    files = config or []
    if run is not None and len(files) != 1:
        raise ConfigError("--run names the run of one --config")
    runs = {run or file.stem: Config.load(file) for file in files}
    if len(runs) < len(files):
        raise ConfigError("two --config files have the same name, which would name both runs")
    try:
        memory = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(max_memory or 0))
    except pydantic.ValidationError:
        raise ConfigError(
            f"--max-memory should be a size such as 8GiB, got {max_memory!r}"
        ) from None
    settings = daemon.Settings(
        listen=listen,
        state_dir=state_dir,
        default_state_dir=not (state_dir or in_memory),
        token=find_token(None, token_file),
        allow_anonymous=allow_anonymous,
        allow_unencrypted=allow_unencrypted,
        tls_cert=tls_cert,
        tls_key=tls_key,
        metrics_listen=metrics_listen,
        runs=runs,
        max_memory=memory or None,
        strategy_timeout=strategy_timeout,
    )
    logs.configure(log_format is LogFormat.json, logging.DEBUG if verbose else logging.INFO)
    daemon.run(settings, lambda address: print(f"listening on {address}", flush=True))
