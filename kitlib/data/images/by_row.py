"""Handing `preprocess` each image's row of the table, as for a detector's boxes."""

import inspect
from contextlib import suppress

import pandas as pd
from PIL import Image

from kitlib._errors import some
from kitlib._functions import function_name
from kitlib.data.images.decoding import Preprocess, PreprocessError
from kitlib.data.tables.table import FOLD, Table


class ByRow:
    """The user's function, for one image at a time. A row has no fold, so that new folds keep the records."""

    def __init__(self, function: Preprocess | None, table: Table) -> None:
        self._function = function
        self._rows: dict[str, list[object]] = {}
        if function is not None and _takes_the_row(function):
            frame = table.frame.drop(columns=FOLD, errors="ignore")
            self._columns = frame.columns
            self._rows = dict(zip(table.ids, frame.to_numpy(object).tolist(), strict=True))

    def stamp(self, id: str) -> str:
        """Text that changes with the row, and is empty if the function does not see it."""
        return str(sorted(zip(self._columns, map(str, self._rows[id]), strict=True))) if self._rows else ""

    def of(self, id: str) -> Preprocess | None:
        """A function of this image alone."""
        if (function := self._function) is None or not self._rows:
            return function
        row = pd.Series(self._rows[id], self._columns, object)
        name = function_name(function)

        def with_row(image: Image.Image) -> Image.Image:
            try:
                return function(image, row)
            except (KeyError, AttributeError) as error:
                if isinstance(error, AttributeError) and error.obj is not row:
                    raise
                raise PreprocessError(
                    f"preprocess={name} raised {error!r}. If that is a column, add it to this table, whose "
                    f"rows have {some(map(repr, row.index), 20)}."
                ) from error

        with_row.__name__ = name
        return with_row


def _takes_the_row(function: Preprocess) -> bool:
    """A second parameter with a default is the user's own, such as a margin, unless it is named so."""
    with suppress(ValueError):  # Some built-in functions state no signature.
        for second in list(inspect.signature(function).parameters.values())[1:2]:
            positional = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
            return positional and (second.default is second.empty or second.name == "row")
    return False
