"""What `blend`, `stack` and `tune_thresholds` begin and end with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib._errors import KitError, some
from kitlib.data.tables.table import Table, fold_numbers, held_out_parts, task_of
from kitlib.members.combining.combined import FEW_ROWS, Combined
from kitlib.members.compare import paired, score_table
from kitlib.members.entrants import Entrant, HeldOut
from kitlib.members.pool import Pool, line_up_tests, with_one_split
from kitlib.scoring.ensemble import ENSEMBLES, restore, transform
from kitlib.scoring.predictions import Scale
from kitlib.tasks.kinds import Task, sums_to_one
from kitlib.tasks.metrics import Metric, reads, sign_of

Result = TypeVar("Result", bound=Combined)


class Tests:
    """The entrants' test predictions, which are all of one test set."""

    def __init__(self, entrants: Sequence[Entrant], images: Table, takes: tuple[Scale, ...]) -> None:
        self._entrants = entrants
        self._images = images
        self.lined_up = line_up_tests(entrants, task_of(images), *takes)

    def rows(self, used: Iterable[str]) -> Table | str:
        """The table of the test rows, or the reason why a combination of these has no test predictions."""
        if untested := [f"'{name}'" for name in used if name not in self.lined_up]:
            return f"there are no test predictions from {some(untested)}"
        ids = next(iter(self.lined_up.values())).index
        # A test table that was read without `case` has been predicted image by image.
        columns = {entrant.test.columns[0] for entrant in self._entrants if entrant.test is not None}
        id = self._images.id if columns == {self._images.id} else self._images.case or self._images.id
        return Table(pd.DataFrame({id: ids}), id)

    def given_to(self, member: Result, rows: Table | str) -> Result:
        """The member with its predictions for these rows, or with a note of why it has none."""
        if isinstance(rows, str):
            return replace(member, _notes=(*member._notes, f"The {member.name} has no .test, as {rows}."))
        frames = {entrant.name: entrant.test for entrant in self._entrants}
        return replace(member, _test=member._apply(rows, frames))


class Candidates:
    """Members that share their folds, on the scale where `method` combines them."""

    def __init__(self, pool: Pool, method: str | None, *, allow_other_folds: bool) -> None:
        self.method = choose_method(task_of(pool.table), pool.metric, method)
        self.takes = scales_taken(self.method)
        self.pool = pool = with_one_split(pool, allow_other_folds=allow_other_folds).on(*self.takes)
        self.folds = held_out_parts(pool.table)
        self.tests = Tests(pool.members, pool.images, self.takes)
        self.names = [member.name for member in pool.members]
        # [member, row, column]
        self.values = np.array(list(map(self._transformed, pool.members, pool.predictions)))
        self._one_class = all(map(sums_to_one, pool.predictions))
        self.member_scores = [pool.score(self.restored(alone)) for alone in self.values]

    def _transformed(self, member: HeldOut, pred: np.ndarray) -> np.ndarray:
        """Ranks are taken within a member's own folds: each is another model's output."""
        try:
            folds = fold_numbers(self.pool.table) if member.folds is None else member.folds
            return transform(pred, self.method, folds)
        except KitError as error:
            raise KitError(f"'{member.name}': {error}") from error

    def restored(self, average: np.ndarray) -> np.ndarray:
        return restore(average, self.method, one_class=self._one_class)

    def average(self, weights: np.ndarray | None = None) -> np.ndarray:
        return self.restored(np.average(self.values, axis=0, weights=weights))

    def by_fold(self, what: str, choose: Callable[[np.ndarray], np.ndarray]) -> dict[int, np.ndarray]:
        """For each fold, what is chosen on the rows of the others."""
        chosen = {}
        for fold in np.unique(self.folds):
            try:
                chosen[fold] = choose(self.folds != fold)
            except KitError as error:
                raise KitError(f"{what} cannot be chosen without fold {fold}. {error}") from error
        return chosen

    def held_out(self, chosen: dict[int, np.ndarray], predict: Callable[[np.ndarray], Any]) -> np.ndarray:
        pred = np.empty(self.pool.y.shape)
        for fold, choice in chosen.items():
            rows = self.folds == fold
            pred[rows] = predict(choice)[rows]
        return pred

    def baselines(self) -> dict[str, np.ndarray]:
        best = int(np.argmax(sign_of(self.pool.metric) * np.array(self.member_scores)))
        alone = self.restored(self.values[best])
        return {"plain mean": self.average(), f"best member: {self.names[best]}": alone}

    def result(
        self,
        kind: type[Result],
        *,
        predictions: dict[str, np.ndarray],
        baselines: dict[str, np.ndarray],
        used: list[str],
        test: Table | str,
        notes: list[str],
        caveats: list[str],
        **own: Any,
    ) -> Result:
        """Set `predictions`, of which the first is held out, beside `baselines`.

        `test` is the table of the members' test predictions, or the reason why there is none.
        """
        pool = self.pool
        compared = predictions | baselines
        scores, samples = score_table(pool, list(compared), list(compared.values()))
        verdict = paired(pool.metric, scores, samples, (0, len(predictions))).verdict
        member = kind(
            method=self.method,
            _table=pool.images,
            _metric=pool.metric,
            _models={member.name: member.model for member in pool.members if member.name in used},
            _takes=self.takes,
            _held_out=next(iter(predictions.values())),
            _scores=scores,
            _notes=(verdict, *notes),
            _caveats=(*caveats, *pool.caveats, *self._scale_caveats()),
            **own,
        )
        return self.tests.given_to(member, test)

    def _scale_caveats(self) -> list[str]:
        """Without ranks, what is fitted out of fold carries over only to predictions on the same scale."""
        if self.method == "rank":
            return []
        hint = ', as if only one of the two were ranked. method="rank" is not affected by that'
        far = np.array(0.25)
        if task_of(self.pool.table).scaled:
            hint = ""
            far = self.pool.y.std(axis=0)
        caveats = []
        for name, pred in zip(self.names, self.pool.predictions, strict=True):
            test = np.asarray(self.tests.lined_up.get(name, ()))
            if len(test) >= FEW_ROWS and (np.abs(test.mean(axis=0) - pred.mean(axis=0)) > far).any():
                caveats.append(
                    f"The test predictions of '{name}' are on another scale than its out-of-fold ones{hint}."
                )
        return caveats


def choose_method(task: Task, metric: Metric, method: str | None) -> str:
    """Ranks where only the order counts, and probabilities where a class is to be chosen."""
    if method is None:
        return "rank" if reads(metric) == "order" and not task.exclusive else "mean"
    check_choice("method", method, ENSEMBLES)
    if task.scaled and method != "mean":
        raise KitError(f'method={method!r} would lose the units of a target that is {task.name}. Use "mean".')
    if method == "rank" and reads(metric) not in ("order", None):
        raise KitError(f'{metric.title} needs probabilities, which ranks are not. Use method="mean".')
    return method


def scales_taken(method: str) -> tuple[Scale, ...]:
    return ("rank",) if method == "rank" else ()
