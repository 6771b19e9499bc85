import csv
import gzip
import io
import unicodedata
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest

from kitlib import KitError, KitWarning, make_folds, read_table
from kitlib.data import limits
from kitlib.data.tables.parsing import read_frame

pytestmark = pytest.mark.filterwarnings("error::kitlib.KitWarning")

IDS = ["00123", "1e5", "NA", "123", *(f"ISIC_{number}" for number in range(20))]
CLEAN = pd.DataFrame(
    {
        "image_name": IDS,
        "patient_id": [f"IP_{row // 2}" for row in range(24)],
        "size_mm": [2.5, 1250.75, np.nan, -0.25] * 6,
        "site": ["tête", "palms, soles", "a;b", 'the "back"'] * 6,
        "target": [1, 0, 0] * 8,
    }
)
TEXT = CLEAN.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)


def as_csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False, **options})


def as_xlsx(frame=CLEAN, title=None, **options):
    pytest.importorskip("openpyxl")
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as book:
        if title:
            pd.DataFrame({"Notes": ["The data is on the next sheet"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", **{"index": False, **options})
        if title:
            book.sheets["Data"]["A1"] = title
    return file.getvalue()


def as_parquet(frame=CLEAN):
    pytest.importorskip("pyarrow")
    return frame.to_parquet()


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return file.getvalue()


def labelled(negative, positive):
    return CLEAN.assign(target=np.where(CLEAN["target"], positive, negative))


FORMS = {
    "clean": lambda: TEXT,
    "semicolons": lambda: as_csv(sep=";"),
    "tabs": lambda: as_csv(sep="\t"),
    "decimal commas": lambda: as_csv(labelled(0.0, 1.0), sep=";", decimal=","),
    "quoted decimal commas": lambda: as_csv(decimal=","),
    "thousands commas": lambda: TEXT.replace("1250.75", '"1,250.75"'),
    "thousands points": lambda: as_csv(sep=";", decimal=",").replace("1250,75", "1.250,75"),
    "thousands spaces": lambda: as_csv(sep=";", decimal=",").replace("1250,75", "1\xa0250,75"),
    "full-width digits": lambda: TEXT.replace(",2.5,", ",２．５,").replace("IP_1,", "IP_１,", 1),
    "spreadsheet errors": lambda: as_csv(na_rep="#DIV/0!"),
    "NA for missing": lambda: as_csv(na_rep="NA"),
    "all quoted": lambda: as_csv(quoting=csv.QUOTE_ALL),
    "BOM": lambda: TEXT.encode("utf-8-sig"),
    "UTF-16": lambda: as_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "separate accents": lambda: unicodedata.normalize("NFD", TEXT),
    "CRLF": lambda: TEXT.replace("\n", "\r\n"),
    "CR": lambda: TEXT.replace("\n", "\r"),
    "no last newline": lambda: TEXT.rstrip(),
    "blank rows": lambda: "\n" + TEXT.replace("\n", "\n\n,,,,\n  \n", 3) + ",,,,\n",
    "title": lambda: "Lesions, exported in May\n\n" + TEXT,
    "padded title": lambda: "Lesions;;;;\n;;;;\n" + as_csv(sep=";"),
    "sep line": lambda: "sep=;\n" + as_csv(sep=";"),
    "spaces in the header": lambda: " " + HEADER.replace(",", " , ") + " \n" + BODY,
    "spaces in cells": lambda: (
        TEXT.replace(",IP_", " , IP_").replace(",2.5,", ", 2.5 ,").replace("\n", " \n")
    ),
    "letter case": lambda: as_csv(CLEAN.rename(columns={"image_name": "Image_Name", "target": "TARGET"})),
    "unnamed index": lambda: as_csv(index=True),
    "index saved twice": lambda: as_csv(CLEAN.reset_index(names="Unnamed: 0"), index=True),
    "trailing delimiters": lambda: TEXT.replace("\n", ",\n"),
    "labels 0.0 and 1.0": lambda: as_csv(labelled(0.0, 1.0)),
    "labels True and False": lambda: as_csv(labelled(False, True)),
    "labels TRUE and FALSE": lambda: as_csv(labelled("FALSE", "TRUE")),
    "labels as words": lambda: as_csv(labelled("benign", "Malignant")),
    "gzip": lambda: gzip.compress(TEXT.encode()),
    "zip": lambda: zipped(train=TEXT),
    "xlsx": as_xlsx,
    "xlsx with notes, a title and an index": lambda: as_xlsx(title="Lesions", startrow=2, index=True),
    "Parquet": as_parquet,
    "Parquet indexed by id": lambda: as_parquet(CLEAN.set_index("image_name")),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        file = tmp_path / "train.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return save


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_values_and_folds(form, saved):
    expected = make_folds(read_table(CLEAN, "image_name", "target", "patient_id"), k=3).frame["fold"]
    table = make_folds(read_table(saved(FORMS[form]()), "image_name", "target", "patient_id"), k=3)
    assert table.ids.tolist() == IDS
    pd.testing.assert_frame_equal(table.frame, CLEAN.assign(fold=expected), check_dtype=False)
    assert (table.frame["size_mm"].dtype, table.frame["target"].dtype) == ("float64", "int64")


def test_ids_that_all_look_like_numbers_stay_text(saved):
    assert read_table(saved("id\n00123\n1e5\n123\n1.50\n"), "id").ids.tolist() == [
        "00123",
        "1e5",
        "123",
        "1.50",
    ]


def test_xlsx_ids_keep_the_zeros_that_the_sheet_shows(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["id"], [123], [4]):
        book.active.append(row)
    book.active["A2"].number_format = "00000"
    book.save(tmp_path / "ids.xlsx")
    assert read_table(tmp_path / "ids.xlsx", "id").ids.tolist() == ["00123", "4"]


def test_quotes_and_line_breaks_within_cells(saved):
    frame = read_frame(saved('id,a,b\n"p","two,\n\nlines",x\nq,5" wide,3" long\nr,"",",""x"","\n'))
    assert frame.fillna("").to_numpy().tolist() == [
        ["p", "two,\n\nlines", "x"],
        ["q", '5" wide', '3" long'],
        ["r", "", ',"x",'],
    ]


def test_floats_are_read_exactly_and_quietly(saved):
    values = np.random.default_rng(0).random(500) ** 8
    file = saved(pd.DataFrame({"id": range(500), "pred": values}).to_csv(index=False))
    with warnings.catch_warnings(action="error"):
        assert read_frame(file)["pred"].tolist() == values.tolist()


def test_a_comma_before_three_digits_is_decimal_only_between_semicolons(saved):
    assert read_frame(saved("id;mm\na;1,250\nb;7\n"))["mm"].tolist() == [1.25, 7]
    with pytest.warns(KitWarning, match="'mm'.*'1,250' may mark decimals or thousands"):
        assert read_frame(saved('id,mm\na,"1,250"\nb,7\n'))["mm"].tolist() == ["1,250", "7"]


def test_a_word_among_numbers_is_named(saved):
    with pytest.warns(KitWarning, match=r"'age' holds numbers, but stays text because of row 3 \(about 40\)"):
        assert read_frame(saved("id,age\na,35\nb,about 40\nc,45\n"))["age"].tolist() == [
            "35",
            "about 40",
            "45",
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,y\n", "no rows below its header"),
        ("name,y\na,1\n", "no column 'id'.*Choose from: 'name', 'y'"),
        ("id,y,y\na,1,0\n", "Two columns .* named 'y'"),
        ("id,age,y\na,40,1\nb,0\n", "row 3 has 2 cells where the header has 3"),
        ("id,site,y\na,back,0\nb,palms, soles,1\n", "row 3 has 4 cells where the header has 3"),
        ('id,size,y\na,2,0\nb,5" by,3",1\n', "row 3 has 4 cells where the header has 3"),
        ('id,y\na,1\nb,"0\nc,1\n', "unclosed quote"),
        ('id,site,y\na,torso,0\nb,",1\nc,head,1\nd,",0\n', "row 3 has a lone quote.*rows 3 to 5"),
        (b"id,y\na1\0,0\nb,1\nc,1\n", "line 2 holds a NUL"),
        ("id,y\na,1\nid,y\nb,0\n", "row 3 repeats the header"),
        ("Title\n\nid,y\na,1\n\nb,\n", "label is missing in row 6"),
        ("id,y\na,1\n,0\n", "id 'id' is missing in row 3"),
        ("id,y\na,1\nb,0\na.jpg,0\n", r"duplicate ids: row 2 \(a\), row 4 \(a.jpg\)"),
        ("id,y\na,1\nb,0\nc,1\nd,1\ne,0\nTotal,3\n", "the last row, 'Total', seems to sum up"),
        ("id,y\na,1\nb,0\nc,1\nd,1\ne,0\nf,3\n", r"a third only in row 7 \(3\)"),
        ("alder,tree\nbirch,tree\nrose,shrub\n", "seems to have no header"),
        ("0,1\n1,0\n2,1\n", "seems to have no header"),
        ("id,y\nберёза,1\nольха,0\n".encode("cp1251"), "encoding="),
        ("id,y,fold\na,1,0\nb,0,one\n", r"no fold number in row 3 \(one\)"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(99), "is not a table"),
        (gzip.compress(TEXT.encode(), mtime=0)[:60], "cannot be read"),
        (zipped(train=TEXT, test=TEXT), "a zip of train, test, not one table"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_by_name(content, message, saved):
    with pytest.raises(KitError, match=message) as error:
        read_table(saved(content), "id", "y")
    assert "train.csv" in str(error.value)


def test_a_missing_file_and_an_address_are_refused(tmp_path):
    with pytest.raises(KitError, match="does not exist"):
        read_table(tmp_path / "none.csv", "id")
    with pytest.raises(KitError, match="local files only"):
        read_table("file:///none.csv", "id")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_table_over_the_limit_is_refused(pack, saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 500)
    with pytest.raises(KitError, match="more than 500 bytes"):
        read_table(saved(pack(TEXT.encode())), "image_name")


def test_the_isic_2024_metadata(real_data):
    table = read_table(real_data / "isic2024/test-metadata.csv", "isic_id", group="patient_id")
    assert table.frame.loc[0, ["isic_id", "age_approx", "tbp_lv_A"]].tolist() == [
        "ISIC_0015657",
        45,
        22.80433,
    ]


def test_an_encoding_that_does_not_show_itself_is_asked_for_and_the_remedy_works(saved):
    file = saved(TEXT.encode("cp1252"))
    with pytest.raises(KitError, match='encoding="cp1252"'):
        read_table(file, "image_name")
    pd.testing.assert_frame_equal(
        read_table(file, "image_name", encoding="cp1252").frame, CLEAN, check_dtype=False
    )


@pytest.mark.parametrize("encoding", ["utf_16_be", "utf_16_le"])
def test_utf_16_needs_no_mark(encoding, saved):
    pd.testing.assert_frame_equal(
        read_table(saved(TEXT.encode(encoding)), "image_name").frame, CLEAN, check_dtype=False
    )


@pytest.mark.filterwarnings("error::kitlib.KitWarning")
@pytest.mark.parametrize("name", ["€", "±±±", "Ã©", "猫"])
def test_sound_utf_8_is_never_taken_for_another_encoding(name, saved):
    assert read_frame(saved(f"{name},y\na,1\n".encode())).columns.tolist() == [name, "y"]


def test_any_other_encoding_can_be_named(saved):
    file = saved("id,site\na,спина\n".encode("cp1251"))
    assert read_frame(file, encoding="cp1251")["site"].tolist() == ["спина"]
    for wrong in ("utf-8", "latin-99", 8):
        with pytest.raises(KitError, match=f'be read with encoding="?{wrong}'):
            read_frame(file, encoding=wrong)


def test_a_wrapped_header_cell_reads_as_in_a_workbook(saved):
    frame = pd.DataFrame({"id": list("abc"), "age\n(years)": 45, "y": [0, 1, 0]})
    for content in (as_csv(frame), as_csv(frame, sep=";"), as_xlsx(frame)):
        assert read_table(saved(content), "id", "y").frame.columns.tolist() == ["id", "age (years)", "y"]


def test_the_other_columns_settle_what_a_mark_before_three_digits_means(saved):
    assert read_frame(saved("id;a;b\nx;1.250;2,5\ny;980;3\nz;12.400;\n"))["a"].tolist() == [1250, 980, 12400]
    assert read_frame(saved("id;a;b\nx;1.250;2.5\ny;980;3\n"))["a"].tolist() == [1.25, 980]
    assert read_frame(saved("id;a;b\nx;1,250;2.5\ny;980;3\n"))["a"].tolist() == [1250, 980]
    assert read_frame(saved("id,a\nx,1.250\ny,980\n"))["a"].tolist() == [1.25, 980]
    with pytest.raises(KitError, match=r"'1\.250' may mark decimals or thousands"):
        read_frame(saved("id;a\nx;1.250\ny;980\n"))
    table = read_table(saved("id;a;b\nx;1.250;2,5\ny;980;3\n"), "id", "a", task="regression")
    assert table.frame["a"].tolist() == [1250, 980]
    sheet = as_xlsx(pd.DataFrame({"id": ["x"], "a": [1.125], "b": ["2,5"]}))
    assert read_frame(saved(sheet)).loc[0].tolist() == ["x", 1.125, 2.5]


def test_quotes_that_may_be_stray_are_named(saved):
    with pytest.raises(KitError, match="one row of rows 2 to 4"):
        read_frame(saved('id,site,y\na,"big,0\nb,head,1\nc,5",1\nd,arm,0\n'))


@pytest.mark.parametrize(
    "ids", [["IMG_07", "IMG_08", "IMG_9"], ["000c1434d8d7", "001639a390f0", "0024cdab0c1e"], ["7", "80", "9"]]
)
def test_a_file_without_a_header_is_refused_and_both_remedies_work(ids, saved):
    text = "".join(
        f"{id},{label}\n" for id, label in zip(ids, ["benign", "malignant", "benign"], strict=True)
    )
    file = saved(text)
    for names in (("id", "y"), (ids[0], "benign")):
        with pytest.raises(KitError, match="seems to have no header"):
            read_table(file, *names)
    assert read_table(pd.read_csv(file, names=["id", "y"], dtype=str), "id", "y").ids.tolist() == ids
    assert read_table(saved(f"id,y\n{text}"), "id", "y").ids.tolist() == ids


@pytest.mark.parametrize("below", ["Total,,6", "Grand Total:,,6\nAverage,,3", ",Summe,6"])
def test_a_spreadsheets_summary_rows_are_left_out(below, saved):
    table = read_table(saved(f"id,site,y\n1,arm,2\n2,leg,4\n{below}\n"), "id", "y", task="regression")
    assert table.frame.to_numpy().tolist() == [["1", "arm", 2], ["2", "leg", 4]]


def test_several_sheets_with_the_columns_are_refused(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "train.xlsx") as book:
        for name in ("May", "June"):
            CLEAN.to_excel(book, sheet_name=name)
    with pytest.raises(KitError, match=r"several sheets.*sheet_name="):
        read_table(tmp_path / "train.xlsx", "image_name")


def test_columns_named_by_numbers_are_a_header(saved):
    assert read_frame(saved("id,0,1\n7,0,1\n8,1,0\n")).shape == (2, 3)


@pytest.mark.parametrize("seed", range(120))
def test_a_random_table_saved_in_a_random_way_reads_the_same(seed, saved):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, encoding = pick(2, 5, 40), pick("utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
    words = ["tête", "€5 off", "µm ±2°", "a, b", "a;b", "x|y", '5" wide', "=A1", "one\n\ntwo three", "Ærø"]
    words += ["猫", "кот", "😀"] * (encoding != "cp1252")
    name = pick("00{}", "{}e5", "ISIC_{}", "{:032x}", "1.2.{}", "é {}")
    frame = pd.DataFrame(
        {
            "id": [name.format(number) for number in rng.choice(10**9, count, replace=False)],
            "number": (rng.normal(size=count) * 10.0 ** rng.integers(-6, 9)),
            "rounded": np.where(rng.random(count) < 0.2, np.nan, rng.uniform(-99, 99, count).round(3)),
            "whole": rng.integers(-5, 10**6, count),
            "Größe": [pick(*words) for _ in range(count)],
        }
    )
    frame = frame[rng.permutation(frame.columns)]
    sep, end = pick(",", ";", "\t", "|"), pick("\n", "\r\n")
    options = {"quoting": pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), "na_rep": pick("", "NA", "#N/A")}
    text = as_csv(
        frame, sep=sep, decimal=pick(".", ","), lineterminator=end, index=pick(True, False), **options
    )
    data = (pick("", end, f"Export of May{end}{end}", f"sep={sep}{end}") + text).encode(encoding)
    named = encoding if encoding == "cp1252" else None
    table = read_table(saved(pick(bytes, gzip.compress)(data)), "id", encoding=named)
    pd.testing.assert_frame_equal(table.frame, frame, check_dtype=False, check_exact=True)
