import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seedsched import ConfigError
from seedsched.config.level_files import read_levels
from seedsched.core.limits import MAX_START_LEVEL

MAZE = ("maze", "easy")


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", column=None):
        (tmp_path / "levels.csv").write_bytes(text.encode(encoding))
        return read_levels(tmp_path / "levels.csv", MAZE, column)[0]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "3\n17\n18\n1912",
        "# hard ones\n3  # very\n\n17\r\n18\r1912\n",
        "3, 17, 18, 1912",
        "[3, 17,\n 18, 1912]",
        "3;17-18;1912",
        "3, 17 – 18, 1912",
        "[\n  3,\n  17,\n  18,\n  1912\n]",
        "# seeds, chosen by hand\n3 # level\n17 # easy\n18\n# seeds\n1912\n",
        "# seed,prior\n3,1\n17,1\n18,1\n1912,1\n",
        "Levels;\n;seed\n0;3\n1;17\n2;18\n3;1912\n",
        "seeds\n3 17 18 1912\n",
        "Our easy levels\n3 17 18 1912\n",
        "Training levels\n3\n17 - 18\n1912\n",
        "My favourite levels\n\n3\n17\n18\n1912\n",
        "3.000000000000000000e+00\n1.700000000000000000e+01\n18\n1912\n",
        ",seed\n0,3.0\n1,17.0\n2,18.0\n3,1912.0\n",
        'Level list 2;;\n;;\nNote;Start Level;x\n"a;b";3,0;1\n;17;2\n;;\nc;18;3\nd;1912;4\n',
        'sep=,\nLEVEL,note\n3,"two\nlines"\n17,\n18,\n"1912",\n',
        "env_name,distribution_mode,start_level\nmaze,easy,3\nmaze,hard,4\n"
        "miner,easy,3\nmaze,easy,17-18\nMaze,easy,1912\n",
        "[3, 17, 18, 1912]",
        '{"seeds": [3, "17-18", 1912], "notes": ["a"]}',
        "name,seed\nlevel,3\nseed,17\nc,18\nd,1912\n",
        '{"levels": [{"level": 3}, {"level": 17}, {"level": 18}, {"level": 1912}]}',
    ],
)
def test_the_usual_forms_are_read(read, text):
    assert read(text) == [3, 17, 18, 1912]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("  seed  note\n     3     a\n    17     b\n", 2),
        ("seed prior\n3 1\n", 2),
        ("| seed | note |\n|---|---|\n| 3 | a |\n", 2),
        ("seed,note\n3,a\nseed,note\n17,b\n", 3),
        ("3\n17\nseed\n40\n", 1),
        ("seed\n3\nseed\n40\n", 3),
        ("name,seed\na,3\nb,17\nTotal,20\n", 4),
        ("3\n1_912\n", 2),
        ("3\n1\u202f912\n", 2),
        ("3\n1'912\n", 2),
        ("3\n1.000\n", 2),
        ("3\n1.234.567\n", 2),
        ("1,000\n", 1),
        ("3, 1,912\n", 1),
        ("3;1,912\n", 1),
        ("seed;note\n1\xa0912;a\n", 2),
        ("seed,note\n101 102 103,a\n", 2),
        ('seed\n"101,102,103"\n104\n', 2),
        ("3\n１７\n", 2),
        ("3\n17—18\n", 2),
        ("3\n'17'\n", 2),
        ('seed,note\n="17",a\n', 2),
        ("3, 17,\n18\n", 1),
        ("seed\n1.23E+09\n", 2),
        ("seed,prior\n3,50%\n17,25%\n", 2),
        ("seed,steps\n3,1 500\n17,2_500\n", 2),
        ("seed,steps\n3,１７\n", 2),
        ("seed,prior\n3,−1\n", 2),
        ("seed,prior\n3,1\n17,#N/A\n", 3),
    ],
)
def test_an_odd_form_is_refused_with_its_line(read, text, line):
    with pytest.raises(ConfigError, match=f"levels.csv, line {line}: "):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3\n17.5\n", "line 2: '17.5' is not a level; write digits only"),
        ("3\n\n-1\n", "line 3: '-1' is not a level"),
        ("3\n4\n3\n", "line 3: level 3 is listed twice"),
        ("1O\n4\n", "line 1: '1O' is not a level"),
        ("seeds = [1, 2,\n 4, 5]", "line 1: .* a title or a table's row"),
        ("seed\n100 200\n300 400\n", "line 2: .* a table's row"),
        ("9-5\n", "line 1: .*backwards"),
        ("0-2000000000\n", "line 1: .*limit"),
        ("3\n2147483647\n", "line 2: .*past the last level"),
        ("0,3\n1,17\n", "line 1: .* a table's row"),
        ("id,score\n0,3\n", "line 2: .* a table's row"),
        ("seed,level\n0,3\n", "line 1: which column .*'seed', 'level'"),
        ("seed,note\n3,a\n,b\n", "line 3: '' is not a level"),
        ("seed,note\n1,912,a\n", "line 2: this row has 3 cells"),
        ("env_name,seed\nminer,3\n", "no levels of maze easy"),
        ("seed\n", "no levels"),
        ("PK\x03\x04", "save it as CSV"),
        ('{"a":' * 100_000, "recursion"),
        ("seeds\n101 102 103\n104\n", "line 2: .* a table's row"),
        ("id,seed\n#1,3\n#2,17\n9,40\n", "line 2: is this row a comment"),
        ("level 3\n17\n", "line 1: .* a title"),
        ("hard 5\nhard 8\n30\n31\n", "line 1: .* a title"),
        ("Mine\nschwer: 5\n30\n", "line 2: .* a title"),
        ("30\nhard 5\n", "line 2"),
        ("3\n17\nTotal\n", "line 3: 'Total' is not a level"),
        ("3,a\nseed,note\n17,b\n", "line 1: is this a title"),
        ("seed,note\n3,a\n# a remark\n17,b\n", "line 3: is this row a comment"),
        ("Levels\nseed,\n144,0\n", "line 3: .* a table's row"),
        ("seed,a,A\n3,1,2\n", "line 1: two columns"),
        ("what,seed\na,10\nb,20\nTotal,30\nCount,2\n", "line 4: is this a row of totals"),
        ('[{"seed": 3}, {"seed": 3}]', "item 2: level 3 is listed twice"),
        ('[{"seed": 3}, {"level": 4}]', "item 1: which column"),
        ("1,2-5\n2,7-9\n", "line 1: .* a table's row"),
        ("[[0, 3], [1, 17]]", "line 1: .* is not a level"),
        ('seed,note\n3,"open\n17,b\n', "line 2: .*quote a whole cell"),
        ("env_name,seed\nmaze,3\nminer,5\n,6\n", "line 4: .*env_name is missing"),
        ('{"train": [1], "test": [2]}', "which list .*'train', 'test'"),
        ('{"seeds": [1], "seeds": [2]}', "repeats a key"),
        ('{"seeds": [1, true]}', "item 2: 'true' is not a level"),
        ("note,seed\na,#REF!\nb,17\n", "line 2.*spreadsheet's error"),
        ("3\n#N/A\n17\n", "line 2.*spreadsheet's error"),
    ],
    ids=lambda value: value[:25],
)
def test_what_is_wrong_or_ambiguous_is_refused(read, text, message):
    with pytest.raises(ConfigError, match=f"levels.csv.*{message}"):
        read(text)


def test_a_row_of_totals_with_no_level_is_left_out(read):
    assert read("name,seed,prior\na,3,1\nb,17,2\nTotal,,3\n") == [3, 17]
    assert read("seed,prior\n3,1\n17,2\nTotal,3\n") == [3, 17]


@pytest.mark.parametrize("label", ["Mean", "Average", "TOTAL:", "Summe", "Moyenne"])
@pytest.mark.parametrize("seed", [15, 61], ids=["rounded mean", "sum"])
@pytest.mark.parametrize("form", ["{},{}", "{1},{0}", "{2},{0},{1}"])
def test_a_last_row_that_is_labelled_as_a_total_is_refused(read, label, seed, form):
    rows = [("what", "seed", ""), ("a", 4, 0), ("b", 20, 1), ("c", 16, 2), ("d", 21, 3)]
    with pytest.raises(ConfigError, match="line 6: is this a row of totals"):
        read("\n".join(form.format(*row) for row in [*rows, (label, seed, 4)]))


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        ("what,seed\na,4\nb,20\nc,24\n", [4, 20, 24]),
        ("what,seed\nsum,3\nproduct,17\n", [3, 17]),
        ("seed,prior\n4,1\n20,3\n12,2\n", [4, 20, 12]),
        ("what,seed,prior\na,4,1\nb,20,3\nc,12,7\n", [4, 20, 12]),
        ("what,seed\neasy,4\nhard,20\neasy,12\n", [4, 20, 12]),
    ],
)
def test_a_level_may_happen_to_be_a_sum_or_a_mean(read, text, seeds):
    assert read(text) == seeds


def test_a_column_can_be_named(read):
    assert read("seed,level\n0,3\n", column="Level") == [3]
    assert read('{"train_seeds": [31, 32], "test_seeds": [70]}', column="train_seeds") == [31, 32]
    assert read('{"levels": [{"id": 4, "seed": 9}]}', column="id") == [4]


def test_a_list_inside_json_objects_is_named_in_full(read):
    text = '{"stack": {"title": "s", "good": [0, 2]}, "pour": {"levels": [{"ID": 1, "n": 5}]}}'
    assert read(text, column="stack.good") == [0, 2]
    assert read(text, column="pour.levels.id") == [1]
    with pytest.raises(ConfigError, match=r"Name one of \['stack.good', 'pour.levels'\]"):
        read(text, column="stack")


@settings(max_examples=200)
@given(
    seeds=st.lists(st.integers(0, MAX_START_LEVEL), min_size=1, max_size=6, unique=True),
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(
        ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    ),
    title=st.sampled_from(["", "Levels of the café run", "seed list 2"]),
    name=st.sampled_from(["seed", "Level", "START_LEVEL"]),
    form=st.sampled_from(["{}", "{}.0", '"{}"', " {} "]),
    position=st.integers(0, 2),
    other_columns=st.integers(0, 2),
)
def test_any_table_reads_back(
    read, seeds, separator, end, encoding, title, name, form, position, other_columns
):
    def row(level_cell, other_cells):
        cells = other_cells[:other_columns]
        cells.insert(position, level_cell)
        return separator.join(cells)

    rows = [row(name, ["note", "score"]), *(row(form.format(seed), ["7", "0.5"]) for seed in seeds)]
    assert read(end.join([title, *rows, ""]), encoding) == seeds
