"""A submission for 5,000 classes and 8,000 rows, against pandas writing the same file.

python -m benchmarks.submission [rows]

The times are CPU seconds, and the kit's include reading the sample from its file.
"""

import filecmp
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import kitlib as kit
from kitlib.scoring.predictions import Output
from kitlib.tasks.kinds import Multiclass
from kitlib.tasks.metrics import as_metric

CLASSES = 5000


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main(rows: int) -> None:
    names = np.array([f"w{number}" for number in range(CLASSES)])
    ids = pd.DataFrame({"id": [f"t{number}" for number in range(rows)]})
    pred = np.random.default_rng(0).dirichlet(np.ones(CLASSES), rows)
    output = Output(Multiclass(tuple(names.tolist())), "probability", as_metric("log_loss"))
    predictions = output.frame("id", ids["id"].to_numpy(), pred)
    five = list(map(" ".join, names[np.argsort(-pred, axis=1)[:, :5]]))
    forms = {
        "one label": (ids.assign(y="w0"), ids.assign(y=names[pred.argmax(axis=1)])),
        "five guesses": (ids.assign(y="w0 w1 w2 w3 w4"), ids.assign(y=five)),
        "a column for each class": (
            ids.join(pd.DataFrame(0, ids.index, names, "int8")),
            ids.join(pd.DataFrame(pred, columns=names)),
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        sample, ours, theirs = (Path(folder, f"{name}.csv") for name in ("sample", "ours", "theirs"))
        for form, (blank, expected) in forms.items():
            blank.to_csv(sample, index=False)
            by_kit = seconds(partial(kit.write_submission, predictions, sample, ours))
            by_pandas = seconds(partial(expected.to_csv, theirs, index=False))
            same = filecmp.cmp(ours, theirs, shallow=False)
            print(f"{form}: {by_kit:.2f} s, pandas {by_pandas:.2f} s; the same bytes: {same}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8000)
