"""Runs a command in a fork of a process that has imported RLlib, which saves ten seconds."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = ("check", "train", "evaluate", "replay", "compare")
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["ray.rllib.algorithms.ppo", "torch._dynamo", "scipy.stats"])


def _command(arguments, folder, variables, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["seedsched", *arguments]
    from seedsched.cli.main import main

    main()


def run(arguments, cwd="."):
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        job = _server.Process(
            target=_command, args=(arguments, os.path.abspath(cwd), dict(os.environ), outputs)
        )
        job.start()
        job.join(600)
        job.kill()
        return subprocess.CompletedProcess(arguments, job.exitcode, *map(Path.read_text, outputs))
