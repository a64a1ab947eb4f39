"""The manual's samples run, in an empty folder, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import forked
import pytest
from support import ROOT

import seedsched

pytestmark = pytest.mark.xdist_group("docs")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where a newcomer has typed the README's commands, with a shorter training."""
    folder = tmp_path_factory.mktemp("newcomer")
    [commands] = [
        sample for sample in samples(PAGES[0], "sh") if sample.startswith("seedsched init")
    ]
    shorter = " --iterations 2 --set train.config.num_env_runners=0"
    run(
        [
            "sh",
            "-ec",
            re.sub(
                r"^(seedsched train.*?)( *#.*)?$", rf"\1{shorter}", commands, flags=re.MULTILINE
            ),
        ],
        folder,
    )
    return folder


def test_the_readmes_commands_end_in_a_report(folder):
    assert "starpilot easy" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page, "python")], ids=lambda page: page.name
)
def test_python_samples_run(page, folder):
    strict = 'import warnings; warnings.filterwarnings("error", "", UserWarning, "__main__")'
    (folder / "sample.py").write_text("\n".join([strict, *samples(page, "python")]))
    done = forked.run([], folder, script="sample.py")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "text",
    [text for page in PAGES for text in samples(page, "yaml")],
    ids=lambda text: str(len(text)),
)
def test_yaml_samples_load(text, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    assert seedsched.Config.load(tmp_path / "run.yaml").budget > 0


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
