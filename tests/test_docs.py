"""The manual's samples run, in an empty folder, and its links lead somewhere."""

import csv
import importlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import forked
import pytest
from support import NO_WAY_OUT, ROOT, Served, can_isolate, wait_until

import seedsched

pytestmark = pytest.mark.xdist_group("docs")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = ["seedsched", *(f"seedsched.{name}" for name in ("envs", "compat", "rllib", "sb3"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def files_of(page):
    """A sample whose first line is a comment with a file's name is to be saved as that file."""
    named = (
        (re.match(r"# (\w+\.\w+)\n", text), text)
        for text in samples(page, "python") + samples(page, "yaml")
    )
    return {name[1]: text for name, text in named if name}


def save_files(page, folder):
    for name, text in files_of(page).items():
        (folder / name).write_text(text)


def snippets(page):
    return [text for text in samples(page, "python") if text not in files_of(page).values()]


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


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


@pytest.mark.ray
def test_the_readmes_commands_end_in_a_report(folder):
    assert "starpilot easy" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name
)
@pytest.mark.ray
def test_python_samples_run(page, folder):
    strict = 'import warnings; warnings.filterwarnings("error", "", UserWarning, "__main__")'
    beside = 'import sys; sys.path.insert(0, ".")'  # as Python does for a script
    save_files(page, folder)
    (folder / "sample.py").write_text("\n".join([strict, beside, *snippets(page)]))
    done = forked.run([], folder, script="sample.py")
    assert done.returncode == 0, done.stdout + done.stderr


def follow(name, folder):
    """Do as a page says, with shorter training, and return all that its commands print."""
    page = ROOT / "docs" / name
    save_files(page, folder)
    run([sys.executable, "-c", "\n".join(snippets(page))], folder)
    commands = "".join(samples(page, "sh")).replace("--iterations 6", "--iterations 3")
    commands = commands.replace("--seeds 4", "--seeds 2")
    shorter = "--set iterations=2 --set train.config.num_env_runners=0"
    shorter += " --set train.config.num_epochs=1"
    commands = re.sub(r"^(seedsched (train|compare) \S+)", rf"\1 {shorter}", commands, flags=re.M)
    done = run([*NO_WAY_OUT, "sh", "-ec", commands], folder)
    return done.stdout + done.stderr


needs_namespace = pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder in which the tutorial was followed, and what its commands printed."""
    folder = tmp_path_factory.mktemp("tutorial")
    return folder, follow("tutorial.md", folder)


@pytest.mark.training
@needs_namespace
def test_the_tutorial_trains_and_films_an_agent(tutorial):
    folder, printed = tutorial
    assert "Trained 3 iterations" in printed
    assert (folder / "level7.gif").exists()


@pytest.mark.training
@needs_namespace
def test_the_tutorials_comparison_shows_the_curriculums_effect(tutorial):
    folder, _ = tutorial
    returns = seedsched.load_study(folder / "runs/rooms").runs.groupby("strategy")["mean"].mean()
    assert returns["frontier"] > 1.5 * returns["uniform"]


@pytest.mark.training
@needs_namespace
def test_the_tutorial_prints_no_warning(tutorial):
    _, printed = tutorial
    assert not re.search("warning:|error:", printed)


@pytest.mark.training
@needs_namespace
@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("study", "Wrote paper.html"),
        ("recipes/fine-tuning", "Trained 2 iterations"),
        ("recipes/own-strategy", "Trained 2 iterations"),
        ("recipes/workers", "run: round 5"),
        ("recipes/cleanrl", "Wrote cleanrl.html"),
        ("recipes/stable-baselines3", "| CartPole-v1"),
        ("recipes/subprocesses", "resumed in round 2"),
        ("recipes/several-ranks", "ended in round 2"),
        ("recipes/tune", "temperature 0.1"),
    ],
)
def test_a_page_can_be_followed_after_the_tutorial(page, words, tutorial, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shutil.copytree(tutorial[0], tmp_path, dirs_exist_ok=True)
    assert words in follow(f"{page}.md", tmp_path)


@pytest.mark.parametrize("page", [PAGES[0], ROOT / "docs/daemon.md"], ids=lambda page: page.name)
def test_a_worker_plays_on_the_daemon_that_the_page_starts(page, tmp_path):
    save_files(page, tmp_path)
    with Served("--config", tmp_path / "run.yaml", "--in-memory") as daemon:
        variables = os.environ | {"SEEDSCHED_ADDRESS": daemon.address}
        subprocess.run([sys.executable, "worker.py"], cwd=tmp_path, env=variables, check=True)
        status = seedsched.Client(daemon.address).status("run")
    assert (status.round, status.episodes) == (1, 1)


def job_of_workers(folder, victims):
    """Run the resumable recipe, and kill each victim once: a worker's number, or the daemon."""

    def start(number):
        command = [sys.executable, "resumable.py", str(number)]
        variables = os.environ | {"SEEDSCHED_ADDRESS": daemon.address}
        return subprocess.Popen(command, cwd=folder, env=variables, stderr=errors)

    folder.mkdir()
    save_files(ROOT / "docs/recipes/workers.md", folder)
    with (
        Served("--config", folder / "run.yaml", "--state-dir", folder / "state") as daemon,
        open(folder / "errors", "w") as errors,
    ):
        run, workers = seedsched.Client(daemon.address).open_run("run"), [*map(start, range(3))]
        try:
            for round, (victim, delay) in enumerate(victims):
                wait_until(lambda round=round: run.round >= 2 * round and run.status().workers)
                time.sleep(delay)
                if victim == "daemon":
                    daemon.kill()
                    daemon.start()
                else:
                    workers[victim].kill()
                    workers[victim].wait()
                    workers[victim] = start(victim)
            assert [each.wait(120) for each in workers] == [0] * 3, (folder / "errors").read_text()
        finally:
            for worker in workers:
                worker.kill()
        assert run.round == 12
        return run.levels()


@pytest.mark.training
def test_the_recipes_workers_play_the_same_run_whoever_is_killed(tmp_path):
    victims = [(1, 0.3), (0, 0), ("daemon", 0.1), (2, 0.15), (0, 0.2)]
    assert job_of_workers(tmp_path / "calm", []) == job_of_workers(tmp_path / "killed", victims)
    calm, killed = (tmp_path / name / "runs/workers" for name in ("calm", "killed"))
    assert (calm / "episodes.csv").read_text() == (killed / "episodes.csv").read_text()
    for folder in (calm, killed):
        rows = csv.DictReader((folder / "progress.csv").read_text().splitlines())
        assert [int(row["env_steps"]) for row in rows] == [1536 * n for n in range(1, 13)]
    assert "Warning" not in (tmp_path / "calm/errors").read_text()


@pytest.mark.training
@needs_namespace
def test_the_demo_learns_and_prints_no_warning(tmp_path):
    train = ["seedsched", "train", ROOT / "examples/demo.yaml", "--out", "demo"]
    done = run([*NO_WAY_OUT, *train], tmp_path)
    before, after = map(float, re.findall(r"Held-out return .*: (\S+)", done.stdout))
    assert after > before + 1.5
    assert {line.split()[0] for line in done.stderr.splitlines()} == {"before", "iteration"}


@pytest.mark.ray
def test_the_api_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            is_error = getattr(seedsched.errors, name, None) is getattr(module, name)
            assert is_error or f"::: {module.__name__}.{name}\n" in page, name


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
