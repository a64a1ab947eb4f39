"""The wheel holds the whole package. `make test-install` runs the main job from one."""

import os
import subprocess
import sys
import zipfile

from support import ROOT, cli


def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    sources = {
        p.relative_to(ROOT)
        for p in (ROOT / "seedsched").rglob("*.*")
        if "__pycache__" not in p.parts
    }
    assert [path for path in sources if not (tmp_path / "site" / path).exists()] == []

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = subprocess.check_output(
        [sys.executable, "-c", "import seedsched; print(seedsched.__file__)"], **outside
    )
    assert where.decode().startswith(str(tmp_path))
    cli("init", **outside)
    assert "200 levels" in cli("check", "run.yaml", **outside).stdout
