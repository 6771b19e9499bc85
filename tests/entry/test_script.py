"""The tables of `recipe.py`."""

import pytest

import kitlib as kit
from kitlib.data.tables.table import label_matrix, task_of
from kitlib.entry.script import Script
from tests.checks.problems import PROBLEMS


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_read_table_gives_every_kind_of_table_back(problem, tmp_path):
    lines = Script(tmp_path, None, None, None)._table_lines("train", problem.train)
    names = {"kit": kit, "here": tmp_path}
    exec("\n".join(lines), names)
    table = names["table"]
    assert task_of(table) == task_of(problem.train) and table.case == problem.train.case
    assert (label_matrix(table) == label_matrix(problem.train)).all()
