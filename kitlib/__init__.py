"""Image competitions on TPUs: table -> records -> batches -> run -> blend -> submission.

The names in `__all__` are the public API. Everything else is private and may change.
The examples in `help()` use the names that the README's example leaves: `kit`, `data`, `table`, `train`,
`test`, `config` and `run`. Importing kitlib loads neither TensorFlow, JAX nor Keras.
"""

from kitlib import _bootstrap, kaggle, plots
from kitlib._errors import KitError, KitWarning
from kitlib._version import __version__
from kitlib.config.augment import Augment
from kitlib.config.recipe import Config
from kitlib.data.demo import demo_data
from kitlib.data.folds import make_folds
from kitlib.data.records.opening import open_records
from kitlib.data.records.records import Records
from kitlib.data.records.writer import write_records
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import Table
from kitlib.hardware.batch import global_batch, steps_per_epoch
from kitlib.hardware.devices import Hardware, setup
from kitlib.inputs.external import External
from kitlib.leaks.report import audit
from kitlib.notebook.workspace import Workspace, workspace
from kitlib.runs.collection import load_blend, merge_runs
from kitlib.runs.cross_validation import cross_validate, fit_all
from kitlib.runs.diagnosis import diagnose
from kitlib.runs.leaderboard import list_runs
from kitlib.runs.own_model import dataset, predict
from kitlib.runs.preflight.check import preflight
from kitlib.runs.run import Run, load_run
from kitlib.scoring.combining.blend import blend
from kitlib.scoring.combining.combined import Blend, Stack
from kitlib.scoring.combining.stack import stack
from kitlib.scoring.compare import compare
from kitlib.scoring.submission import write_submission
from kitlib.scoring.thresholds import tune_thresholds
from kitlib.tasks.metrics import Metric, score

__all__ = [
    "Augment",
    "Blend",
    "Config",
    "External",
    "Hardware",
    "KitError",
    "KitWarning",
    "Metric",
    "Records",
    "Run",
    "Stack",
    "Table",
    "Workspace",
    "audit",
    "blend",
    "compare",
    "cross_validate",
    "dataset",
    "demo_data",
    "diagnose",
    "fit_all",
    "global_batch",
    "kaggle",
    "list_runs",
    "load_blend",
    "load_run",
    "make_folds",
    "merge_runs",
    "open_records",
    "plots",
    "predict",
    "preflight",
    "read_table",
    "score",
    "setup",
    "stack",
    "steps_per_epoch",
    "tune_thresholds",
    "workspace",
    "write_records",
    "write_submission",
]
