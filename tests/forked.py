"""Runs a command or script in a fork of a process that has imported the large libraries."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = ("check", "train", "evaluate", "replay", "compare", "report")
_server = multiprocessing.get_context("forkserver")


def preload(rllib):
    """Say what the forks find imported. Call this before the first."""
    modules = ["seedsched.cli.main", "scipy.stats", "pandas", "plotly.graph_objects"]
    if rllib:
        modules += ["ray.rllib.algorithms.ppo", "torch._dynamo"]
    _server.set_forkserver_preload(modules)


def _command(script, arguments, folder, variables, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["seedsched", *arguments]
    if script:
        runpy.run_path(str(script), run_name="__main__")
    else:
        from seedsched.cli.main import main

        main()


def run_together(commands, cwd=".", script=None):
    with tempfile.TemporaryDirectory() as scratch:
        started = []
        for number, arguments in enumerate(commands):
            outputs = [Path(scratch, f"{name}{number}") for name in ("stdout", "stderr")]
            given = (script, arguments, os.path.abspath(cwd), dict(os.environ), outputs)
            job = _server.Process(target=_command, args=given)
            job.start()
            started.append((arguments, job, outputs))
        for _, job, _ in started:
            job.join(600)
            job.kill()
        return [
            subprocess.CompletedProcess(arguments, job.exitcode, *map(Path.read_text, outputs))
            for arguments, job, outputs in started
        ]


def run(arguments, cwd=".", script=None):
    return run_together([arguments], cwd, script)[0]
