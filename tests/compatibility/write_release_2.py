"""Wrote `release_2/`, on synthetic data. It runs with the code of commit 42f0832, and with no later one:

PYTHONPATH=<that checkout>:. python tests/compatibility/write_release_2.py <new folder>
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import kitlib as kit
from tests.compatibility.released import SIZE, parameters, public_api
from tests.compatibility.second import CONFIGS, call, trim


def keep(member, name, out):
    member.oof.to_csv(out / "expected" / f"{name}_oof.csv", index=False)
    member.test.to_csv(out / "expected" / f"{name}_test.csv", index=False)


def stop(row):
    if (row["fold"], row["epoch"]) == (1, 2):
        raise KeyboardInterrupt


def main(out):
    (out / "expected").mkdir(parents=True)
    os.chdir(out)
    kit.setup(simulate=2)
    kit.demo_data(out / "data", rows=64, test_rows=24, size=SIZE)
    space = kit.workspace("data", "work")
    table = kit.make_folds(space.train, k=2, seed=7)
    space.keep_folds(table)
    space.keep_choices(size=SIZE, fit="pad")
    kit.write_records(table, space.train_images, "records/train", SIZE, shard_size=40, preprocess=trim)
    test = kit.write_records(space.test, space.test_images, "records/test", SIZE, preprocess=trim)

    runs = {name: call(name, out) for name in CONFIGS}
    for name, run in runs.items():
        keep(run, name, out)
    shutil.rmtree(out / "runs/stopped")
    with suppress(KeyboardInterrupt):
        call("stopped", out, callbacks=[stop])

    members = [runs["tuned"], runs["ranked"]]
    stack = kit.stack(members, test=test.table, params={"max_iter": 20, "min_samples_leaf": 3})
    blends = {
        "blend": kit.blend([stack, *members], weights="equal"),
        "blend_own_metric": kit.blend(
            [runs["own_functions"], runs["tuned"]], metric=runs["own_functions"].metric
        ),
        "blend_cases": kit.blend([runs["cases"]], method="mean"),
    }
    for name, blend in blends.items():
        blend.save(out / name)
        keep(blend, name, out)

    (out / "config.json").write_text(CONFIGS["own_functions"].to_json())
    api = {name: parameters(item) for name, item in public_api().items()}
    (out / "expected/api.json").write_text(json.dumps(api, indent=1) + "\n")
    shutil.copytree(Path(kit.__file__).parents[1] / "notebooks", out / "notebooks")
    (out / "notebooks/kitlib_standalone.ipynb").unlink()  # It holds its own kitlib.
    for notebook in (out / "notebooks").iterdir():
        content = json.loads(notebook.read_text())
        for cell in (cell for cell in content["cells"] if cell["cell_type"] == "code"):
            cell["outputs"], cell["execution_count"] = [], None
        notebook.write_text(json.dumps(content, indent=1) + "\n")
    for spare in ("data/jpeg/train", "runs/compiled_steps"):
        shutil.rmtree(out / spare)
    for lock in out.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
