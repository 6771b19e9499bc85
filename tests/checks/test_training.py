"""Trained runs of every task pass the list of checks, with and without cases and external data."""

from dataclasses import replace
from itertools import cycle

import keras
import numpy as np
import pytest
from PIL import Image

import kitlib as kit
from tests.checks.checks import run_checks
from tests.checks.problems import TARGETS, Problem
from tests.support import LINEAR, SIZE

CONFIG = LINEAR.replace(epochs=12, learning_rate=0.3)


def boxed(image, row):
    return image.crop((row["left"], 0, row["left"] + SIZE, SIZE))


def drawn(problem, table, folder, shown=None, crop=None):
    """Records whose colours show the labels of `shown`, which is row for row with the table.

    With `crop`, only the half that the row names does.
    """
    folder.mkdir(parents=True)
    lefts = np.random.default_rng(len(folder.name)).integers(2, size=len(table)) * SIZE * bool(crop)
    for id, signal, left in zip(table.ids, problem.signal(shown or table), lefts, strict=True):
        shade = 6 * (folder.name == "unlabelled")  # Copies of training pictures get no pseudo-labels.
        colour = tuple(np.resize(40 + 170 * signal, 3).astype(int) + shade)
        picture = Image.new("RGB", (SIZE * (2 if crop else 1), SIZE))
        picture.paste(colour, (left, 0, left + SIZE, SIZE))
        picture.save(folder / f"{id}.png")
    table = replace(table, frame=table.frame.assign(left=lefts))
    return kit.write_records(table, folder, folder / "records", SIZE, preprocess=crop)


def other_rows(problem, folder, name, crop=None):
    """Rows like the training rows, under other ids and in another order, read as they are."""
    own = replace(problem.train, frame=problem.train.frame.drop(columns="fold").iloc[::-1])
    frame = own.frame.assign(id=name + own.frame["id"], case=name + own.frame["case"])
    return drawn(problem, replace(own, frame=frame), folder / name, own, crop)


def both_sets(problem, folder, crop=None):
    return (drawn(problem, getattr(problem, part), folder / part, crop=crop) for part in ("train", "test"))


@pytest.mark.parametrize("more", [False, True], ids=["plain", "cases and external data"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_a_run_passes(target, more, fit, tmp_path):
    train, test = both_sets(problem := Problem(target, cases=more), tmp_path)
    config = CONFIG.replace(metric=problem.metrics[int(more)])
    run = fit(config, train, test, external=[other_rows(problem, tmp_path, "other")] if more else ())
    run_checks(run, problem, tmp_path, source=(test,), least=0.95)
    if problem.task not in ("ordinal", "regression") and not more:
        ranked = fit(config.replace(ensemble="rank"), train, test, out=run.path)
        run_checks(ranked, problem, tmp_path, source=(test,), least=0.95)


def plain_head(outputs):
    return keras.Sequential([keras.layers.Dense(outputs)])


# Each kind of fusion meets at least two targets.
@pytest.mark.parametrize(
    ("target", "fuse"), list(zip(TARGETS, cycle(["concat", "attention", "max", "mean"])))
)
@pytest.mark.slow
def test_fusion_passes_with_crops_a_head_weights_external_data_and_pseudo_labels(target, fuse, fit, tmp_path):
    train, test = both_sets(problem := Problem(target, cases=True), tmp_path, boxed)
    config = CONFIG.replace(
        fuse=fuse, head=plain_head, metric=problem.metrics[0], batch_size=4, learning_rate=0.15
    )
    external = kit.External(other_rows(problem, tmp_path, "other", boxed), weight=0.5)
    teacher = fit(config, train, test, external=[external])
    run_checks(
        teacher, problem, tmp_path, source=(test.table, tmp_path / "test"), preprocess=boxed, least=0.95
    )

    # The student knows the labels from its teacher alone: its own rows weigh next to nothing.
    weighed = replace(train.table, frame=train.table.frame.assign(w=1e-6), weight="w")
    pseudo = teacher.pseudo_labels(other_rows(problem, tmp_path, "unlabelled", boxed))
    student = fit(config, kit.open_records(train.files, weighed), test, external=[pseudo])
    members = [student, kit.blend([teacher, student], weights="equal")]
    if fuse == "concat" and problem.task != "regression":
        members.append(
            kit.tune_thresholds(kit.stack(members[:1], params={"min_samples_leaf": 2}, relative=False))
        )
    for member in members:
        run_checks(member, problem, tmp_path, source=(test,), least=0.95 * (member is student))
