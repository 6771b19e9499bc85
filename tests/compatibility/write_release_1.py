"""Wrote `release_1/`, on synthetic data. It runs with the code of commit ae2f6aa, and with no later one:

PYTHONPATH=<that checkout>:. python tests/compatibility/write_release_1.py <new folder>
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import kitlib as kit
from tests.compatibility.released import CONFIGS, SIZE, parameters, public_api, records, weight_layout


def write_runs(out):
    from kitlib.training.store.fold import FoldFolder

    train, test = records(out)
    by_diagnosis = kit.read_table(train.table.frame, "image_name", "diagnosis", "patient_id")
    sets = dict.fromkeys(CONFIGS, train) | {"classes": kit.open_records(out / "records/train", by_diagnosis)}
    runs = {
        name: kit.cross_validate(config, sets[name], test, out / "runs" / name)
        for name, config in CONFIGS.items()
    }
    for name, run in runs.items():
        run.oof.to_csv(out / "expected" / f"{name}_oof.csv", index=False)
        run.test.to_csv(out / "expected" / f"{name}_test.csv", index=False)
    runs["stopped"].history.to_csv(out / "expected/stopped_history.csv", index=False)

    def save_then_stop(folder, checkpoint, save=FoldFolder.save_checkpoint):
        save(folder, checkpoint)
        if folder.path.name == "fold_1" and len(checkpoint.history) == 2:
            raise KeyboardInterrupt

    shutil.rmtree(out / "runs/stopped")
    with mock.patch.object(FoldFolder, "save_checkpoint", save_then_stop), suppress(KeyboardInterrupt):
        kit.cross_validate(CONFIGS["stopped"], train, test, out / "runs/stopped")
    shutil.rmtree(out / "runs/stopped/compiled_steps", ignore_errors=True)

    members = [runs["metadata"], runs["own_backbone"]]
    stack = kit.stack(members, test=test.table, params={"max_iter": 20, "min_samples_leaf": 3})
    blend = kit.blend([stack, *members])
    assert blend.weights["stack"] > 0
    blend.save(out / "blend")
    blend.oof.to_csv(out / "expected/blend_oof.csv", index=False)
    blend.test.to_csv(out / "expected/blend_test.csv", index=False)


def main(out):
    (out / "expected").mkdir(parents=True)
    kit.setup(simulate=2)
    space = kit.workspace(kit.demo_data(out / "data", rows=64, test_rows=24, size=SIZE), out / "work")
    table = kit.make_folds(space.train, k=2, seed=7)
    space.keep_folds(table)
    kit.write_records(table, space.train_images, out / "records/train", SIZE, shard_size=40)
    kit.write_records(space.test, space.test_images, out / "records/test", SIZE)
    write_runs(out)
    (out / "config.json").write_text(CONFIGS["stopped"].replace(backbone="tiny").to_json())
    shutil.rmtree(out / "data/jpeg/train")
    for lock in out.rglob(".lock"):
        lock.unlink()

    import keras

    from kitlib.training.backbones.build import build_backbone
    from kitlib.training.backbones.catalog import BACKBONES

    described = {
        "api": {name: parameters(item) for name, item in public_api().items()},
        "weights": {name: weight_layout(build_backbone(name, 32)) for name in BACKBONES},
        "registered": sorted(name for name in keras.saving.get_custom_objects() if "kitlib>" in name),
    }
    for name, content in described.items():
        (out / "expected" / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    shutil.copytree(Path(kit.__file__).parents[1] / "notebooks", out / "notebooks")
    (out / "notebooks/kitlib_standalone.ipynb").unlink()  # It holds its own kitlib.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
