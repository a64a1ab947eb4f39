"""The report, opened in a real browser."""

import itertools
import json
import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from support import cli, config, logged_run, refused, result_of

import seedsched
from seedsched.config.config import ConfigFile, TrainConfig
from seedsched.core import tickets
from seedsched.core.registry import StrategyConfig
from seedsched.envs import LevelVectorEnv
from seedsched.experiments.labels import spelled_out
from seedsched.experiments.report import write_report
from seedsched.logs import checkpoints
from seedsched.logs.run_folder import RunFolder, runs_in
from seedsched.logs.sinks import round_metrics
from seedsched.run.run import end_round

HOSTILE = "<img src=x onerror=document.title=1>&<"
LANES = 16
ROUNDS = 12
# Columns of the table of levels, counted from 1 as CSS does.
LEVEL_COLUMN, EPISODES_COLUMN, MEAN_RETURN_COLUMN, SCORE_COLUMN = 2, 3, 4, 9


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


def simulated_run(
    path,
    curriculum,
    rounds=ROUNDS,
    resumed=(),
    make_env=None,
    beside=None,
    result=result_of,
    gain=0,
):
    """A run folder written by the product's own logs, with no learner behind it."""
    folder = RunFolder(path)
    run = seedsched.Scheduler(curriculum)
    file = ConfigFile(curriculum, TrainConfig(make_env=make_env), beside)
    worker = run.worker(0, LANES)
    with folder.locked():
        folder.begin(file.to_dict(), "run", 0, {})
        for round in range(rounds):
            for lane in range(LANES):
                assignment = worker.next_level(lane)
                worker.report(assignment, **result(assignment))
            steps = 1000 * (round + 1)
            outcomes = end_round(run, None).outcomes
            status = run.status()
            folder.log_episodes(round, steps, outcomes, run.view.catalog)
            folder.log_progress(
                round + 1, steps, round_metrics(outcomes, status, status.normalized)
            )
            mean = round / (ROUNDS - 1) + curriculum.seed + gain
            row = (round + 1, steps, 10, mean, mean - 2, mean + 2, None, 0, None)
            folder.evaluations.means.append([row + (None,) * 14])
            if round + 1 in resumed:
                folder.begin(file.to_dict(), "run", round + 1, {})
    (path / checkpoints.LOOSE_SNAPSHOT).write_bytes(run.snapshot())
    return path


def written(*folders):
    page = folders[0].parent / "report.html"
    cli("report", *folders, "-o", page)
    return page


def show(browser, page):
    """Open the page, which must raise no error and fetch nothing."""
    browser.get(page.as_uri())
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def opened(browser, *folders):
    page = written(*folders)
    show(browser, page)
    return page


def texts(browser, selector):
    elements = browser.find_elements(By.CSS_SELECTOR, selector)
    return [element.get_attribute("textContent").strip() for element in elements]


def column(browser, position):
    return texts(browser, f"details[open] .levels tbody td:nth-child({position})")


def traces(browser, heading):
    """The traces of the chart under that heading."""
    plot = browser.find_element(By.XPATH, f"//h3[.='{heading}']/../div")
    return browser.execute_script(
        "return arguments[0]._fullData.map(t => ({name: t.name, x: [...t.x], y: [...t.y], "
        "below: [...t.error_y?.arrayminus ?? []]}))",
        plot,
    )


@pytest.fixture(scope="module")
def page_of_one_run(tmp_path_factory):
    """The report of a run of plr on 12 levels, in a folder named `HOSTILE` beside the page."""
    folder = tmp_path_factory.mktemp("one_run") / HOSTILE
    return written(simulated_run(folder, config(12), resumed=[5]))


def test_one_run_gets_every_section_but_no_verdict(browser, page_of_one_run):
    show(browser, page_of_one_run)
    assert texts(browser, "h2") == [
        "1. Is the curriculum helping?",
        "2. What does the agent find hard?",
        "3. What should I change?",
        "4. What exactly was run?",
    ]
    assert "there is no run of uniform" in texts(browser, ".verdict")[0]
    assert "compare run.yaml --strategies uniform,plr --seeds 5" in texts(browser, "pre")[0]
    assert browser.find_element(By.TAG_NAME, "summary").text.startswith(HOSTILE)
    assert browser.title == "seedsched report"


def test_the_charts_show_what_the_run_logged(browser, page_of_one_run):
    show(browser, page_of_one_run)
    held_out, resumed = traces(browser, "Held-out return")
    assert (resumed["name"], resumed["x"]) == ("resumed", [5000])
    assert held_out["below"] == held_out["y"], "its interval stops at coinrun's lowest return"
    assert sum(traces(browser, "Spread of scores")[0]["y"]) == 12


def test_the_table_of_levels_has_each_levels_figures_in_any_order(browser, page_of_one_run):
    show(browser, page_of_one_run)
    images = browser.find_elements(By.CSS_SELECTOR, "td img")
    assert len({image.get_property("src") for image in images}) == 12
    assert all(image.get_property("naturalWidth") for image in images)
    assert sum(map(int, column(browser, EPISODES_COLUMN))) == ROUNDS * LANES

    for descending in (False, True):
        browser.find_element(By.XPATH, "//button[.='mean return']").click()
        returns = list(map(float, column(browser, MEAN_RETURN_COLUMN)))
        assert returns == sorted(returns, reverse=descending)
    browser.find_element(By.XPATH, "//button[.='level']").click()
    assert column(browser, LEVEL_COLUMN) == [f"coinrun easy {n}" for n in range(12)]

    # The strategy smooths its scores, so they differ from the scores of the last episodes.
    snapshot = page_of_one_run.parent / HOSTILE / checkpoints.LOOSE_SNAPSHOT
    run = seedsched.Scheduler.restore(snapshot.read_bytes())
    assert column(browser, SCORE_COLUMN) == [f"{row.score:.3g}" for row in run.levels()]


def test_seeds_are_grouped_by_strategy_and_judged_against_uniform(browser, tmp_path):
    arms = {"uniform": ("uniform", 0), "warm": ({"name": "plr", "temperature": 1}, 6)}
    for name, (strategy, gain) in arms.items():
        for seed in range(3):
            folder = tmp_path / "runs" / name / f"{seed}{HOSTILE}"
            simulated_run(folder, config(40, strategy, seed=seed), gain=gain)
    opened(browser, tmp_path / "runs")

    legend = texts(browser, "#helping .charts section:first-child .legendtext")
    assert legend == ["uniform (3 runs)", "plr:temperature=1.0 (3 runs)"]
    # The last held-out returns are 1, 2, 3 and 7, 8, 9. t(2) is 4.30 and t(4) is 2.78.
    cells = texts(browser, ".summary td")
    assert (cells[2], cells[9:11]) == ("2 (0 to 4.48)", ["8 (5.52 to 10)", "+6 (3.73 to 8.27)"])
    assert texts(browser, ".verdict strong") == ["Yes, plr:temperature=1.0 helps."]
    assert texts(browser, "pre") == []
    figures = json.loads(cli("report", tmp_path / "runs", "--json").stdout)
    assert figures["uniform"]["mean_interval"] == pytest.approx([0, 4.484], abs=1e-3)
    for heading, highest in (("Coverage", 1), ("Held-out return", 10)):
        heights = [y for trace in traces(browser, heading) for y in trace["y"]]
        assert min(heights) >= 0 and max(heights) == highest

    last = browser.find_elements(By.TAG_NAME, "details")[-1]
    last.find_element(By.TAG_NAME, "summary").click()
    browser.implicitly_wait(10)
    assert last.find_element(By.CSS_SELECTOR, ".hm image")
    browser.implicitly_wait(0)


def test_a_study_opens_with_its_aggregate_and_shows_the_levels_that_were_hard(browser, tmp_path):
    for game, strategy, seed in itertools.product(
        ("leaper", "maze"), ("uniform", "frontier"), range(4)
    ):
        mean = (8 if strategy == "frontier" else 5) + seed / 4
        logged_run(tmp_path / "runs" / f"{game}_{strategy}_{seed}", game, strategy, seed, mean)
    opened(browser, tmp_path / "runs")

    assert texts(browser, "h2")[0] == "Across 2 games"
    title, uniform, _ = texts(browser, ".aggregate td")[:3]
    assert (title, uniform[:5]) == ("Normalised mean", f"{(2.375 / 7 + 0.375 / 5) / 2:.3f}")
    assert "Too few runs" in browser.find_element(By.ID, "study").text
    assert browser.find_element(By.CSS_SELECTOR, "img.aggregate").get_property("naturalWidth")
    assert texts(browser, "#helping summary") == [
        f"{game} Yes, frontier helps." for game in ("leaper", "maze")
    ]
    hardest = browser.find_element(By.CSS_SELECTOR, ".across figure")
    assert hardest.text.splitlines() == [
        "leaper easy 0",
        "solved by 0 of 8 runs",
        "frontier: 8.38",
        "uniform: 5.38",
    ]
    assert hardest.find_element(By.TAG_NAME, "img").get_property("naturalWidth")
    assert "Only 12 of the 16 runs" in browser.find_element(By.ID, "hard").text


@pytest.fixture(scope="module")
def page_of_unlike_runs(tmp_path_factory):
    """The report of runs/long, a copy of it, and a run of half the length."""
    runs = tmp_path_factory.mktemp("unlike") / "runs"
    long = simulated_run(runs / "long", config(12, "uniform"))
    shutil.copytree(long, runs / "long_again")
    simulated_run(runs / "short", config(12), rounds=ROUNDS // 2)
    return written(runs)


def test_unlike_runs_get_no_common_verdict(browser, page_of_unlike_runs):
    show(browser, page_of_unlike_runs)
    assert texts(browser, "#helping > h3") == [
        f"On 12 levels of coinrun easy, {steps},000 steps" for steps in (12, 6)
    ]
    assert texts(browser, ".verdict strong") == ["Unknown.", "Unknown."]
    assert "left out: runs/long_again" in browser.find_element(By.ID, "helping").text


def test_the_chart_has_the_training_return_that_was_logged(browser, page_of_unlike_runs):
    show(browser, page_of_unlike_runs)
    progress = RunFolder(page_of_unlike_runs.parent / "runs/long").progress.read()
    logged = [float(row["train_return"]) for row in progress]
    assert traces(browser, "Training return")[0]["y"] == pytest.approx(logged)


@pytest.fixture(scope="module")
def page_of_two_pools(tmp_path_factory):
    """The easy levels are won from round 4 on, and hard level 0 only in round 0."""

    def result(assignment):
        round = tickets.round_bits(assignment.ticket)
        if assignment.level.distribution_mode == "easy":
            won = round >= 4
        else:
            won = round == 0 and assignment.level.start_level == 0
        return {"episode_return": 10.0 if won else 0.0, "length": 9, "success": won}

    pools = [
        {"env_name": "starpilot", "distribution_mode": mode, "num_levels": 4, "name": name}
        for mode, name in (("easy", "gentle"), ("hard", HOSTILE))
    ]
    curriculum = seedsched.Config(levels=pools, strategy="uniform")
    folder = tmp_path_factory.mktemp("two_pools") / "run"
    return written(simulated_run(folder, curriculum, result=result))


def test_each_pools_levels_are_grouped_over_time(browser, page_of_two_pools):
    show(browser, page_of_two_pools)
    [finding] = texts(browser, ".finding")
    assert "has mastered 4, is learning 1, and has never solved 3" in finding
    assert finding.endswith(f"largest share of never solved levels is {HOSTILE}.")
    assert texts(browser, ".pools td")[:5] == ["gentle", "4", "0", "0", "4"]
    groups = {t["name"]: [t["y"][round] for round in (3, 4, 7)] for t in traces(browser, "gentle")}
    assert groups == {"never solved": [4, 0, 0], "being learned": [0, 4, 0], "mastered": [0, 0, 4]}
    assert texts(browser, "figcaption")[-1].endswith("won 5 of the last 5")
    assert "has no scores to show" in texts(browser, ".spread")[0]


def test_the_page_fits_a_phone(browser, page_of_two_pools):
    show(browser, page_of_two_pools)
    phone = {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.refresh()
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= phone["width"]


@pytest.mark.filterwarnings("ignore::seedsched.SeedschedWarning")
@pytest.mark.parametrize(
    ("strategy", "outcome", "expected"),
    [
        ("plr", lambda seed: {}, "has got no scores"),
        ("plr", lambda seed: {"score": 99.0 if seed == 0 else 1.0}, "One outlying score"),
        ("uniform", lambda seed: {"success": False}, "100% of the levels were never solved"),
        ("uniform", lambda seed: {"success": True}, "100% of the levels are mastered"),
        ("plr", lambda seed: {"score": 1.0}, "nearly even"),
        ("plr", lambda seed: {"score": 1.0 + seed}, "Nothing stands out"),
    ],
)
def test_the_advice_says_what_to_change(tmp_path, strategy, outcome, expected):
    def result(assignment):
        return {"episode_return": 1.0, "length": 9} | outcome(assignment.level.start_level)

    run = simulated_run(tmp_path / "run", config(6, strategy, "maze"), result=result)
    write_report([run], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert expected in page.partition('<ul class="advice">')[2].partition("</ul>")[0]


def test_the_advice_says_when_the_agent_is_still_learning(tmp_path):
    def result(assignment):
        won = tickets.round_bits(assignment.ticket) >= 9
        return {"episode_return": 1.0, "length": 9, "success": won}

    run = simulated_run(tmp_path / "run", config(6, "uniform", "maze"), result=result)
    write_report([run], tmp_path / "report.html")
    assert "it mastered 6 more levels in the last" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_million_episodes_make_a_small_page(browser, tmp_path):
    path = simulated_run(tmp_path / "large", config(10**6, "uniform", "maze"), rounds=0)
    rng = np.random.default_rng(0)
    with open(path / "episodes.csv", "a") as log:
        for i, level in enumerate(rng.integers(10**6, size=10**6).tolist()):
            log.write(f"{i // 500},1,0,maze,easy,{level},{level % 11},9,0,0.5,{i // 500 * 4500}\n")
    megabytes = opened(browser, path).stat().st_size / 2**20
    assert megabytes < 9
    assert 75 <= len(column(browser, EPISODES_COLUMN)) <= 300


def test_runs_are_found_at_any_depth_but_not_inside_a_run(tmp_path):
    expected = [tmp_path / "a", tmp_path / "study/plr/seed_0"]
    for folder in (*expected, tmp_path / "a/earlier_1", tmp_path / ".hidden"):
        simulated_run(folder, config(), rounds=0)
    assert runs_in(tmp_path) == expected


def test_an_evaluation_before_training_is_not_taken_for_its_result(tmp_path):
    log = RunFolder(simulated_run(tmp_path / "run", config(), rounds=2)).evaluations
    log.means.rewind(-1)
    log.means.append([(0, 0, 10, 2.9, None, None, None, 0, *[None] * 15)])
    assert "no evaluation was logged" in refused("report", tmp_path / "run", "--json")


def test_a_run_with_no_episodes_gets_a_page(browser, tmp_path):
    opened(browser, simulated_run(tmp_path / "new", config(), rounds=0))
    assert "No episode has ended yet" in browser.find_element(By.TAG_NAME, "body").text


def test_a_folder_with_no_run_is_refused(tmp_path):
    assert "not a run folder" in refused("report", tmp_path / "nothing")


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ({}, "plr"),
        ({"smoothing": 1}, "plr:smoothing=1.0"),
        ({"preset": "paper"}, "plr:preset=paper"),
        ({"preset": "paper", "temperature": 1}, "plr:preset=paper:temperature=1.0"),
    ],
)
def test_a_label_has_only_the_options_that_matter(given, label):
    assert spelled_out(StrategyConfig(name="plr", **given).model_dump()) == label


GRID = """
import gymnasium, pathlib
from minigrid.envs import LavaGapEnv
pathlib.Path(__file__).with_name("imported").touch()
make = lambda level: LavaGapEnv(5)
gymnasium.register("Grid-v0", LavaGapEnv, kwargs={"size": 5})
"""


def test_a_report_of_cartpole_prints_nothing_of_sound_cards(tmp_path):
    run = simulated_run(tmp_path / "run", config(3, "uniform", "CartPole-v1", None))
    assert cli("report", run, "-o", tmp_path / "page.html").stderr == ""


def test_pictures_that_take_a_users_code_are_stored_while_training(browser, tmp_path, monkeypatch):
    (tmp_path / "my_grid.py").write_text(GRID)
    monkeypatch.syspath_prepend(tmp_path)
    run = seedsched.Scheduler(config(3, "uniform", "my_grid:Grid-v0", None))
    envs = LevelVectorEnv(run.worker(0), max_steps=5)
    with seedsched.RunLog(tmp_path / "run", run) as log:
        envs.reset()
        for _ in range(100):
            envs.step([0])
        log.advance()
    (tmp_path / "imported").unlink()

    cli("report", "run", "-o", "page.html", cwd=tmp_path)

    browser.get((tmp_path / "page.html").as_uri())
    images = browser.find_elements(By.CSS_SELECTOR, "td img")
    assert [image.get_property("naturalWidth") for image in images] == [200] * 3
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("name", "make_env"), [("Grid-v0", "my_grid:make"), ("my_grid:Grid-v0", None)]
)
def test_reading_a_folder_runs_none_of_its_code(tmp_path, name, make_env):
    grids = config(3, "uniform", name, None)
    run = simulated_run(tmp_path / "run", grids, make_env=make_env, beside=tmp_path / "run")
    (run / "my_grid.py").write_text(GRID)
    for command in (("report", ".", "-o", "page.html"), ("levels", "."), ("diff", ".", ".")):
        cli(*command, cwd=run, check=command[0] != "diff")
    assert not (run / "imported").exists()


def test_a_lost_table_of_episodes_is_not_taken_for_an_empty_one(tmp_path):
    (simulated_run(tmp_path / "run", config(), rounds=2) / "episodes.csv").unlink()
    assert "episodes.csv" in refused("report", tmp_path / "run", "-o", tmp_path / "report.html")
