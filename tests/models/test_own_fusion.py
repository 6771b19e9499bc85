"""`fuse=` with a layer of the user's."""

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.inputs.example_index import NO_IMAGE, index_of
from tests.support import LINEAR, SIZE


def in_sequence():
    return keras.layers.GRU(8)


CONFIG = LINEAR.replace(fuse=in_sequence, epochs=10, learning_rate=0.05)


@pytest.fixture
def scans(tmp_path, simulate):
    """Scans of 2 to 4 slices. The positive ones grow brighter, and nothing but the order tells them apart."""
    simulate(1)
    random = np.random.default_rng(0)
    rows = []
    for scan in range(64):
        greys = np.linspace(40, 220, 2 + scan % 3).astype(int)[:: 1 if scan % 2 else -1]
        for number, grey in enumerate(greys, 8):  # As text, slice 10 would come first.
            id = f"s{random.integers(10**9)}"
            Image.new("L", (SIZE, SIZE), int(grey)).save(tmp_path / f"{id}.png")
            rows.append({"id": id, "scan": scan, "slice": number, "y": scan % 2, "fold": scan // 2 % 2})
    frame = pd.DataFrame(rows).sample(frac=1, random_state=0)
    table = kit.read_table(frame, "id", "y", case="scan", slot="slice")
    return kit.write_records(table, tmp_path, tmp_path / "records", SIZE)


def test_a_sequence_model_gets_the_slices_in_order_and_no_padding(scans, tmp_path):
    assert kit.cross_validate(CONFIG, scans, out=tmp_path / "run").score == 1
    run = kit.load_run(tmp_path / "run")
    together = run.predict(scans).set_index("scan")["pred"]
    shortest = scans.table.frame.query("scan == '0' or scan == 0")
    renumbered = shortest.assign(slice=shortest["slice"].astype(int) + 100)
    alone = kit.open_records(scans.files, kit.read_table(renumbered, "id", case="scan", slot="slice"))
    assert run.predict(alone)["pred"].item() == pytest.approx(together["0"], abs=1e-5)


def test_a_drawn_part_of_a_scan_keeps_its_order(scans):
    index = index_of(CONFIG, {"it": scans.table}, [])
    examples = index.examples(np.arange(len(scans)))
    rows = index.images(examples, 3, np.arange(len(examples), dtype=np.uint64))
    slices = np.where(rows == NO_IMAGE, 99, scans.table.frame["slice"].astype(int).to_numpy()[rows])
    assert (np.diff(slices) > 0).all()


@pytest.mark.parametrize(
    ("fuse", "message"),
    [
        (lambda: "mean", "must return a Keras layer"),
        (lambda: keras.layers.GlobalMaxPooling1D(), "needs a `mask` parameter"),
        (lambda: keras.layers.GRU(4, return_sequences=True), r"into \(batch, features\)"),
    ],
)
def test_a_layer_that_cannot_fuse_is_refused(scans, tmp_path, fuse, message):
    with pytest.raises(kit.KitError, match=message):
        kit.cross_validate(CONFIG.replace(fuse=fuse), scans, out=tmp_path / "run")
