"""Execute the four notebooks on the built-in synthetic data, each in a fresh kernel of this interpreter."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

from tools import notebook_files as files

DEMO = files.ROOT / "data" / "demo"


def run_notebooks(
    out: Path,
    settings: Mapping[str, Any] | None = None,
    names: Sequence[str] = files.NAMES,
    *,
    env: Mapping[str, str] | None = None,
) -> list[Path]:
    """Execute notebooks with `out` as their working directory, and return the executed copies in it.

    Each setting is replaced in the notebooks that have it. As a user would edit them, the setting CONFIG
    replaces arguments in the recipe's cell, and SWITCH_ON uncomments the lines that use those functions.
    `env` is added to the kernels' environment.
    A notebook that fails is saved as far as it got.
    """
    notebooks = {name: files.read(name) for name in names}
    known = {setting for notebook in notebooks.values() for setting in files.settings(notebook)}
    if unknown := sorted(set(settings or ()) - known - {"CONFIG", "SWITCH_ON"}):
        raise ValueError(f"{', '.join(names)} have no setting {unknown}. Choose from: {sorted(known)}.")
    out.mkdir(parents=True, exist_ok=True)
    for name, notebook in notebooks.items():
        _replace_settings(notebook, settings or {})
        print(f"Running {name} ...", end=" ", flush=True)
        began = time.perf_counter()
        _execute(notebook, out / f"{name}.ipynb", env or {})
        print(f"{time.perf_counter() - began:.0f} s", flush=True)
    return [out / f"{name}.ipynb" for name in names]


def _replace_settings(notebook: files.Json, values: Mapping[str, Any]) -> None:
    texts = files.settings(notebook)
    for name in texts.keys() & values.keys():
        value = os.fspath(values[name]) if isinstance(values[name], Path) else values[name]
        comment = re.split(rf"^{name} =", texts[name], flags=re.MULTILINE)[0]
        texts[name] = f"{comment}{name} = {value!r}"
    files.tagged(notebook, "parameters")["source"] = "\n".join(texts.values())
    for cell in notebook["cells"]:
        text = files.source(cell)
        if "recipe" in files.tags(cell):
            for name, value in values.get("CONFIG", {}).items():
                line = f"    {name}={value!r},"
                text, found = re.subn(rf"^    {name}=.*", line, text, flags=re.MULTILINE)
                text = text if found else text.replace("kit.Config(\n", f"kit.Config(\n{line}\n", 1)
        for name in values.get("SWITCH_ON", ()):
            text = text.replace(f"# config = config.replace({name}=", f"config = config.replace({name}=")
        cell["source"] = text


def _execute(notebook: files.Json, path: Path, env: Mapping[str, str]) -> None:
    document = nbformat.reads(json.dumps(notebook), as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # A kernel of our own, since the one installed as "python3" may be another interpreter's.
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        Path(folder, "python3").mkdir()
        Path(folder, "python3", "kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
        # Sockets that are files need no network, and no other user can reach them.
        sockets = {"transport": "ipc", "ip": f"{folder}/socket"} if os.name == "posix" else {}
        manager = AsyncKernelManager(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[folder]),
            config=Config(KernelManager=sockets),
        )
        client = NotebookClient(
            document, manager, timeout=None, startup_timeout=300, record_timing=False, coalesce_streams=True
        )
        try:
            client.execute(cwd=str(path.parent), env={**os.environ, **env}, cleanup_kc=True)
        finally:
            nbformat.write(document, path)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    shutil.rmtree(DEMO, ignore_errors=True)  # Or the finished run would be found, and nothing trained.
    try:
        run_notebooks(DEMO, {"DATA": "demo", "WORK": DEMO})
    except CellExecutionError as error:
        sys.exit(f"failed.\n{error}\nThe notebook so far is in {DEMO}")
    print(f"The executed notebooks are in {DEMO}")
    print(f"The submission for the synthetic test set is {DEMO / 'submission.csv'}")


if __name__ == "__main__":
    main()
