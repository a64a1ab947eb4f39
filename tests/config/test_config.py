import json
import pickle
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, write_yaml

import seedsched
from seedsched import Config, ConfigError, Level
from seedsched.config.config import ConfigFile
from seedsched.config.imports import NamedFunction
from seedsched.config.schema import schema_text
from seedsched.config.yaml_file import Document

MAZE = {"env_name": "maze", "num_levels": 5}


def test_yaml_and_python_mean_the_same(tmp_path):
    (tmp_path / "levels.csv").write_text("seed\n8\n2\n")
    (tmp_path / "run.yaml").write_bytes(
        b"\xef\xbb\xbfcurriculum:\r\n"
        b"  budget: 1_000\r\n"
        b"  levels:\r\n"
        b"    - {env_name: CoinRun, distribution_mode: Easy, start_level: 010, num_levels: 2}\r\n"
        b"    - {env_name: coinrun, seeds: [3, 17-18]}\r\n"
        b"    - {env_name: maze, distribution_mode: easy, file: levels.csv}\r\n"
        b"  strategy: {name: plr, temperature: 5e-1}\r\n"
    )
    loaded = Config.load(tmp_path / "run.yaml")
    pools = [
        {"env_name": "coinrun", "distribution_mode": "easy", "start_level": 10, "num_levels": 2},
        {"env_name": "coinrun", "distribution_mode": "hard", "seeds": np.array([3, 17, 18])},
        {"env_name": "maze", "distribution_mode": "easy", "seeds": [8, 2]},
    ]
    assert loaded == Config(levels=pools, budget=1000, strategy={"name": "plr", "temperature": 0.5})
    assert loaded == Config(**loaded.to_dict())
    assert loaded.level_set()[5] == Level("maze", "easy", 8)


def test_defaults():
    config = Config(levels=[MAZE])
    assert (config.budget, config.strategy.name, config.updates, config.seed) == (
        5,
        "frontier",
        "rounds",
        0,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"levels": [MAZE, MAZE | {"env_name": "miner"}], "budget": 9},
            "10 levels, over the budget of 9",
        ),
        (
            {"levels": [MAZE, {"env_name": "maze", "seeds": [9, 4]}]},
            "overlap: both hold maze hard 4",
        ),
        ({"levels": [{"env_name": "maze", "seeds": [1, 1]}]}, "twice"),
        ({"levels": [MAZE | {"num_levels": 0}]}, "0 means unlimited"),
        ({"levels": [MAZE | {"num_levels": True}]}, "not true or false"),
        ({"levels": [MAZE | {"start_level": -1}]}, "out of range"),
        ({"levels": [MAZE | {"start_level": 2**31 - 3}]}, "out of range"),
        ({"levels": [MAZE | {"seeds": [1]}]}, "not both"),
        ({"levels": [MAZE | {"use_sequential_levels": True}]}, "leaves the budget"),
        ({"levels": [MAZE | {"distribution_mode": "exploration"}]}, "leaves the budget"),
        ({"levels": [MAZE | {"distribution_mode": "extreme"}]}, "maze has no 'extreme' mode"),
        ({"levels": [MAZE | {"distribution_mode": "esy"}]}, "did you mean 'easy'"),
        ({"levels": [MAZE | {"env_name": "coinrum"}]}, "did you mean 'coinrun'"),
        (
            {"levels": [MAZE | {"env_name": "CartPole-v1", "distribution_mode": "easy"}]},
            "no distribution_mode",
        ),
        ({"levels": [MAZE | {"num_level": 1}]}, r"levels\[0\]: .*did you mean 'num_levels'"),
        ({"levels": []}, "pools"),
        ({}, "levels: this key is required"),
        ({"levels": [MAZE], "stratgy": "plr"}, "did you mean 'strategy'"),
        ({"levels": [MAZE], "strategy": "unifrom"}, "did you mean 'uniform'"),
        (
            {"levels": [MAZE], "strategy": {"name": "plr", "temprature": 1}},
            "did you mean 'temperature'",
        ),
        ({"levels": [MAZE], "strategy": {"name": "plr", "staleness": 2}}, "staleness"),
        (
            {"levels": [MAZE], "strategy": {"name": "plr", "temperature": float("nan")}},
            "temperature",
        ),
        (
            {"levels": [MAZE], "strategy": {"name": "fixed_weights", "weights": [1, 2]}},
            "a weight for each",
        ),
        (
            {"levels": [MAZE], "strategy": {"name": "stages", "stages": [{"pools": [1]}]}},
            "no pool 1",
        ),
        ({"levels": [MAZE], "updates": "round"}, "did you mean 'rounds'"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Config(**settings)


BOMB = "a0: &a0 [1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [" + f"*a{i}, " * 9 + "]\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("curriculum:\n  seed: 1\n  seed: 2\n", "line 3: the key 'seed' is repeated"),
        (
            "curriculum:\n  levels:\n    - env_name: maze\n      num_levels: 17.5\n",
            "line 4: .*17.5",
        ),
        (
            "curriculum:\n  levels:\n    - env_name: maze\n      num_level: 1\n",
            "line 4: .*unknown key",
        ),
        ("curriculum:\n\tlevels: []\n", "line 2: .*not tabs"),
        (
            "curriculum: {levels: [{env_name: maze, num_levels: 1}]}\ntrain:\n  modle: small\n",
            "line 3: .*'model'",
        ),
        ("curiculum: {}\n", "did you mean 'curriculum'"),
        ("", "empty"),
        ("a: !!python/object/apply:os.getpid []\n", "tag"),
        ("a: " + "[" * 100_000, "nest"),
        ("a: &a [*a]\n", "nested"),
        (BOMB, "too large"),
        ("#" * (3 << 20), "too large"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"run.yaml.*{message}"):
        Config.load(tmp_path / "run.yaml")


@given(
    st.lists(
        st.sampled_from(
            [*"\n\n :-[]{},&*!#'\"\t", "curriculum", "levels", "env_name", "maze", "1", "<<"]
        ),
        max_size=30,
    )
)
def test_any_text_is_a_config_or_a_config_error(tmp_path, pieces):
    (tmp_path / "run.yaml").write_text("".join(pieces))
    with pytest.raises(ConfigError, match=r"run\.yaml"):
        Config.load(tmp_path / "run.yaml")


def test_overrides():
    changes = [
        "train.config.lr=1e-3",
        "strategy.window=5",
        "levels[0].env_name=maze",
        "total_steps=9",
    ]
    file = ConfigFile.load(ROOT / "examples/demo.yaml", changes)
    assert (file.train.config["lr"], file.train.iterations, file.train.total_steps) == (
        0.001,
        None,
        9,
    )
    assert (file.curriculum.strategy.window, file.curriculum.levels[0].env_name) == (5, "maze")
    for bad in ("lr", "lr=1", "levels.5.env_name=maze"):
        with pytest.raises(ConfigError, match="--set"):
            ConfigFile.load(ROOT / "examples/demo.yaml", [bad])


def test_held_out_levels_avoid_every_mode_of_their_game():
    pools = [MAZE | {"distribution_mode": "easy"}, {"env_name": "maze", "seeds": [10**9 + 1]}]
    held_out = Config(levels=pools).held_out(4)
    assert [(level.distribution_mode, level.start_level - 10**9) for level in held_out] == [
        ("easy", 0),
        ("hard", 0),
        ("easy", 2),
        ("hard", 2),
    ]


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("examples/*.yaml")), ROOT / "seedsched/config/template.yaml"],
    ids=lambda p: p.name,
)
def test_the_examples_load_and_fit_the_published_schema(path):
    schema = json.loads((ROOT / "seedsched.schema.json").read_text())
    assert schema == json.loads(schema_text())
    data = yaml.safe_load(path.read_text())
    jsonschema.validate(data, schema)
    assert seedsched.Config.load(path).budget >= 1
    data["curriculum"]["strategy"] = {"name": "plr", "staleness": 2}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, schema)


def test_make_env_is_found_beside_the_config_in_any_process(tmp_path):
    (tmp_path / "beside.py").write_text("def make(level):\n    return level + 1\nnumber = 3\n")
    function = NamedFunction.checked("beside:make", tmp_path)
    elsewhere = f"import pickle; print(pickle.loads({pickle.dumps(function)!r})(41))"
    assert subprocess.check_output([sys.executable, "-c", elsewhere]).strip() == b"42"
    for name, cause in [("beside:number", "not a function"), ("beside:mak", "cannot import")]:
        with pytest.raises(seedsched.ConfigError, match=cause):
            NamedFunction.checked(name, tmp_path)


def test_a_tag_says_what_a_value_is():
    text = "a: !!str 5\nb: !!float 5\nc: 5\nd: !!str no\ne: !!int '7'\n"
    assert repr(Document(text, "it").data) == "{'a': '5', 'b': 5.0, 'c': 5, 'd': 'no', 'e': 7}"
    with pytest.raises(seedsched.ConfigError, match="line 1: 'x' does not fit its tag"):
        Document("a: !!int x\n", "it")


def test_set_fills_in_a_strategys_name_only_where_a_strategy_stands(tmp_path):
    stages = {"name": "stages", "stages": [{"pools": [0]}]}
    pools = [{"env_name": "maze", "num_levels": 3}]
    file = write_yaml(tmp_path / "run.yaml", curriculum={"levels": pools, "strategy": stages})
    loaded = ConfigFile.load(file, ["train.config.env_config.strategy.depth=2"])
    assert loaded.train.config == {"env_config": {"strategy": {"depth": 2}}}
    with pytest.raises(seedsched.ConfigError, match="unknown key 'staleness'"):
        ConfigFile.load(file, ["strategy.stages.0.strategy.staleness=0.2"])
