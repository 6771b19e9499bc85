"""The reading of each column, and that the score which it leads to is the submission's."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.leaks.columns import GROUP, INPUT, NEITHER, other_columns, read_columns, without_suspects
from tests.members.fakes import FakeRun, make_test
from tests.support import LINEAR, SIZE

ROWS = 400


def made_up(seed):
    """Two tables whose labels belong to patients, the test labels, and the right use of each column."""
    random = np.random.default_rng(seed)
    patient = np.arange(2 * ROWS) // random.choice([4, 5, 8])
    y = random.permutation(np.arange(patient.max() + 1) % 2)[patient]
    is_test = np.arange(2 * ROWS) >= ROWS

    def hint():
        return np.where(random.random(2 * ROWS) < 0.15, 1 - y, y)

    def in_test(value):
        return pd.Series(hint()).mask(is_test, value)

    names = random.permutation(1000)[patient]
    spellings = [pd.Series(names), pd.Series(names).map("p{}".format), pd.Series(names).mask(names % 23 == 0)]
    kinds = {
        "useful": (INPUT, y + random.normal(size=2 * ROWS)),
        "site": (
            INPUT,
            np.where(is_test, random.choice(["A", "B"], 2 * ROWS), random.choice(["a", "b"], 2 * ROWS)),
        ),
        "shifted": (NEITHER, hint() + random.normal(0, 0.2, 2 * ROWS) + random.choice([-1, 1, 5]) * is_test),
        "later": (NEITHER, hint() + np.arange(2 * ROWS) / 100),
        "placeholder": (NEITHER, in_test(random.choice([-1, 0, np.nan]))),
        "unknown": (NEITHER, pd.Series(np.array(["low", "high"])[hint()]).mask(is_test, "unknown")),
        "copy": (NEITHER, np.where(is_test, random.permutation(y), y)),
        "near_copy": (NEITHER, np.where(is_test, random.permutation(y), y) + random.normal(0, 0.1, 2 * ROWS)),
    }
    chosen = random.permutation(list(kinds))[:5]
    columns = {"patient": spellings[seed % 3], **{name: kinds[name][1] for name in chosen}}
    frame = pd.DataFrame({"id": np.arange(2 * ROWS), "y": y, **columns})
    test = frame[ROWS:].drop(columns=["y", "patient"] if seed % 2 else "y")
    uses = {"patient": GROUP, **{name: kinds[name][0] for name in chosen}}
    return kit.read_table(frame[:ROWS], "id", "y"), kit.read_table(test, "id"), y[ROWS:], uses


def reading_of(train, test, folds=5):
    return without_suspects(read_columns(train, test, other_columns(train), folds), train)


def pair(ours, theirs, **roles):
    train = pd.DataFrame({"id": range(ROWS), "y": np.arange(ROWS) // 4 % 2} | ours)
    test = pd.DataFrame(theirs).rename_axis("id")
    return kit.read_table(train, "id", "y", **roles), kit.read_table(test, "id")


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise")
    random = np.random.default_rng(0)
    for row in range(2 * ROWS):
        Image.fromarray(random.integers(256, size=(SIZE, SIZE, 3), dtype="uint8")).save(folder / f"{row}.bmp")
    table = kit.read_table(pd.DataFrame({"id": range(2 * ROWS)}), "id")
    return kit.write_records(table, folder, folder / "records", SIZE).files


def test_each_column_of_many_made_up_tables_gets_its_right_use():
    for seed in range(24):
        train, test, _, uses = made_up(seed)
        assert {name: column.use for name, column in reading_of(train, test).columns.items()} == uses, seed


@pytest.mark.slow
@pytest.mark.program
@pytest.mark.parametrize("seed", range(4))
def test_over_pictures_of_noise_the_reported_score_is_the_submissions(seed, noise, one_small_probe, tmp_path):
    train, test, truth, uses = made_up(seed)
    sets = [kit.open_records(noise, table) for table in (train, test)]
    entry = kit.baseline(*sets, tmp_path, "auc", backbone="tiny", sample=test.frame[["id"]].assign(y=0.5))
    real = kit.score(truth, pd.read_csv(tmp_path / "submission.csv")["y"])
    assert abs(entry.score - real) < 0.12  # Any one of the traps would part them by 0.3.
    assert (real > 0.65) == ("useful" in uses)


@pytest.mark.parametrize("theirs", [["p900", "p901", "p902"], ["p0", "p0", "p1"], [None] * 3])
def test_a_stub_does_not_make_the_patient_an_input(theirs):
    ours = {"patient": [f"p{row // 4}" for row in range(ROWS)], "site": ["a", "b", "c", "d", "e"] * 80}
    found = reading_of(*pair(ours, {"patient": theirs, "site": ["a", "a", "new"]}))
    assert (found.used_as(GROUP), found.used_as(INPUT)) == (["patient"], ["site"])


def test_the_widest_new_column_is_the_group_and_a_diagnosis_is_none():
    row = np.arange(ROWS)
    ours = {"lesion": row // 2, "patient": row // 4, "dx": np.where(row // 4 % 2, 0, 1 + row // 8 % 9)}
    found = reading_of(*pair(ours, {"lesion": 1000 + row // 2, "patient": 1000 + row // 4}))
    assert (found.groups.kept, found.groups.split, found.used_as(INPUT)) == (["patient"], [], [])


def test_patients_whom_the_test_set_shares_are_no_group():
    patients = {"patient": [f"p{row % 15}" for row in range(ROWS)]}
    assert reading_of(*pair(patients, patients)).used_as(INPUT) == ["patient"]


@pytest.mark.slow
def test_a_second_group_is_kept_whole_and_one_that_cannot_be_is_a_caveat(noise, one_small_probe, tmp_path):
    row = np.arange(ROWS)
    ours = {"patient": row // 2, "camera": row // 20, "y": row // 20 % 2}

    def entry(ours):
        train, test = pair(ours, {"patient": 1000 + row // 2, "camera": 100 + row // 20}, group="patient")
        return kit.baseline(
            *(kit.open_records(noise, table) for table in (train, test)), tmp_path, backbone="tiny"
        )

    mended = entry(ours)
    assert mended.table.frame.groupby("camera")["fold"].nunique().max() == 1 and not mended.caveats
    for unmended in (ours | {"fold": row // 2 % 5}, ours | {"camera": row // 20 % 4}):
        assert "rows of one 'camera'" in entry(unmended).caveats[0]
        assert "rows of one 'camera'" in kit.load_blend(tmp_path / "entry").caveats[0]


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [([-1] * 50, "outside training's range"), ([0] * 50, "is 0 in 100%"), ([None] * 50, "in training only")],
)
def test_runs_and_probes_refuse_metadata_that_training_does_not_cover(theirs, reason, noise, tmp_path):
    train, test = pair({"biopsy": np.arange(ROWS) % 3, "fold": np.arange(ROWS) % 2}, {"biopsy": theirs})
    sets = [kit.open_records(noise, table) for table in (train, test)]
    for fit in (kit.probe, kit.cross_validate):
        with pytest.raises(kit.KitError, match=f"'biopsy' .*{reason}"):
            fit(LINEAR.replace(metadata=["biopsy"]), *sets, tmp_path)


@pytest.mark.parametrize(
    ("means", "saved", "use"),
    [
        ((0, 1), np.round, INPUT),
        ((0, 1), np.zeros_like, NEITHER),
        ((0.2, 0.8), np.round, NEITHER),  # Rounding moves these too far.
    ],
)
def test_test_numbers_with_fewer_decimals_are_neither_placeholders_nor_shifted(means, saved, use):
    ours, theirs = np.random.default_rng(0).normal(np.resize(means, ROWS), 0.1, (2, ROWS))
    assert read_columns(*pair({"x": ours}, {"x": saved(theirs)}), ["x"]).columns["x"].use == use


def test_one_value_in_all_test_rows_is_a_placeholder_even_where_training_rounds_to_it():
    ours = np.random.default_rng(0).uniform(0, 0.4, ROWS)
    ours[:2] = 0, 100  # The 100 holds nearly all the variance, so that rounding seems to lose nothing.
    assert read_columns(*pair({"x": ours}, {"x": np.zeros(ROWS)}), ["x"]).columns["x"].use == NEITHER


def test_a_stacks_own_features_get_the_same_reading():
    test, seen = make_test()[0], []
    test.frame["age"] = -1
    test.frame["site"] = test.frame["site"].str.upper()

    def features(frame):
        seen.append(frame)
        return frame["site"] == "arm"

    made = kit.stack([FakeRun("a")], test=test, params={"max_iter": 2}, features=features)
    assert "age (lies outside training's range" in repr(made) and len(seen) > 1
    assert all(list(frame) == ["image", "patient", "site", "a: pred"] for frame in seen)
    assert all(set(frame["site"]) == {"arm", "leg", "head"} for frame in seen)


@pytest.mark.parametrize("cased", [0, 1])
def test_the_score_and_the_submission_must_be_of_one_unit(cased, noise, tmp_path):
    frame = pd.DataFrame({"id": range(40), "lesion": np.arange(40) // 2, "y": np.arange(40) // 2 % 2})
    cases = [None, "lesion"] if cased else ["lesion", None]
    tables = [kit.read_table(frame, "id", y, case=case) for y, case in zip(("y", None), cases, strict=True)]
    with pytest.raises(kit.KitError, match='Read both tables with case="lesion"'):
        kit.baseline(*(kit.open_records(noise, table) for table in tables), tmp_path, backbone="tiny")
