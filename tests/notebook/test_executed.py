"""The notebooks, executed as Kaggle would: each on a new machine, offline, with read-only inputs."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import kitlib as kit
from kitlib._files import PACKAGE
from tests import competitions
from tests.notebook.kaggle_machine import QUICK, SIIM, attach, check_submission, public_records
from tools import notebook_files as files, standalone

pytest.importorskip("nbclient")
pytest.importorskip("ipykernel")
from tools.run_notebooks import run_notebooks

pytestmark = [pytest.mark.slow, pytest.mark.notebook]
# One worker runs these, so that the notebooks whose outputs they attach are run once.
builds_on_02 = pytest.mark.xdist_group("builds_on_02")

# File modes do not bind root, so the kernel itself refuses. It logs too, in case the error is swallowed.
SITECUSTOMIZE = """\
import os, sys

ROOT = os.environ["KITLIB_KAGGLE_ROOT"]
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def refuse(event, arguments):
    online = event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple))
    writes = event in ("os.mkdir", "os.rename", "os.remove") or (event == "open" and arguments[2] & WRITES)
    paths = [str(one) for one in arguments[:2] if writes and "__pycache__" not in str(one)]
    if online or any(path.startswith(ROOT + "/input") for path in paths):
        with open(ROOT + "/refused", "a") as log:
            print(event, arguments, file=log)
        raise PermissionError(f"{event} is not allowed here")


sys.addaudithook(refuse)
"""
TRAINING = {"CONFIG": QUICK, "SIMULATE": 8, "HOURS": None, "BASELINE": None}


class Version:
    """One saved version of a Kaggle notebook."""

    def __init__(self, root, name, inputs, settings=None):
        for place, source in {"datasets/me/kitlib/kitlib": PACKAGE, **inputs}.items():
            attach(root, place, source)
        (root / "sitecustomize.py").write_text(SITECUSTOMIZE)
        env = {
            "KITLIB_KAGGLE_ROOT": str(root),
            "KAGGLE_KERNEL_RUN_TYPE": "Batch",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")])),
            "PIP_NO_INDEX": "1",
            "TMPDIR": str(root),
            "JAX_NUM_CPU_DEVICES": "-1",
        }
        self.output = root / "working"
        (executed,) = run_notebooks(self.output, settings, [name], env=env)
        assert not (root / "refused").exists(), (root / "refused").read_text()
        outputs = [
            one for cell in json.loads(executed.read_text())["cells"] for one in cell.get("outputs", ())
        ]
        self.text = "".join("".join(one.get("text") or one["data"]["text/plain"]) + "\n" for one in outputs)
        self.pictures = sum("image/png" in one.get("data", ()) for one in outputs)
        self.submission = self.output / "submission.csv"


@pytest.fixture(scope="module")
def save_version(tmp_path_factory):
    return lambda *arguments: Version(tmp_path_factory.mktemp("kaggle"), *arguments)


@pytest.fixture(scope="module")
def data(siim, tmp_path_factory):
    """With one picture stored for two patients."""
    folder = Path(shutil.copytree(siim, tmp_path_factory.mktemp("data") / "siim"))
    folds = kit.make_folds(kit.read_table(folder / "train.csv", "image_name", "target", "patient_id"), k=2)
    pair = folds.frame.groupby("fold")["image_name"].first().tolist()
    shutil.copy(*(folder / "jpeg/train" / f"{id}.jpg" for id in pair))
    return folder, pair


@pytest.fixture(scope="module")
def records(save_version, data):
    return save_version("02_tfrecords", {SIIM: data[0]}, {"SIZE": 16, "K": 2})


@pytest.fixture(scope="module")
def half(save_version, data, records):
    inputs = {SIIM: data[0], "notebooks/me/records": records.output}
    return save_version("03_train_kfold", inputs, {**TRAINING, "FOLDS": [0]})


@pytest.fixture(scope="module")
def whole(save_version, data, records, half):
    inputs = {SIIM: data[0], "records": records.output, "half": half.output}
    return save_version("03_train_kfold", inputs, TRAINING)


def test_01_with_nothing_attached_runs_the_demo_and_says_so(save_version):
    setup = save_version("01_setup", {})
    assert "The demo, on synthetic data" in setup.text
    assert "kaggle: 8 simulated CPU devices, float32, REPLICAS = 8" in setup.text
    assert setup.pictures == 1 and "steps_per_epoch = 960 // 64 = 15" in setup.text
    assert sum(path.is_file() for path in setup.output.rglob("*")) < 5


@builds_on_02
def test_02_shows_the_duplicates_and_keeps_them_in_one_fold(records, data):
    assert all(id in records.text for id in data[1])
    assert records.pictures == 3
    folds = json.loads((records.output / "siim-isic-2020/folds.json").read_text())["folds"]
    assert set(folds.values()) == {0, 1}
    assert folds[data[1][0]] == folds[data[1][1]]


@builds_on_02
def test_03_uses_attached_records_and_an_incomplete_run_ends_without_an_exception(half):
    assert "// (2 × 8)" in half.text and "on fold(s) 0 of 2" in half.text
    assert not (half.output / "siim-isic-2020/records").exists()
    assert not half.submission.exists()


def test_03_starts_from_public_records_alone_and_ends_cleanly_with_no_time_left(save_version, siim, tmp_path):
    inputs = {"datasets/cdeotte/melanoma-16x16": public_records(tmp_path / "public", siim, 16)}
    late = save_version("03_train_kfold", inputs, {**TRAINING, "HOURS": 1e-6})
    assert "Using the 16 px records in" in late.text and "Left: fold 0 (0 of 1 epochs done)" in late.text
    assert not late.submission.exists()


@builds_on_02
def test_04_ends_without_an_exception_when_no_run_is_complete(save_version, data, half):
    inference = save_version("04_inference", {SIIM: data[0], "half": half.output})
    assert "not asked for fold(s) 1" in inference.text and "no submission yet" in inference.text
    assert not inference.submission.exists()


@builds_on_02
def test_03_resumes_an_attached_output_and_ends_with_a_submission(whole, data):
    assert "Fold 1: steps_per_epoch" in whole.text and "Fold 0: steps_per_epoch" not in whole.text
    assert whole.pictures == 5
    assert "steps_per_epoch = 30 // 16 = 1" in whole.text and "made 1 update" in whole.text
    submission = check_submission(whole.submission, data[0] / "sample_submission.csv")
    stored = kit.load_run(whole.output / "siim-isic-2020/runs/baseline").test.set_index("image_name")["pred"]
    assert submission["target"].tolist() == pytest.approx(stored[submission["image_name"]].tolist(), abs=1e-6)


@builds_on_02
def test_04_blends_and_predicts_a_hidden_test_set_with_a_bad_file(save_version, data, half, whole, tmp_path):
    hidden = Path(shutil.copytree(data[0], tmp_path / "hidden"))
    for name in ("test.csv", "sample_submission.csv"):
        (hidden / name).write_text((hidden / name).read_text().replace("SYNTH_", "HIDDEN_"))
    for file in sorted((hidden / "jpeg/test").iterdir()):
        last = file.rename(file.with_name(file.name.replace("SYNTH_", "HIDDEN_")))
    last.write_bytes(b"no picture")
    inference = save_version("04_inference", {SIIM: hidden, "half": half.output, "whole": whole.output})
    assert "stack: out-of-fold" in inference.text and "held-out AUC" in inference.text
    assert last.stem in inference.text
    assert check_submission(inference.submission, hidden / "sample_submission.csv")["target"].nunique() > 1


@builds_on_02
def test_04_blends_and_submits_by_the_metric_of_03s_recipe_unless_it_has_its_own(save_version, data, records):
    inputs = {SIIM: data[0], "records": records.output}
    training = save_version("03_train_kfold", inputs, {**TRAINING, "CONFIG": {**QUICK, "metric": "accuracy"}})
    run = kit.load_run(training.output / "siim-isic-2020/runs/baseline")
    labels = (run.test.set_index("image_name")["pred"] > 0.5).astype(int).to_dict()
    inputs["03"] = training.output
    same = save_version("04_inference", inputs, {"STACK": False})
    assert "held-out accuracy" in same.text
    for version in (training, same):
        assert pd.read_csv(version.submission, index_col=0)["target"].to_dict() == labels
    other = save_version("04_inference", inputs, {"METRIC": "auc"})
    assert "stack: out-of-fold auc" in other.text and "held-out AUC" in other.text
    assert not pd.read_csv(other.submission)["target"].isin([0, 1]).all()


@builds_on_02
def test_04_gives_a_valid_submission_for_the_isic_2024_stub(save_version, real_data, whole):
    stub = real_data / "isic2024"
    inputs = {"competitions/isic-2024-challenge": stub, "run": whole.output / "siim-isic-2020/runs/baseline"}
    inference = save_version("04_inference", inputs, {"PREDICT_FOLDS": [1], "PREDICT_VIEWS": 2})
    assert "Projection: 500,000 hidden images would take about" in inference.text
    assert "REPLICAS = 1" in inference.text
    assert len(check_submission(inference.submission, stub / "sample_submission.csv")) == 3


def test_the_standalone_notebook_runs_to_a_submission(save_version, tmp_path, monkeypatch):
    (tmp_path / f"{standalone.NAME}.ipynb").write_text(standalone.generate(), encoding="utf-8")
    monkeypatch.setattr(files, "NOTEBOOKS", tmp_path)
    demo = kit.demo_data(tmp_path / "data", rows=60, test_rows=21, size=16)
    settings = {"DATA": demo, "SIZE": 16, "K": 2, "CONFIG": QUICK, "HOURS": None, "DIAGNOSE": True}
    everything = save_version(standalone.NAME, {}, settings)
    assert "The bottleneck is" in everything.text and "rows of the synthetic demo data" in everything.text
    assert pd.read_csv(everything.submission)["target"].nunique() > 1
    check_submission(everything.submission, demo / "sample_submission.csv")


def test_a_misspelt_setting_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no setting \\['EPOCHS'\\]"):
        run_notebooks(tmp_path, {"EPOCHS": 1})


@builds_on_02
def test_03_trains_with_the_users_model_augmentation_and_schedule(save_version, data, records):
    settings = {**TRAINING, "FOLDS": [0], "SWITCH_ON": ["backbone", "augment", "schedule"]}
    own = save_version("03_train_kfold", {SIIM: data[0], "records": records.output}, settings)
    run = kit.load_run(own.output / "siim-isic-2020/runs/baseline")
    for switched_on in ("backbone=my_backbone", "function=shift_hue", "schedule=my_schedule"):
        assert switched_on in repr(run.config)
    assert "your own schedule" in own.text and run.oof["pred"].nunique() > 1


@pytest.mark.parametrize(
    ("make", "settings", "metric"),
    [
        (competitions.aptos, {"LAYOUT": {"id": "id_code", "target": "diagnosis"}, "TASK": "ordinal"}, "qwk"),
        (
            competitions.flowers,
            {"LAYOUT": {"id": "id", "target": "class"}, "TASK": "multiclass", "METRIC": "macro_f1"},
            "macro_f1",
        ),
    ],
)
def test_another_competition_needs_only_the_settings_of_02(save_version, tmp_path, make, settings, metric):
    inputs = {"competitions/other": (folder := make(tmp_path / "data"))}
    inputs["02"] = save_version("02_tfrecords", inputs, {**settings, "SIZE": 16, "K": 2}).output
    quick = {name: value for name, value in QUICK.items() if name not in ("augment", "tta")}
    training = save_version("03_train_kfold", inputs, {**TRAINING, "CONFIG": quick})
    assert f"The metric is {metric}" in training.text and "never upside down" in training.text
    last = save_version("04_inference", {**inputs, "03": training.output}, {"THRESHOLDS": metric == "qwk"})
    sample = pd.read_csv(folder / "sample_submission.csv")
    for submission in (pd.read_csv(one.submission) for one in (training, last)):
        assert submission.iloc[:, 0].equals(sample.iloc[:, 0]) and submission.dtypes.equals(sample.dtypes)


def test_the_notebooks_make_a_first_entry_and_fuse_the_pictures_of_a_case(save_version, tmp_path):
    inputs = {"competitions/other": (folder := competitions.milk10k(tmp_path / "data"))}
    layout = {"id": "isic_id", "target": "dx", "case": "lesion_id", "slot": "image_type"}
    settings = {"LAYOUT": layout, "METRIC": "macro_f1", "SIZE": 16, "K": 2}
    inputs["02"] = save_version("02_tfrecords", inputs, settings).output
    fused = {**TRAINING, "CONFIG": {**QUICK, "batch_size": 1}, "FUSE": "concat"}
    fused["BASELINE"] = {"hours": 0.012, "backbone": "tiny"}
    training = save_version("03_train_kfold", inputs, fused)
    assert "An example is a case of up to 2 images" in training.text
    assert "probe_16px: held-out macro_f1" in training.text
    last = save_version("04_inference", {**inputs, "03": training.output})
    submission = pd.read_csv(last.submission)
    assert submission["lesion_id"].equals(pd.read_csv(folder / "sample_submission.csv")["lesion_id"])
    assert "blend: held-out macro_f1" in last.text
    assert submission.equals(pd.read_csv(training.submission))
