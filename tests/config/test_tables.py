"""The other columns of a level table, and tables of tasks."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli

import seedsched


def pool_from(path, text, key="file", encoding="utf-8", **more):
    path.write_text(text, encoding=encoding)
    return seedsched.Config(levels=[{"env_name": "Pendulum-v1", key: path, **more}]).levels[0]


@pytest.mark.parametrize(
    "text",
    [
        "seed,prior,note\n3,0.5,=first\n7,,x\n9,0.25,\n",
        ",Seed,Prior,Note\n0,3,50%,=first\n1,7,#N/A,x\n2,9,25%,\n",
        "Levels of May\n\nseed;prior;note\n3;0,5;=first\n7;NA;x\n9;0,250;\n",
        '[{"seed": 3, "prior": 0.5, "note": "first"}, {"seed": 7, "note": "x"}, '
        '{"seed": 9, "prior": 0.25, "note": null}]',
    ],
)
def test_a_level_tables_other_columns_are_kept(tmp_path, text):
    pool = pool_from(tmp_path / "levels.csv", text)
    assert pool.columns == {"prior": (0.5, None, 0.25), "note": ("first", "x", None)}


def test_a_column_that_is_asked_for_must_be_there_and_be_clear(tmp_path):
    path, text = tmp_path / "levels.csv", 'seed,steps,prior\n3,"1,500",1\n'
    assert pool_from(path, text).columns == {"prior": (1,)}
    assert pool_from(path, text, columns=[]).columns is None
    with pytest.raises(seedsched.ConfigError, match="thousands or decimals"):
        pool_from(path, text, columns=["steps"])
    with pytest.raises(seedsched.ConfigError, match="did you mean 'prior'"):
        pool_from(path, text, columns=["priors"])


@seedsched.register_strategy("by_prior")
class ByPrior(seedsched.Strategy):
    def weights(self):
        return np.nan_to_num(self.context.columns["prior"])


def test_columns_reach_the_strategy_and_the_export(tmp_path):
    pool = {"env_name": "maze", "seeds": [3, 7], "columns": {"prior": [3, 1], "score": ["=a", "b"]}}
    levels = [pool, {"env_name": "heist", "num_levels": 1}]
    run = seedsched.Scheduler({"levels": levels, "strategy": "by_prior"})
    assert [row.probability for row in run.levels()] == [0.75, 0.25, 0]
    (tmp_path / "run.snapshot").write_bytes(run.snapshot())

    rows = list(csv.DictReader(cli("levels", tmp_path / "run.snapshot").stdout.splitlines()))

    # That process lacks the strategy, so it knows no probability.
    shown = [(row["prior"], row["table_score"], row["probability"]) for row in rows]
    assert shown == [("3.0", "'=a", ""), ("1.0", "b", ""), ("", "", "")]


def test_a_run_from_before_columns_were_kept_still_fits_its_config(tmp_path):
    pool = pool_from(tmp_path / "levels.csv", "seed,prior\n3,1\n")
    old = seedsched.Scheduler({"levels": [{"env_name": "Pendulum-v1", "seeds": [3]}]})
    run = seedsched.Scheduler({"levels": [pool]})
    run.load_state_dict(old.state_dict())
    assert run.snapshot() == old.snapshot()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,g,maxSpeed,wind\nmöön,1.6,8,true\n007,10,,false\n", "utf-8"),
        ("Planets\n\nName;g;maxSpeed;wind\nmöön;1,6;8;WAHR\n007;10;;FALSCH\n;;;\n", "utf-16"),
        (
            ',task,g,maxSpeed,wind\r\n0,"möön", 1.6,8,True\r\n# a note\r\n1,007,10,,False',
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
        ("name,g\nmoon,1.6\nearth,9.B\n", "holds numbers, but also '9.B'"),
        ("name,g\nmoon,1\nTotal,1\n", "row of totals"),
        ("name,g,g\nmoon,1,2\n", "two columns"),
        ("name;g\nmoon;1.500\n", "thousands or decimals"),
        ("name,g\n", "no tasks"),
    ],
)
def test_a_doubtful_table_of_tasks_is_refused(tmp_path, text, message):
    with pytest.raises(seedsched.ConfigError, match=message):
        pool_from(tmp_path / "tasks.csv", text, "tasks_file")


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
)
def test_numbers_come_back_as_they_were_written(tmp_path, values, marks):
    delimiter, point = marks
    rows = [f"t{n}{delimiter}{value!r}".replace(".", point) for n, value in enumerate(values)]
    pool = pool_from(tmp_path / "tasks.csv", "\n".join([f"name{delimiter}g", *rows]), "tasks_file")
    assert [task["g"] for task in pool.tasks] == values
