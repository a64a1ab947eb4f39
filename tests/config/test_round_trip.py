"""An export reads back as it was, and no file gives any error but a `ConfigError`."""

import contextlib
import csv
import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seedsched
from seedsched.cli.results import levels as export

AWKWARD = ["007", "=1+1", "-x", "+1", "@a", "#a", "# a", "true", "null", "NA", "1,5", "1.500", "12"]
AWKWARD += ["'a", "'=a", "=a'", '"a"', "[1]", "{", "a,b", "a;b;c", "4m²", "Total", "#N/A", "x"]
AWKWARD += ["50%", "1 500", "-", "WAHR"]
HEADINGS = ["score", "seed", "task", "Prior", "prior", "param_g", "table_score", "columns:", "g"]

words = st.sampled_from(AWKWARD)
keys = st.sampled_from([*HEADINGS, "#", "'12", "=a", "a b", "metrics:"])
texts = words | st.sampled_from(["", " a ", "a\nb", "\ta", "a\r"]) | st.text(max_size=4)
floats = st.sampled_from([10.0, 1.125, -0.5, 1e-7, 1e22]) | st.floats(-1e9, 1e9)
scalars = texts | floats | st.integers() | st.booleans() | st.none()
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(words, scalars, max_size=2)


@st.composite
def configs(draw):
    names = draw(st.lists(words, min_size=2, max_size=5, unique=True))
    parameters = st.dictionaries(keys, draw(st.sampled_from([values, texts])), max_size=3)
    tasks = [{"name": name, **draw(parameters)} for name in names]
    seeds = st.lists(st.integers(0, 30), min_size=1, max_size=4, unique=True)
    pools = [
        {"env_name": "maze", "distribution_mode": "easy", "seeds": draw(seeds)},
        {"env_name": "maze", "distribution_mode": "hard", "seeds": draw(seeds)},
        {"env_name": "=Mine-v0", "seeds": draw(seeds)},
        {"env_name": "=Mine-v0", "tasks": tasks[:1]},
        {"env_name": "Other-v0", "tasks": tasks[1:]},
    ]
    pools = draw(st.lists(st.sampled_from(pools), min_size=1, unique_by=id))
    for pool in pools:
        size = len(pool.get("seeds") or pool["tasks"])
        cells = st.lists(texts | floats | st.none(), min_size=size, max_size=size)
        filled = cells.filter(lambda column: any(cell is not None for cell in column))
        pool["columns"] = draw(st.dictionaries(keys | st.just("name"), filled, max_size=2))
    metrics = draw(
        st.lists(st.sampled_from(["tilt", "score", "g", "table_g", "name"]), unique=True)
    )
    return seedsched.Config(levels=pools, metrics=metrics, strategy="uniform")


def exported(config, path):
    run = seedsched.Scheduler(config)
    worker = run.worker(0)
    metrics = dict.fromkeys(config.metrics, 0.5)
    worker.report(worker.next_level(), episode_return=-1.5, length=3, metrics=metrics)
    run.advance()
    path.with_name("snapshot").write_bytes(run.snapshot())
    export(path.with_name("snapshot"), path)
    return path


@pytest.mark.parametrize("name", ["levels.csv", "levels.json"])
@settings(max_examples=60)
@given(config=configs())
def test_an_export_reads_back_unchanged(tmp_path, name, config):
    path = exported(config, tmp_path / name)
    pools = [
        {"env_name": pool.env_name, "distribution_mode": pool.distribution_mode}
        | {"tasks_file" if pool.tasks else "file": path}
        for pool in config.levels
    ]
    # As JSON, because 10 == 10.0 and 1 == True.
    before = json.dumps(config.to_dict()["levels"], sort_keys=True)
    after = json.dumps(seedsched.Config(levels=pools).to_dict()["levels"], sort_keys=True)
    assert after == before
    if name.endswith(".csv"):  # no cell may run as a formula in a spreadsheet
        with open(path, encoding="utf-8", newline="") as file:
            for cell in (cell for row in csv.reader(file) for cell in row):
                assert not cell.startswith(("=", "+", "@", "\t", "\r"))
                assert not cell.startswith("-") or float(cell) <= 0


@pytest.mark.parametrize("name", ["levels.csv", "levels.json"])
def test_an_exports_statistics_can_be_asked_for(tmp_path, name):
    pool = {"env_name": "maze", "seeds": [3], "columns": {"Prior": [2]}}
    path = exported(seedsched.Config(levels=[pool], strategy="uniform"), tmp_path / name)
    pool = {"env_name": "maze", "file": path, "columns": ["mean_return", "Prior"]}
    assert seedsched.Config(levels=[pool]).levels[0].columns == {
        "mean_return": (-1.5,),
        "Prior": (2,),
    }


PIECES = [*"0137,,;|\t\n\n\n \"'-.#[]{}:%é\0", "seed", "name", "Total", "1e999", "true", "env_name"]
PIECES += ["columns:", "parameters:", "9" * 400]
HEADERS = ["", "seed,a\n", ",name;a\n", "name,a\n", "name,seed,columns:,a,parameters:,b\n"]
json_keys = st.sampled_from(["levels", "seed", "name", "columns:", "parameters:", "env_name", ""])
documents = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_keys, inner),
    max_leaves=8,
)
contents = st.one_of(
    st.builds(
        str.__add__, st.sampled_from(HEADERS), st.lists(st.sampled_from(PIECES)).map("".join)
    ),
    st.lists(st.dictionaries(json_keys, values, max_size=4), max_size=2).map(
        lambda levels: json.dumps({"levels": levels})
    ),
    documents.map(json.dumps),
)


@settings(max_examples=300)
@given(data=contents.map(str.encode) | st.binary(), key=st.sampled_from(["file", "tasks_file"]))
def test_any_file_gives_levels_or_a_config_error(tmp_path, data, key):
    (tmp_path / "levels.csv").write_bytes(data)
    with contextlib.suppress(seedsched.ConfigError), warnings.catch_warnings():
        warnings.simplefilter("ignore", seedsched.SeedschedWarning)
        config = seedsched.Config(levels=[{"env_name": "Mine-v0", key: tmp_path / "levels.csv"}])
        assert config.budget > 0
