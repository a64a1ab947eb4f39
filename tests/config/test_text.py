"""Encodings, and blank values in YAML."""

import pytest

import seedsched
from seedsched import Config, ConfigError
from seedsched.config.config import ConfigFile
from seedsched.config.yaml_file import Document

CONFIG = "curriculum:\n  levels:\n    - env_name: maze\n      num_levels: 3\n"
POLISH = "Księżyc łatwy"


def task_names(folder, names, encoding):
    path = folder / "tasks.csv"
    path.write_bytes("".join(f"{name};g\r\n" for name in ["name", *names]).encode(encoding))
    pool = Config(levels=[{"env_name": "Mine-v0", "tasks_file": path}]).levels[0]
    return [task["name"] for task in pool.tasks]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "plain"),
        ("utf-8", "é"),
        ("utf-8-sig", "Měsíc 月"),
        ("utf-16", "Měsíc 月"),
    ],
)
def test_the_stated_encodings_are_read(tmp_path, encoding, names):
    assert task_names(tmp_path, names.split(), encoding) == names.split()


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", "été forêt Île niño fácil ação måne città 30° it’s"),
        ("cp1251", "Луна Земля"),
        ("cp1250", "Księżyc łatwy średni Měsíc Země těžký erdő könnyű pădure"),
        ("cp1253", "Σελήνη Άρης εύκολο δύσκολο"),
        ("cp1254", "Güneş ağır dağ kırmızı mağara"),
        ("cp1255", "ירח ארץ מאדים"),
        ("cp1257", "Mėnulis Žemė miškas"),
        ("cp932", "地球 火星 かんたん"),
        ("gbk", "月球 地球 困难"),
        ("cp866", "Луна Земля Марс"),
        ("mac_roman", "möön Größe café Höhle"),
    ],
)
def test_a_name_in_an_older_encoding_is_refused_with_the_fix(tmp_path, encoding, words):
    for word in words.split():
        with pytest.raises(ConfigError, match=r"line 2: .*save the file as UTF-8"):
            task_names(tmp_path, [word], encoding)


@pytest.fixture
def pool_with_old_note(tmp_path):
    """A pool whose file has its title and its column `note` in an older encoding."""
    path = tmp_path / "levels.csv"
    path.write_bytes(f"{POLISH}\nseed,prior,note\n3,1,{POLISH}\n".encode("cp1250"))
    return {"env_name": "maze", "file": path}


def test_a_column_in_an_older_encoding_is_left_out(pool_with_old_note):
    with pytest.warns(seedsched.SeedschedWarning, match="column 'note' is left out"):
        assert Config(levels=[pool_with_old_note]).levels[0].columns == {"prior": (1,)}


def test_a_column_in_an_older_encoding_is_refused_only_if_it_is_named(pool_with_old_note):
    assert Config(levels=[pool_with_old_note | {"columns": ["prior"]}]).levels[0].seeds == (3,)
    with pytest.raises(ConfigError, match=r"line 3: .*save the file as UTF-8"):
        Config(levels=[pool_with_old_note | {"columns": ["note"]}])


def test_a_yaml_comment_may_be_in_an_older_encoding(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes(f"{CONFIG}      # {POLISH}\n".encode("cp1250"))
    assert Config.load(path).budget == 3


def test_a_yaml_value_in_an_older_encoding_is_refused(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_bytes(f"{CONFIG}      name: {POLISH}\n".encode("cp1250"))
    with pytest.raises(ConfigError, match=r"line 5: .*save the file as UTF-8"):
        Config.load(path)


@pytest.mark.parametrize("line_break", ["\x85", "\u2028", "\u2029"])
def test_a_yaml_mistake_after_pasted_unicode_line_breaks_is_named(tmp_path, line_break):
    path = tmp_path / "run.yaml"
    path.write_text(f"curriculum:{line_break * 4}\tlevels: []", "utf-8")
    with pytest.raises(ConfigError, match=r"line 5: .*not tabs"):
        Config.load(path)


@pytest.mark.parametrize(
    "line",
    [
        "      distribution_mode:",
        "      start_level:  # later",
        "      success_return:",
        "    -",
        "  budget:",
        "  seed:",
        "  strategy:",
        "  strategy: {name: plr, temperature}",
        "train: {sweep: }",
    ],
)
def test_a_blank_value_is_no_default(tmp_path, line):
    (tmp_path / "run.yaml").write_text(f"{CONFIG}{line}\n")
    with pytest.raises(ConfigError, match=r"line 5: .* is blank"):
        Config.load(tmp_path / "run.yaml")


def test_null_means_the_default(tmp_path):
    (tmp_path / "run.yaml").write_text(f"{CONFIG}      distribution_mode: null\n")
    assert Config.load(tmp_path / "run.yaml").levels[0].distribution_mode == "hard"


def test_the_train_section_may_be_empty(tmp_path):
    (tmp_path / "run.yaml").write_text(f"{CONFIG}train:\n")
    assert ConfigFile.load(tmp_path / "run.yaml", ["train.sweep=null"]).train.sweep is None


def test_yaml_keeps_names_and_text_as_written(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "tasks:\n\xa0\xa0- 007\n\xa0\xa0- {name: 08, a: 4\xa0m}", "utf-8"
    )
    assert Document.read(tmp_path / "a.yaml").data == {
        "tasks": ["007", {"name": "08", "a": "4\xa0m"}]
    }
