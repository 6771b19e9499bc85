"""The notebooks' first cell, in an interpreter that has only the libraries that each test gives it."""

import shutil
import subprocess
import sys

import pytest

from tools import notebook_files as files

CELL = files.source(files.tagged(files.read("01_setup"), "bootstrap"))
LIBRARIES = (
    "h5py",
    "jax",
    "keras",
    "matplotlib",
    "pandas",
    "tqdm",
    "PIL",
    "sklearn",
    "tensorflow",
    "cv2",
    "ipykernel",
)
PIP = """\
import pathlib, sys
site = pathlib.Path(__file__).parent
with open(site / "pip.log", "a") as log:
    print(*sys.argv[1:], file=log)
if (site / "offline").exists():
    sys.exit("No matching distribution")
if "git+" in sys.argv[-1]:
    (site / "kitlib.py").touch()
"""


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "pip.py").write_text(PIP)
    for name in LIBRARIES:
        (site / f"{name}.py").touch()
    return site


def run_cell(site, cwd="work", url="", machine="x86_64"):
    """What the cell printed or raised, and the pip commands that it ran."""
    (site.parent / cwd).mkdir(parents=True, exist_ok=True)
    cell = CELL.replace('KITLIB_GIT_URL = ""', f"KITLIB_GIT_URL = {url!r}")
    code = f"import ipykernel, platform; platform.machine = lambda: {machine!r}\n{cell}\nprint(kit.__file__)"
    env = {"PYTHONPATH": str(site), "KITLIB_KAGGLE_ROOT": str(site.parent / "kaggle"), "PIP_NO_INDEX": "1"}
    done = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=site.parent / cwd, env=env, capture_output=True, text=True
    )
    log = site / "pip.log"
    return done.stdout + done.stderr, log.read_text().splitlines() if log.exists() else []


def put_kitlib(folder):
    (folder / "kitlib").mkdir(parents=True)
    (folder / "kitlib/__init__.py").write_text("import kitlib._bootstrap")
    shutil.copy(files.ROOT / "kitlib/_bootstrap.py", folder / "kitlib")
    return f"{folder / 'kitlib/__init__.py'}\n"


@pytest.mark.parametrize(
    ("place", "cwd"),
    [
        ("site", "work"),
        ("checkout", "checkout/notebooks"),
        ("content/kitlib", "content"),  # A clone named kitlib, which Python takes for a namespace package.
        ("kaggle/input", "kaggle/working"),
        ("kaggle/input/my-kit", "kaggle/working"),
        ("kaggle/input/datasets/me", "kaggle/working"),
        ("kaggle/input/datasets/me/my-kit", "kaggle/working"),
    ],
)
def test_a_kitlib_that_is_here_is_used_and_nothing_is_installed(site, place, cwd):
    expected = put_kitlib(site.parent / place)
    assert run_cell(site, cwd, url="file:///unused") == (expected, [])


@pytest.mark.parametrize("url", ["file:///kit", "git+file:///kit"])
def test_the_git_url_is_installed_without_touching_the_platforms_libraries(site, url):
    output, commands = run_cell(site, url=url)
    assert commands == ["install --no-deps git+file:///kit"]
    assert output.endswith("site/kitlib.py\n")


def test_without_any_source_it_names_the_choices_and_never_asks_pypi(site):
    output, commands = run_cell(site)
    assert "kitlib was not found. Attach it as a Kaggle dataset, or set KITLIB_GIT_URL" in output
    assert commands == []


@pytest.mark.parametrize(("machine", "package"), [("x86_64", "tensorflow-cpu"), ("arm64", "tensorflow")])
def test_only_what_is_missing_is_installed(site, machine, package):
    put_kitlib(site)
    (site / "tensorflow.py").unlink()
    assert run_cell(site, machine=machine)[1] == [f"install {package}==2.20.0"]


def test_a_failed_install_gives_pips_reason(site):
    put_kitlib(site)
    (site / "sklearn.py").unlink()
    (site / "offline").touch()
    assert "['scikit-learn']. Is the internet on?\nNo matching distribution" in run_cell(site)[0]


def test_a_script_and_a_kitlib_that_pip_installed_here_install_nothing(site):
    put_kitlib(site)
    (site / "cv2.py").unlink()
    subprocess.run([sys.executable, "-S", "-c", "import kitlib"], cwd=site, check=True)
    (site / "kitlib-1.dist-info").mkdir()
    (site / "kitlib-1.dist-info/METADATA").write_text("Name: kitlib")
    assert run_cell(site)[1] == []


def test_the_first_cell_is_short():
    assert len([line for line in CELL.splitlines() if line]) <= 17
