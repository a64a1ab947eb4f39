"""The other columns of a level table, and tables of tasks."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli

import seedsched
from seedsched.cli.results import levels as export

STANDARD = "env_name,distribution_mode,start_level,episodes,score,probability,"
STANDARD += "mean_return,mean_length,success_rate"


def pool_from(path, text, key="file", encoding="utf-8", **more):
    path.write_text(text, encoding=encoding)
    return seedsched.Config(levels=[{"env_name": "Pendulum-v1", key: path, **more}]).levels[0]


@pytest.mark.parametrize(
    "text",
    [
        "seed,prior,note\n3,0.5,=first\n7,,x\n9,0.25,\n",
        ",Seed,Prior,Note\n0,3,5e-1,=first\n1,7,NaN,x\n2,9,.25,\n",
        "Levels of May\n\nseed;prior;note\n3;0,5;=first\n7;NA;x\n9;0,250;\n",
        '[{"seed": 3, "prior": 0.5, "note": "=first"}, {"seed": 7, "note": "x"}, '
        '{"seed": 9, "prior": 0.25, "note": null}]',
    ],
)
def test_a_level_tables_other_columns_are_kept(tmp_path, text):
    pool = pool_from(tmp_path / "levels.csv", text)
    assert pool.columns == {"prior": (0.5, None, 0.25), "note": ("=first", "x", None)}


def test_json_may_mix_numbers_and_text(tmp_path):
    pool = pool_from(tmp_path / "l.json", '[{"seed": 3, "x": 1.5}, {"seed": 4, "x": "12"}]')
    assert pool.columns == {"x": (1.5, "12")}


def test_a_plain_run_exports_no_divider(tmp_path):
    config = {"levels": [{"env_name": "maze", "seeds": [3]}], "metrics": ["tilt"]}
    (tmp_path / "snapshot").write_bytes(seedsched.Scheduler(config).snapshot())
    export(tmp_path / "snapshot", tmp_path / "l.csv")
    export(tmp_path / "snapshot", tmp_path / "l.json")
    assert (tmp_path / "l.csv").read_text().splitlines()[0] == f"{STANDARD},tilt"
    [row] = json.loads((tmp_path / "l.json").read_text())["levels"]
    assert ",".join(row) == f"{STANDARD},tilt"


UNCLEAR_STEPS = 'seed,steps,prior\n3,"1,500",1\n'
MIXED_NOTE = "seed,note,prior\n3,hard,1\n4,12,2\n"


def test_only_the_named_columns_are_kept(tmp_path):
    path = tmp_path / "levels.csv"
    assert pool_from(path, UNCLEAR_STEPS, columns=["Prior"]).columns == {"prior": (1,)}
    assert pool_from(path, UNCLEAR_STEPS, columns=[]).columns is None


@pytest.mark.parametrize("columns", [None, ["steps"]])
def test_an_unclear_number_in_a_kept_column_is_refused(tmp_path, columns):
    with pytest.raises(seedsched.ConfigError, match=r"line 2: .*digits only"):
        pool_from(tmp_path / "levels.csv", UNCLEAR_STEPS, columns=columns)


def test_a_named_column_must_exist(tmp_path):
    with pytest.raises(seedsched.ConfigError, match="did you mean 'prior'"):
        pool_from(tmp_path / "levels.csv", UNCLEAR_STEPS, columns=["priors"])


def test_a_column_of_mixed_types_is_left_out(tmp_path):
    with pytest.warns(seedsched.SeedschedWarning, match="'12' in line 3.*left out"):
        assert pool_from(tmp_path / "levels.csv", MIXED_NOTE).columns == {"prior": (1, 2)}


def test_a_column_of_mixed_types_is_refused_if_it_is_named(tmp_path):
    with pytest.raises(seedsched.ConfigError, match="line 2: column 'note' holds numbers"):
        pool_from(tmp_path / "levels.csv", MIXED_NOTE, columns=["note"])


@seedsched.register_strategy("by_prior")
class ByPrior(seedsched.Strategy):
    def weights(self):
        return np.nan_to_num(self.context.columns["prior"])


@pytest.fixture
def run_by_prior():
    pool = {"env_name": "maze", "seeds": [3, 7], "columns": {"prior": [3, 1], "score": ["=a", "b"]}}
    levels = [pool, {"env_name": "heist", "num_levels": 1}]
    return seedsched.Scheduler({"levels": levels, "strategy": "by_prior"})


def test_columns_reach_the_strategy(run_by_prior):
    assert [row.probability for row in run_by_prior.levels()] == [0.75, 0.25, 0]


def test_columns_reach_the_export(run_by_prior, tmp_path):
    (tmp_path / "run.snapshot").write_bytes(run_by_prior.snapshot())

    rows = list(csv.DictReader(cli("levels", tmp_path / "run.snapshot").stdout.splitlines()))

    # The command's process lacks the strategy, so the probabilities are blank.
    shown = [(row["prior"], row["table_score"], row["probability"]) for row in rows]
    assert shown == [("3.0", "'=a", ""), ("1.0", "b", ""), ("", "", "")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,g,maxSpeed,wind\nmöön,1.6,8,true\n007,10,,false\n", "utf-8"),
        ("Planets\n\nName;g;maxSpeed;wind\nmöön;1,6;8;WAHR\n007;10;;FALSCH\n;;;\n", "utf-16"),
        (
            ',task,g,maxSpeed,wind\r\n0,"möön", 1.6,8,True\r\n1,007,10,,False',
            "utf-8-sig",
        ),
    ],
)
def test_a_table_of_tasks(tmp_path, text, encoding):
    pool = pool_from(tmp_path / "tasks.csv", text, "tasks_file", encoding)
    assert repr(pool.tasks) == repr(
        (
            {"name": "möön", "g": 1.6, "maxSpeed": 8, "wind": True},
            {"name": "007", "g": 10.0, "wind": False},
        )
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("planet,g\nmoon,1\n", "no column headed `name`"),
        ("name,g\nmoon,1\nmoon,2\n", "line 3: task 'moon' is listed twice"),
        ("name,g\n,1\n", "line 2: a name is missing"),
        ("name,g\nmoon,1,6\n", "line 2: this row has 3 cells"),
        ("name,g\nmoon,#REF!\n", "spreadsheet's error"),
        ("name,g\nmoon,1.6\nearth,9.B\n", "line 3: .*holds numbers.* but also '9.B'"),
        ("name,g\na,1.6\nb,none\n", "line 3: .*holds numbers"),
        ("name,g\na,None\nb,None\nc,5\n", "line 2: .*holds numbers"),
        ("name,g\na,1.6\nb,true\n", "line 3: .*holds numbers"),
        ("name,g\na,007\nb,120\nc,345\n", "line 2: .*as JSON"),
        ("name,g\na,'1\nb,2\n", "line 2: .*as JSON"),
        ("name,g\na,50%\nb,25%\n", "line 2: .*digits only"),
        ("name,g\na,$5\nb,$2\n", "line 2: .*digits only"),
        ("name,g\na,(5)\nb,(2)\n", "line 2: .*digits only"),
        ("name;g\na;0.5\nb;1,500\n", "line 3: .*digits only"),
        ("| name | say |\n|---|---|\n| a | b |\n", "line 2: .*ruler"),
        ("name,say\na,b\nname,say\nc,d\n", "line 3: .*repeats the header"),
        ("name,g\na,5\nb,08\nc,10\n", "line 3: .*holds numbers"),
        ("name,wind\na,true\nb,ture\n", "line 3: .*but also 'ture'"),
        ("name,g\nmoon,1.6\n# mars,3.7\n", "line 3: is this row a comment"),
        ("name,g\nmoon,1.6\n#todo,\n", "line 3: is this row a comment"),
        ("name,g\nmoon,1.6\nSource: NASA\n", "line 3: is this row a comment"),
        ("earth,9.8\nname,g\nmoon,1.6\n", "line 1: is this a title"),
        ('name,say\na,"go" north\n', "line 2: .*quote a whole cell"),
        ("name;g\na;1,6\nb;9,8\nc;3,7\nMittelwert;5,03\n", "line 5: is this a row of totals"),
        (f"name,{STANDARD},g\na,Pendulum-v1,,,3,,,,,,1.6\n", "line 1: .*Export the run again"),
        (f"name,{STANDARD.upper()}\na,Pendulum-v1\n", "line 1: .*headings were changed"),
        ("name,parameters:,g,score\na,,1.6,3\n", "line 1: .*'score' belongs before"),
        ("name,env_name,columns:\na,Pendulum-v1,\nTotal,,\n", "line 3: .*env_name is missing"),
        ("name,g\nmoon,1\nTotal,1\n", "row of totals"),
        ("name,g,g\nmoon,1,2\n", "two columns"),
        ("name;g\nmoon;1.500\n", "line 2: .*digits only"),
        ("name,g\n", "no tasks"),
    ],
)
def test_a_doubtful_table_of_tasks_is_refused(tmp_path, text, message):
    with pytest.raises(seedsched.ConfigError, match=message):
        pool_from(tmp_path / "tasks.csv", text, "tasks_file")


@pytest.mark.parametrize(
    "text", ["4m²", "ﬁve ½", "go to 'red'", "'red'", 'say "hi"', "“x”", "#2 mars", "#f00", "=a"]
)
def test_text_is_kept_as_written(tmp_path, text):
    pool = pool_from(tmp_path / "t.csv", f"say,name\nx,y\n{text},{text}\n", "tasks_file")
    assert pool.tasks[1] == {"name": text, "say": text}
    assert pool_from(tmp_path / "l.csv", f"seed,say\n3,{text}\n").columns == {"say": (text,)}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("v1 v2 3b", ["v1", "v2", "3b"]),
        ("007 012", ["007", "012"]),
        ("'1 '=2 auto", ["'1", "'=2", "auto"]),
        ("none none none", ["none", "none", "none"]),
        ("NA 1 5", [None, 1, 5]),
        ("0 1 1", [0, 1, 1]),
        ("NA EU US", ["NA", "EU", "US"]),
    ],
)
def test_text_may_hold_digits(tmp_path, cells, values):
    rows = [f"t{n},{cell}" for n, cell in enumerate(cells.split())]
    pool = pool_from(tmp_path / "tasks.csv", "\n".join(["name,x", *rows]), "tasks_file")
    assert [task.get("x") for task in pool.tasks] == values


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
)
def test_numbers_come_back_as_they_were_written(tmp_path, values, marks):
    delimiter, point = marks
    rows = [f"t{n}{delimiter}{value!r}".replace(".", point) for n, value in enumerate(values)]
    pool = pool_from(tmp_path / "tasks.csv", "\n".join([f"name{delimiter}g", *rows]), "tasks_file")
    assert [task["g"] for task in pool.tasks] == values


@pytest.mark.parametrize(
    "rows", ["easy,2 medium,3 hard,5", "easy,2 hard,6 mixed,4", "reach,1 count,5 push,9"]
)
def test_a_task_may_happen_to_be_a_sum_or_a_mean(tmp_path, rows):
    pool = pool_from(tmp_path / "tasks.csv", "\n".join(["name,g", *rows.split()]), "tasks_file")
    assert " ".join(f"{task['name']},{task['g']}" for task in pool.tasks) == rows


@pytest.mark.parametrize(
    ("file", "text", "column"),
    [
        ("t.csv", "Instances\nID,g\n0,1.6\n1,9.8\n", "ID"),
        ("t.json", '[{"ID": 0, "g": 1.6}, {"ID": 1, "g": 9.8}]', "ID"),
        ("t.yaml", "train:\n- {name: '0', g: 1.6}\n- {name: '1', g: 9.8}\ntest: []\n", "train"),
        ("t.json", '{"a": {"b": [{"name": "0", "g": 1.6}, {"name": "1", "g": 9.8}]}}', "a.b"),
    ],
)
def test_column_names_the_tasks_key_or_their_list(tmp_path, file, text, column):
    pool = pool_from(tmp_path / file, text, "tasks_file", column=column)
    assert pool.tasks == ({"name": "0", "g": 1.6}, {"name": "1", "g": 9.8})
