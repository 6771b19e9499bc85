"""A code competition across two package sets: `train` in one, and then `predict` in Kaggle's GPU set.

python -m tools.hidden_run train|predict <folder>
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit
from kitlib.__main__ import main
from kitlib.entry import baseline, proposing
from kitlib.entry.combining import Entry
from kitlib.entry.trials import Machine, Problem, Result, Trial, best_first
from kitlib.runs.preflight.compiler import _without_network

_CODE = """\
import keras


def crop(image):
    return image.crop((4, 4, 28, 28))


@keras.saving.register_keras_serializable()
class Halved(keras.layers.Layer):
    def call(self, x):
        return x / 2


def head(outputs):
    return keras.Sequential([Halved(), keras.layers.Dense(outputs)])
"""
# File modes do not bind root, so the interpreter itself refuses.
_GUARD = """\
import os, sys

def refuse(event, arguments):
    writes = event in ("os.mkdir", "os.rename", "os.remove")
    writes = writes or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))
    inputs = [path for path in arguments[:2] if writes and str(path).startswith(os.environ["READ_ONLY"])]
    if inputs or event in ("socket.getaddrinfo", "socket.connect"):
        print("The hidden run may not do this:", event, arguments, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(refuse)
"""
_MEMBERS = ("baseline", "final", "own")


def _show(data: Path, part: str, count: int) -> pd.DataFrame:
    """Pictures whose grey level follows their label."""
    random = np.random.default_rng(count)
    rows = pd.DataFrame({"id": [f"{part}_{count}_{row}" for row in range(count)], "y": np.arange(count) % 2})
    shutil.rmtree(data / part, ignore_errors=True)
    (data / part).mkdir(parents=True)
    for id, label in rows.to_numpy():
        pixels = random.normal(random.normal(100 + 50 * label, 20), 10, (32, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(data / part / f"{id}.png")
    if part == "train":
        rows.assign(fold=np.arange(count) // 2 % 2).to_csv(data / "train.csv", index=False)
    else:
        rows.assign(y=0.5).to_csv(data / "sample_submission.csv", index=False)
    return rows


def _train_an_entry(data: Path, out: Path) -> None:
    """The command, told to fine-tune after its first probe and to keep that run whatever it scores."""

    def propose(problem: Problem, results: list[Result], machine: Machine, seconds: float) -> Trial | None:
        if not results:
            return proposing.propose(problem, results, machine, seconds)
        config = results[0].config.replace(epochs=1, batch_size=8, augment="none")
        return Trial(config, problem.folds, "to be shipped", results[0].name) if len(results) == 1 else None

    def with_all(members: list[kit.Member], *arguments: object) -> Entry:
        return Entry(kit.blend(members, weights="equal"), {member.name: 1 for member in members}, ())

    vars(baseline).update(propose=propose, worth_combining=best_first, best_of=with_all)
    main(["baseline", str(data), "--id", "id", "--target", "y", "--backbone", "tiny", "--out", str(out)])
    if not list(out.glob("entry/run-*/run.json")):
        sys.exit("The entry holds no fine-tuned run.")
    for part in out.iterdir():  # Only the entry is shipped.
        if part.is_dir() and part.name != "entry":
            shutil.rmtree(part)


def train(folder: Path) -> None:
    """Leaves the members, a competition whose stub has given way to a hidden set, and what each predicts."""
    kit.setup(simulate=1)
    data = folder / "input/competition"
    _show(data, "train", 64)
    _show(data, "test", 3)
    code = folder / "input/mine.py"
    code.write_text(_CODE)
    own = runpy.run_path(str(code))

    _train_an_entry(data, folder / "input/baseline")
    config = kit.Config(backbone="tiny", size=16, batch_size=8, epochs=2, learning_rate=5e-3, augment="none")
    space = kit.workspace(data, folder / "plain", id="id", target="y")
    kit.fit_all(config, *space.records(16), folder / "input/final")
    cropped = kit.workspace(data, folder / "cropped", id="id", target="y").records(16, preprocess=own["crop"])
    kit.cross_validate(config.replace(head=own["head"]), *cropped, folder / "run").save(folder / "input/own")

    _show(data, "test", 40)
    for name in _MEMBERS:
        main(_command(folder / "input", name, folder / f"{name}.csv"))


def _command(inputs: Path, name: str, out: Path) -> list[str]:
    code = ["--code", str(inputs / "mine.py")] if name == "own" else []
    return ["predict", str(inputs / name), str(inputs / "competition"), "--out", str(out), *code]


def predict(folder: Path) -> None:
    """From a moved, read-only folder, with no network and no caches."""
    inputs = (folder / "input").rename(folder / "attached")
    for stale in (inputs / "compiled_steps", folder / "plain", folder / "cropped", folder / "run"):
        shutil.rmtree(stale, ignore_errors=True)
    home = folder / "home"
    home.mkdir()
    (home / "sitecustomize.py").write_text(_GUARD)
    path = os.pathsep.join([str(home), str(Path(kit.__file__).parents[1])])
    environment = {"HOME": str(home), "PYTHONPATH": path, "READ_ONLY": str(inputs), "JAX_PLATFORMS": "cpu"}
    for name in _MEMBERS:
        command = [sys.executable, "-m", "kitlib", *_command(inputs, name, home / f"{name}.csv")]
        subprocess.run([*_without_network(), *command], env=environment, cwd=home, check=True)
        found = pd.read_csv(home / f"{name}.csv")
        expected = pd.read_csv(folder / f"{name}.csv")
        if len(found) != 40 or found["y"].nunique() < 20:
            sys.exit(f"'{name}' did not predict the hidden set.")
        # The entry gives ranks, and rounding can swap two neighbours.
        pd.testing.assert_frame_equal(found, expected, atol=0.03 if name == "baseline" else 1e-4)


if __name__ == "__main__":
    {"train": train, "predict": predict}[sys.argv[1]](Path(sys.argv[2]).absolute())
