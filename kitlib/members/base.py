"""`Member`: all that runs, fits on all rows, probes, blends, stacks and tuned members have in common."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice, local_path, real_number, whole_number
from kitlib._display import Report
from kitlib._errors import KitError
from kitlib._files import PathLike
from kitlib.data.images.decoding import Preprocess, Preprocessing
from kitlib.data.records.records import Records, check_records, table_of_source
from kitlib.data.tables.table import Table, task_of
from kitlib.hardware import machine
from kitlib.inputs.ancestry import Ancestry
from kitlib.inputs.external import External, Teacher, refuse_training_images
from kitlib.inputs.new_images import NewImages, opened_for
from kitlib.members.saving import Shelf
from kitlib.scoring.ensemble import ENSEMBLES
from kitlib.tasks.kinds import Task
from kitlib.tasks.metrics import Metric, as_setting

_TIMED_FILES_A_CORE = 12

ByFold = dict[int, np.ndarray]
AnyMember = TypeVar("AnyMember", bound="Member")


@dataclass(frozen=True)
class Request:
    """New images to predict, and the options of `Member.predict`."""

    source: Table | Records
    images: PathLike | None = None
    folds: list[int] | None = None
    tta: int | None = None
    on_bad: str = "raise"
    method: str | None = None
    weights: str = "equal"
    precision: str | None = None
    preprocess: Preprocess | None = None
    most_views: int | None = None  # Where time is short.
    most_folds: int | None = None
    opened: NewImages | None = None

    @property
    def table(self) -> Table:
        return table_of_source(self.source)


class Effort(NamedTuple):
    """The passes through a network that a model makes for each image, as views times folds."""

    views: int
    folds: int


class Speed(NamedTuple):
    """A model's seconds on this machine."""

    loading: float  # For each fold.
    first_pass: float  # For each image.
    further_pass: float


@dataclass(frozen=True)
class Speeds:
    decoding: float  # For each image.
    of_models: Mapping[str, Speed]  # By their keys.

    def seconds(self, member: "Member", request: Request, rows: int, done: Collection[str] = ()) -> float:
        """For a member to predict so many images, without the models that are `done`."""
        seconds = rows * self.decoding
        for model in member._image_models():
            if model._key not in done:
                speed = self.of_models[model._key]
                views, folds = model._effort(member._request_for(model, request))
                an_image = speed.first_pass + (views * folds - 1) * speed.further_pass
                seconds += folds * speed.loading + rows * an_image
        return seconds


class Member(Report, ABC):
    """Whatever predicts: a run, a fit on all rows, a probe, a blend, a stack or a tuned member.

    `blend`, `stack`, `compare`, `tune_thresholds`, `write_submission` and the plots of scores take any.

    >>> isinstance(run, kit.Member), isinstance(kit.blend([run]), kit.Member)
    (True, True)
    """

    kind: ClassVar[str]
    _name: str
    _table: Table
    _metric: Metric
    _is_combination: ClassVar[bool] = False
    _preprocessing: Preprocessing | None = None  # Of the training records, if it looks at images itself.
    _hides_test = False

    @property
    def name(self) -> str:
        """That of its folder, or for a combination of members its kind."""
        return self._name

    @property
    def table(self) -> Table:
        """The training table, with its labels and folds."""
        return self._table

    @property
    def metric(self) -> str | Metric:
        """The name of the metric in use, or your own Metric."""
        return as_setting(self._metric)

    @property
    def case_pool(self) -> str:
        """How its predictions for the images of a case become one."""
        return "mean"

    @property
    def complete(self) -> bool:
        """False for a run that has folds left."""
        return True

    @property
    @abstractmethod
    def caveats(self) -> tuple[str, ...]:
        """Why the score may be too high. Those of the members that it builds on are among them."""

    @property
    @abstractmethod
    def checksum(self) -> str:
        """Of all that it predicts with. It stays the same wherever the member is moved."""

    @property
    def has_score(self) -> bool:
        """False if it held no rows out, or has yet to finish the folds that it was asked for."""
        return self._why_nothing_is_held_out() is None and self._why_unfinished() is None

    @property
    def oof(self) -> pd.DataFrame:
        """Each training row's prediction by the model that did not learn from it, with its label and fold."""
        self._require_held_out_rows()
        return self._out_of_fold()

    @property
    def score(self) -> float:
        """The metric over the out-of-fold predictions."""
        self._require_held_out_rows()
        if reason := self._why_unfinished():
            raise KitError(f"A part of a cross-validation has no score. {reason}")
        return self._held_out_score()

    @property
    def scores(self) -> pd.DataFrame:
        """Its scores in detail, with 95% intervals."""
        self._require_held_out_rows()
        return self._score_table().copy()

    @property
    def test(self) -> pd.DataFrame | None:
        """Its predictions for the test set that it was made with. None if there are none."""
        return None if self._hides_test else self._test_predictions()

    def predict(
        self,
        table: Table | Records,
        images: PathLike | None = None,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
        on_bad: str = "raise",
        method: str | None = None,
        weights: str = "equal",
        precision: str | None = None,
        preprocess: Preprocess | None = None,
    ) -> pd.DataFrame:
        """Predict new images, prepared just as the training records were.

        Pass the whole test set in one call, since ranks and patient features are worked out among its rows.
        A combination of members passes the options on to each of its runs and probes.

        Args:
            table: Records, or a Table.
            images: For a Table, where its images are, as for `write_records`.
            folds: Use only these folds' models, which is quicker.
            tta: The number of views. By default, the config's.
            on_bad: "raise" names unreadable images. "fill" gives them the others' median, and warns.
            method: How the folds are averaged: "mean", "rank" or "logit". By default, as the config says.
            weights: "equal", or "score" to weigh each fold by its score.
            precision: What to compute in, as in `Config`. By default, a run computes in what it trained in,
                or in float32 on a device that lacks that.
            preprocess: The function that the training records were written with, if there was one.

        Returns:
            The id and the predictions, in the table's order; or a row for each case, if the table has cases.
            `.attrs["filled"]` lists the filled images.

        >>> hidden = kit.read_table(data / "test.csv", id="image_name")
        >>> list(run.predict(hidden, data / "jpeg/test", folds=[0]))
        ['image_name', 'pred']
        """
        check_choice("on_bad", on_bad, ("raise", "fill"))
        check_choice("method", method, (None, *ENSEMBLES))
        check_choice("weights", weights, ("equal", "score"))
        request = Request(table, images, folds, tta, on_bad, method, weights, precision, preprocess)
        with self._opened(request) as request:
            return self._predict_opened(request, {})

    def estimate_hours(
        self,
        table: Table | Records,
        images: PathLike | None,
        rows: int,
        *,
        folds: list[int] | None = None,
        tta: int | None = None,
        preprocess: Preprocess | None = None,
    ) -> float:
        """How long `predict` would take here.

        Args:
            table, images: As for `predict`. A few batches of them are timed.
            rows: The number of images to estimate for.
            folds, tta, preprocess: As for `predict`.

        Returns:
            The hours, for all the runs and probes that it uses.

        >>> run.estimate_hours(test, None, rows=500_000) > 0
        True
        """
        rows = whole_number("rows", rows, 1, 10**9)
        request = Request(table, images, folds, tta, on_bad="fill", preprocess=preprocess)
        began = time.perf_counter()
        with self._opened(request, again=True) as request:
            seconds = self._speeds(request).seconds(self, request, rows)
        # What the timing took stands for compiling.
        return (time.perf_counter() - began + seconds) / 3600

    def pseudo_labels(self, records: Records, confidence: float | None = None) -> External:
        """Label other images, so that each fold of a new run learns from the same fold's models and no other.

        The mean of all folds' predictions would carry every validation label into training. A member that
        gives ranks or labels teaches with the probabilities behind them.

        Args:
            records: The images, which need no labels.
            confidence: Keep only the rows whose likeliest class reaches this. With several labels, each must.

        Returns:
            What `external=` takes. For a lower weight, pass it through `kit.External(..., weight=0.3)`.

        >>> len(run.pseudo_labels(test, confidence=0.6).records)
        24
        """
        task = self._learnt_task
        if confidence is not None:
            confidence = real_number("confidence", confidence, "(0, 1]")
            if task.scaled:
                raise KitError(f"A target that is {task.name} has no confidence. Leave it as None.")
        family = self._ready_for(check_records(records).table)
        for member in family:
            member._check_can_teach()
        refuse_training_images(records, self._ancestry)
        done: dict[str, ByFold] = {}
        for member in family:
            done[member._key] = member._teach(records, done)
        checksums = self._teaching_checksums(confidence)
        teacher = Teacher(self._ancestry, task, done[self._key], confidence, checksums)
        return External(records, teacher=teacher)

    def save(self, folder: PathLike) -> Path:
        """Store all that predicting needs, weights included, so that the folder works wherever it is moved.

        Args:
            folder: Where to store it. `load_blend` opens it.

        Returns:
            That folder.

        >>> kit.load_blend(kit.blend([run]).save("final")).name
        'blend'
        """
        shelf = Shelf(local_path("folder", folder))
        shelf.close(self._describe(shelf))
        return shelf.folder

    # What each kind of member supplies.

    @property
    @abstractmethod
    def _ancestry(self) -> Ancestry: ...

    @abstractmethod
    def _out_of_fold(self) -> pd.DataFrame: ...

    @abstractmethod
    def _held_out_score(self) -> float: ...

    @abstractmethod
    def _score_table(self) -> pd.DataFrame: ...

    @abstractmethod
    def _test_predictions(self) -> pd.DataFrame | None: ...

    @abstractmethod
    def _predict(self, request: Request, done: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """`done` has the predictions of its parts, by their keys."""

    @abstractmethod
    def _teach(self, records: Records, done: Mapping[str, ByFold]) -> ByFold:
        """For each fold, [row, output] of `_learnt_task`, from models that never saw that fold."""

    @abstractmethod
    def _describe(self, shelf: Shelf) -> dict[str, Any]:
        """Put its files on the shelf, and give its entry in the manifest."""

    # What a kind of member changes where it differs.

    @property
    def _parts(self) -> list["Member"]:
        """The members that it predicts from."""
        return []

    @property
    def _key(self) -> str:
        """Members with the same key predict the same, so only one of them needs to."""
        return self.checksum

    @property
    def _learnt_task(self) -> Task:
        return task_of(self.table)

    @property
    def _has_files(self) -> bool:
        return False

    def _why_nothing_is_held_out(self) -> str | None:
        return None

    def _why_unfinished(self) -> str | None:
        return None

    def _check_can_predict(self, table: Table) -> None:
        """Refuse before any image is read."""

    def _check_can_teach(self) -> None:
        """The same, for pseudo-labels."""

    def _effort(self, request: Request) -> Effort:
        raise NotImplementedError  # This and the next two are for members that have no parts.

    def _speed(self, request: Request, rows: np.ndarray) -> Speed:
        """Timed on these rows, whose images are decoded already."""
        raise NotImplementedError

    def _stored_predictions(self, request: Request) -> pd.DataFrame | None:
        """Those made in training, if they are of these very pixels and its models still give them."""
        return None

    def _shares(self) -> dict[str, float]:
        """The weight that each of its `_image_models` has in it, by their keys."""
        return {self._key: 1}

    def _without(self, model: "Member") -> "Member | None":
        """What can still predict if this one of its `_image_models` is left out."""
        return None if model._key == self._key else self

    def _teaching_checksums(self, confidence: float | None) -> dict[str, str]:
        """By these, a student's recipe knows its teacher."""
        return {"its recipe": self.checksum, "its views and confidence": str(confidence)}

    def _require_held_out_rows(self) -> None:
        if reason := self._why_nothing_is_held_out():
            raise KitError(reason)

    def _family(self) -> list["Member"]:
        """All the members behind this one and then itself: each once, and each after its parts."""
        family = [member for part in self._parts for member in part._family()]
        return list({member._key: member for member in [*family, self]}.values())

    def _image_models(self) -> list["Member"]:
        return [member for member in self._family() if not member._is_combination]

    def _ready_for(self, table: Table) -> list["Member"]:
        for member in reversed(self._family()):
            member._check_can_predict(table)
        return self._family()

    def _preparations(self, done: Collection[str] = ()) -> list[Preprocessing]:
        models = [model for model in self._image_models() if model._key not in done]
        return [model._preprocessing for model in models if model._preprocessing]

    @contextmanager
    def _opened(self, request: Request, *, again: bool = False) -> Iterator[Request]:
        """With `again`, an image that is read before the prediction itself is not decoded a second time."""
        self._ready_for(request.table)
        wanted = self._preparations()
        if not wanted:
            yield request
            return
        fill = request.on_bad == "fill"
        with opened_for(request.source, request.images, wanted, request.preprocess, fill=fill) as opened:
            if again:
                opened.serve(wanted, again=True)
            yield replace(request, opened=opened)

    def _predict_opened(self, request: Request, stored: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        if request.opened:
            wanted = self._preparations(stored)
            request.opened.serve(wanted, again=len(wanted) > 1)
        done = dict(stored)
        for member in self._family():
            if member._key not in done:
                done[member._key] = member._predict(self._request_for(member, request), done)
        filled = {id for frame in done.values() for id in frame.attrs.get("filled", ())}
        predictions = done[self._key]
        predictions.attrs["filled"] = [id for id in request.table.ids if id in filled]
        return predictions

    def _speeds(self, request: Request) -> Speeds:
        count = min(len(request.table), _TIMED_FILES_A_CORE * machine.cores())
        rows = np.linspace(0, len(request.table) - 1, count).astype(int)
        decoding = 0.0
        if request.opened:
            images = next(iter(request.opened.prepared.values()))
            images.read(rows[:1])  # It may import a decoder.
            began = time.perf_counter()
            with ThreadPoolExecutor(machine.cores()) as pool:
                list(pool.map(images.read, rows[1:, None]))
            decoding = (time.perf_counter() - began) / max(count - 1, 1)
        models = self._image_models()
        speeds = {model._key: model._speed(self._request_for(model, request), rows) for model in models}
        return Speeds(decoding, speeds)

    def _request_for(self, member: "Member", request: Request) -> Request:
        """A fit on all rows has no folds to choose among, though the members beside it may."""
        if member is not self and member._why_nothing_is_held_out():
            return replace(request, folds=None, weights="equal")
        return request


def holds_rows_out(member: Member) -> bool:
    return member._why_nothing_is_held_out() is None


def preprocess_names(member: Member) -> list[str]:
    """Of the user's functions that prepared its training pictures."""
    functions = filter(None, (prepared.preprocess for prepared in member._preparations()))
    return sorted({function.partition(":")[0] for function in functions})


def can_predict(member: Member) -> bool:
    """False where some of it came as files."""
    return not any(part._has_files for part in member._family())


def without_test(member: AnyMember) -> AnyMember:
    """The member as if it had been given no test set."""
    bare = copy.copy(member)
    object.__setattr__(bare, "_hides_test", True)
    return bare
