import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.inputs.readers import RecordImages
from tests.support import (
    LINEAR,
    TINY,
    folder_of,
    head_of,
    images_of,
    painted,
    python,
    relabelled,
    rows,
)

RELOAD = """
import sys
import kitlib as kit

run = kit.load_run(sys.argv[1])
run.predict(kit.open_records(sys.argv[2]), folds=[0], precision=sys.argv[3]).to_csv(sys.argv[4], index=False)
"""


def check_reloaded(run, records, precision, folder):
    python("-c", RELOAD, run.path, folder_of(records), precision, folder / "again.csv", offline=True)
    both = run.oof.query("fold == 0").merge(pd.read_csv(folder / "again.csv"), on="image_name")
    assert len(both) == (records.table.frame["fold"] == 0).sum() and both["pred_x"].std() > 1e-3
    np.testing.assert_allclose(both["pred_y"], both["pred_x"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.program
def test_a_backbone_of_the_users_own_loads_in_a_new_process_without_its_function(fit, noisy, tmp_path):
    config = LINEAR.replace(
        metadata=["diagnosis", "serial"], augment="reference", tta=3, tta_views="augment", learning_rate=0.01
    )
    check_reloaded(fit(config, noisy, folds=[0]), noisy, "float32", tmp_path)


@pytest.mark.slow
@pytest.mark.program
def test_efficientnet_from_imagenet_trains_on_8_replicas_in_bfloat16_and_reloads_offline(
    fit, simulate, keras_files, monkeypatch, tmp_path
):
    simulate(8)
    monkeypatch.setattr("kitlib.models.weights.finding.download", lambda url: keras_files / "published.h5")
    records = painted(rows(32), tmp_path / "data", size=32, noise=60)
    config = kit.Config(
        backbone="efficientnet_b0", weights="imagenet", size=32, batch_size=1, epochs=1, precision="bfloat16"
    )
    run = fit(config, records, folds=[0])
    assert run.history["step"].tolist() == [2] and run.oof["pred"].between(0, 1).all()
    check_reloaded(run, records, "bfloat16", tmp_path)


def test_raw_images_give_what_their_records_give(run, simulate, tmp_path):
    simulate(1)
    data = kit.demo_data(tmp_path / "data", rows=20, test_rows=21, size=50)
    table, images = kit.read_table(data / "test.csv", "image_name"), data / "jpeg/test"
    with h5py.File(tmp_path / "images.hdf5", "w") as file:
        for image in images.iterdir():
            file[image.stem] = np.void(image.read_bytes())
    expected = run.predict(kit.write_records(table, images, tmp_path / "records", size=16))
    assert expected["pred"].std() > 0.01 and expected["image_name"].tolist() == table.ids.tolist()
    for source in (images, tmp_path / "images.hdf5"):
        pd.testing.assert_frame_equal(run.predict(table, source), expected, atol=1e-6)


def test_folds_views_and_ensembles(run, test, noisy, simulate):
    simulate(1)
    pd.testing.assert_frame_equal(run.predict(test), run.test, atol=1e-5)
    each = [run.predict(noisy, folds=[fold])["pred"] for fold in (0, 1)]
    np.testing.assert_allclose(run.predict(noisy)["pred"], np.mean(each, axis=0), atol=1e-6)
    assert not np.allclose(run.predict(noisy, folds=[0], tta=1)["pred"], each[0], atol=1e-4)
    assert not np.allclose(run.ensemble("rank")["pred"], run.test["pred"], atol=1e-3)
    assert 0 < run.estimate_hours(test, None, rows=10**3) < run.estimate_hours(test, None, rows=10**8)


def test_all_folds_and_views_share_one_reading(run, train, monkeypatch, simulate):
    simulate(1)
    read, seen = RecordImages.read, []
    monkeypatch.setattr(RecordImages, "read", lambda images, own: seen.extend(own) or read(images, own))
    run.predict(train, tta=8)
    assert sorted(seen) == list(range(98))


def test_an_unreadable_image_is_named_or_filled(run, test, simulate, tmp_path):
    simulate(1)
    images = shutil.copytree(images_of(test), tmp_path / "images")
    (images / f"{test.ids[1]}.png").write_bytes(b"broken")
    with pytest.raises(kit.KitError, match=f'{test.ids[1]}.*on_bad="fill"'):
        run.predict(test.table, images)
    with pytest.warns(kit.KitWarning, match=test.ids[1]):
        filled = run.predict(test.table, images, on_bad="fill")
    others = run.test["pred"].drop(1)
    assert filled.attrs["filled"] == [test.ids[1]] and filled["image_name"].tolist() == test.ids.tolist()
    np.testing.assert_allclose(
        filled["pred"], others.reindex(range(5), fill_value=others.median()), atol=1e-5
    )


def test_an_earlier_run_starts_each_fold_from_the_same_fold_at_a_larger_size(run, fit, tmp_path):
    larger = painted(rows(98), tmp_path / "data", size=32)
    config = TINY.replace(weights=run, size=32, batch_size=16, epochs=1, learning_rate=1e-12)
    tuned = fit(config, larger)
    assert np.abs(head_of(run, 0)[0] - head_of(run, 1)[0]).max() > 1e-3
    for fold in (0, 1):
        np.testing.assert_allclose(head_of(tuned, fold)[0], head_of(run, fold)[0], atol=1e-7)
    with pytest.raises(kit.KitError, match="has other folds"):
        fit(config, relabelled(larger, fold=np.arange(98) // 4 % 2))


def test_a_folds_model_is_an_ordinary_keras_model_on_all_replicas(run, train, simulate, tmp_path):
    simulate(8)
    import keras

    model, images = (
        run.model(0),
        next(kit.dataset(train, TINY, fold=0, training=False).as_numpy_iterator())[0],
    )
    expected = kit.predict(model, train, fold=0, tta=1)[["pred"]][:16].to_numpy()
    np.testing.assert_allclose(model.predict(images, verbose=0), expected, atol=1e-5)
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "model.keras")(images[:5]), expected[:5], atol=1e-5
    )
