"""Benchmarks, each run as `python -m benchmarks.<name>`. They print ratios measured within one run."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REAL_DATA = Path(os.environ.get("KITLIB_REAL_DATA", ROOT.parent / "shared" / "data"))
WORK = ROOT / "data" / "benchmarks"
