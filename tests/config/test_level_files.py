import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seedsched import ConfigError
from seedsched.config.level_file import read_levels

MAZE = ("maze", "easy")


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", column=None):
        (tmp_path / "levels.csv").write_bytes(text.encode(encoding))
        return read_levels(tmp_path / "levels.csv", MAZE, column)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "3\n17\n18\n1912",
        "# hard ones\n3  # very\n\n17\r\n18\r1912\n",
        "3, 17, 18, 1912",
        "[3, 17,\n 18, 1912]",
        "3;17-18;1912",
        "3, 17 – 18\n1912",
        "seeds\n3 17 18 1912\n",
        "Our easy levels\n3 17 18 1912\n",
        "Training levels\n3\n17 - 18\n1912\n",
        "My favourite levels\n\n3\n17\n18\n1912\n",
        "3.000000000000000000e+00\n1.700000000000000000e+01\n18\n1_912\n",
        ",seed\n0,3.0\n1,17.0\n2,18.0\n3,1912.0\n",
        "   seed  note\n0     3     a\n1    17     b\n2    18     c\n3  1912     d\n",
        'Level list 2;;\n;;\nNote;Start Level;x\n"a;b";3,0;1\n;17;2\n;;\nc;18;3\nd;1\xa0912;4\n',
        'sep=,\nLEVEL,note\n3,"two\nlines"\n17,\n18,\n"1912",\n',
        "| seed | note |\n|---|---|\n| 3 | a |\n| 17 | b |\n| 18 | c |\n| 1912 | d |\n",
        "env_name,distribution_mode,start_level\nmaze,easy,3\nmaze,hard,4\n"
        "miner,easy,3\nmaze,easy,17-18\nMaze,easy,1912\n",
        "[3, 17, 18, 1912]",
        '{"seeds": [3, "17-18", 1912], "notes": ["a"]}',
        "seed\n3\n17\n18\n1\u202f912\n",
        "name,seed\nlevel,3\nseed,17\n# a remark\nc,18\nd,1912\n",
        "name,seed\na,3\nb,17\nSubtotal,20\nc,18\nd,1912\nSubtotal,1930\nTotal,1950\n",
        '{"levels": [{"start_level": 3}, {"start_level": 17}, {"seed": 18}, {"level": 1912}]}',
    ],
)
def test_the_usual_forms_are_read(read, text):
    assert read(text) == [3, 17, 18, 1912]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3\n17.5\n", "line 2: '17.5' is not a whole number"),
        ("3\n\n-1\n", "line 3: .*negative"),
        ("3\n4\n3\n", "line 3: level 3 is listed twice"),
        ("1O\n4\n", "line 1: .*not a level number"),
        ("seeds = [1, 2,\n 4, 5]", "line 1: is this a title"),
        ("seed\n100 200\n300 400\n", "line 2: which column"),
        ("9-5\n", "backwards"),
        ("0-2000000000\n", "limit"),
        ("seed\n3\n1.000\n", "line 3: .*ambiguous"),
        ("1,000\n", "ambiguous"),
        ("seed\n1.23E+09\n", "lost digits"),
        ("0,3\n1,17\n", "line 1: which column"),
        ("id,score\n0,3\n1,17\n", "which column"),
        ("seed,level\n0,3\n", "line 1: which column .*'seed' or 'level'"),
        ("seed,note\n3,a\n,b\n", "line 3: the level is missing"),
        ("seed,note\n1,912,a\n", "line 2: this row has 3 cells"),
        ("env_name,seed\nminer,3\n", "no levels of maze easy"),
        ("seed\n", "no levels"),
        ("PK\x03\x04", "save it as CSV"),
        ('{"a":' * 100_000, "nested"),
        ("seeds\n101 102 103\n104\n", "line 2: which column .* several"),
        ("seed,note\n101 102 103,a\n", "line 2: .*ambiguous"),
        ('seed\n"101,102,103"\n104\n', "line 2: .*ambiguous"),
        ("id,seed\n#1,3\n#2,17\n9,40\n", "line 2: is this row a comment"),
        ("name,seed\na,3\nsum,17\nb,40\n", "line 3: is this a row of totals"),
        ("3\n17\nseed\n40\n", "line 1: is this a title"),
        ("level 3\n17\n", "line 1: is this a title"),
        ("Training levels\n3 17\n18 40\n", "line 1: is this a title"),
        ("1,2-5\n2,7-9\n", "line 1: which column"),
        ("[[0, 3], [1, 17]]", "line 1: which column"),
        ('seed,note\n3,"open\n17,b\n', "line 2: this quotation is never closed"),
        ("env_name,seed\nmaze,3\nminer,5\n,6\n", "line 4: this table has several games"),
        ('{"train": [1], "test": [2]}', "which list .* 'train', 'test'"),
        ('{"seeds": [1], "seeds": [2]}', "repeats a key"),
        ('{"seeds": [1, true]}', "not a level number"),
        ("seed,note\n#REF!,a\n17,b\n", "line 2.*'#REF!' is not a level"),
        ("3\n#N/A\n17\n", "line 2.*spreadsheet's error"),
    ],
    ids=lambda value: value[:25],
)
def test_what_is_wrong_or_ambiguous_is_refused(read, text, message):
    with pytest.raises(ConfigError, match=f"levels.csv.*{message}"):
        read(text)


def test_a_row_of_totals_is_no_level(read):
    assert read("name,seed\na,3E+00\nb,1.7E+01\nTotal,20\n") == [3, 17]


def test_a_column_can_be_named(read):
    assert read("seed,level\n0,3\n", column="Level") == [3]
    assert read('{"train_seeds": [31, 32], "test_seeds": [70]}', column="train_seeds") == [31, 32]
    assert read('{"levels": [{"id": 4, "seed": 9}]}', column="id") == [4]


@settings(max_examples=200)
@given(
    seeds=st.lists(st.integers(0, 2**31 - 2), min_size=1, max_size=6, unique=True),
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(
        ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    ),
    title=st.sampled_from(["", "Levels of the café run", "seed list 2"]),
    name=st.sampled_from(["seed", "Level", "START_LEVEL"]),
    form=st.sampled_from(["{}", "{}.0", '"{}"', " {} "]),
    place=st.integers(0, 2),
    others=st.integers(0, 2),
)
def test_any_table_reads_back(
    read, seeds, separator, end, encoding, title, name, form, place, others
):
    def row(cell, rest):
        return separator.join([*rest[:others][:place], cell, *rest[:others][place:]])

    rows = [row(name, ["é", "score"]), *(row(form.format(seed), ["7", "0.5"]) for seed in seeds)]
    assert read(end.join([title, *rows, ""]), encoding) == seeds


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*'0123456789,;\t\n\n "-.#[{', "seed", "level", "x"]), max_size=14))
def test_any_text_is_read_or_refused(read, pieces):
    with contextlib.suppress(ConfigError):
        seeds = read("".join(pieces))
        assert len(set(seeds)) == len(seeds) > 0
        assert min(seeds) >= 0
