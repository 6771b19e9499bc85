"""Blends and stacks of runs that were really trained. The other tests use stand-ins for speed."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import kitlib as kit

pytestmark = [pytest.mark.slow, pytest.mark.program]

HIDDEN_TEST = """
import sys

def offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"The network was asked for: {event}")

sys.addaudithook(offline)
import kitlib as kit

kit.setup(simulate=1)
table = kit.read_table("hidden/test.csv", id="image_name")
for name in ("blend", "stack"):
    loaded = kit.load_blend(f"attached/{name}")
    loaded.predict(table, "hidden/jpeg/test").to_csv(f"{name}.csv", index=False)
"""


def test_a_saved_blend_and_stack_predict_unseen_ids_in_a_new_process_offline(tmp_path, simulate):
    simulate(1)  # It compiles sooner.
    data = kit.demo_data(tmp_path / "demo", rows=96, test_rows=24, size=32)
    table = kit.read_table(data / "train.csv", id="image_name", target="target", group="patient_id")
    train = kit.write_records(kit.make_folds(table, k=2), data / "jpeg/train", tmp_path / "work/train", 32)
    test_table = kit.read_table(data / "test.csv", id="image_name")
    test = kit.write_records(test_table, data / "jpeg/test", tmp_path / "work/test", 32)
    config = kit.Config(backbone="tiny", size=32, batch_size=16, epochs=1, augment="none", tta=1)
    runs = [
        kit.cross_validate(config.replace(seed=seed), train, test, out=tmp_path / f"work/runs/seed{seed}")
        for seed in (1, 2)
    ]
    by_fold = [runs[0].predict(test, folds=[fold]).pred for fold in (0, 1)]
    weighted = np.average(by_fold, axis=0, weights=runs[0].scores.score[:2])
    np.testing.assert_allclose(runs[0].ensemble("mean", "score").pred, weighted, atol=1e-7)
    assert not np.allclose(runs[0].test.pred, weighted, atol=1e-6, rtol=0)

    trees = {"max_iter": 10, "learning_rate": 0.3, "min_samples_leaf": 3, "l2_regularization": 0}
    made = {"blend": kit.blend(runs), "stack": kit.stack(runs, test=test_table, params=trees)}
    for name, ensemble in made.items():
        ensemble.save(tmp_path / "work" / name)
    pd.testing.assert_frame_equal(made["blend"].predict(test), made["blend"].test)

    # The hidden set has the test pictures under new ids and patients, so the right answers are known.
    (tmp_path / "hidden/jpeg/test").mkdir(parents=True)
    hidden = test_table.frame.iloc[::-1]
    for id in hidden.image_name:
        shutil.copy(data / f"jpeg/test/{id}.jpg", tmp_path / f"hidden/jpeg/test/new-{id}.jpg")
    hidden = hidden.assign(image_name="new-" + hidden.image_name, patient_id="new-" + hidden.patient_id)
    hidden.to_csv(tmp_path / "hidden/test.csv", index=False)
    shutil.rmtree(tmp_path / "work/runs")
    (tmp_path / "work").rename(tmp_path / "attached")
    for folder in ("demo", "attached/train", "attached/test"):
        shutil.rmtree(tmp_path / folder)

    subprocess.run([sys.executable, "-c", HIDDEN_TEST], cwd=tmp_path, check=True)
    for name, ensemble in made.items():
        predicted = pd.read_csv(tmp_path / f"{name}.csv")
        assert predicted.image_name.tolist() == hidden.image_name.tolist()
        assert predicted.pred.nunique() > 5
        np.testing.assert_allclose(predicted.pred[::-1], ensemble.test.pred, atol=1e-4)
