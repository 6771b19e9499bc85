"""Kaggle's folders under a temporary root, and small stand-ins for what people attach there."""

import io
import shutil

import h5py
import pandas as pd
from PIL import Image

import kitlib as kit
from kitlib._optional import tensorflow

SIIM = "competitions/siim-isic-melanoma-classification"
QUICK = {"backbone": "tiny", "size": 16, "batch_size": 2, "epochs": 1, "augment": "none", "tta": 1}


def make_siim(folder):
    """The demo data has SIIM-ISIC 2020's layout, so without its marker it is taken for that."""
    kit.demo_data(folder, rows=60, test_rows=21, size=24)
    (folder / "synthetic.json").unlink()
    (folder / "README.md").unlink()
    for part in ("train", "test"):  # Where the competition has its DICOM files.
        (folder / part).mkdir()
        (folder / part / "ISIC_0000000.dcm").write_bytes(b"not to be read")
    return folder


def attach(root, place, source=None):
    folder = root / "input" / place
    if source is None:
        folder.mkdir(parents=True)
    else:
        shutil.copytree(source, folder)
    return folder


def public_records(folder, siim, size, *, tables=False, parts=("train", "test"), prefix=""):
    """Records as the public melanoma-NxN sets have them, written with plain TensorFlow."""
    tf = tensorflow()
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts:
        frame = pd.read_csv(siim / f"{part}.csv")
        for number, rows in enumerate((frame[::2], frame[1::2])):
            with tf.io.TFRecordWriter(str(folder / f"{part}{number:02d}-{len(rows)}.tfrec")) as writer:
                for row in rows.itertuples():
                    jpeg, example = io.BytesIO(), tf.train.Example()
                    with Image.open(siim / "jpeg" / part / f"{row.image_name}.jpg") as picture:
                        picture.resize((size, size)).save(jpeg, "JPEG")
                    feature = example.features.feature
                    feature["image"].bytes_list.value.append(jpeg.getvalue())
                    feature["image_name"].bytes_list.value.append((prefix + row.image_name).encode())
                    feature["patient_id"].int64_list.value.append(int(row.patient_id[3:]))
                    feature["anatom_site_general_challenge"].int64_list.value.append(0)
                    if part == "train":
                        feature["target"].int64_list.value.append(row.target)
                    writer.write(example.SerializeToString())
        if tables:
            shutil.copy(siim / f"{part}.csv", folder)
    return folder


def make_isic_2024(folder, siim):
    """The same pictures as ISIC 2024 lays them out: an HDF5 file and a metadata table for each set."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "test"):
        frame = pd.read_csv(siim / f"{part}.csv").rename(columns={"image_name": "isic_id"})
        frame = frame.filter(["isic_id", "patient_id", "age_approx", "sex", "target"]).assign(tbp_lv_A=20.0)
        frame.to_csv(folder / f"{part}-metadata.csv", index=False)
        with h5py.File(folder / f"{part}-image.hdf5", "w") as file:
            for id in frame["isic_id"]:
                file[id] = memoryview((siim / "jpeg" / part / f"{id}.jpg").read_bytes())
    frame[["isic_id"]].assign(target=0.3).to_csv(folder / "sample_submission.csv", index=False)
    return folder


def check_submission(file, sample):
    submission, sample = pd.read_csv(file), pd.read_csv(sample)
    assert list(submission.columns) == list(sample.columns)
    assert submission.iloc[:, 0].tolist() == sample.iloc[:, 0].tolist()
    assert submission["target"].between(0, 1).all()
    return submission
