"""What `blend` and `stack` both begin and end with."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from kitlib._arguments import check_choice
from kitlib._errors import KitError, some
from kitlib.data.tables.table import Table, fold_numbers, task_of
from kitlib.scoring.combining.combined import FEW_ROWS, Combined
from kitlib.scoring.compare import paired, score_table
from kitlib.scoring.ensemble import ENSEMBLES, restore, transform
from kitlib.scoring.members import Member
from kitlib.scoring.pool import Pool, line_up_tests, with_one_split
from kitlib.tasks.kinds import sums_to_one
from kitlib.tasks.metrics import as_setting, reads, sign_of

Result = TypeVar("Result", bound=Combined)


class Candidates:
    """Members that share their folds, on the scale where `method` combines them."""

    def __init__(self, pool: Pool, method: str | None, *, allow_other_folds: bool) -> None:
        self.pool = pool = with_one_split(pool, allow_other_folds=allow_other_folds)
        self.method, self.tests = _choose_method(pool, method), line_up_tests(pool)
        self.names = [member.name for member in pool.members]
        self.values = np.array(
            list(map(self._transformed, pool.members, pool.predictions))
        )  # [member, row, column]
        self._one_class = all(map(sums_to_one, pool.predictions))
        self.member_scores = [pool.score(self.restored(alone)) for alone in self.values]

    def _transformed(self, member: Member, pred: np.ndarray) -> np.ndarray:
        """Ranks are taken within a member's own folds: each is another model's output."""
        try:
            return transform(
                pred, self.method, fold_numbers(self.pool.table) if member.folds is None else member.folds
            )
        except KitError as error:
            raise KitError(f"'{member.name}': {error}") from error

    def restored(self, average: np.ndarray) -> np.ndarray:
        return restore(average, self.method, one_class=self._one_class)

    def average(self, weights: np.ndarray | None = None) -> np.ndarray:
        return self.restored(np.average(self.values, axis=0, weights=weights))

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
        used: list[str],
        test: Table | str,
        notes: list[str],
        caveats: list[str],
        **own: Any,
    ) -> Result:
        """Set `predictions`, of which the first is held out, beside the plain mean and the best member.

        `test` is the table of the members' test predictions, or the reason why there is none.
        """
        pool, best = self.pool, int(np.argmax(sign_of(self.pool.metric) * np.array(self.member_scores)))
        rows = {
            **predictions,
            "plain mean": self.average(),
            f"best member: {self.names[best]}": self.restored(self.values[best]),
        }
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
            _models={member.name: member.model for member in pool.members if member.name in used},
            _notes=(verdict, *notes, *untested),
            **own,
        )
        if isinstance(test, str):
            return result
        return replace(result, test=result._apply(test, [self.tests[name].to_numpy() for name in used]))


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
