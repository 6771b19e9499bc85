"""The audit's search for copies of a picture, and folds that keep them together."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

import kitlib as kit
from kitlib.leaks import duplicates

TURNS = list(Image.Transpose)


def picture(seed):
    """A dark spot on mottled skin. The spot is the same in all, as a hard case for telling them apart."""
    mottle = Image.fromarray(np.random.default_rng(seed).normal(0, 12, (20, 20)).astype("float32"))
    grey = np.asarray(mottle.resize((128, 128), Image.Resampling.BICUBIC))
    spot = np.exp(-(np.hypot(*np.mgrid[-64:64, -64:64]) ** 2) / 900)
    return Image.fromarray(
        ((190 - 110 * spot + grey)[..., None] * (1, 0.8, 0.7)).clip(0, 255).astype("uint8")
    )


def recompressed(image, size=96):
    encoded = io.BytesIO()
    image.resize((size, size), Image.Resampling.BICUBIC).save(encoded, "JPEG", quality=75)
    return Image.open(encoded)


@pytest.fixture
def write(tmp_path):
    def write(pictures, name="train", size=128, **columns):
        (tmp_path / name).mkdir()
        for id, image in pictures.items():
            image.save(tmp_path / name / f"{id}.png", compress_level=0)
        roles = {role: role for role in ("target", "group") if role in columns}
        table = kit.read_table(pd.DataFrame({"id": list(pictures), **columns}), id="id", **roles)
        return kit.write_records(table, tmp_path / name, tmp_path / f"{name}-records", size)

    return write


def pairs_of(frame):
    return {frozenset(pair) for pair in frame.iloc[:, :2].to_numpy()}


def test_each_kind_of_copy_is_found_and_nothing_else(write):
    originals = {f"o{seed}": picture(seed) for seed in range(40)}
    copies = [picture(0), recompressed(picture(1)), picture(2).resize((300, 300))]
    copies += [recompressed(picture(3 + number).transpose(turn)) for number, turn in enumerate(TURNS)]
    report = kit.audit(write(originals | {f"c{seed}": copy for seed, copy in enumerate(copies)}))
    found = report.duplicates
    assert found[["id_a", "id_b"]].values.tolist() == [[f"o{seed}", f"c{seed}"] for seed in range(10)]
    assert found.exact.tolist() == [True] + [False] * 9
    assert found.similarity[0] == 1 and found.similarity[1:].between(0.8, 1).all()
    assert report.ok and "within one fold or set: 10" in repr(report)


def test_copies_in_other_sets_of_other_sizes_are_a_leak(write):
    train = write({"a": picture(0), "b": picture(1), "c": picture(2)}, target=[0, 1, 0])
    test = write({"x": picture(3), "y": picture(1)}, "test", size=64)
    external = write({"e": picture(2), "f": picture(4)}, "external", size=200, target=[1, 0])
    report = kit.audit(train, test, [external])
    assert not report.ok
    assert report.duplicates.drop(columns=["similarity", "exact"]).values.tolist() == [
        ["b", "y", "train", "test", True, False],
        ["c", "e", "train", "external 0", True, True],
    ]
    relabelled = kit.audit(train, external=kit.External(external, labels={1: 0, 0: 1}))
    assert relabelled.duplicates.conflict.tolist() == [False]


def test_conflicting_labels_warn(write):
    pictures = {"a": picture(0), "b": recompressed(picture(0)), "c": picture(1), "d": picture(1)}
    report = kit.audit(write(pictures, target=[0, 1, 1, 1]))
    assert report.ok and report.duplicates.conflict.tolist() == [True, False]
    assert "labels conflict: 1" in repr(report)


def test_make_folds_keeps_the_audits_duplicates_and_their_patients_together(write, tmp_path):
    pictures = {f"i{row}": picture(row % 30) for row in range(40)}
    records = write(pictures, target=np.arange(40) % 2, group=np.arange(40) // 2)
    apart = kit.make_folds(records.table, k=4)
    before = kit.audit(kit.open_records(tmp_path / "train-records", apart))
    assert not before.ok and "duplicates=report.duplicates, replace=True" in repr(before)

    together = kit.make_folds(apart, k=4, duplicates=before.duplicates, replace=True)
    after = kit.audit(kit.open_records(tmp_path / "train-records", together))
    folds = together.frame.fold.tolist()
    assert after.ok and len(after.duplicates) == 10
    assert folds[:10] == folds[30:] and len(set(folds)) == 4


@pytest.mark.parametrize("exact", [True, False])
def test_a_crowd_of_copies_stays_connected_by_few_pairs(write, exact):
    from scipy.sparse import coo_array, csgraph

    crowd = [picture(0) if exact else recompressed(picture(0), 80 + row) for row in range(40)]
    found = kit.audit(write({str(row): image for row, image in enumerate(crowd)})).duplicates
    graph = coo_array((np.ones(len(found)), (found.id_a.astype(int), found.id_b.astype(int))), shape=(40, 40))
    assert csgraph.connected_components(graph, directed=False)[0] == 1 and len(found) <= 4 * 40


def test_blank_pictures_and_a_shared_black_rim_make_no_pairs(write):
    rim = Image.fromarray(np.hypot(*np.mgrid[-64:64, -64:64]) > 56)
    pictures = {
        f"rim{seed}": Image.composite(Image.new("RGB", rim.size), picture(seed), rim) for seed in range(8)
    }
    pictures |= {f"blank{grey}": Image.new("L", (128, 128), grey) for grey in (0, 100, 255)}
    assert kit.audit(write(pictures)).duplicates.empty


def test_parts_from_one_production_line_are_no_copies_but_a_copy_of_one_is(write):
    random = np.random.default_rng(0)
    parts = {}
    for number in range(50):
        part = Image.fromarray(random.normal(random.uniform(110, 190), 3, (128, 128)).astype("uint8"))
        draw, (x, y) = ImageDraw.Draw(part), random.integers(15, 95, 2)
        for bar in (22, 64, 106):
            draw.line((0, bar, 128, bar), 40, 4)
        draw.line((x, y, x + 18, y + random.integers(-15, 15)), 60, 2)
        parts[f"p{number}"] = part
    found = kit.audit(write(parts | {"copy": recompressed(part.transpose(TURNS[0]))})).duplicates
    assert {"p49", "copy"} in pairs_of(found) and len(found) <= 3  # Two scratches may coincide.


def test_a_name_in_both_sets_is_a_leak_only_with_the_same_picture(write):
    train = write({str(row): picture(row) for row in range(12)}, target=[0, 1] * 6)
    assert kit.audit(train, write({"0": picture(20), "1": picture(21)}, "test")).ok
    report = kit.audit(train, write({"0": picture(0), "1": picture(2), "3": picture(22)}, "copies"))
    assert report.shared_ids["id"].tolist() == ["0"]
    # The test image 1 is a copy of the training image 2, which says nothing of the training image 1.
    folds = kit.make_folds(train.table, k=6, duplicates=report.duplicates).frame["fold"]
    assert folds.equals(kit.make_folds(train.table, k=6).frame["fold"])


def test_the_size_of_the_blocks_changes_nothing(write, monkeypatch):
    records = write({f"i{row}": recompressed(picture(row * 7 % 11), 80 + row) for row in range(33)})
    whole = kit.audit(records).duplicates
    for name, size in {"_ROWS": 4, "_COLUMNS": 7, "_BATCH": 5}.items():
        monkeypatch.setattr(duplicates, name, size)
    pd.testing.assert_frame_equal(kit.audit(records).duplicates, whole, atol=1e-5)
    assert len(whole) == 33


def test_cross_validate_refuses_the_shared_groups_that_the_audit_finds(write, tmp_path):
    pictures = {f"i{row}": picture(row) for row in range(4)}
    records = write(pictures, target=[0, 1, 0, 1], group=list("pqpr"), fold=[0, 0, 1, 1])
    assert kit.audit(records).shared_groups.group.tolist() == ["p"]
    with pytest.raises(kit.KitError, match=r"more than one fold.*p \(folds 0, 1\)"):
        kit.cross_validate(kit.Config(backbone="tiny", size=32), records, out=tmp_path / "run")


def test_a_single_picture(write):
    assert kit.audit(write({"a": picture(0)})).ok


def test_an_unreadable_record_is_named(tmp_path, monkeypatch):
    import tensorflow as tf

    good = io.BytesIO()
    picture(0).save(good, "JPEG")
    with tf.io.TFRecordWriter(str(tmp_path / "test00-2.tfrec")) as writer:
        for id, image in ((b"good", good.getvalue()), (b"cut", good.getvalue()[:700])):
            example = tf.train.Example()
            example.features.feature["image_name"].bytes_list.value.append(id)
            example.features.feature["image"].bytes_list.value.append(image)
            writer.write(example.SerializeToString())
    monkeypatch.setattr("kitlib.data.records.foreign._shape", lambda *_: (16, 16))  # Or it would not open.
    with pytest.raises(kit.KitError, match=r"image of cut in .*test00-2\.tfrec"):
        kit.audit(kit.open_records(tmp_path))


@pytest.mark.slow
def test_the_organisers_pairs_and_seeded_copies_of_real_pictures(real_data, write, tmp_path):
    folder = real_data / "siim2020"
    table = kit.read_table(folder / "test_128.csv", id="image_name")
    records = kit.write_records(table, folder / "test_128", tmp_path / "real", 128)
    known = pairs_of(pd.read_csv(folder / "test_128_duplicates.csv"))
    found = pairs_of(kit.audit(records).duplicates)
    assert len(known) == 50 and known <= found and len(found - known) <= 2

    copies = {}
    for number, id in enumerate(np.random.default_rng(0).choice(table.ids, 200, replace=False)):
        with Image.open(next((folder / "test_128").glob(f"{id}.*"))) as image:
            copies[f"copy-{id}"] = recompressed(image.transpose(TURNS[0]) if number % 2 else image)
    found = pairs_of(kit.audit(records, write(copies, "copies")).duplicates)
    assert sum(frozenset((name, name.removeprefix("copy-"))) in found for name in copies) >= 190
