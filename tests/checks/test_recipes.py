"""A changed recipe is never served from an old one, and an unchanged one always resumes."""

import dataclasses
import runpy
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import kitlib as kit
from kitlib.store import folder as run_folder
from tests.support import LINEAR, SIZE, TINY, images_of, in_cases, painted, python, relabelled, rows

# Each setting's other value. A pair is the settings that it needs beside it, and the value.
OTHER = {
    "backbone": ({"size": 32, "weights": None}, "resnet18"),
    "weights": None,
    "size": 32,
    "crop_from": 20,
    "dropout": 0.1,
    "metadata": ["serial"],
    "train_target": ({"train_target": "diagnosis", "positive_class": "melanoma"}, "twin"),
    "positive_class": None,  # It follows from the labels, so it has no other valid value.
    "batch_size": 4,
    "epochs": 3,
    "epoch_size": 40,
    "seed": 1,
    "precision": "bfloat16",
    "optimizer": "sgd",
    "learning_rate": 0.5,
    "weight_decay": ({"optimizer": "adamw"}, 0.1),
    "momentum": ({"optimizer": "sgd"}, 0.5),
    "clip_norm": 1,
    "clip_weight_min": -1,
    "clip_weight_max": 1,
    "ema": 0.9,
    "schedule": "constant",
    "warmup_epochs": 1,
    "plateau_factor": ({"schedule": "plateau"}, 0.1),
    "plateau_patience": ({"schedule": "plateau"}, 1),
    "validate_every": 2,
    "monitor": ({"best_epoch": True}, "val_loss"),
    "early_stopping": 1,
    "best_epoch": True,
    "loss": "focal",
    "label_smoothing": 0.1,
    "focal_gamma": ({"loss": "focal"}, 1),
    "class_weights": "balanced",
    "positive_share": 0.5,
    "resample": ({"positive_share": 0.5}, "up"),
    "augment": "flips",
    "tta": 2,
    "tta_views": "augment",
    "metric": "log_loss",
    "ensemble": "rank",
    "aux_targets": {"diagnosis": 1},
    "case_pool": "max",
    "pool": "max",
    "drop_path": ({"backbone": "resnet18", "size": 32, "weights": None}, 0.1),
    "backbone_lr": 0.5,
    "layer_decay": 0.5,
    "freeze_epochs": 1,
    "micro_batch_size": 1,
    "remat": True,
    "shard": True,
    "freeze_blocks": 0.5,
    "fuse": "mean",
    "images_per_case": ({"fuse": "mean"}, 1),
    "head": lambda outputs: keras.layers.Dense(outputs),
    "mask_loss": 0.5,
}
SAME_WEIGHTS = {"tta", "tta_views", "metric", "ensemble", "case_pool", "remat", "shard"}


@pytest.fixture
def counts_as_another(fit, train):
    """With no time to train, a call only binds its folder to its recipe, or is refused."""

    def counts_as_another(first, second, records=train, other_records=None):
        out = fit(first, records, hours=1e-9).path
        fit(first, records, out=out, hours=1e-9)
        try:
            fit(second, other_records or records, out=out, hours=1e-9)
        except kit.KitError as error:
            assert "differs from this call" in str(error)
            return True
        return False

    return counts_as_another


@pytest.mark.filterwarnings("ignore:Records of")
@pytest.mark.parametrize("name", [one.name for one in dataclasses.fields(kit.Config)])
def test_each_setting_makes_another_run_unless_the_weights_do_not_depend_on_it(
    name, counts_as_another, train, tmp_path
):
    if name == "mask_loss":
        Image.new("L", (SIZE, SIZE)).save(tmp_path / f"{train.ids[0]}.png")
        train = kit.write_records(train.table, images_of(train), tmp_path / "masked", SIZE, masks=tmp_path)
    if name == "positive_class":
        name = "train_target"
    needs, value = OTHER[name] if isinstance(OTHER[name], tuple) else ({}, OTHER[name])
    first, records = TINY.replace(**needs), in_cases(train, twin=train.table.frame["diagnosis"])
    assert counts_as_another(first, first.replace(**{name: value}), records) == (name not in SAME_WEIGHTS)


def test_the_settings_that_count_as_the_same_do_give_the_same_weights(fit, noisy):
    changed = LINEAR.replace(augment="light", **{name: OTHER[name] for name in SAME_WEIGHTS})
    one, other = (fit(config, noisy, folds=[0]) for config in (LINEAR.replace(augment="light"), changed))
    for mine, theirs in zip(one.model(0).get_weights(), other.model(0).get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)


def test_columns_count_by_their_kind_and_heads_by_their_order(counts_as_another, train):
    numbers = relabelled(train, code=train.table.frame["serial"] % 4)
    words = relabelled(numbers)
    words.table.frame["code"] = words.table.frame["code"].astype(str)
    for config in (TINY.replace(metadata=["code"]), TINY.replace(aux_targets={"code": 1})):
        assert counts_as_another(config, config, numbers, words)
    heads = {"code": 1, "diagnosis": 1}
    reversed_heads = dict(reversed(heads.items()))
    assert counts_as_another(
        TINY.replace(aux_targets=heads), TINY.replace(aux_targets=reversed_heads), numbers
    )


def test_local_weights_count_by_their_content_and_not_their_place(counts_as_another, tmp_path):
    for place, content in {"a": b"1", "moved": b"1", "elsewhere/a": b"2"}.items():
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "tiny.weights.h5").write_bytes(content)
    for name in ("", "tiny.weights.h5"):
        first, moved, other = (
            TINY.replace(weights=tmp_path / one / name) for one in ("a", "moved", "elsewhere/a")
        )
        assert not counts_as_another(first, moved) and counts_as_another(first, other)


def test_a_starting_run_counts_by_its_weights_fold_by_fold(fit, noisy, train, tmp_path):
    def tuned(start, out="tuned", **options):
        return fit(LINEAR.replace(weights=start, epochs=1), noisy, out=out, **options)

    first, extra = fit(LINEAR, noisy, out="a", folds=[0]), painted(rows(8, "extra"), tmp_path, noise=9)
    other = fit(LINEAR, noisy, external=[extra])
    part = tuned(first, folds=[0])
    with pytest.raises(kit.KitError, match="the content of the starting weights"):
        tuned(other, folds=[1])
    with pytest.raises(kit.KitError, match="the content of the starting weights"):
        kit.merge_runs([part, tuned(other, "others", folds=[1])], tmp_path / "mixed")
    finished = shutil.copytree(fit(LINEAR, noisy, out="a").path, tmp_path / "moved")
    assert tuned(finished).oof.query("fold == 0").reset_index(drop=True).equals(part.oof)
    assert tuned(other, overwrite=True).oof.equals(tuned(other, "fresh").oof)


def test_a_start_from_other_data_is_taken_unless_it_has_seen_the_scored_rows(fit, noisy, tmp_path):
    def other(name, **columns):
        return painted(rows(98, name).assign(**columns), tmp_path / name, noise=len(name))

    pretrained = kit.fit_all(LINEAR, other("old"), out=tmp_path / "pretrained")
    tuned = fit(LINEAR.replace(weights=pretrained), noisy)
    assert tuned.complete
    patients = other("same_patients", patient_id=rows(98, "old")["patient_id"])
    renamed = painted(rows(98, "renamed"), tmp_path / "renamed", noise=len("old"))
    for start, records in ((pretrained, patients), (pretrained, renamed), (tuned, renamed)):
        with pytest.raises(kit.KitError, match="have seen"):
            fit(LINEAR.replace(weights=start), records)


def test_overwriting_keeps_the_old_run_until_the_new_is_finished(fit, noisy, test, tmp_path, capsys):
    def stop(row):
        if row["fold"] == 1:
            raise InterruptedError

    old, new = fit(LINEAR, noisy, test, out="run"), LINEAR.replace(seed=1)
    blend = kit.blend([old])
    assert not fit(new.replace(epochs=1), noisy, test, out="run", overwrite=True, hours=1e-9).complete
    with pytest.raises(InterruptedError):
        fit(new, noisy, test, out="run", overwrite=True, callbacks=[stop])
    assert kit.load_run(old.path).oof.equals(old.oof) and np.allclose(
        old.predict(test)["pred"], old.test["pred"]
    )
    attached = shutil.copytree(old.path, tmp_path / "attached")
    capsys.readouterr()
    for out, earlier in (("run", None), ("next session", attached)):
        run = fit(new, noisy, test, out=out, overwrite=True, resume_from=earlier)
        said = capsys.readouterr().out
        assert "Resuming after epoch 1." in said and "Fold 0" not in said and run.path == tmp_path / out
    assert kit.load_run(old.path).oof.equals(fit(new, noisy, test).oof)
    for stale in (
        lambda: old.predict(test),
        lambda: old.model(0),
        lambda: blend.predict(test),
        lambda: LINEAR.replace(weights=old),
        lambda: kit.merge_runs([old], tmp_path / "merged"),
    ):
        with pytest.raises(kit.KitError, match="no longer holds"):
            stale()


@pytest.mark.parametrize(("action", "count"), [("remove", 1), ("remove", 4), ("copy", 3), ("remove", 14)])
def test_a_kill_while_one_run_takes_the_others_place_leaves_one_whole(fit, noisy, monkeypatch, action, count):
    old, new = fit(LINEAR, noisy, out="run"), fit(LINEAR.replace(epochs=1), noisy)
    original, calls = getattr(run_folder, action), iter(range(1, 100))

    def dying(*arguments):
        if next(calls) == count:
            raise InterruptedError
        original(*arguments)

    with monkeypatch.context() as patch, pytest.raises((InterruptedError, kit.KitError)):
        patch.setattr(run_folder, action, dying)
        fit(LINEAR.replace(epochs=1), noisy, out="run", overwrite=True)
    assert kit.load_run(old.path).oof.equals(old.oof if count == 1 else new.oof)
    assert fit(LINEAR.replace(epochs=1), noisy, out="run", overwrite=True).oof.equals(new.oof)
    assert kit.load_run(old.path).path == old.path


SCRIPT = """
import os, sys, kitlib as kit
class CFG: rate = float(sys.argv[3])
def rate_of(cfg): return cfg.rate
def seen(epoch): return rate_of(CFG)
def unseen(epoch): return float(os.environ.get("RATE", 0.1))
kit.setup(simulate=1)
def call(schedule):
    config = kit.Config(backbone="tiny", size=16, schedule=schedule)
    out = f"{sys.argv[2]}/{schedule.__name__}"
    try:
        kit.cross_validate(config, kit.open_records(sys.argv[1]), out=out, hours=1e-9)
        print("@", schedule.__name__, "resumes")
    except kit.KitError as error:
        print("@", schedule.__name__, "vouch" if "unseen.kit_version" in str(error) else "differs")
call(seen), call(unseen)
if sys.argv[4:]:
    unseen.kit_version = 1
    CFG.rate /= 2
    call(seen), call(unseen)
"""


@pytest.mark.slow
@pytest.mark.program
def test_in_a_new_process_a_function_resumes_if_it_is_seen_whole_or_vouched_for(train, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    arguments = script, images_of(train).parent / "records", tmp_path, 0.1
    python(*arguments)
    said = [line[2:] for line in python(*arguments, "again").splitlines() if line.startswith("@")]
    assert said == ["seen resumes", "unseen vouch", "seen differs", "unseen resumes"]


class Gain:
    factor = 1.0


def scaled(image, settings):
    return image.point(lambda value: int(value * settings.factor))


def test_records_follow_their_preprocess(train, test, fit, tmp_path, monkeypatch):
    def written(preprocess, out="records", source=test, **options):
        return kit.write_records(
            source.table, images_of(source), tmp_path / out, SIZE, preprocess=preprocess, **options
        )

    def by_setting(image):
        return scaled(image, Gain)

    def by_file(image):
        return image.point(lambda value: int(value * float((tmp_path / "gain").read_text())))

    for preprocess in (by_setting, by_file):
        contents = []
        for factor in (1.0, 0.5):
            monkeypatch.setattr(Gain, "factor", factor)
            (tmp_path / "gain").write_text(str(factor))
            with open(written(preprocess).files[0], "rb") as file:
                contents.append(file.read())
        assert contents[0] != contents[1]
    padded = written(None, "padded", train, fit="pad")
    fit(LINEAR, padded, written(None, fit="pad", quality=80), hours=1e-9)
    with pytest.raises(kit.KitError, match="fit='crop', and the training records with 'pad'"):
        fit(LINEAR, padded, test)
    wide = kit.write_records(test.table, images_of(test), tmp_path / "wide", (16, 32))
    with pytest.raises(kit.KitError, match=r"size=\(16, 32\)"):
        fit(LINEAR, train, wide)


LAYER = """import keras
@keras.saving.register_keras_serializable("edited")
class Scale(keras.layers.Layer):
    def call(self, x):
        return {}
def net(size):
    return keras.Sequential([keras.Input((size, size, 3), name="in"), Scale(name="scale")], name="net")
"""


def test_a_probe_keeps_no_features_of_a_layer_that_was_edited(simulate, train, test, tmp_path):
    simulate(1)
    for number, formula in enumerate(("1 - x / 255", "x / 255")):
        (file := tmp_path / f"version{number}.py").write_text(LAYER.format(formula))
        backbone = runpy.run_path(str(file), run_name="mine")["net"]
        probe = kit.probe(LINEAR.replace(backbone=backbone), train, test, tmp_path / "probe")
    np.testing.assert_allclose(probe.predict(test)["pred"], probe.test["pred"], atol=1e-5)


def test_auto_epochs_go_on_only_from_a_run_whose_length_they_chose(fit, train, monkeypatch):
    lengths, trained = iter([3, 4]), []
    monkeypatch.setattr(
        "kitlib.runs.cross_validation.length_within", lambda config, *_: config.replace(epochs=next(lengths))
    )

    def auto(records=train, **changes):
        trained.clear()
        options = {"out": "run", "folds": [0], "hours": 99, "overwrite": True, "callbacks": [trained.append]}
        return fit(LINEAR.replace(epochs="auto", **changes), records, **options).config.epochs, len(trained)

    fit(LINEAR.replace(epochs=1), train, out="run", folds=[0])
    assert auto() == (3, 3)
    assert auto(tta=2, remat=True) == (3, 0)
    assert auto(relabelled(train, target=1 - train.table.frame["target"])) == (4, 4)
