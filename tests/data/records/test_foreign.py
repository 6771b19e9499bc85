"""Records in the layouts that competitors publish, written here with plain TensorFlow."""

import io
import re
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kitlib import KitError, KitWarning, make_folds, open_records, read_table
from kitlib._optional import tensorflow
from kitlib.data import limits
from kitlib.data.records.records import stored_images
from kitlib.data.tables.table import group_keys, label_matrix
from kitlib.inputs.readers import Pixels, RecordImages
from tests.data.pictures import encoded, numbered, numbers_by_id

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")


def write(file, rows, compression=""):
    tf = tensorflow()
    file.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(file), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if isinstance(value, int | list):
                    feature.int64_list.value.extend(np.ravel(value).tolist())
                else:
                    feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
            writer.write(example.SerializeToString())
    return file


def melanoma(numbers, labelled=True, format="JPEG", **changes):
    return [
        {"image": numbered(n, format), "image_name": f"ISIC_{n}", "patient_id": n // 2, "sex": n % 2}
        | {"age_approx": 45, "anatom_site_general_challenge": 1}
        | ({"diagnosis": 0, "target": n % 2} if labelled else {})
        | changes
        for n in numbers
    ]


def named(numbers):
    return {f"ISIC_{number}": number for number in numbers}


def table_of(numbers):
    frame = pd.DataFrame({"image_name": list(named(numbers)), "target": [int(n % 3 == 0) for n in numbers]})
    return read_table(frame, "image_name", "target")


@pytest.mark.parametrize(
    ("suffix", "compression", "format"),
    [("", "", "JPEG"), ("", "", "PNG"), ("", "GZIP", "JPEG"), (".gz", "GZIP", "PNG"), ("", "ZLIB", "JPEG")],
)
def test_melanoma_records_without_a_table(suffix, compression, format, tmp_path):
    write(tmp_path / f"train00-4.tfrec{suffix}", melanoma([3, 1, 0, 2], format=format), compression)
    write(tmp_path / f"train01-2.tfrec{suffix}", melanoma([5, 4], format=format), compression)
    write(tmp_path / f"test00-2.tfrec{suffix}", melanoma([6, 7], labelled=False), compression)
    train, test = open_records(tmp_path / "train*"), open_records(tmp_path / "test*")
    assert (numbers_by_id(train), numbers_by_id(test)) == (named(range(6)), named([6, 7]))
    table = train.table
    assert (table.id, table.target, table.group, test.table.target) == (
        "image_name",
        "target",
        "patient_id",
        None,
    )
    assert table.frame["target"].tolist() == [1, 1, 0, 0, 1, 0]
    assert table.frame["tfrecord"].tolist() == [0, 0, 0, 0, 1, 1]
    with pytest.raises(KitError, match="mix different sets"):
        open_records(tmp_path)


def test_a_wrong_count_in_a_name_warns_and_the_table_pairs_by_id(tmp_path):
    write(tmp_path / "train00-4.tfrec", melanoma([4, 0, 2]))
    write(tmp_path / "train01-3.tfrec", melanoma([5, 1, 3]))
    with pytest.warns(KitWarning, match=r"train00-4\.tfrec' holds 3 records, not the 4 in its name"):
        records = open_records(tmp_path, table_of(range(6)))
    assert list(numbers_by_id(records).items()) == list(named(range(6)).items())
    assert records.table.frame["target"].tolist() == [1, 0, 0, 1, 0, 0]  # The table's, not the records'.


def test_table_rows_without_a_record_are_reported_and_left_out(tmp_path):
    write(tmp_path / "train00-3.tfrec", melanoma([0, 2, 9]))
    with pytest.warns(KitWarning, match="2 of 4 table rows have no record.*ISIC_1, ISIC_3"):
        assert numbers_by_id(open_records(tmp_path, table_of(range(4)), "skip")) == named([0, 2])
    with pytest.raises(KitError, match=r'2 of 4 table rows have no record.*on_missing="skip"'):
        open_records(tmp_path, table_of(range(4)))
    with pytest.raises(KitError, match="No id of the table"):
        open_records(tmp_path, table_of([20, 21]))


def test_the_reference_folds_come_from_the_file_names(tmp_path):
    for shard in range(15):
        write(tmp_path / f"train{shard:02d}-2.tfrec", melanoma([2 * shard, 2 * shard + 1]))
    write(tmp_path / "test00-1.tfrec", melanoma([40], labelled=False))
    frame = pd.DataFrame({"image_name": list(named(range(30))), "target": [0, 1] * 15})
    records = open_records(tmp_path, read_table(frame, "image_name", "target"))
    folds = make_folds(records.table, shards="tfrecord").frame.groupby("fold")["tfrecord"].agg(set)
    assert folds.tolist() == [{0, 9, 11}, {5, 8, 13}, {1, 2, 14}, {4, 7, 10}, {3, 6, 12}]


def test_isic_2019s_patient_minus_one_is_not_one_patient(tmp_path):
    for shard in range(4):
        rows = melanoma([2 * shard, 2 * shard + 1], patient_id=-1, width=600, height=450)
        write(tmp_path / f"train{shard:02d}-2.tfrec", rows)
    even = open_records(tmp_path / "train?[02468]-*.tfrec")
    assert numbers_by_id(even) == named([0, 1, 4, 5])
    assert even.table.frame["tfrecord"].tolist() == [0, 0, 2, 2]
    assert len(set(group_keys(even.table))) == 4


def test_malignant_records_open_alone_but_not_on_top_of_those_they_repeat(tmp_path):
    write(tmp_path / "melanoma/train00-4.tfrec", melanoma(range(4)))
    write(tmp_path / "malignant/train00-2.tfrec", melanoma([1, 3]))
    write(tmp_path / "malignant/train15-1.tfrec", melanoma([9]))
    assert label_matrix(open_records(tmp_path / "malignant").table).tolist() == [[1]] * 3
    with pytest.raises(KitError, match="2 ids have more than one record: ISIC_1, ISIC_3"):
        open_records([tmp_path / "melanoma", tmp_path / "malignant"])


def test_flowers(tmp_path):
    rows = [{"image": numbered(n, "JPEG"), "id": f"00{n}e1", "class": 103 - 30 * n} for n in range(4)]
    records = open_records(write(tmp_path / "00-224x224-4.tfrec", rows))
    assert numbers_by_id(records) == {f"00{n}e1": n for n in range(4)}
    assert (records.table.task, records.table.frame["class"].tolist()) == ("multiclass", [103, 73, 43, 13])


def test_cassava(tmp_path):
    rows = [{"image": numbered(n, "JPEG"), "image_name": f"10{n}.jpg", "target": n} for n in range(5)]
    write(tmp_path / "ld_train00-5.tfrec", rows)
    assert open_records(tmp_path).table.classes == ("0", "1", "2", "3", "4")
    table = read_table(pd.DataFrame({"image_id": [104, "101.jpg"]}), "image_id")
    assert numbers_by_id(open_records(tmp_path, table)) == {"104": 4, "101.jpg": 1}


def test_ranzcr(tmp_path):
    names = [
        f"{tube} - {state}"
        for tube in ("CVC", "ETT", "NGT")
        for state in ("Abnormal", "Borderline", "Normal")
    ]
    names = sorted([*names, "NGT - Incompletely Imaged", "Swan Ganz Catheter Present"])
    labels = np.random.default_rng(0).integers(0, 2, (5, 11)).tolist()
    rows = [
        {
            "image": numbered(n, "JPEG"),
            "StudyInstanceUID": f"1.2.826.{n}",
            **dict(zip(names, row, strict=True)),
        }
        for n, row in enumerate(labels)
    ]
    records = open_records(write(tmp_path / "00-5.tfrec", rows))
    assert numbers_by_id(records) == {f"1.2.826.{n}": n for n in range(5)}
    assert (records.table.target, label_matrix(records.table).tolist()) == (tuple(names), labels)


def test_records_without_ids_are_named_by_file_and_position(tmp_path):
    for shard in range(2):
        write(tmp_path / f"train.tfrecord-0000{shard}-of-00002", [{"image": numbered(shard), "label": shard}])
    assert numbers_by_id(open_records(tmp_path)) == {"train-00000-of-00002-0": 0, "train-00001-of-00002-0": 1}


def test_the_real_cifar_file(real_data):
    tf = tensorflow()
    file = real_data / "formats/tfrecord/cifar10_test.tfrecord"
    stored = [
        tf.train.Example.FromString(row.numpy()).features.feature for row in tf.data.TFRecordDataset(file)
    ]
    records = open_records(file)
    images = stored_images(records).read(range(len(records)))
    assert images == [row["image"].bytes_list.value[0] for row in stored]
    assert records.table.frame["label"].tolist() == [row["label"].int64_list.value[0] for row in stored]
    assert (len(records.table.classes), Image.open(io.BytesIO(images[0])).size) == (10, (32, 32))


@pytest.mark.parametrize(
    ("compression", "damage", "message"),
    [
        ("", lambda data: data[:-9], "record 3: truncated"),
        ("", lambda data: data.replace(b"ISIC_1", b"ISIC_7"), "record 2: its checksum is wrong"),
        ("", lambda data: b"<html>Sign in to download</html>", "record 1"),
        ("", lambda data: struct.pack("<Q", 2**40) + data[8:], f"the limit is {limits.MAX_RECORD_BYTES:,}"),
        ("GZIP", lambda data: data[:-30], "record"),
        ("ZLIB", lambda data: data[:-3], "truncated"),
    ],
)
def test_a_damaged_record_names_its_file(compression, damage, message, tmp_path):
    write(tmp_path / "train00-1.tfrec", melanoma([9]))
    file = write(tmp_path / "train01-3.tfrec", melanoma(range(3)), compression)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(KitError, match=rf"train01-3\.tfrec' is damaged.*{message}"):
        open_records(tmp_path)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_record_over_the_limit_is_refused(compression, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 100)
    with pytest.raises(KitError, match="the limit is 100"):
        open_records(write(tmp_path / "train00-1.tfrec", melanoma([0]), compression))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no records in"),
        ([{"id": "a", "photo": numbered(0)}], "no feature 'image'.*It has: id, photo"),
        ([{"id": "a", "image": bytes(192)}], "not raw pixels"),
        ([*melanoma([0]), *melanoma([1], image=bytes(192))], "record 2 .*not raw pixels"),
        (
            [*melanoma([0]), *melanoma([1], image=numbered(1, "JPEG", 200)[:-200])],
            "record 2 holds a damaged JPEG",
        ),
        (  # Its Huffman table is spoilt, though its header and its end are sound.
            melanoma([0]) + melanoma([1], image=re.sub(b"(\xff\xc4...).", b"\\1\xff", numbered(1, "JPEG"))),
            "record 2 holds a damaged JPEG",
        ),
    ],
)
def test_records_without_image_files_are_refused(rows, message, tmp_path):
    with pytest.raises(KitError, match=message):
        open_records(write(tmp_path / "data.tfrec", rows))


def test_a_source_without_records_says_what_is_there(tmp_path):
    (tmp_path / "tfrecords").mkdir()
    with pytest.raises(KitError, match=r"no \.tfrec files.*holds tfrecords"):
        open_records(tmp_path)
    with pytest.raises(KitError, match="No file matches"):
        open_records(tmp_path / "train*.tfrec")


def labelled(labels, **more):
    return [
        {"image": numbered(n % 64), "id": f"a{n}", "class": label}
        | {name: one[n] for name, one in more.items()}
        for n, label in enumerate(labels)
    ]


@pytest.mark.parametrize(
    "name", ["set-train.tfrecord-00007", "train-00000-of-00001", "train.record", "train-3.tfrecords", "a.tfr"]
)
def test_other_tools_file_names(name, tmp_path):
    write(tmp_path / name, melanoma(range(2)))
    (tmp_path / f"{name}.idx").write_text("0 100")
    assert numbers_by_id(open_records(tmp_path)) == named(range(2))


def test_the_pattern_advised_for_mixed_sets_opens_one(tmp_path):
    for number, split in enumerate(["Test", "Train"]):
        write(tmp_path / f"a [1]/set-{split}.tfrecord-00000-of-00001", melanoma([number]))
    with pytest.raises(KitError) as error:
        open_records(tmp_path / "a [1]")
    assert numbers_by_id(open_records(re.search("such as '(.*?)'", str(error.value))[1])) == named([1])


def test_file_names_that_each_class_reuses_are_no_ids(tmp_path):
    rows = [{"image": numbered(n), "image/filename": f"{n // 3}.jpg", "label": n % 3} for n in range(6)]
    assert numbers_by_id(open_records(write(tmp_path / "a.tfrec", rows))) == {f"a-{n}": n for n in range(6)}


def test_all_104_classes_of_flowers(tmp_path):
    labels = np.random.default_rng(0).permutation(104).tolist()
    table = open_records(write(tmp_path / "00-224x224-104.tfrec", labelled(labels))).table
    assert (table.classes, label_matrix(table).argmax(axis=1).tolist()) == (
        tuple(map(str, range(104))),
        labels,
    )


@pytest.mark.parametrize(
    ("vectors", "task"),
    [
        (np.eye(4, dtype=int)[[2, 0, 3, 1]].tolist(), "multiclass"),
        ([[1, 1], [0, 0], [0, 1], [1, 0]], "multilabel"),
    ],
)
def test_a_vector_is_the_label_and_not_a_flag_beside_it(vectors, task, tmp_path):
    table = open_records(write(tmp_path / "a.tfrec", labelled(vectors, flipped=[0, 0, 1, 1]))).table
    assert (table.task, label_matrix(table).tolist()) == (task, vectors)
    with pytest.raises(KitError, match=r"not 0/1 vectors.*table="):
        open_records(write(tmp_path / "a.tfrec", labelled([[3, 7], [1]])))


@pytest.mark.parametrize(
    ("rows", "message", "labels"),
    [
        (labelled([1, 2]), "2 as the positive one", [[0], [1]]),
        (labelled([0, 2]), "part of the classes 0 to 2", [[1, 0, 0], [0, 0, 1]]),
    ],
)
def test_guessed_labels_warn(rows, message, labels, tmp_path):
    with pytest.warns(KitWarning, match=f"{message}.*table="):
        assert label_matrix(open_records(write(tmp_path / "a.tfrec", rows)).table).tolist() == labels


@pytest.mark.parametrize(
    "rows", [labelled([0, 1], label=[1, 0]), [{"image": numbered(n), "flipped": n} for n in range(2)]]
)
def test_a_label_that_may_be_another_feature_is_refused(rows, tmp_path):
    with pytest.raises(KitError, match=r"may be.*table="):
        open_records(write(tmp_path / "a.tfrec", rows))


@pytest.mark.parametrize("format", ["BMP", "WEBP", "TIFF", "GIF"])
def test_other_formats_reach_training(format, tmp_path):
    records = open_records(write(tmp_path / "a.tfrec", [{"image": numbered(n, format)} for n in (10, 50)]))
    pictures = Pixels(RecordImages([records]), (8, 8)).get(np.arange(2))
    np.testing.assert_allclose(np.mean(pictures, axis=(1, 2, 3)), [40, 200], atol=2)


@pytest.mark.parametrize(
    "pixels", [np.eye(8, dtype="uint16") * 1000, np.uint8(np.eye(8)[..., None] * [0, 255])]
)
def test_a_png_that_training_would_see_blank_is_refused(pixels, tmp_path):
    with pytest.raises(KitError, match=r"nearly blank.*Write new records"):
        open_records(write(tmp_path / "a.tfrec", [{"image": encoded(pixels)}]))


@pytest.mark.parametrize(
    ("shapes", "size", "fit"),
    [([(8, 8)] * 3, 8, "crop"), ([(8, 12)] * 3, (8, 12), "squash"), ([(8, 8), (8, 8), (8, 20)], 8, "squash")],
)
def test_files_are_fitted_as_training_sees_the_records(shapes, size, fit, tmp_path):
    rows = [{"image": encoded(np.zeros(shape, "uint8"))} for shape in shapes]
    found = stored_images(open_records(write(tmp_path / "a.tfrec", rows))).preprocessing
    assert (found.size, found.fit) == (size, fit)
