"""Installs the last commit elsewhere, from a wheel and from its git URL, and runs the demo from each."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.environments import ROOT, Environment


def build_wheel(folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", folder / "clone"], check=True, stdout=subprocess.DEVNULL
    )
    return next((folder / "clone" / "dist").glob("*.whl"))


def check(source: str) -> None:
    with tempfile.TemporaryDirectory(prefix=f"kitlib-{source}-") as name:
        folder = Path(name)
        url = build_wheel(folder).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
        environment = Environment(folder)
        environment.install(f"kitlib[local] @ {url}")
        print(f"{source}: {environment.demo()}", flush=True)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, ["wheel", "git"]))
