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
from seedsched.config.yaml_file import MAX_BYTES, Document

MAZE = {"env_name": "maze", "num_levels": 5}
FIRST_HELD_OUT_SEED = 10**9
DEMO = ROOT / "examples/demo.yaml"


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
    assert config.budget == 5
    assert config.strategy.name == "frontier"
    assert config.updates == "rounds"
    assert config.seed == 0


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


# Twelve aliases, each of which repeats the last nine times.
ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(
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
        (ALIAS_BOMB, "too large"),
        ("#" * (MAX_BYTES + 1), "too large"),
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


def test_overrides_reach_nested_keys():
    changes = ["train.config.lr=1e-3", "strategy.window=5", "levels[0].env_name=maze"]
    file = ConfigFile.load(DEMO, changes)
    assert file.train.config["lr"] == 0.001
    assert file.curriculum.strategy.window == 5
    assert file.curriculum.levels[0].env_name == "maze"


def test_an_override_of_the_length_replaces_a_length_in_the_other_unit():
    train = ConfigFile.load(DEMO, ["total_steps=9"]).train
    assert (train.iterations, train.total_steps) == (None, 9)


@pytest.mark.parametrize("override", ["lr", "lr=1", "levels.5.env_name=maze"])
def test_a_bad_override_is_refused(override):
    with pytest.raises(ConfigError, match="--set"):
        ConfigFile.load(DEMO, [override])


def test_held_out_levels_avoid_every_mode_of_their_game():
    hard_pool = {"env_name": "maze", "seeds": [FIRST_HELD_OUT_SEED + 1]}
    held_out = Config(levels=[MAZE | {"distribution_mode": "easy"}, hard_pool]).held_out(4)
    offsets = [
        (level.distribution_mode, level.start_level - FIRST_HELD_OUT_SEED) for level in held_out
    ]
    assert offsets == [
        ("easy", 0),
        ("hard", 0),
        ("easy", 2),
        ("hard", 2),
    ]


@pytest.fixture(scope="module")
def published_schema():
    return json.loads((ROOT / "seedsched.schema.json").read_text())


@pytest.fixture(scope="module")
def validator(published_schema):
    """Built once, because checking the schema itself takes longer than checking a config."""
    jsonschema.Draft202012Validator.check_schema(published_schema)
    return jsonschema.Draft202012Validator(published_schema)


def test_the_published_schema_is_current(published_schema):
    assert published_schema == json.loads(schema_text())


each_example = pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("examples/*.yaml")), ROOT / "seedsched/config/template.yaml"],
    ids=lambda path: path.name,
)


@each_example
def test_an_example_loads(path):
    assert seedsched.Config.load(path).budget >= 1


@each_example
def test_the_schema_accepts_an_example_until_an_option_is_out_of_range(validator, path):
    data = yaml.safe_load(path.read_text())
    validator.validate(data)
    data["curriculum"]["strategy"] = {"name": "plr", "staleness": 2}
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(data)


@pytest.fixture
def config_folder(tmp_path):
    (tmp_path / "beside.py").write_text("def make(level):\n    return level + 1\nnumber = 3\n")
    return tmp_path


def test_make_env_is_found_beside_the_config_in_any_process(config_folder):
    function = NamedFunction.checked("beside:make", config_folder)
    script = f"import pickle; print(pickle.loads({pickle.dumps(function)!r})(41))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"42"


@pytest.mark.parametrize(
    ("name", "cause"), [("beside:number", "not a function"), ("beside:mak", "cannot import")]
)
def test_a_wrong_make_env_is_refused(config_folder, name, cause):
    with pytest.raises(seedsched.ConfigError, match=cause):
        NamedFunction.checked(name, config_folder)


def test_a_tag_says_what_a_value_is():
    text = "a: !!str 5\nb: !!float 5\nc: 5\nd: !!str no\ne: !!int '7'\n"
    assert repr(Document(text, "text").data) == "{'a': '5', 'b': 5.0, 'c': 5, 'd': 'no', 'e': 7}"


def test_a_value_must_fit_its_tag():
    with pytest.raises(seedsched.ConfigError, match="line 1: 'x' does not fit its tag"):
        Document("a: !!int x\n", "text")


def test_set_fills_in_a_strategys_name_only_where_a_strategy_stands(tmp_path):
    stages = {"name": "stages", "stages": [{"pools": [0]}]}
    pools = [{"env_name": "maze", "num_levels": 3}]
    file = write_yaml(tmp_path / "run.yaml", curriculum={"levels": pools, "strategy": stages})
    loaded = ConfigFile.load(file, ["train.config.env_config.strategy.depth=2"])
    assert loaded.train.config == {"env_config": {"strategy": {"depth": 2}}}
    with pytest.raises(seedsched.ConfigError, match="unknown key 'staleness'"):
        ConfigFile.load(file, ["strategy.stages.0.strategy.staleness=0.2"])
