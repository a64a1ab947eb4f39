"""Install from a wheel and from a git URL, outside the checkout, and run the main job on each.

`make test-install` runs this. The git URL installs the last commit, not the working tree.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def expect(condition, otherwise):
    if not condition:
        sys.exit(otherwise)


def main_job(folder):
    """As a newcomer: the first use fetches Procgen's library into an empty cache."""

    def seedsched(*arguments):
        variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        return run(folder / "env/bin/seedsched", *arguments, cwd=folder, env=variables)

    seedsched("init")
    train = ("train", "run.yaml", "--iterations=2", "--set=train.checkpoint_every=1", "--out")
    first = seedsched(*train, "whole")
    expect(first.count("Fetching Procgen") == 1, f"expected one line on fetching:\n{first}")
    shutil.copytree(folder / "whole", folder / "resumed")
    shutil.rmtree(folder / "resumed/checkpoints/checkpoint_000002")
    second = seedsched(*train, "resumed", "--resume")
    expect("checkpoint_000001" in second and "Fetching" not in second, second)
    seedsched("diff", "whole", "resumed")

    manifest = folder / "resumed/checkpoints/checkpoint_000002/curriculum/manifest.json"
    manifest = json.loads(manifest.read_text())
    system = manifest["system"]
    expect(manifest["layout"]["engine"] == "procgen" and "envpool" not in system, str(manifest))
    return f"Python {system['python']}, NumPy {system['numpy']}, Ray {system['ray']}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="versions of 3.11 or later")
    uv = os.environ.get("UV", "uv")
    with tempfile.TemporaryDirectory() as name:
        run(uv, "build", "--wheel", "--out-dir", name, ROOT)
        sources = {"wheel": next(Path(name).glob("*.whl")).as_uri(), "git": f"git+{ROOT.as_uri()}"}
        for python in parser.parse_args().pythons:
            for kind, source in sources.items():
                folder = Path(name, f"{python}-{kind}")
                run(uv, "venv", "--python", python, folder / "env")
                install = ("pip", "install", "--compile-bytecode", "--python", folder / "env")
                run(uv, *install, f"seedsched[all] @ {source}")
                print(f"{kind}, {main_job(folder)}: trained, and resumed exactly", flush=True)
                shutil.rmtree(folder)
