"""Small pictures whose content tells which id they belong to."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kitlib import read_table
from kitlib.data.records.records import stored_images


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def numbered(number, format="PNG", side=8):
    """A grey picture that shows a number from 0 to 63, also after resizing and JPEG."""
    return encoded(np.full((side, side, 3), 4 * number, "uint8"), format)


def number_in(data):
    return round(np.asarray(Image.open(io.BytesIO(data))).mean() / 4)


def numbers_by_id(records):
    return dict(
        zip(records.ids, map(number_in, stored_images(records).read(range(len(records)))), strict=True)
    )


def numbered_set(folder, count):
    """Writes img00.png, img01.png, ... and returns their table, in which every third row is positive."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = np.arange(count)
    frame = pd.DataFrame(
        {"id": [f"img{n:02d}" for n in numbers], "y": numbers % 3 == 0, "patient": numbers // 2}
    )
    for number, id in enumerate(frame["id"]):
        (folder / f"{id}.png").write_bytes(numbered(number))
    return read_table(frame, "id", "y", "patient")


def dicom_file(pixels, photometric, bits=8, jpeg=False, **elements):
    pydicom = pytest.importorskip("pydicom")
    dicom = pydicom.Dataset()
    dicom.SOPClassUID, dicom.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2.3"
    dicom.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else photometric, bits)
    dicom.PhotometricInterpretation = photometric
    if jpeg:
        dicom.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dicom.PixelData = pydicom.encaps.encapsulate(
            [encoded(pixels, "JPEG", quality=95, subsampling="4:2:2")]
        )
    elif photometric == "YBR_FULL_422":
        y, cb, cr = np.asarray(Image.fromarray(pixels).convert("YCbCr")).reshape(-1, 3).T
        dicom.PixelData = np.column_stack([y[::2], y[1::2], cb[::2], cr[::2]]).tobytes()
    dicom.update(elements)
    file = io.BytesIO()
    dicom.save_as(file, enforce_file_format=True)
    return file.getvalue()
