"""Crops from the table."""

import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.data.images.decoding import decode_image
from kitlib.data.records.records import stored_images
from kitlib.inputs.new_images import opened


def boxed(image, row):
    return image.crop((row["left"], 0, row.left + 8, 8))


@pytest.fixture
def write(tmp_path):
    """The left half of each picture is black, and the right half white."""
    picture = Image.new("RGB", (16, 8))
    picture.paste("white", (8, 0, 16, 8))
    for id in "abcd":
        picture.save(tmp_path / f"{id}.png")

    def write(preprocess=boxed, **columns):
        table = kit.read_table(pd.DataFrame({"id": list("abcd"), **columns}), "id")
        return kit.write_records(table, tmp_path, tmp_path / "out", 8, shard_size=1, preprocess=preprocess)

    return write


def greys(images):
    return [decode_image(one).getpixel((4, 4))[0] for one in images.read(pd.RangeIndex(4).to_numpy())]


def test_a_changed_box_rewrites_its_record_and_new_folds_rewrite_none(write, tmp_path):
    def stamps():
        return {file.name: file.stat().st_ino for file in tmp_path.glob("out/*.tfrec")}

    assert greys(stored_images(write(left=[0, 8, 0, 8]))) == [0, 255, 0, 255]
    before = stamps()
    assert greys(stored_images(write(left=[8, 8, 0, 8], fold=[0, 1, 0, 1]))) == [255, 255, 0, 255]
    assert len(before.items() - stamps().items()) == 1


def test_a_hidden_test_set_is_cropped_by_its_own_table(write, tmp_path):
    trained_on = stored_images(write(left=0)).preprocessing
    hidden = pd.DataFrame({"id": list("dcba"), "left": [8, 0, 0, 8]})
    with opened(kit.read_table(hidden, "id"), tmp_path, trained_on, boxed, fill=True) as (_, images):
        assert greys(images) == [255, 0, 0, 255]
    with (
        opened(kit.read_table(hidden[["id"]], "id"), tmp_path, trained_on, boxed, fill=True) as (_, images),
        pytest.raises(kit.KitError, match=r"On the image of d, .*KeyError\('left'\).*add it to this table"),
    ):
        greys(images)


def test_a_second_parameter_with_a_default_is_not_the_row(write):
    records = write(lambda image, left=8: image.crop((left, 0, left + 8, 8)), left=0)
    assert greys(stored_images(records)) == [255] * 4
