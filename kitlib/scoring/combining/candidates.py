"""What `blend`, `stack` and `tune_thresholds` begin and end with."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib._errors import KitError, some
from kitlib.data.tables.table import Table, fold_numbers, held_out_parts, task_of
from kitlib.scoring.combining.combined import FEW_ROWS, Combined
from kitlib.scoring.compare import paired, score_table
from kitlib.scoring.ensemble import ENSEMBLES, restore, transform
from kitlib.scoring.members import Member
from kitlib.scoring.pool import Pool, line_up_tests, with_one_split
from kitlib.scoring.predictions import Scale
from kitlib.tasks.kinds import sums_to_one
from kitlib.tasks.metrics import as_setting, reads, sign_of

Result = TypeVar("Result", bound=Combined)


class Candidates:
    """Members that share their folds, on the scale where `method` combines them."""

    def __init__(self, pool: Pool, method: str | None, *, allow_other_folds: bool) -> None:
        self.method = _choose_method(pool, method)
        self.takes: tuple[Scale, ...] = ("rank",) if self.method == "rank" else ()
        self.pool = pool = with_one_split(pool, allow_other_folds=allow_other_folds).on(*self.takes)
        self.folds = held_out_parts(pool.table)
        self.tests = line_up_tests(pool, *self.takes)
        self.names = [member.name for member in pool.members]
        # [member, row, column]
        self.values = np.array(list(map(self._transformed, pool.members, pool.predictions)))
        self._one_class = all(map(sums_to_one, pool.predictions))
        self.member_scores = [pool.score(self.restored(alone)) for alone in self.values]

    def _transformed(self, member: Member, pred: np.ndarray) -> np.ndarray:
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
        for fold, one in chosen.items():
            pred[self.folds == fold] = predict(one)[self.folds == fold]
        return pred

    def baselines(self) -> dict[str, np.ndarray]:
        best = int(np.argmax(sign_of(self.pool.metric) * np.array(self.member_scores)))
        alone = self.restored(self.values[best])
        return {"plain mean": self.average(), f"best member: {self.names[best]}": alone}

    def untested(self, used: Iterable[str]) -> str | None:
        """Why a combination of these members has no test predictions, if it has none."""
        names = [f"'{name}'" for name in used if name not in self.tests]
        return f"there are no test predictions from {some(names)}" if names else None

    def test_ids(self) -> Table:
        ids = next(iter(self.tests.values())).index
        # A test table that was read without `case` has been predicted image by image.
        images = self.pool.images.id
        given = {member.test.columns[0] for member in self.pool.members if member.test is not None}
        id = images if given == {images} else self.pool.table.id
        return Table(pd.DataFrame({id: ids}), id)

    def result(
        self,
        kind: type[Result],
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
        pool, rows = self.pool, predictions | baselines
        models: dict[str, Any] = {one.name: one.model for one in pool.members if one.name in used}
        scores, samples = score_table(pool, list(rows), list(rows.values()))
        verdict = paired(pool.metric, scores, samples, (0, len(predictions))).verdict
        untested = [f"The {kind.name} has no .test, as {test}."] if isinstance(test, str) else []
        result = kind(
            table=pool.images,
            metric=as_setting(pool.metric),
            method=self.method,
            scores=scores,
            test=None,
            caveats=(*caveats, *pool.caveats, *_scale_caveats(pool, self.tests, self.method)),
            _held_out=next(iter(predictions.values())),
            _models=models,
            _checksums={name: model.checksum for name, model in models.items() if hasattr(model, "checksum")},
            _takes=self.takes,
            _notes=(verdict, *notes, *untested),
            **own,
        )
        if isinstance(test, str):
            return result
        return replace(result, test=result._apply(test, {one.name: one.test for one in pool.members}))


def _choose_method(pool: Pool, method: str | None) -> str:
    """Ranks where only the order counts, and probabilities where a class is to be chosen."""
    task = task_of(pool.table)
    if method is None:
        return "rank" if reads(pool.metric) == "order" and not task.exclusive else "mean"
    check_choice("method", method, ENSEMBLES)
    if task.scaled and method != "mean":
        raise KitError(f'method={method!r} would lose the units of a target that is {task.name}. Use "mean".')
    if method == "rank" and reads(pool.metric) not in ("order", None):
        raise KitError(f'{pool.metric.title} needs probabilities, which ranks are not. Use method="mean".')
    return method


def _scale_caveats(pool: Pool, tests: dict[str, pd.DataFrame], method: str) -> list[str]:
    """Without ranks, what is fitted out of fold only carries over to test predictions on the same scale."""
    hint = ', as if only one of the two were ranked. method="rank" is not affected by that'
    hint = "" if task_of(pool.table).scaled else hint
    far = pool.y.std(axis=0) if task_of(pool.table).scaled else 0.25
    return [
        f"The test predictions of '{member.name}' are on another scale than its out-of-fold ones{hint}."
        for member, pred in zip(pool.members, pool.predictions, strict=True)
        if method != "rank"
        and len(tests.get(member.name, ())) >= FEW_ROWS
        and (np.abs(tests[member.name].to_numpy().mean(axis=0) - pred.mean(axis=0)) > far).any()
    ]
