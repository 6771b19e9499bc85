"""Small synthetic data in the layouts of eight competitions. Each function fills a folder, and returns it."""

import io

import numpy as np
import pandas as pd
from PIL import Image

from kitlib._optional import tensorflow

ROWS, TEST_ROWS = 60, 12
# What each picture shows: red, green or blue. No shift or reversal of the test rows gives the same again.
KIND = np.array([*np.arange(ROWS) % 3, 0, 1, 2, 2, 0, 1, 1, 1, 0, 2, 0, 2])
IDS = [f"{number * 7919 % 10007:06x}f" for number in range(ROWS + TEST_ROWS)]
TRAIN, TEST = slice(ROWS), slice(ROWS, None)


def picture(row):
    return Image.new("RGB", (20, 24), tuple((40 + row + 140 * np.eye(3, dtype=int)[KIND[row]]).tolist()))


def fill(folder, paths, **tables):
    for row, path in enumerate(paths):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        picture(row).save(folder / path)
    for name, frame in tables.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


def split(train, test, suffix=".jpg"):
    return [f"{train if row < ROWS else test}/{id}{suffix}" for row, id in enumerate(IDS)]


def aptos(folder):
    rows = pd.DataFrame(
        {"id_code": IDS, "diagnosis": np.array([0, 2, 4])[KIND] + (np.arange(len(IDS)) % 12 < 2)}
    )
    tables = {
        "train": rows[TRAIN],
        "test": rows[TEST][["id_code"]],
        "sample_submission": rows[TEST].assign(diagnosis=0),
    }
    return fill(folder, split("train_images", "test_images", ".png"), **tables)


def pawpularity(folder):
    rows = pd.DataFrame(
        {"Id": IDS, "Eyes": KIND % 2, "Pawpularity": 5 + 40 * KIND + np.arange(len(IDS)) % 11}
    )
    sample = rows[TEST][["Id"]].assign(Pawpularity=67.75)
    return fill(
        folder,
        split("train", "test"),
        train=rows[TRAIN],
        test=rows[TEST][["Id", "Eyes"]],
        sample_submission=sample,
    )


def csiro(folder):
    paths, names = (
        split("train", "test"),
        ["Dry_Clover_g", "Dry_Dead_g", "Dry_Green_g", "Dry_Total_g", "GDM_g"],
    )
    rows = pd.DataFrame(
        {
            "sample_id": f"{id}__{name}",
            "image_path": path,
            "target_name": name,
            "target": 2.5 + 9 * kind * (1 + place),
        }
        for id, path, kind in zip(IDS, paths, KIND, strict=True)
        for place, name in enumerate(names)
    )
    train, test = rows[: 5 * ROWS], rows[5 * ROWS :].drop(columns="target")
    return fill(
        folder, paths, train=train, test=test, sample_submission=test[["sample_id"]].assign(target=0.0)
    )


def rsna(folder):
    number = np.arange(len(IDS))
    rows = pd.DataFrame(
        {"patient_id": 100 + number // 6, "image_id": 5000 + number, "laterality": np.where(KIND, "R", "L")}
    )
    test = rows[TEST].assign(prediction_id=rows["patient_id"].astype(str) + "_" + rows["laterality"])
    paths = [
        f"{'train' if row.Index < ROWS else 'test'}_images/{row.patient_id}/{row.image_id}.png"
        for row in rows.itertuples()
    ]
    sample = test[["prediction_id"]].drop_duplicates().assign(cancer=0.02)
    return fill(
        folder, paths, train=rows.assign(cancer=(KIND == 0) * 1)[TRAIN], test=test, sample_submission=sample
    )


def milk10k(folder):
    """Two pictures of each lesion, of which the first shows its class."""
    number = np.arange(len(IDS))
    slots = np.where(number % 2, "dermoscopic", "close-up")
    rows = pd.DataFrame(
        {"isic_id": IDS, "lesion_id": [f"L{row // 2}" for row in number], "image_type": slots}
    )
    train = rows.assign(dx=np.array(["BCC", "MEL", "NV"])[KIND[number - number % 2]])[TRAIN]
    sample = rows[TEST][["lesion_id"]].drop_duplicates().assign(dx="NV")
    return fill(folder, split("train", "test"), train=train, test=rows[TEST], sample_submission=sample)


def dog_breed(folder):
    rows = pd.DataFrame({"id": IDS, "breed": np.array(["pug", "akita", "chow"])[KIND]})
    sample = rows[TEST][["id"]].assign(akita=1 / 3, chow=1 / 3, pug=1 / 3)
    return fill(folder, split("train", "test"), labels=rows[TRAIN], sample_submission=sample)


def isic_2019(folder):
    rows = pd.DataFrame(np.eye(4)[KIND], columns=["MEL", "NV", "BCC", "UNK"])
    rows.insert(0, "image", IDS)
    return fill(
        folder,
        split("train", "test"),
        ground_truth=rows[TRAIN],
        sample_submission=rows[TEST].assign(MEL=0.0, NV=0.0, BCC=0.0),
    )


def plant_pathology(folder):
    rows = pd.DataFrame(
        {"image": [f"{id}.jpg" for id in IDS], "labels": np.array(["healthy", "rust complex", "scab"])[KIND]}
    )
    return fill(
        folder,
        split("train_images", "test_images"),
        train=rows[TRAIN],
        sample_submission=rows[TEST].assign(labels="healthy"),
    )


def flowers(folder):
    tf = tensorflow()
    for part, rows in {"train": range(45), "val": range(45, ROWS), "test": range(ROWS, len(IDS))}.items():
        (place := folder / "tfrecords-jpeg-16x16" / part).mkdir(parents=True)
        with tf.io.TFRecordWriter(str(place / f"00-16x16-{len(rows)}.tfrec")) as writer:
            for row in rows:
                picture(row).resize((16, 16)).save(jpeg := io.BytesIO(), "JPEG")
                feature = (example := tf.train.Example()).features.feature
                feature["image"].bytes_list.value.append(jpeg.getvalue())
                feature["id"].bytes_list.value.append(IDS[row].encode())
                if part != "test":
                    feature["class"].int64_list.value.append([0, 7, 103][KIND[row]])
                writer.write(example.SerializeToString())
    return fill(folder, [], sample_submission=pd.DataFrame({"id": IDS[TEST], "label": 0}))
