"""Members with real models pass the list of checks: every task, with and without cases and external data."""

from dataclasses import replace
from functools import cache, partial
from itertools import cycle

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import kitlib as kit
from kitlib.scoring import intervals
from tests.checks.checks import Entry, Subject, parametrize_with_checks
from tests.checks.pictures import both_sets, boxed, other_rows
from tests.checks.problems import TARGETS, Problem
from tests.support import LINEAR, SIZE

CONFIG = LINEAR.replace(epochs=12, learning_rate=0.3)
BINARY, CLASSES = Problem("binary 0/1"), Problem("multiclass")


class Competition:
    """A problem's records, and the members that several subjects are made of."""

    def __init__(self, problem, crop, folder):
        self.problem, self.crop, self.folder = problem, crop, folder
        self.train, self.test = both_sets(problem, folder, crop)
        self.unlabelled = other_rows(problem, folder, "unlabelled", crop)

    def external(self):
        return other_rows(self.problem, self.folder, "other", self.crop)

    def run(self, name, config, train=None, **options):
        return kit.cross_validate(config, train or self.train, self.test, self.folder / name, **options)

    def probe(self, name, config, estimator=None):
        return kit.probe(config, self.train, self.test, self.folder / name, estimator)


COMPETITIONS = {}


def subject(name, problem, make, crop=None, own=None, **traits):
    def entry(folder):
        if (problem, crop) not in COMPETITIONS:
            COMPETITIONS[problem, crop] = Competition(problem, crop, folder / "data")
        given = COMPETITIONS[problem, crop]
        images = given.folder / "test"
        return Entry(
            make(given),
            problem,
            folder,
            given.test,
            images,
            given.train,
            given.unlabelled,
            crop,
            own or {},
            0.95,
        )

    return Subject(name, problem, entry, trained=True, **traits)


def plain_run(given, **changes):
    """With cases, it also has external data."""
    cases = given.problem.cases
    config = CONFIG.replace(metric=given.problem.metrics[int(cases)], **changes)
    return given.run("run", config, external=[given.external()] if cases else ())


def plain_head(outputs):
    return keras.Sequential([keras.layers.Dense(outputs)])


@cache
def teacher(fuse, given):
    config = CONFIG.replace(
        fuse=fuse, head=plain_head, metric=given.problem.metrics[0], batch_size=4, learning_rate=0.15
    )
    return given.run("teacher", config, external=[kit.External(given.external(), weight=0.5)])


@cache
def student(fuse, given):
    """It knows the labels from its teacher alone: its own rows weigh next to nothing."""
    taught_by = teacher(fuse, given)
    weighed = replace(given.train.table, frame=given.train.table.frame.assign(w=1e-6), weight="w")
    records = kit.open_records(given.train.files, weighed)
    config = taught_by.config.replace(backbone=CONFIG.backbone, head=plain_head)
    return given.run("student", config, records, external=[taught_by.pseudo_labels(given.unlabelled)])


def both(fuse, given):
    return kit.blend([teacher(fuse, given), student(fuse, given)], weights="equal")


def tuned_stack(fuse, given):
    return kit.tune_thresholds(
        kit.stack([student(fuse, given)], params={"min_samples_leaf": 2}, relative=False)
    )


def probe(fuse, given):
    return given.probe("probe", LINEAR.replace(metric=given.problem.metrics[0], fuse=fuse))


ESTIMATORS = {
    "linear": LogisticRegression(),
    "near": KNeighborsClassifier(),
    "stack": LogisticRegression(C=30),
}


def stack_of_estimators(given):
    probes = [given.probe(name, LINEAR, ESTIMATORS[name]) for name in ("linear", "near")]
    return kit.stack(probes, estimator=ESTIMATORS["stack"], relative=False)


@cache
def final_fit(given):
    return kit.fit_all(CONFIG, given.train, given.test, given.folder / "final")


def with_a_final_fit(given):
    return kit.blend([final_fit(given), probe(None, given)], weights={"final": 3, "probe": 1})


def sharded(given):
    return given.run("sharded", CONFIG.replace(shard=True, batch_size=1))


def small_network():
    import torch

    layers = [torch.nn.Conv2d(3, 8, SIZE // 2, SIZE // 2), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers)


def translated(given):
    pytest.importorskip("torch")
    return given.run("translated", CONFIG.replace(backbone=small_network, learning_rate=0.02))


def through_a_map():
    layers = [keras.layers.Rescaling(1 / 64, -2), keras.layers.Conv2D(4, 1)]
    return keras.Sequential([keras.Input((SIZE, SIZE, 3)), keras.layers.AveragePooling2D(SIZE // 2), *layers])


def with_masks(given):
    """Half of the rows have one."""
    masks = given.folder / "masks"
    masks.mkdir()
    for id in given.train.ids[::2]:
        Image.linear_gradient("L").point(lambda value: value // 128).save(masks / f"{id}.png")
    train = kit.write_records(given.train.table, given.folder / "train", masks / "records", SIZE, masks=masks)
    config = CONFIG.replace(backbone=through_a_map, learning_rate=0.1, mask_loss=0.1)
    return given.run("masks", config, train)


def with_softened_labels(given):
    table = given.train.table
    softened = replace(table, frame=table.frame.assign(soft=0.02 + 0.96 * table.frame["y"]))
    return given.run(
        "softened", CONFIG.replace(train_target="soft"), kit.open_records(given.train.files, softened)
    )


def with_its_own_fusion(given):
    return given.run("fusion", CONFIG.replace(fuse=lambda: keras.layers.Flatten(), batch_size=4))


def subjects():
    # Each kind of fusion meets at least two targets.
    fusions = cycle(["concat", "attention", "max", "mean"])
    of_probes = cycle([(False, None), (True, "concat"), (True, "mean"), (True, None), (True, "max")])
    for target, fuse, (cases, probe_fuse) in zip(TARGETS, fusions, of_probes, strict=False):
        plain, by_case = Problem(target), Problem(target, cases=True)
        yield subject("run", plain, plain_run)
        if plain.task not in ("ordinal", "regression"):
            yield subject("ranked run", plain, partial(plain_run, ensemble="rank"))
        yield subject("run with external data", by_case, plain_run)
        yield subject(f"probe, fuse={probe_fuse}", Problem(target, cases), partial(probe, probe_fuse))
        later = [tuned_stack] if fuse == "concat" and plain.task != "regression" else []
        for make in (teacher, student, both, *later):
            yield subject(
                f"{make.__name__}, fuse={fuse}, crops, own head", by_case, partial(make, fuse), boxed
            )
    yield subject("fit on all rows", CLASSES, final_fit, scored=False)
    yield subject("blend with a fit on all rows", CLASSES, with_a_final_fit, scored=False)
    yield subject("stack of estimators", BINARY, stack_of_estimators, own={"estimator": ESTIMATORS})
    yield subject("run with masks", BINARY, with_masks)
    yield subject("run on softened labels", BINARY, with_softened_labels)
    yield subject("run with its own fusion", Problem("binary 0/1", cases=True), with_its_own_fusion)
    yield subject("sharded run", BINARY, sharded)
    yield subject("translated run", BINARY, translated)


@pytest.mark.slow
@parametrize_with_checks(subjects())
def test_a_trained_member(subject, check, simulate, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 2)  # No interval is looked at.
    simulate(8 if "sharded" in subject.name else 1)
    check(subject.entry(tmp_path_factory))


FITTERS = {
    "run": lambda train, test, out: kit.cross_validate(CONFIG, train, test, out),
    "probe": lambda train, test, out: kit.probe(LINEAR, train, test, out),
    "stack": lambda train, test, out: kit.stack(
        [as_files(train, test)], train.table, params={"min_samples_leaf": 2, "max_iter": 9}
    ),
    "stack with an estimator": lambda train, test, out: kit.stack(
        [as_files(train, test)], train.table, estimator=LogisticRegression()
    ),
}


def as_files(train, test):
    oof = train.table.frame[["id", "fold"]].assign(pred=BINARY.truth(train.ids)[:, 0])
    return oof, test.table.frame[["id"]].assign(pred=BINARY.truth(test.ids)[:, 0])


@pytest.mark.parametrize("fitter", FITTERS)
def test_a_row_of_weight_0_teaches_nothing(fitter, simulate, tmp_path):
    simulate(1)
    train, test = both_sets(BINARY, tmp_path)
    frame = train.table.frame.assign(w=1.0 * (np.arange(len(train)) % 3 == 0))
    found = []
    for name, labels in (("true", frame["y"]), ("wrong", frame["y"].where(frame["w"] > 0, 1 - frame["y"]))):
        table = replace(train.table, frame=frame.assign(y=labels), weight="w")
        found.append(FITTERS[fitter](kit.open_records(train.files, table), test, tmp_path / name).test)
    np.testing.assert_array_equal(found[0]["pred"], found[1]["pred"])
    assert kit.score(BINARY.truth(found[0]["id"]), found[0]["pred"]) == 1
