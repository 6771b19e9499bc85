"""Small synthetic data in the layouts of competitions. Each function fills a folder, and returns it."""

import io
import json
import shutil

import h5py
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


def milk10k_by_class(folder):
    """Both pictures of a lesion show its class, and the sample has a column for each class."""
    rows = labelled("isic_id", "dx", ("BCC", "MEL", "NV"))
    number = rows.groupby("dx").cumcount()
    rows = rows.assign(lesion_id=rows["dx"] + (number // 2).astype(str), image_type=number % 2)
    sample = rows[TEST][["lesion_id"]].drop_duplicates().assign(BCC=0.0, MEL=0.0, NV=0.0)
    tables = {"train": rows[TRAIN], "test": rows[TEST].drop(columns="dx")}
    return fill(folder, split("train", "test"), **tables, sample_submission=sample)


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


def labelled(id, target, labels=(0, 1, 0), ids=IDS):
    return pd.DataFrame({id: ids, target: np.array(labels)[KIND]})


def zipped(folder, *names):
    """Replace these files and folders by zips, as Kaggle serves them."""
    for name in names:
        shutil.make_archive(folder / name, "zip", folder, name)
        shutil.rmtree(folder / name) if (folder / name).is_dir() else (folder / name).unlink()
    return folder


def siim(folder):
    rows = labelled("image_name", "target").assign(
        patient_id=[f"IP_{row // 3}" for row in range(len(IDS))], anatom_site_general_challenge="torso"
    )
    tables = {"train": rows[TRAIN], "test": rows[TEST].drop(columns="target")}
    sample = rows[TEST][["image_name"]].assign(target=0)
    return fill(folder, split("jpeg/train", "jpeg/test"), **tables, sample_submission=sample)


def isic_2024(folder):
    rows = labelled("isic_id", "target").assign(
        patient_id=[f"IP_{row // 3}" for row in range(len(IDS))], tbp_lv_A=1.5
    )
    folder.mkdir()
    for part, own in (("train", TRAIN), ("test", TEST)):
        with h5py.File(folder / f"{part}-image.hdf5", "w") as file:
            for row in range(len(IDS))[own]:
                picture(row).save(jpeg := io.BytesIO(), "JPEG")
                file[IDS[row]] = np.void(jpeg.getvalue())
    tables = {"train-metadata": rows[TRAIN], "test-metadata": rows[TEST].drop(columns="target")}
    return fill(folder, [], **tables, sample_submission=rows[TEST][["isic_id"]].assign(target=0.3))


def cassava(folder):
    rows = labelled("image_id", "label", (0, 3, 4), [f"{id}.jpg" for id in IDS])
    paths = split("train_images", "test_images")
    return fill(folder, paths, train=rows[TRAIN], sample_submission=rows[TEST].assign(label=4))


def ranzcr(folder):
    labels = {"ETT - Abnormal": (KIND > 0) * 1, "CVC - Normal": (KIND == 1) * 1}
    rows = pd.DataFrame({"StudyInstanceUID": [f"1.2.826.{row}" for row in range(len(IDS))], **labels})
    paths = [f"{'train' if row < ROWS else 'test'}/{id}.jpg" for row, id in enumerate(rows.iloc[:, 0])]
    train = rows[TRAIN].assign(PatientID=[f"p{row // 2}" for row in range(ROWS)])
    sample = rows[TEST].assign(**dict.fromkeys(labels, 0))
    return fill(folder, paths, train=train, train_annotations=train[:3], sample_submission=sample)


def invasive_species(folder):
    """Both sets number their files from 1."""
    rows = labelled("name", "invasive", ids=[*range(1, ROWS + 1), *range(1, TEST_ROWS + 1)])
    paths = [f"{'train' if row < ROWS else 'test'}/{id}.jpg" for row, id in enumerate(rows["name"])]
    fill(folder, paths, train_labels=rows[TRAIN], sample_submission=rows[TEST].assign(invasive=0.5))
    return zipped(folder, "train_labels.csv", "sample_submission.csv")


def iwildcam_2019(folder):
    rows = labelled("id", "category_id", (0, 11, 19))
    rows = rows.assign(file_name=rows["id"] + ".jpg", location=np.arange(len(IDS)) // 6)
    tables = {"train": rows[TRAIN], "test": rows[TEST].drop(columns="category_id")}
    fill(folder, split("train_images", "test_images"), **tables)
    pd.DataFrame({"Id": IDS[TEST], "Category": 0}).to_csv(folder / "sample_submission.csv")
    return zipped(folder, "train_images", "test_images")


def seedlings(folder):
    rows = labelled("file", "species", ("Maize", "Sugar beet", "Fat Hen"), [f"{id}.png" for id in IDS])
    paths = [*("train/" + rows["species"] + "/" + rows["file"])[TRAIN], *("test/" + rows["file"])[TEST]]
    return fill(folder, paths, sample_submission=rows[TEST].assign(species="Sugar beet"))


def dogs_vs_cats(folder):
    paths = [f"train/{'dog' if KIND[row] == 1 else 'cat'}.{row}.jpg" for row in range(ROWS)]
    paths += [f"test/{row + 1}.jpg" for row in range(TEST_ROWS)]
    fill(folder, paths, sample_submission=pd.DataFrame({"id": range(1, TEST_ROWS + 1), "label": 0.5}))
    return zipped(folder, "train", "test")


def imet(folder):
    rows = labelled("id", "attribute_ids", ("13", "13 147", "147 616 813"))
    names = pd.DataFrame({"attribute_id": [13, 147], "attribute_name": ["culture", "tag"]})
    sample = rows[TEST].assign(attribute_ids="0 1 2")
    return fill(
        folder, split("train", "test", ".png"), train=rows[TRAIN], labels=names, sample_submission=sample
    )


def seti(folder):
    for row, id in enumerate(IDS):
        (place := folder / ("train" if row < ROWS else "test") / id[-2]).mkdir(parents=True, exist_ok=True)
        np.save(
            place / f"{id}.npy",
            (np.asarray(picture(row)).transpose(2, 0, 1).repeat(2, axis=0) / 64).astype("float16"),
        )
    rows = labelled("id", "target")
    return fill(folder, [], train_labels=rows[TRAIN], sample_submission=rows[TEST].assign(target=0.5))


def coco(images, ids):
    labels = [{"id": row, "image_id": ids[row], "category_id": [2, 7, 30][KIND[row]]} for row in range(ROWS)]
    return json.dumps({"images": images[TRAIN], "annotations": labels[::-1], "categories": [{"id": 2}]})


def iwildcam_2020(folder):
    images = [{"id": id, "file_name": f"{id}.jpg", "location": row // 6} for row, id in enumerate(IDS)]
    fill(folder, split("train", "test"), sample_submission=pd.DataFrame({"Id": IDS[TEST], "Category": 0}))
    (folder / "iwildcam2020_train_annotations.json").write_text(coco(images, IDS))
    (folder / "iwildcam2020_test_information.json").write_text(json.dumps({"images": images[TEST]}))
    (folder / "iwildcam2020_megadetector_results.json").write_text("{}")
    return folder


def herbarium_2022(folder):
    """The sample's ids are not the names of the files."""
    ids = [*IDS[TRAIN], *range(TEST_ROWS)]
    files = [f"{row % 2:03}/{id}.jpg" for row, id in enumerate(IDS)]
    images = [{"image_id": id, "file_name": file, "license": 0} for id, file in zip(ids, files, strict=True)]
    paths = [f"{'train' if row < ROWS else 'test'}_images/{file}" for row, file in enumerate(files)]
    fill(folder, paths, sample_submission=pd.DataFrame({"Id": ids[TEST], "Predicted": 42}))
    (folder / "train_metadata.json").write_text(coco(images, ids))
    (folder / "test_metadata.json").write_text(json.dumps(images[TEST]))
    return folder


def one_zip(folder):
    rows = labelled("Image_ID", "Label")
    tables = {
        "Train": rows[TRAIN],
        "Test": rows[TEST][["Image_ID"]],
        "SampleSubmission": rows[TEST].assign(Label=0),
    }
    return zipped(fill(folder, split("images", "images"), **tables), "images")


def retinopathy(folder):
    rows = labelled("image", "level", (0, 1, 2))
    paths = split("train", "test", ".jpeg")
    return fill(folder, paths, trainLabels=rows[TRAIN], sampleSubmission=rows[TEST].assign(level=0))


def paths_as_ids(folder):
    rows = labelled("path", "label", ("ash", "elm", "oak"), split("images", "images"))
    tables = {"train": rows[TRAIN], "test": rows[TEST][["path"]]}
    return fill(folder, rows["path"], **tables, sample_submission=rows[TEST].assign(label="ash"))


def statoil(folder):
    fill(folder, ["unused.png"], sample_submission=pd.DataFrame({"id": IDS[TEST], "is_iceberg": 0.5}))
    for part in ("train", "test"):
        (folder / f"{part}.json").write_text(json.dumps([{"id": IDS[0], "band_1": [0.5] * 9}]))
    return folder


def alaska2(folder):
    paths = [
        f"{('Cover', 'JMiPOD', 'UERD')[KIND[row]] if row < ROWS else 'Test'}/{id}.jpg"
        for row, id in enumerate(IDS)
    ]
    return fill(folder, paths, sample_submission=pd.DataFrame({"Id": IDS[TEST], "Label": 0}))
