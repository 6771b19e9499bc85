"""`audit`: what would make a cross-validation score look better than the model is."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import check_type
from kitlib._display import Report
from kitlib._errors import some
from kitlib.data.ids import bare_ids
from kitlib.data.records.records import Records, table_of_source
from kitlib.data.tables.table import (
    FOLD,
    NO_GROUP,
    Table,
    class_numbers,
    fold_numbers,
    group_keys,
    hard_labels,
    label_matrix,
)
from kitlib.leaks.duplicates import find_duplicates
from kitlib.leaks.giveaways import predictive_columns, training_only_columns

_SHOWN = 5
_NO_PAIRS = {"a": "int64", "b": "int64", "similarity": "float64", "exact": "bool"}


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Report):
    """What `audit` found. The sets are named "train", "test", "external 0", "external 1" and so on.

    Attributes:
        duplicates: A row for each pair of copies: `id_a`, `id_b`, `set_a`, `set_b`, `similarity`,
            `exact` (the same bytes), `crosses` (folds or sets) and `conflict` (their labels differ).
        shared_ids: Each `id` that is in several sets, and those `places`. Where the test set's pictures
            are given, its ids count only if their pictures are copies too.
        shared_groups: Each `group` or case that is in several folds or sets, and those `places`.
        training_only_columns: The columns that the test set lacks.
        predictive_columns: The columns that alone predict the label nearly perfectly, with their AUC.
        missing_slots: Each `case` that lacks an image for some slot, its `set`, and those `slots`.

    >>> kit.audit(train, test).training_only_columns
    ('diagnosis', 'benign_malignant')
    """

    duplicates: pd.DataFrame
    shared_ids: pd.DataFrame
    shared_groups: pd.DataFrame
    training_only_columns: tuple[str, ...]
    predictive_columns: dict[str, float]
    _sizes: dict[str, int]
    _unchecked: tuple[str, ...]
    missing_slots: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def ok(self) -> bool:
        """False where ids, groups or duplicates cross folds or sets. Columns and labels only warn."""
        return self.shared_ids.empty and self.shared_groups.empty and not self.duplicates["crosses"].any()

    def _sections(self) -> list[str | pd.DataFrame]:
        sizes = ", ".join(f"{name} ({size:,} rows)" for name, size in self._sizes.items())
        sections: list[str | pd.DataFrame] = [f"Audit of {sizes}: {'ok' if self.ok else 'leaks found'}"]
        pairs = self.duplicates
        drop = "Where sets overlap, drop those rows from one that you train on."
        regroup = f"make_folds(table, replace=True) keeps each group in one fold. {drop}"
        join = f"make_folds(table, duplicates=report.duplicates, replace=True) keeps each in one fold. {drop}"
        relabel = "Correct the labels, or drop the rows."
        keep = "Pass duplicates=report.duplicates whenever you make folds, so that they stay together."
        findings = [
            ("Leak: ids in more than one set", self.shared_ids, drop),
            ("Leak: groups in more than one fold or set", self.shared_groups, regroup),
            ("Warning: cases with missing slots", self.missing_slots, 'fuse="concat" masks those slots.'),
            ("Leak: pairs of duplicates across folds or sets", pairs[pairs["crosses"]], join),
            ("Warning: pairs of duplicates whose labels conflict", pairs[pairs["conflict"]], relabel),
            ("Pairs of duplicates within one fold or set", pairs[~pairs["crosses"]], keep),
        ]
        for title, rows, remedy in findings:
            if len(rows):
                sections += [f"{title}: {len(rows):,}. {remedy}", rows.iloc[:_SHOWN, :6]]
        if self.training_only_columns:
            names = some(self.training_only_columns, 20)
            sections.append(f"Warning: columns that exist in training only: {names}. They cannot be inputs.")
        if self.predictive_columns:
            names = some((f"{name} (AUC {auc:.3f})" for name, auc in self.predictive_columns.items()), 20)
            sections.append(
                f"Warning: columns that predict the label nearly perfectly: {names}. "
                "Keep them out of the inputs, unless they are known before the label is."
            )
        if len(sections) == 1:
            sections.append("No shared ids or groups, duplicates or suspect columns were found.")
        if self._unchecked:
            sections.append(f"Not checked: {'; '.join(self._unchecked)}.")
        return sections


def audit(train: Records | Table, test: Records | Table | None = None, external: Iterable[Any] = ()) -> Audit:
    """Look for leaks: shared ids and groups, duplicate pictures, and columns that give the label away.

    Args:
        train, test: Records, or a Table for the checks that need no pictures.
        external: What `cross_validate` takes as external data.

    Returns:
        The Audit, which shows itself as a report. `.ok` is False where something crosses folds or sets.

    >>> from kitlib import read_table
    >>> rows = pd.DataFrame({"id": list("abcd"), "patient": list("ppqr"), "fold": [0, 1, 0, 1]})
    >>> report = audit(read_table(rows, id="id", group="patient"))
    >>> report.ok, report.shared_groups.values.tolist()
    (False, [['p', 'fold 0, fold 1']])
    """
    given = _name_sets(train, test, external)
    sets = {name: getattr(item, "records", item) for name, item in given.items()}
    tables = {name: table_of_source(source) for name, source in sets.items()}
    records = {name: source for name, source in sets.items() if isinstance(source, Records)}
    main = tables["train"]
    rows = pd.concat([_describe(name, table, main) for name, table in tables.items()], ignore_index=True)
    relabelled = [name for name, item in given.items() if getattr(item, "labels", None)]
    rows.loc[rows["set"].isin(relabelled), "label"] = None  # Their own labels mean something else.

    ungrouped = [name for name in tables if rows.loc[rows["set"] == name, "group"].isna().all()]
    without_pictures = [name for name in sets if name not in records]
    unchecked = {
        "folds, since the table has none yet": FOLD not in main.frame,
        "the test set and training-only columns, since no test set was given": test is None,
        f"groups in {some(ungrouped)}, for lack of a group column": ungrouped,
        f"pictures in {some(without_pictures)}, which needs Records": without_pictures,
        "labels, since the table has none": main.task is None,
    }
    duplicates = _duplicates(list(records.values()), rows[rows["set"].isin(list(records))])
    named = rows.assign(id=bare_ids(rows["id"]))
    if records.keys() >= {"train", "test"}:
        named = named[(named["set"] != "test") | named["id"].isin(_names_of_one_picture(duplicates))]
    return Audit(
        duplicates=duplicates,
        shared_ids=_shared(named, "id"),
        shared_groups=_shared(rows, "group"),
        training_only_columns=() if test is None else training_only_columns(main, tables["test"]),
        predictive_columns=predictive_columns(main),
        missing_slots=_missing_slots(tables),
        _sizes={name: len(table) for name, table in tables.items()},
        _unchecked=tuple(what for what, skipped in unchecked.items() if skipped),
    )


def _name_sets(train: object, test: object, external: object) -> dict[str, Any]:
    if not isinstance(external, Iterable) or isinstance(external, str | pd.DataFrame):
        external = [] if external is None else [external]
    given = {"train": train} if test is None else {"train": train, "test": test}
    given |= {f"external {number}": item for number, item in enumerate(external)}
    remedy = "Make one with write_records, open_records or read_table."
    kinds: Any = Records | Table
    for name, item in given.items():
        check_type(name, getattr(item, "records", item), kinds, "Records or a Table", remedy)
    return given


def _describe(name: str, table: Table, train: Table) -> pd.DataFrame:
    """Each row's id, set, place (its fold or set), group and label. The last two can be missing."""
    place: str | np.ndarray = name
    if name == "train" and FOLD in table.frame:
        place = "fold " + fold_numbers(table).astype(str).astype(object)
    group = _groups(table, train)
    label = _labels(table, train)
    columns = {"id": table.ids, "set": name, "place": place, "group": group, "label": label}
    return pd.DataFrame(columns, dtype=object)


def _groups(table: Table, train: Table) -> np.ndarray | None:
    if table.group is None:  # A test table is usually read without `group`, though it has the column.
        wanted = train.group and train.group.casefold()
        same = [name for name in table.frame if str(name).casefold() == wanted]
        if not same and table.case is None:
            return None
        table = replace(table, group=same[0] if same else None)
    keys = pd.Series(group_keys(table), dtype=object)
    known = ~keys.str.startswith(f"{NO_GROUP}id:").to_numpy(dtype=bool)
    keys = keys.str.removeprefix(NO_GROUP)
    # Read as a number, the group "007" is 7, or 7.0 if some are missing.
    if table.group is not None and table.frame[table.group].dtype.kind in "iuf":
        column = table.frame[table.group]
        spellings = pd.unique(group_keys(train))
        spelling_of = dict(zip(pd.to_numeric(spellings, errors="coerce"), spellings, strict=True))
        keys[:] = [spelling_of.get(number, key) for number, key in zip(column, keys, strict=True)]
    return keys.where(known).to_numpy(dtype=object)


def _labels(table: Table, train: Table) -> np.ndarray | None:
    """Text that is equal for equal labels, where the set is labelled in the same way as the training set."""
    if table.task is None or table.task != train.task:
        return None
    theirs = set(table.classes)
    ours = set(train.classes)
    if table.task in ("multiclass", "ordinal"):
        return np.array(table.classes, object)[class_numbers(table)] if theirs <= ours else None
    if table.task != "binary" and theirs != ours:
        return None
    names = np.array(["positive"] if table.task == "binary" else table.classes, object)
    order = np.argsort(names)
    if table.task == "regression":
        lines = label_matrix(table)[:, order].astype(str).astype(object) + "\n"
    else:
        lines = np.where(hard_labels(table)[:, order], names[order] + "\n", "")
    return lines.sum(axis=1)  # Adding text joins it.


def _names_of_one_picture(duplicates: pd.DataFrame) -> np.ndarray:
    """A test set may number its files as training does. Only an id with the same picture is then shared."""
    first, second = (bare_ids(duplicates[side]) for side in ("id_a", "id_b"))
    return first[first == second]


def _missing_slots(tables: dict[str, Table]) -> pd.DataFrame:
    slotted = {name: table for name, table in tables.items() if table.slot}
    all_slots = {slot for table in slotted.values() for slot in table.frame[table.slot]}
    rows = []
    for name, table in slotted.items():
        slots_by_case = table.frame.groupby(table.case)[table.slot].agg(set)
        for case, slots in slots_by_case.items():
            if slots != all_slots:
                missing = sorted(map(str, all_slots - slots))
                rows.append((case, name, ", ".join(missing)))
    return pd.DataFrame(rows, columns=["case", "set", "slots"])


def _shared(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    """Each value of the column `key` that is in several folds or sets, and those places."""
    seen = rows[[key, "place"]].dropna().drop_duplicates()
    seen = seen[seen[key].duplicated(keep=False)]
    places: dict[str, list[str]] = {}
    for value, place in sorted(zip(seen[key], seen["place"], strict=True)):
        places.setdefault(value, []).append(place)
    return pd.DataFrame({key: list(places), "places": list(map(", ".join, places.values()))}, dtype=object)


def _duplicates(sets: list[Records], rows: pd.DataFrame) -> pd.DataFrame:
    pairs = find_duplicates(sets) if sets else pd.DataFrame(columns=list(_NO_PAIRS)).astype(_NO_PAIRS)
    a, b = (rows.iloc[pairs[side]].reset_index(drop=True) for side in "ab")
    found = pd.DataFrame({"id_a": a["id"], "id_b": b["id"], "set_a": a["set"], "set_b": b["set"]})
    found[["similarity", "exact"]] = pairs[["similarity", "exact"]]
    found["crosses"] = a["place"] != b["place"]
    found["conflict"] = a["label"].notna() & b["label"].notna() & (a["label"] != b["label"])
    return found
