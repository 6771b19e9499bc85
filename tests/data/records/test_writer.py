import io
import json
import re
import resource
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kitlib import KitError, KitWarning, make_folds, open_records, read_table, write_records
from kitlib._files import lock
from kitlib._optional import tensorflow
from kitlib.data.records import writer
from kitlib.data.records.records import stored_images
from tests.data.pictures import encoded, number_in, numbered, numbered_set, numbers_by_id

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")

ALL = {f"img{number:02d}": number for number in range(12)}


@pytest.fixture
def table(tmp_path):
    return numbered_set(tmp_path / "images", 12)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def write(table, out, tmp_path):
    """Writes three shards of four images."""
    defaults = {"table": table, "images": tmp_path / "images", "out": out, "size": 8, "shard_size": 4}
    return lambda **changes: write_records(**defaults | changes)


@pytest.fixture
def encodings(monkeypatch):
    """Counts the images that are encoded, and presses Ctrl-C after `stop_after` of them."""

    class Counter:
        count, stop_after = 0, None

    def encode(*arguments, original=writer.encode_image):
        if Counter.count == Counter.stop_after:
            raise KeyboardInterrupt
        result = original(*arguments)
        Counter.count += 1
        return result

    monkeypatch.setattr(writer, "encode_image", encode)
    monkeypatch.setattr(writer, "_cores", lambda: 1)
    return Counter


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".lock"}


@pytest.mark.parametrize("seed", range(12))
def test_the_round_trip_keeps_ids_rows_and_pictures_together(seed, tmp_path, out):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 40))
    ids = [str(rng.choice(["00{}", "{}e5", "é {}", "1.2.{}", "ISIC_{}.jpg"])).format(n) for n in range(count)]
    for number, id in enumerate(ids):
        picture = numbered(number, rng.choice(["PNG", "JPEG", "TIFF", "WEBP"]), int(rng.integers(1, 40)))
        (tmp_path / f"{id.removesuffix('.jpg')}.jpg").write_bytes(picture)
    columns = {
        "id": ids,
        "y": rng.integers(0, 2, count),
        "g": rng.integers(-1, 9, count),
        "x": rng.random(count),
    }
    table = read_table(pd.DataFrame(columns).sample(frac=1, random_state=seed), "id", "y", "g")
    size, shard_size, workers = (int(rng.integers(1, most)) for most in (33, 20, 4))

    written = write_records(table, tmp_path, out, size, shard_size=shard_size, workers=workers)
    for records in (written, open_records(out)):
        assert (len(records), records.ids.tolist()) == (count, table.ids.tolist())
        assert numbers_by_id(records) == {id: number for number, id in enumerate(ids)}
        pd.testing.assert_frame_equal(records.table.frame, table.frame)
        assert stored_images(records).preprocessing.size == size


def test_the_reference_notebooks_parser_reads_the_records(tmp_path):
    tf = tensorflow()
    frame = numbered_set(tmp_path / "images", 60).frame.sort_values("y").assign(age_approx=45.0, sex="male")
    train = write_records(
        read_table(frame, "id", "y", "patient"), tmp_path / "images", tmp_path / "train", 16, shard_size=20
    )
    test = write_records(read_table(frame[["id"]], "id"), tmp_path / "images", tmp_path / "test", 16)
    unlabelled = {name: tf.io.FixedLenFeature([], tf.string) for name in ("image", "image_name")}
    integers = ("patient_id", "sex", "age_approx", "anatom_site_general_challenge", "diagnosis", "target")
    labelled = unlabelled | {name: tf.io.FixedLenFeature([], tf.int64) for name in integers}

    def parse(file, features):
        rows = [tf.io.parse_single_example(record, features) for record in tf.data.TFRecordDataset(file)]
        assert len(rows) == int(re.search(r"-([0-9]*)\.", Path(file).name)[1])
        assert tf.image.decode_jpeg(rows[0]["image"], channels=3).shape == (16, 16, 3)
        return pd.DataFrame([{name: value.numpy() for name, value in row.items()} for row in rows])

    files = sorted(tf.io.gfile.glob(f"{tmp_path}/train/train*.tfrec"))
    assert files == train.files == [f"{tmp_path}/train/train0{number}-20.tfrec" for number in range(3)]
    rows = pd.concat([parse(file, labelled).assign(file=file) for file in files])
    numbers = rows["image"].map(number_in)
    assert sorted(numbers) == list(range(60))
    assert rows["image_name"].tolist() == [b"img%02d" % number for number in numbers]
    assert rows["target"].tolist() == (numbers % 3 == 0).tolist()
    assert set(rows["age_approx"]) == {45}
    assert rows.groupby("patient_id")["file"].nunique().tolist() == [1] * 30
    assert np.count_nonzero(np.diff(rows["target"])) > 15  # The table was sorted by label.
    assert len(parse(f"{tmp_path}/test/test00-60.tfrec", unlabelled)) == len(test)


def test_the_manifest_lists_ids_and_counts(write, out):
    write()
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["format"], manifest["version"], manifest["count"]) == ("kitlib.records", 3, 12)
    assert manifest["preprocessing"] == {
        "size": 8,
        "fit": "crop",
        "quality": 94,
        "preprocess": None,
        "decoder": 4,
        "value_range": None,
        "ranged": "given",
        "bands": None,
        "bits": None,
        "guessed": False,
    }
    assert [shard["count"] for shard in manifest["shards"]] == [4, 4, 4]
    assert sorted(id for shard in manifest["shards"] for id in shard["ids"]) == list(ALL)


def test_all_bad_images_are_named_at_once_and_can_be_skipped(write, out, tmp_path, encodings):
    (tmp_path / "images/img01.png").unlink()
    (tmp_path / "images/img05.png").write_bytes(numbered(5)[:-30])
    (tmp_path / "images/img09.png").write_text("Not found")
    report = r"3 of 12 images.*img01 \(missing\), img05.png \(truncated\), img09.png \(not a JPEG"
    with pytest.raises(KitError, match=f'(?s){report}.*on_bad="skip"'):
        write()
    with pytest.raises(KitError, match="incomplete"):
        open_records(out)
    with pytest.warns(KitWarning, match=report):
        written = write(on_bad="skip")
    assert encodings.count == 9
    for records in (written, open_records(out)):
        assert numbers_by_id(records) == {id: number for id, number in ALL.items() if number % 4 != 1}
        assert sorted(records.skipped) == ["img01", "img05", "img09"]
    with pytest.raises(KitError, match="3 of 12"):
        write()

    for number in (1, 5, 9):
        (tmp_path / f"images/img0{number}.png").write_bytes(numbered(number))
    write()
    assert (numbers_by_id(open_records(out)), open_records(out).skipped) == (ALL, {})
    assert sorted(file.name for file in out.glob("*.tfrec")) == [f"train0{n}-4.tfrec" for n in range(3)]


@pytest.mark.parametrize("stop_after", [0, 3, 4, 9])
def test_an_interrupted_write_never_opens_and_resumes_to_the_same_files(stop_after, write, out, encodings):
    encodings.stop_after = stop_after
    with pytest.raises(KeyboardInterrupt):
        write()
    for source in (out, out / "*.tfrec", *out.glob("*.tfrec")):
        with pytest.raises(KitError, match=r"incomplete|No file matches"):
            open_records(source)
    encodings.count, encodings.stop_after = 0, None
    write()
    assert encodings.count == 12 - stop_after // 4 * 4
    write(out=out.with_name("unbroken"))
    assert contents(out) == contents(out.with_name("unbroken"))


@pytest.mark.parametrize("renames", range(13))
def test_a_rewrite_stopped_at_any_rename_is_never_a_mixture_and_can_be_finished(
    renames, write, out, monkeypatch
):
    write(size=4, shard_size=6)
    remaining = iter(range(renames))

    def replace(path, target, original=Path.replace):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return original(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        with pytest.raises(KeyboardInterrupt):
            write()
    if renames < 8:  # Everything that takes time or space comes before the last five.
        earlier = open_records(out)
        assert (numbers_by_id(earlier), stored_images(earlier).preprocessing.size) == (ALL, 4)
    else:
        with pytest.raises(KitError, match="incomplete"):
            open_records(out)
    write()
    write(out=out.with_name("unbroken"))
    assert contents(out) == contents(out.with_name("unbroken"))


def test_new_folds_or_another_row_order_need_no_new_shards(write, table, out, encodings):
    write()
    folded = make_folds(read_table(table.frame[::-1], "id", "y", "patient"), k=2)
    write(table=folded)
    assert encodings.count == 12
    pd.testing.assert_frame_equal(open_records(out).table.frame, folded.frame)


@pytest.mark.parametrize("change", [{"size": 4}, {"fit": "pad"}, {"quality": 50}, {"shard_size": 12}])
def test_other_settings_reuse_nothing(change, write, out, encodings):
    write()
    write(**change)
    assert encodings.count == 24
    write(**change, out=out.with_name("fresh"))
    assert contents(out) == contents(out.with_name("fresh"))


def test_a_changed_image_label_or_shard_is_written_again(write, table, out, tmp_path, encodings):
    write()
    (tmp_path / "images/img03.png").write_bytes(numbered(50, side=30))
    assert numbers_by_id(write()) == ALL | {"img03": 50}
    assert encodings.count == 16
    table.frame.loc[1, "y"] = 1
    write()
    assert encodings.count == 20
    shard = out / "train01-4.tfrec"
    intact = shard.read_bytes()
    shard.write_bytes(intact[::-1])
    write()
    assert (encodings.count, shard.read_bytes()) == (24, intact)


def test_a_changed_zip_member_of_the_same_size_is_noticed(write, tmp_path):
    for shift in (0, 20):
        with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
            for id, number in ALL.items():
                archive.writestr(f"{id}.bmp", numbered(number + shift, "BMP"))
        assert numbers_by_id(write(images=tmp_path / "images.zip")) == {
            id: n + shift for id, n in ALL.items()
        }


def test_mistakes_leave_finished_records_alone(write, table, out, tmp_path):
    write()
    before = contents(out)
    (tmp_path / "empty").mkdir()
    with pytest.raises(KitError, match="12 of 12 images"):
        write(images=tmp_path / "empty", on_bad="skip")
    with pytest.raises(KitError, match="already holds other records"):
        write(table=read_table(table.frame, "id"))
    for bad in ({"size": 0}, {"size": 5000}, {"fit": "zoom"}, {"on_bad": "ignore"}):
        with pytest.raises(KitError, match="is not valid"):
            write(**bad)
    assert contents(out) == before


def test_other_peoples_records_are_never_overwritten(write, out):
    out.mkdir()
    (out / "train00-4.tfrec").write_bytes(b"theirs")
    with pytest.raises(KitError, match=r"already holds other records: train00-4\.tfrec"):
        write()
    assert contents(out) == {"train00-4.tfrec": b"theirs"}


def test_records_open_when_moved_in_part_or_without_their_manifest(write, out):
    write()
    moved = Path(shutil.move(out, out.with_name("moved [1]")))
    assert numbers_by_id(open_records(moved)) == ALL
    part = numbers_by_id(open_records(moved / "train01-4.tfrec"))
    assert len(part) == 4 and part.items() <= ALL.items()
    for file in moved.glob("*.json"):
        file.unlink()
    assert numbers_by_id(open_records(moved)) == ALL


def test_another_table_chooses_rows_order_and_labels(write, out):
    write()
    table = read_table(pd.DataFrame({"name": ["img07.png", "gone", "img02"], "t": [0, 0, 1]}), "name", "t")
    with pytest.warns(KitWarning, match="1 of 3 table rows have no record.*gone"):
        records = open_records(out, table, "skip")
    assert list(numbers_by_id(records).items()) == [("img07.png", 7), ("img02", 2)]
    assert records.table.frame["t"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), r"has [\d,]+ of its"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"JFIF", b"JFIX", 1)), "is damaged"),
    ],
)
def test_a_damaged_shard_is_named(damage, message, write, out):
    write()
    damage(out / "train01-4.tfrec")
    with pytest.raises(KitError, match=rf"train01-4\.tfrec' {message}"):
        numbers_by_id(open_records(out))


def test_a_table_whose_ids_were_moved_in_place_is_noticed(write):
    records = write()
    records.table.frame["id"] = records.ids[::-1]
    with pytest.raises(KitError, match="no longer match the images"):
        records.table  # noqa: B018


def test_a_failed_rewrite_leaves_the_earlier_records(write, out, tmp_path):
    write()
    most = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (8, 16):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, most[1]))
        try:
            with pytest.raises(KitError, match=r"disk is full|could not be written"):
                write(size=size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, most)
        assert numbers_by_id(open_records(out)) == ALL
    (tmp_path / "images/img01.png").unlink()
    with pytest.raises(KitError, match="1 of 12"):
        write(size=16)
    assert numbers_by_id(open_records(out)) == ALL


def test_a_second_writer_is_refused(write, out):
    with lock(out), pytest.raises(KitError, match="Another running process"):
        write()
    assert contents(out) == {}
    assert numbers_by_id(write()) == ALL


def test_preprocess_and_a_shape_are_stored_and_told_apart(write, out):
    def brighter(by):
        return lambda image: image.point(lambda value: value + 4 * by)

    for by in (1, 2):
        write(size=(16, 8), preprocess=brighter(by))
        records = open_records(out)
        assert numbers_by_id(records) == {id: number + by for id, number in ALL.items()}
    images = stored_images(records)
    assert Image.open(io.BytesIO(images.read([0])[0])).size == (8, 16)
    assert (images.preprocessing.size, images.preprocessing.preprocess[:9]) == ((16, 8), "<lambda>:")
    assert "at 16 × 8 px" in repr(records)


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        (np.asarray, "returned a ndarray"),
        (lambda image: image[:4], r"image of img\d+.*raised TypeError"),
        (lambda image: image.crop((0, 0, 0, 4)), "an empty image"),
        ("crop", "is not a function"),
    ],
)
def test_a_mistake_in_preprocess_is_no_bad_image(preprocess, message, write):
    with pytest.raises(KitError, match=f"{message}.*must take a Pillow image and return one"):
        write(preprocess=preprocess, on_bad="skip")


def test_a_set_has_one_depth_which_bits_can_state(write, tmp_path):
    for id, number in ALL.items():
        (tmp_path / f"images/{id}.png").write_bytes(encoded(np.full((8, 8), 64 * number, "uint16")))
    assert numbers_by_id(write()) == {id: 4 * number for id, number in ALL.items()}
    assert numbers_by_id(write(bits=12)) == ALL


@pytest.mark.parametrize(
    ("task", "stored"), [("multiclass", [0, 1, 2]), ("ordinal", [0, 1, 2]), ("regression", [])]
)
def test_the_target_feature_of_each_task(task, stored, table, write):
    table = read_table(table.frame.assign(y=[10, 20, 40] * 4), "id", "y", task=task)
    assert list(writer.integer_features(table).get("target", [])[:3]) == stored
    assert write(table=table).table.task == task
