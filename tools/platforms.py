"""Builds Kaggle's and Colab's package sets and the newest releases, and tests the kit in each, on a CPU.

python -m tools.platforms [kaggle] [kaggle-gpu] [colab] [colab-newer] [newest]
"""

import shutil
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kitlib.runs.preflight import compiler
from tools.environments import ROOT, Environment, require_submission

_ALL = "matplotlib scipy tqdm requests ipykernel nbclient nbformat pytest hypothesis psutil"
_COLAB = (
    "keras==3.13.2 numpy==2.1.3 pandas==2.2.3 scikit-learn==1.6.1 pillow==12.3.0 h5py==3.16.0 "
    "protobuf==7.35.1 kaggle==2.0.2"
)
_NUMPY = "numpy<2.6"  # The newest that TensorFlow loads beside, though it admits later ones.
# From Kaggle/docker-python and googlecolab/backend-info, as of August 2026.
SETS = {
    "kaggle": (
        "3.12",
        f"tensorflow-cpu==2.20.0 jax==0.10.2 libtpu==0.0.17 keras==3.15.* {_NUMPY} pandas scikit-learn "
        "pillow h5py opencv-python-headless",
    ),
    # Where submissions run. JAX's plugin for CUDA is left out, since lowering needs none.
    "kaggle-gpu": (
        "3.12",
        "tensorflow-cpu==2.20.0 jax==0.7.2 keras==3.13.2 numpy==2.0.2 pandas==2.2.2 torch==2.10.* timm "
        "transformers==5.0.0 scikit-learn==1.6.1 pillow h5py opencv-python-headless",
    ),
    "colab": ("3.13", f"jax==0.7.2 libtpu==0.0.21.1 {_COLAB}"),
    # timm is what a notebook adds there to translate a backbone.
    "colab-newer": ("3.13", f"jax==0.11.2 libtpu==0.0.50 torch==2.14.1 timm {_COLAB}"),
    "newest": ("3.13", f"tensorflow-cpu jax keras {_NUMPY} pandas scikit-learn pillow h5py"),
}
_CORE = ["-m", "not slow"]
# These run beside the library's own versions and Colab's, which are the oldest. More would outlast CI's time.
_LONG = [
    "checks",
    "entry",
    "runs/test_experiments.py",
    *(f"engine/test_{name}.py" for name in ("fusion", "stages", "large_models", "other_tasks")),
]
_SHORTER = [*_CORE, *(f"--ignore=tests/{path}" for path in _LONG)]
# The arguments of each call of pytest. Colab's newer set differs from its older one in JAX and PyTorch alone.
_SELECTIONS = {
    "kaggle": [_SHORTER],
    "kaggle-gpu": [[*_CORE, "tests/engine/test_float16.py"], ["tests/models/test_attention.py"]],
    "colab": [_CORE],
    "colab-newer": [
        [*_SHORTER, "tests/engine", "tests/compatibility"],
        ["tests/models/translation/test_training.py"],
    ],
    "newest": [_SHORTER],
}
_EXECUTE = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4))"


def check(name: str, shared: Path, trained: Future[None] | None) -> None:
    """`trained` is done when Kaggle's TPU set has left runs in `shared`, for older sets to predict with."""
    version, packages = SETS[name]
    # `make` installed libtpu beside this program if the package index serves it.
    wanted = [
        one for one in packages.split() if not (one.startswith("libtpu") and compiler.why_unavailable())
    ]
    with tempfile.TemporaryDirectory(prefix=f"kitlib-{name}-") as folder:
        environment = Environment(Path(folder), version)
        environment.install(*wanted, *_ALL.split())
        before = environment.versions()
        if name.startswith("colab"):
            run_standalone_notebook(environment)
            print(f"{name}: the stand-alone notebook ran with no kitlib installed", flush=True)
        # With pip, as users would. From a copy, since pip builds inside the source folder.
        source = shutil.copytree(ROOT / "kitlib", Path(folder, "source", "kitlib")).parent
        for file in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / file, source)
        environment.run("-m", "pip", "install", source)
        check_undisturbed(before, environment.versions())
        found = f"JAX {before['jax']}, Keras {before['keras']}"
        print(f"{name} ({found}): installing changed no version. Demo: {environment.demo()}", flush=True)
        if "libtpu" in before:
            environment.run("-m", "tools.across_platforms", "compile", shared / name, cwd=ROOT)
            print(f"{name}: its own TPU compiler compiled ResNet-18", flush=True)
        elif "libtpu" in packages:
            print(f"{name}: its TPU compiler was NOT CHECKED, for want of libtpu", flush=True)
        if name == "kaggle":
            environment.run("-m", "tools.across_platforms", "train", shared / name, cwd=ROOT)
            environment.run("-m", "tools.hidden_run", "train", shared / "hidden_run", cwd=ROOT)
        if name == "kaggle-gpu":
            environment.run("-m", "benchmarks.gpu_steps", "precision", cwd=ROOT)
            print(f"{name}: lowered for a T4, the three networks multiply in float16", flush=True)
        options = ["-q", "-p", "no:cacheprovider", f"--basetemp={folder}/pytest"]
        for selection in _SELECTIONS[name]:
            report = environment.run("-m", "pytest", *options, *selection, cwd=ROOT)
            print(f"{name}: {report.splitlines()[-1]}", flush=True)
        if name == "colab" and trained:
            trained.result()
            environment.run("-m", "tools.across_platforms", "predict", shared / "kaggle", cwd=ROOT)
            print(f"{name}: it predicts what Kaggle's set and the release stored", flush=True)
        if name == "kaggle-gpu" and trained:
            trained.result()
            environment.run("-m", "tools.hidden_run", "predict", shared / "hidden_run", cwd=ROOT)
            print(f"{name}: it makes a hidden run's submissions from the TPU set's members", flush=True)


def run_standalone_notebook(environment: Environment) -> None:
    folder = environment.folder / "standalone"
    folder.mkdir()
    environment.run(
        "-c", _EXECUTE, shutil.copy(ROOT / "notebooks" / "kitlib_standalone.ipynb", folder), cwd=folder
    )
    require_submission(folder)
    if "kitlib" in environment.versions():
        raise SystemExit("The stand-alone notebook installed kitlib.")


def check_undisturbed(before: dict[str, str], after: dict[str, str]) -> None:
    if changed := {name: (old, after.get(name)) for name, old in before.items() if after.get(name) != old}:
        raise SystemExit(f"Installing the kit changed versions: {changed}")
    if (found := [name for name in after if name in ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")]) != [
        "tensorflow-cpu"
    ]:
        raise SystemExit(f"There should be one TensorFlow, tensorflow-cpu, but there are: {found}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SETS):
        raise SystemExit(f"There is no package set {sorted(unknown)}. Choose from: {', '.join(SETS)}.")
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor() as pool:
        checks: dict[str, Future[None]] = {}
        for name in (name for name in SETS if name in (sys.argv[1:] or SETS)):
            checks[name] = pool.submit(check, name, Path(shared), checks.get("kaggle"))
        for done in checks.values():
            done.result()
