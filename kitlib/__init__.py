"""Image competitions on TPUs: table -> records -> batches -> run -> blend -> submission.

The names in `__all__` are the public API. Everything else is private and may change.
Importing kitlib loads neither TensorFlow, JAX nor Keras.
"""

__version__ = "0.1.0"

from kitlib import kaggle, plots
from kitlib._errors import KitError, KitWarning
from kitlib.data.audit import audit
from kitlib.data.demo import demo_data
from kitlib.data.folds import make_folds
from kitlib.data.reading import read_table
from kitlib.data.records import Records, open_records
from kitlib.data.table import Table
from kitlib.data.writer import write_records
from kitlib.notebook.workspace import Workspace, workspace
from kitlib.runtime.batch import steps_per_epoch
from kitlib.runtime.hardware import Hardware, setup
from kitlib.scoring.blend import Blend, blend
from kitlib.scoring.compare import compare
from kitlib.scoring.metrics import score
from kitlib.scoring.stack import Stack, stack
from kitlib.scoring.submission import write_submission
from kitlib.training.augment.options import Augment
from kitlib.training.config import Config
from kitlib.training.cross_validation import cross_validate, fit_all
from kitlib.training.diagnosis import diagnose
from kitlib.training.external import External
from kitlib.training.own_model import dataset, predict
from kitlib.training.preflight.check import preflight
from kitlib.training.run import Run, load_run
from kitlib.training.runs import list_runs, load_blend, merge_runs

__all__ = [
    "Augment",
    "Blend",
    "Config",
    "External",
    "Hardware",
    "KitError",
    "KitWarning",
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
    "workspace",
    "write_records",
    "write_submission",
]
