"""Benchmarks, each run as `python -m benchmarks.<name>`. They print ratios measured within one run."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REAL_DATA = Path(os.environ.get("KITLIB_REAL_DATA", ROOT.parent / "shared" / "data"))
WORK = ROOT / "data" / "benchmarks"

# Where libtpu is installed, JAX would ask a cloud metadata server for chips.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
