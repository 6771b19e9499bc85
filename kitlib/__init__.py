"""Image competitions on TPUs: table -> records -> batches -> run -> blend -> submission.

The names in `__all__` are the public API. Everything else is private and may change.
The examples in `help()` use the names that the README's example leaves: `kit`, `data`, `table`, `train`,
`test`, `config` and `run`. Importing kitlib loads neither TensorFlow, JAX nor Keras.
"""

from kitlib import _bootstrap, kaggle as kaggle, plots as plots
from kitlib._errors import KitError as KitError, KitWarning as KitWarning
from kitlib._version import __version__
from kitlib.config.augment import Augment as Augment
from kitlib.config.config import Config as Config
from kitlib.data.demo import demo_data as demo_data
from kitlib.data.folds import make_folds as make_folds
from kitlib.data.records.opening import open_records as open_records
from kitlib.data.records.records import Records as Records
from kitlib.data.records.writer import write_records as write_records
from kitlib.data.tables.reading import read_table as read_table
from kitlib.data.tables.table import Table as Table
from kitlib.entry.baseline import baseline as baseline
from kitlib.hardware.batch import global_batch as global_batch, steps_per_epoch as steps_per_epoch
from kitlib.hardware.devices import Hardware as Hardware, setup as setup
from kitlib.inputs.external import External as External
from kitlib.leaks.report import audit as audit
from kitlib.members.base import Member as Member
from kitlib.members.combining.blend import Blend as Blend, blend as blend
from kitlib.members.combining.calibration import Calibration as Calibration, calibrate as calibrate
from kitlib.members.combining.stack import Stack as Stack, stack as stack
from kitlib.members.combining.thresholds import Thresholds as Thresholds, tune_thresholds as tune_thresholds
from kitlib.members.compare import compare as compare
from kitlib.members.submission import write_submission as write_submission
from kitlib.members.suspects import suspects as suspects
from kitlib.notebook.workspace import Workspace as Workspace, workspace as workspace
from kitlib.plots.page import report as report
from kitlib.runs.collection import merge_runs as merge_runs
from kitlib.runs.cross_validation import cross_validate as cross_validate, fit_all as fit_all
from kitlib.runs.diagnosis import diagnose as diagnose
from kitlib.runs.leaderboard import list_runs as list_runs
from kitlib.runs.loading import load_blend as load_blend
from kitlib.runs.own_model import dataset as dataset, predict as predict
from kitlib.runs.preflight.check import preflight as preflight
from kitlib.runs.probing.frozen import embed as embed
from kitlib.runs.probing.probe import Probe as Probe, probe as probe
from kitlib.runs.run import Run as Run, load_run as load_run
from kitlib.tasks.metrics import Metric as Metric, score as score

__all__ = ["kaggle", "plots"]
__all__ += [name for name, value in list(globals().items()) if callable(value)]
