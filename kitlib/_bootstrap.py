"""In a notebook, importing kitlib installs the libraries that the machine lacks, and touches no other.

That is for Kaggle and Colab, and for a kitlib that was found as a folder. pip has seen to any other.
This file imports only the standard library, since it runs before the rest is known to be there.
"""

import os
import platform
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from importlib import invalidate_caches, metadata
from importlib.util import find_spec
from pathlib import Path

WHEELS = "kitlib-wheels"
# tensorflow-cpu is enough to read records, and 2.20 leaves the platforms' h5py alone. ARM has no such build.
_TENSORFLOW = "tensorflow" if platform.machine() in ("arm64", "aarch64") else "tensorflow-cpu"
PACKAGES = {
    **{name: name for name in ("h5py", "jax", "keras", "matplotlib", "pandas", "tqdm")},
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "tensorflow": f"{_TENSORFLOW}==2.20.0",
}


def install_what_is_missing(packages: Mapping[str, str], keeping: Sequence[str] = ()) -> None:
    """`packages` is by module. pip must leave the packages in `keeping` at the versions that they have."""
    on_a_platform = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") or os.environ.get("COLAB_RELEASE_TAG")
    if "ipykernel" not in sys.modules or (not on_a_platform and any(metadata.distributions(name="kitlib"))):
        return
    if absent := [package for module, package in packages.items() if _missing(module)]:
        print("Installing", *absent)
        command = [sys.executable, "-m", "pip", "install", *absent, *pinned(keeping)]
        pip = subprocess.run(command, capture_output=True, text=True)
        invalidate_caches()
        if pip.returncode:  # Not an error yet: blending, for one, needs few of them.
            warnings.warn(
                f"pip could not install {absent}. Is the internet on?\n{pip.stderr[-1500:]}", stacklevel=2
            )


def use_wheels(folder: Path) -> None:
    """Make the wheels that `Workspace.pack` gathered importable, with no network and no pip."""
    wheels = sorted(folder.glob("*.whl"))
    if wheels:
        unpacked = tempfile.mkdtemp(prefix="kitlib-wheels-")
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(unpacked)
        sys.path.append(unpacked)  # Last, so that nothing of the machine's own is hidden.


def pinned(names: Sequence[str]) -> list[str]:
    """Those that are installed, as requirements of their present versions."""
    versions = {(name, package.version) for name in names for package in metadata.distributions(name=name)}
    return sorted(f"{name}=={version}" for name, version in versions)


def _missing(module: str) -> bool:
    return module not in sys.modules and getattr(find_spec(module), "origin", None) is None


use_wheels(Path(__file__).parent.parent / WHEELS)
install_what_is_missing(PACKAGES)
