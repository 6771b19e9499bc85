"""The training rows whose labels the held-out predictions contradict most firmly."""

import numpy as np
import pandas as pd

from kitlib.data.tables.table import Table, task_of
from kitlib.members.entrants import MemberLike
from kitlib.members.pool import line_up
from kitlib.tasks.kinds import Ordinal, Task


def suspects(member: MemberLike, table: Table | None = None) -> pd.DataFrame:
    """Rank the training rows by how likely their labels are to be wrong.

    Each row is judged by the model that did not learn from it. A high doubt can also mean a hard picture, so
    look before you change a label.

    Args:
        member: Any member that has out-of-fold predictions, or a file of them.
        table: Labels, for files that lack them.

    Returns:
        A DataFrame with the most doubtful row first. It has the table's id column, `label`, `predicted` and
        `doubt`. For classes, the doubt is the share of the prediction that lies off the label, from 0 to 1;
        of several labels, the most doubtful counts. For numbers and grades, it is the error as a multiple of
        the usual error. Several labels or numbers in a row come as a tuple, or as text where the target
        has a `separator`.

    >>> kit.suspects(run).columns.tolist()
    ['image_name', 'label', 'predicted', 'doubt']
    """
    pool = line_up([member], table, allow_parts=True, by_case=False).on()
    task = task_of(pool.table)
    pred = pool.predictions[0]
    found = pd.DataFrame(
        {
            "label": _in_the_tables_terms(pool.table, pool.y),
            "predicted": _in_the_tables_terms(pool.table, pred),
            "doubt": _doubt(task, pool.y, pred),
        }
    )
    found.insert(0, "id" if pool.table.id in found else pool.table.id, pool.table.ids)
    return found.sort_values(["doubt", found.columns[0]], ascending=[False, True], ignore_index=True)


def _doubt(task: Task, labels: np.ndarray, pred: np.ndarray) -> np.ndarray:
    errors = np.abs(labels - pred)
    if task.scaled:
        usual = np.sqrt((errors**2).mean(axis=0))
        return (errors / np.where(usual > 0, usual, 1)).max(axis=1)
    return errors.sum(axis=1) / 2 if task.exclusive else errors.max(axis=1)


def _in_the_tables_terms(table: Table, values: np.ndarray) -> list[object]:
    task = task_of(table)
    if task.name == "regression":
        return [row[0] if len(row) == 1 else tuple(row) for row in values.tolist()]
    if task.name == "multilabel":
        names = [np.compress(chosen, table.classes).tolist() for chosen in task.decisions(values)]
        return [table.separator.join(row) if table.separator else tuple(row) for row in names]
    if isinstance(task, Ordinal):
        places = task.nearest(values[:, 0])
    else:
        places = values.argmax(axis=1) if task.exclusive else task.decisions(values[:, 0]).astype(int)
    are_numbers = all(name.removeprefix("-").isdecimal() and name == str(int(name)) for name in table.classes)
    classes = [int(name) if are_numbers else name for name in table.classes]
    return [classes[place] for place in places]
