"""Throw-away Python environments, made with uv because pip would take minutes for each."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_VARIABLES = {
    "UV_PYTHON_DOWNLOADS": "never",
    "UV_SYSTEM_CERTS": "1",  # The system's certificates, as behind a company's proxy.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
}


class Environment:
    """A virtual environment in `folder`, whose commands run there, away from the checkout."""

    def __init__(self, folder: Path, version: str | None = None) -> None:
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        self._variables = {**os.environ, **_VARIABLES, "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
        self._variables["PATH"] = os.pathsep.join([str(self.python.parent), os.environ["PATH"]])
        self._uv("venv", "--seed", "--python", _interpreter(version) if version else sys.executable, "venv")

    def install(self, *requirements: str) -> None:
        self._uv("pip", "install", "--python", self.python, *requirements)

    def run(self, *arguments: object, cwd: Path | None = None) -> str:
        """What this environment's Python prints. A failure ends the program with its output."""
        return self._call(self.python, *arguments, cwd=cwd)

    def versions(self) -> dict[str, str]:
        packages = json.loads(self.run("-m", "pip", "list", "--format=json"))
        return {package["name"].lower().replace("_", "-"): package["version"] for package in packages}

    def demo(self) -> str:
        """Run `python -m kitlib demo`, and give the line with its score."""
        folder = self.folder / "demo"
        folder.mkdir()
        lines = self.run("-m", "kitlib", "demo", cwd=folder).splitlines()
        require_submission(folder)
        return next(line for line in lines if line.startswith("Out-of-fold"))

    def _uv(self, *arguments: object) -> None:
        self._call(sys.executable, "-m", "uv", *arguments)

    def _call(self, *command: object, cwd: Path | None = None) -> str:
        words = [str(word) for word in command]
        done = subprocess.run(
            words, cwd=cwd or self.folder, env=self._variables, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{done.stdout[-20_000:]}\n{done.stderr[-8000:]}\nFailed: {' '.join(words)}")
        return done.stdout


def require_submission(folder: Path) -> None:
    files = list(folder.rglob("submission.csv"))
    if not files or any(
        len({line.split(",")[1] for line in file.read_text().splitlines()}) < 10 for file in files
    ):
        raise SystemExit(f"There is no submission.csv with predictions under {folder}.")


def _interpreter(version: str) -> Path:
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    # pyenv comes first: its shims are on the PATH even for versions that are not switched on.
    for path in (*sorted(pyenv.glob(f"versions/{version}.*/bin/python")), shutil.which(f"python{version}")):
        if path:
            return Path(path)
    raise SystemExit(f"Python {version} is neither in pyenv nor on the PATH. Try: pyenv install {version}")
