"""`load_blend`, which opens every kind of saved member."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from kitlib._files import PathLike
from kitlib.entry.probing import Probe
from kitlib.runs.run import Run
from kitlib.scoring.combining.combined import Blend, Stack, Thresholds, load_ensemble
from kitlib.scoring.combining.saving import Runs


def load_blend(
    folder: PathLike,
    estimator: Any = None,
    features: Callable[[pd.DataFrame], Any] | None = None,
    *,
    runs: Runs | None = None,
) -> Blend | Stack | Thresholds | Probe:
    """Load what the `.save` of a blend, a stack, a probe or a tuned member stored.

    Args:
        folder: Where it was saved.
        estimator, features: Your own, if it was made with them. No code is stored, so it is fitted again,
            and refused if it then predicts differently.
        runs: Where its runs are now, if they have moved: runs, their folders, or folders of them.

    Returns:
        The member that was saved.

    >>> kit.load_blend(kit.blend([run]).save("final")).name
    'blend'
    """
    return load_ensemble(folder, Run, runs=runs, probe=Probe, estimator=estimator, features=features)
