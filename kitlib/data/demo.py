"""Synthetic data in the layout of SIIM-ISIC 2020, generated from a seed, so that no download is needed."""

from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps

from kitlib._arguments import local_path, whole_number
from kitlib._errors import KitError, some
from kitlib._files import PathLike, explaining_write_errors, read_json, write_bytes, write_csv, write_json
from kitlib.data import limits

VERSION = 1
_MARKER = "synthetic.json"
_OUTPUTS = ("train.csv", "test.csv", "sample_submission.csv", "README.md", "jpeg")
_POSITIVE_SHARE = 0.1
_LEAST_POSITIVES = 10
_ROWS_PER_COPY = 400
_SITES = ("torso", "lower extremity", "upper extremity", "head/neck", "palms/soles", "")
_SITE_SHARES = (0.5, 0.25, 0.15, 0.06, 0.02, 0.02)
_BENIGN = ("nevus", "unknown", "seborrheic keratosis")
_BENIGN_SHARES = (0.45, 0.4, 0.15)
_README = """\
# Synthetic demo data

Everything here is synthetic. `kitlib.demo_data` drew the pictures and made up the patients from a seed.
Only the layout and the column names are those of SIIM-ISIC 2020. Scores on it say nothing about real skin.
"""
_PALE_SKIN = np.array([236, 196, 186])
_TANNED_SKIN = np.array([208, 160, 132])
_LIGHT_BROWN = np.array([182, 126, 92])
_DARK_BROWN = np.array([74, 44, 36])
_BLUE_GREY = np.array([74, 82, 112])
_RED = np.array([176, 78, 84])
_KERATIN = np.array([214, 180, 120])


def demo_data(
    out: PathLike, *, rows: int = 1200, test_rows: int = 300, size: int = 96, seed: int = 0
) -> Path:
    """Write synthetic lesion pictures and their tables, in the layout of SIIM-ISIC 2020.

    A tenth of the rows are positive, and more in very small sets. They can be learnt, but not perfectly.
    A second call with the same arguments finds the files, and writes nothing.

    Args:
        out: The folder to write to.
        rows, test_rows: The number of training and of test pictures.
        size: Their side, in pixels.
        seed: Another seed draws other patients.

    Returns:
        The folder, which holds train.csv, test.csv, sample_submission.csv, jpeg/train and jpeg/test.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     train = pd.read_csv(demo_data(folder, rows=120, test_rows=4, size=16) / "train.csv")
    >>> len(train), int(train["target"].sum())
    (120, 12)
    """
    folder = local_path("out", out)
    settings = {
        "rows": whole_number("rows", rows, 2, limits.MAX_DEMO_ROWS),
        "test_rows": whole_number("test_rows", test_rows, 1, limits.MAX_DEMO_ROWS),
        "size": whole_number("size", size, 8, limits.MAX_DEMO_SIZE),
        "seed": whole_number("seed", seed, 0),
    }
    tables = _tables(settings["rows"], settings["test_rows"], settings["seed"])
    if (folder / _MARKER).exists():
        complete, earlier = read_json(folder / _MARKER, "demo", VERSION, itemgetter("complete", "settings"))
        wanted = [*_pictures(folder, tables), *(folder / name for name in _OUTPUTS)]
        if complete and earlier == settings and all(file.exists() for file in wanted):
            return folder
        with explaining_write_errors(folder):
            earlier_tables = _tables(earlier["rows"], earlier["test_rows"], earlier["seed"])
            for file in _pictures(folder, earlier_tables):
                file.unlink(missing_ok=True)
    elif taken := [name for name in _OUTPUTS if (folder / name).exists()]:
        raise KitError(f"'{folder}' already holds {some(taken)}, which would be replaced. Use a new folder.")

    write_json(folder / _MARKER, "demo", VERSION, {"settings": settings, "complete": False})
    everything = pd.concat(tables.values())
    with explaining_write_errors(folder):
        for part in tables:
            (folder / "jpeg" / part).mkdir(parents=True, exist_ok=True)
        rows_by_file = zip(_pictures(folder, tables), everything.itertuples(), strict=True)
        for number, (file, row) in enumerate(rows_by_file):
            rng = np.random.default_rng([seed, number])
            scaly = row.diagnosis == "seborrheic keratosis"
            draw_lesion(rng, size, row.atypia, row.skin, scaly).save(file, quality=92)
        _plant_copies(folder / "jpeg" / "train", tables["train"])
    train, test = (table.drop(columns=["atypia", "skin"]) for table in tables.values())
    write_csv(train, folder / "train.csv")
    write_csv(test.drop(columns=["diagnosis", "benign_malignant", "target"]), folder / "test.csv")
    write_csv(test[["image_name"]].assign(target=0), folder / "sample_submission.csv")
    write_bytes(folder / "README.md", _README.encode())
    write_json(folder / _MARKER, "demo", VERSION, {"settings": settings, "complete": True})
    return folder


def _plant_copies(folder: Path, table: pd.DataFrame) -> None:
    """Real sets hold some lesions twice, which gives the audit something to find."""
    nevi = table[table["diagnosis"] == "nevus"].groupby("patient_id")["image_name"].agg(list)
    of_one_patient = nevi[nevi.map(len) > 1]
    for original, copy, *_ in of_one_patient.head(len(table) // _ROWS_PER_COPY):
        with Image.open(folder / f"{original}.jpg") as picture:
            ImageOps.mirror(picture).save(folder / f"{copy}.jpg", quality=85)


def _pictures(folder: Path, tables: dict[str, pd.DataFrame]) -> list[Path]:
    jpeg = folder / "jpeg"
    return [jpeg / part / f"{id}.jpg" for part, table in tables.items() for id in table["image_name"]]


def _tables(rows: int, test_rows: int, seed: int) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    images, patients = rng.choice(10**7, (2, rows + test_rows), replace=False)
    train = _table(rng, images[:rows], patients[:rows])
    test = _table(rng, images[rows:], patients[rows:])
    return {"train": train, "test": test}


def _table(rng: np.random.Generator, images: np.ndarray, patients: np.ndarray) -> pd.DataFrame:
    rows = len(images)
    images_per_patient = rng.integers(1, min(9, 2 + rows // 25), rows)
    patient = np.repeat(np.arange(rows), images_per_patient)[:rows]
    age = (rng.normal(50, 14, rows).clip(15, 90) / 5).round()[patient] * 5
    male = (rng.random(rows) < 0.52)[patient]

    # Older patients and men are at more risk.
    risk = 0.035 * age + 0.3 * male + rng.gumbel(size=rows)
    # Some positives must belong to different patients, or no grouped folds could be made.
    least = min(_LEAST_POSITIVES, rows // 2)
    first_rows = np.flatnonzero(np.diff(patient, prepend=-1))
    riskiest = first_rows[np.argsort(-risk[first_rows])[:least]]
    risk[riskiest] = np.inf
    positives = max(least, round(rows * _POSITIVE_SHARE))
    target = np.zeros(rows, "int64")
    target[np.argsort(-risk)[:positives]] = 1

    table = pd.DataFrame(
        {
            "image_name": [f"SYNTH_{number:07d}" for number in images],
            "patient_id": [f"IP_{number:07d}" for number in patients[patient]],
            "sex": np.where(male, "male", "female"),
            "age_approx": np.where((rng.random(rows) < 0.01)[patient], np.nan, age),
            "anatom_site_general_challenge": rng.choice(_SITES, rows, p=_SITE_SHARES),
            "diagnosis": np.where(target, "melanoma", rng.choice(_BENIGN, rows, p=_BENIGN_SHARES)),
            "benign_malignant": np.where(target, "malignant", "benign"),
            "target": target,
            # What the picture shows. The classes overlap, which caps the AUC at about 0.93.
            "atypia": rng.normal(2.1 * target, 1),
            "skin": rng.random(rows)[patient],
        }
    )
    return table.sort_values("image_name", ignore_index=True)


def draw_lesion(rng: np.random.Generator, size: int, atypia: float, tan: float, scaly: bool) -> Image.Image:
    """The higher `atypia`, the darker, the more mottled and the more ragged the lesion."""

    def noise(cells: int) -> np.ndarray:
        coarse = Image.fromarray(rng.standard_normal((cells, cells), dtype="float32"))
        return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))

    def sign() -> float:
        """How strongly one warning sign shows, from 0 to 1."""
        return float(_soft(0.9 * (atypia - 1.2 + rng.normal(0, 0.35))))

    y, x = (np.mgrid[:size, :size] + 0.5) / size * 2 - 1
    centre = complex(*rng.normal(0, 0.07, 2))
    turn = np.exp(1j * rng.uniform(0, np.pi))
    place = (x + 1j * y - centre) * turn
    distance = np.hypot(place.real, place.imag * rng.uniform(1, 1.35))
    distance /= rng.uniform(0.38, 0.56) + 0.12 * sign()
    distance += 0.05 * noise(4) + (0.02 + 0.13 * sign()) * (noise(8) + 0.5 * noise(18))

    tone = _mix(_PALE_SKIN, _TANNED_SKIN, tan) + rng.normal(0, 3, 3)
    skin = tone + (3 * noise(5) + 2 * noise(32))[..., None]
    depth = 0.05 + 0.75 * sign() + 0.22 * (1 - distance) + 0.07 * noise(28) + 0.16 * sign() * noise(7)
    lesion = _mix(_LIGHT_BROWN, _DARK_BROWN, depth.clip(-0.1, 1.2))
    lesion = _mix(lesion, _BLUE_GREY, sign() * _soft(3 * noise(6) - 1))
    lesion = _mix(lesion, _RED, 0.7 * sign() * _soft(4 * noise(6) - 4))
    if scaly:
        lesion = _mix(lesion, _KERATIN, 0.6 * _soft(5 * noise(30) - 5))
    skin = _mix(skin, _RED, rng.uniform(0, 0.2) * _soft(5 * (1.2 - distance)))
    pixels = _mix(skin, lesion, _soft(rng.uniform(9, 18) * (1 - distance)))
    light = rng.uniform(0.94, 1.04) * (1 - rng.uniform(0, 0.14) * (x**2 + y**2))
    pixels = pixels * light[..., None] + rng.normal(0, 1.5, pixels.shape)
    picture = Image.fromarray(pixels.clip(0, 255).astype("uint8"))

    if rng.random() < 0.3:
        hairs = Image.new("L", (3 * size, 3 * size))
        t = np.linspace(0, 1, 20)[:, None]
        count = rng.integers(1, 6)
        for start, bend, end in rng.uniform(-0.2, 1.2, (count, 3, 2)) * 3 * size:
            curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end
            ImageDraw.Draw(hairs).line(curve.ravel().tolist(), fill=190, width=max(1, size // 48))
        picture.paste((58, 42, 36), mask=hairs.reduce(3))
    return picture


def _soft(value: np.ndarray | float) -> np.ndarray:
    """The sigmoid: a soft step from 0 to 1."""
    return np.asarray(0.5 + 0.5 * np.tanh(value / 2))


def _mix(first: np.ndarray, second: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return np.asarray(first + (second - first) * np.asarray(share)[..., None])
