"""The report, opened in a real browser."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from support import cli, config, refused, result_of

import seedsched
from seedsched.config.config_file import ConfigFile
from seedsched.config.train import TrainConfig
from seedsched.core.strategies import StrategyConfig
from seedsched.experiments.report.data import RunData
from seedsched.experiments.run_folder import RunFolder

pytestmark = pytest.mark.xdist_group("browser")
HOSTILE = "<img src=x onerror=document.title=1>&<"


@pytest.fixture(scope="module")
def browser():
    binary = shutil.which("chromium") or shutil.which("google-chrome")
    if not (binary and shutil.which("chromedriver")):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in f"{flags} disable-component-update disable-sync window-size=1280,1600".split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def simulated_run(path, curriculum, rounds=12, resumed=(), make_env=None, beside=None):
    """A run folder written by the product's own logs, with no learner behind it."""
    folder, run = RunFolder(path), seedsched.Scheduler(curriculum)
    file, worker = ConfigFile(curriculum, TrainConfig(make_env=make_env), beside), run.worker(0, 16)
    with folder.locked():
        folder.begin(file, "run", 0, {})
        for round in range(rounds):
            for lane in range(16):
                assignment = worker.next_level(lane)
                worker.report(assignment, **result_of(assignment))
            steps = 1000 * (round + 1)
            folder.log_episodes(round, steps, run.advance(episodes=True).episodes)
            folder.progress.append([(round + 1, steps, *[0] * 7)])
            folder.evaluations.append(
                [(round + 1, steps, 10, round + curriculum.seed, None, None, None)]
            )
            if round + 1 in resumed:
                folder.begin(file, "run", round + 1, {})
    return path


def opened(browser, *folders):
    page = folders[0].parent / "report.html"
    cli("report", *folders, "-o", page)
    browser.get(page.as_uri())
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    return page


def column(browser, number):
    cells = browser.find_elements(By.CSS_SELECTOR, f"details[open] tbody td:nth-child({number})")
    return [cell.get_attribute("textContent") for cell in cells]


def test_one_run_has_charts_pictures_and_a_table_that_sorts(browser, tmp_path):
    opened(browser, simulated_run(tmp_path / HOSTILE, config(12), resumed=[5]))

    traces = browser.execute_script(
        "return [...document.querySelectorAll('.plot')]"
        ".map(p => p._fullData.map(t => [t.type, t.name, t.x[0]]))"
    )
    assert [[trace[0] for trace in plot] for plot in traces] == [["scatter"] * 2] * 3 + [
        ["heatmap"]
    ]
    assert traces[0][1][1:] == ["resumed", 5000]
    assert (
        browser.execute_script(
            "return [...document.querySelectorAll('td img')].map(i => i.naturalWidth)"
        )
        == [64] * 12
    )
    assert browser.find_element(By.TAG_NAME, "summary").text.startswith(HOSTILE)
    assert browser.title == "seedsched report"
    assert sum(map(int, column(browser, 3))) == 12 * 16

    for expected_order in (False, True):
        browser.find_element(By.XPATH, "//button[.='mean return']").click()
        returns = list(map(float, column(browser, 4)))
        assert returns == sorted(returns, reverse=expected_order)
    browser.find_element(By.XPATH, "//button[.='level']").click()
    assert column(browser, 2) == [f"coinrun easy {n}" for n in range(12)]


def test_seeds_are_grouped_by_strategy_with_intervals(browser, tmp_path):
    strategies = {"uniform": "uniform", "warm": {"name": "plr", "temperature": 1}}
    for name, strategy in strategies.items():
        for seed in range(3):
            simulated_run(
                tmp_path / "runs" / name / f"{seed}{HOSTILE}", config(5, strategy, seed=seed)
            )
    opened(browser, tmp_path / "runs")

    legend = [
        entry.text
        for entry in browser.find_elements(
            By.CSS_SELECTOR, ".charts section:first-child .legendtext"
        )
    ]
    assert legend == ["uniform (3 runs)", "plr temperature=1.0 (3 runs)"]
    # The last held-out returns are 11, 12 and 13, and t(2) is 4.30.
    assert browser.find_element(By.ID, "summary").text.count("12 (9.52 to 14.5)") == 2
    last = browser.find_elements(By.TAG_NAME, "details")[-1]
    last.find_element(By.TAG_NAME, "summary").click()
    browser.implicitly_wait(10)
    assert last.find_element(By.CSS_SELECTOR, ".hm image")


@pytest.mark.slow
def test_a_million_episodes_make_a_small_page(browser, tmp_path):
    path = simulated_run(tmp_path / "large", config(10**6, "uniform", "maze"), rounds=0)
    rng = np.random.default_rng(0)
    with open(path / "episodes.csv", "a") as log:
        for i, level in enumerate(rng.integers(10**6, size=10**6).tolist()):
            log.write(f"{i // 500},1,0,maze,easy,{level},{level % 11},9,0,0.5,{i // 500 * 4500}\n")
    assert opened(browser, path).stat().st_size < 9 << 20
    assert 100 <= len(column(browser, 3)) <= 300


def test_a_run_with_no_episodes_and_a_folder_with_no_run(browser, tmp_path):
    opened(browser, simulated_run(tmp_path / "new", config(), rounds=0))
    assert "No episode has ended yet" in browser.find_element(By.TAG_NAME, "body").text
    assert "not a run folder" in refused("report", tmp_path / "nothing")


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ({}, "plr"),
        ({"smoothing": 1}, "plr smoothing=1.0"),
        ({"transform": "rank"}, "plr temperature=0.1"),
        ({"transform": "power", "temperature": 1}, "plr transform=power temperature=1.0"),
    ],
)
def test_a_label_has_only_the_options_that_matter(given, label):
    config = {"curriculum": {"strategy": StrategyConfig(name="plr", **given).model_dump()}}
    assert RunData.strategy.fget(SimpleNamespace(steering=[], config=config)) == label


def test_levels_are_drawn_by_a_make_env_from_beside_the_config(browser, tmp_path):
    module, page = tmp_path / "my_grid.py", tmp_path / "again.html"
    module.write_text("from minigrid.envs import LavaGapEnv\nmake = lambda level: LavaGapEnv(5)\n")
    grids = config(3, "uniform", "Grid-v0", None)
    run = simulated_run(tmp_path / "run", grids, make_env="my_grid:make", beside=tmp_path)

    opened(browser, run)
    images = browser.find_elements(By.CSS_SELECTOR, "td img")
    assert [image.get_property("naturalWidth") for image in images] == [96] * 3

    module.write_text(module.read_text() + "LavaGapEnv.metadata = {}\n")  # now it cannot render
    opened(browser, run)
    assert browser.find_elements(By.CSS_SELECTOR, "td img") == []

    module.unlink()
    assert "cannot import my_grid:make" in cli("report", run, "-o", page).stderr
