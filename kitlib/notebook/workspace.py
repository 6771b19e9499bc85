"""`workspace`: the data that a notebook works on, and the place of what it makes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib import kaggle
from kitlib._arguments import check_choice, local_path, whole_number
from kitlib._display import Report
from kitlib._errors import KitError, some
from kitlib._files import PathLike
from kitlib.config.recipe import Config
from kitlib.data.demo import demo_data
from kitlib.data.folds import check_folds, make_folds
from kitlib.data.records.opening import open_records
from kitlib.data.records.records import Records
from kitlib.data.records.writer import write_records
from kitlib.data.tables.reading import read_table
from kitlib.data.tables.table import FOLD, Table, fold_numbers
from kitlib.hardware import devices as hardware
from kitlib.hardware import machine
from kitlib.hardware.clock import duration
from kitlib.notebook import earlier, layouts, places, recipes
from kitlib.notebook.layouts import SYNTHETIC, Layout
from kitlib.runs.cross_validation import cross_validate
from kitlib.runs.run import Run
from kitlib.scoring.combining.combined import Combined
from kitlib.scoring.submission import write_submission

_DOWNLOAD = "kaggle:"
_TITLES = {
    SYNTHETIC: "The demo, on synthetic data",
    layouts.SIIM: "SIIM-ISIC 2020",
    layouts.ISIC_2024: "ISIC 2024",
}
_DEMO_REPLICAS = 8


def workspace(data: PathLike = "auto", work: PathLike = "auto", **layout: Any) -> "Workspace":
    """Find the data, and choose where to work.

    Args:
        data: "auto" takes what is attached on Kaggle, and the synthetic demo data if nothing is. Or "demo",
            a folder, the name of an attached input, or "kaggle:<competition or owner/dataset>" to download.
        work: "auto", a folder, or on Colab "drive".
        layout: For data that is not recognised: the columns `id`, `target` and `group`, the `positive` label,
            and the paths `train`, `test`, `sample`, `train_images` and `test_images`, from the data's folder.

    Returns:
        The Workspace.

    >>> kit.workspace(data, "work").folder.name
    'synthetic'
    """
    for name in layout:
        check_choice("A key of LAYOUT", name, layouts.SETTINGS)
    root, inputs = places.work_folder(work), places.attached_inputs()
    folder = _data_folder(data, inputs)
    if folder is None:
        if layout and data == "auto":
            raise KitError(
                "LAYOUT describes data, but none is attached. Attach it, or set DATA to its folder. "
                'DATA = "demo" runs on the synthetic demo data.'
            )
        folder, layout = demo_data(root / SYNTHETIC / "data"), {}
    return Workspace(layouts.read_layout(folder, layout), root, inputs)


def _data_folder(data: PathLike, inputs: list[Path]) -> Path | None:
    if data == "demo":
        return None
    if data == "auto":
        return layouts.choose_input(inputs)
    if isinstance(data, str) and data.startswith(_DOWNLOAD):
        source = data.removeprefix(_DOWNLOAD)
        # On this machine's disk even where the work is on Drive, which is too slow to train from.
        return kaggle.download(source, places.default_work() / "downloads" / source.rpartition("/")[2])
    for folder in (*(one for one in inputs if one.name == data), local_path("data", data)):
        if folder.is_dir():
            return folder.absolute()
    attached = f" Attached: {some((folder.name for folder in inputs), 12)}." if inputs else ""
    raise KitError(
        f"DATA = {str(data)!r} is no folder.{attached} "
        'Give a folder, the name of an attached input, "auto", "demo" or "kaggle:<name>".'
    )


class Workspace(Report):
    """Made by `workspace`. `folder` holds the folds, records and runs of this data set.

    `train_images` and `test_images` are None where the data comes as records alone.

    >>> space = kit.workspace(data, "work")
    >>> space.train.target, space.test.target
    ('target', None)
    """

    def __init__(self, layout: Layout, root: Path, inputs: Sequence[Path]) -> None:
        self._layout, self._root = layout, root
        self.folder: Path = root / layout.name
        self.train_images: Path | None = layout.train_images
        self.test_images: Path | None = layout.test_images
        # An attached input is a whole earlier output, or a part of one that was published as a dataset.
        attached = [one / layout.name for one in inputs]
        attached += [one for one in inputs if layouts.is_demo_work(one) == (layout.name == SYNTHETIC)]
        self._bases = list(dict.fromkeys([self.folder, *attached, layout.folder]))

    @cached_property
    def train(self) -> Table:
        """The training table."""
        layout = self._layout
        source = self._table_source("train")
        return read_table(source, layout.id, layout.target, layout.group, positive=layout.positive)

    @cached_property
    def test(self) -> Table:
        """The test table."""
        return read_table(self._table_source("test"), self._layout.id)

    def setup(
        self, require: str | None = "auto", simulate: int | None = None, cores_per_replica: int = 1
    ) -> hardware.Hardware:
        """`kit.setup`, with defaults that suit the data.

        Args:
            require: "auto" refuses a plain CPU for real data. Otherwise as for `kit.setup`.
            simulate: As for `kit.setup`. With neither a TPU nor a GPU, the demo simulates 8 replicas.
            cores_per_replica: As for `kit.setup`.

        Returns:
            The Hardware.

        >>> hardware = kit.workspace(data, "work").setup(simulate=8)
        local: 8 simulated CPU devices, float32, REPLICAS = 8
        """
        check_choice("require", require, ("auto", None, "tpu", "gpu", "cpu"))
        demo, accelerated = self._layout.name == SYNTHETIC, machine.tpu_chips() or machine.has_nvidia_gpu()
        if demo and not accelerated and simulate is None and require in ("auto", None):
            simulate = _DEMO_REPLICAS
        found = hardware.setup(None if require == "auto" else require, simulate, cores_per_replica)
        if require == "auto" and found.accelerator == "cpu" and not (demo or simulate):
            choose = "" if found.platform == "local" else f"{hardware.WHERE_TO_CHOOSE[found.platform]} "
            raise KitError(
                "There is no TPU or GPU here, and a real recipe would take days on a CPU. "
                f'{choose}To use the CPU on purpose, set REQUIRE = "cpu".'
            )
        return found

    def recipe(self, **changes: Any) -> Config:
        """A recipe that suits this data and the records that exist.

        Args:
            changes: Settings to change in it. `preset` starts from that preset instead.

        Returns:
            The Config.

        >>> kit.workspace(data, "work").recipe(epochs=3).backbone
        'tiny'
        """
        size = whole_number("size", changes["size"], 1) if "size" in changes else self._default_size()
        if "preset" in changes:
            return Config.preset(changes.pop("preset"), **changes)
        return Config(**{**recipes.recipe(self._layout.name, size), **changes})

    def records(
        self, size: int | Config | None = None, *, refresh: bool = False, **options: Any
    ) -> tuple[Records, Records]:
        """The records of this data: found if they can be, and else written.

        Args:
            size: Their side in pixels, or the Config to train. By default, what suits the data.
            refresh: Bring records that were written here up to date with `options` and with the images.
            options: For `write_records`.

        Returns:
            The training records with their folds, and the test records.

        >>> train, test = kit.workspace(data, "work").records(16)
        >>> "fold" in train.table.frame
        True
        """
        if isinstance(size, Config):
            size = size.crop_from or size.size
        size = self._default_size() if size is None else whole_number("size", size, 1)
        out = self.folder / "records" / str(size)
        found = earlier.find_records(self._bases, self.test)
        large = (
            pair for pair in found if pair.size >= size and not (refresh and pair.folder.parent == out.parent)
        )
        pair = min(large, key=lambda pair: pair.size, default=None)
        if pair is None and self.train_images and self.test_images:
            train = write_records(self.train, self.train_images, out / "train", size, **options)
            test = write_records(self.test, self.test_images, out / "test", size, **options)
        elif pair := pair or max(found, key=lambda pair: pair.size, default=None):
            print(f"Using the {pair.size} px records in '{pair.folder}'.")
            train, test = open_records(pair.train, self.train), open_records(pair.test, self.test)
        else:
            raise KitError(
                f"'{self._layout.folder}' has no images to train on, and no records of them are attached. "
                'Attach either, or give "train_images" and "test_images" in LAYOUT.'
            )
        train.table.frame[FOLD] = fold_numbers(self._with_folds(train.table))
        return train, test

    def keep_folds(self, table: Table) -> None:
        """Store folds, for `records` to give in this notebook and in later ones.

        Args:
            table: The training table, with its `fold` column.

        >>> space = kit.workspace(data, "work")
        >>> space.keep_folds(kit.make_folds(space.train, k=3))
        """
        check_folds(table)
        earlier.save_folds(table, self.folder)

    def attached(self, name: str) -> list[Path]:
        """Find earlier outputs of a run among the attached inputs.

        Args:
            name: The run's name.

        Returns:
            Their folders, for `cross_validate`'s `resume_from`.

        >>> kit.workspace(data, "work").attached("baseline")
        []
        """
        found = [folder for folder in earlier.run_folders(self._bases[1:]) if folder.name == name]
        for folder in found:
            print(f"Going on from '{folder}'.")
        return found

    def runs(self, names: Sequence[str] | None = None) -> list[Run]:
        """The complete runs, here and attached. Parts of one are merged.

        Args:
            names: Only these. By default, all.

        Returns:
            The runs. One that cannot be blended is named and left out.

        >>> space = kit.workspace(data, "work")
        >>> _ = kit.merge_runs([run], space.folder / "runs" / "baseline")
        >>> [one.name for one in space.runs()]
        ['baseline']
        """
        folders = earlier.run_folders(self._bases)
        if not folders and not names and self._layout.name == SYNTHETIC:
            print("There is no run yet, so the demo trains one on the synthetic data.")
            self.setup()
            return [cross_validate(self.recipe(), *self.records(), out=self.folder / "runs" / "baseline")]
        present = dict.fromkeys(folder.name for folder in folders)
        wanted = [names] if isinstance(names, str) else list(names or present)
        if not present or not present.keys() >= set(wanted):
            raise KitError(
                f"No run {some(repr(name) for name in wanted if name not in present) or 'at all'} was found"
                f"{f', only {some(present, 12)}' if present else ''}. "
                "Run notebook 03 first, and on Kaggle attach its output to this notebook."
            )
        runs = earlier.complete_runs([one for one in folders if one.name in wanted], self.folder / "runs")
        return [earlier.for_test(run, self.test) for run in runs]

    def predict(
        self,
        model: Run | Combined,
        *,
        hidden_rows: int | None = None,
        folds: list[int] | None = None,
        tta: int | None = None,
        on_bad: str = "fill",
    ) -> pd.DataFrame:
        """Predictions for the test table. Those made in training serve, if they cover it.

        Args:
            model: A run, a blend or a stack.
            hidden_rows: Project the time for this many images first. A known code competition has a default.
            folds, tta, on_bad: As for `Run.predict`.

        Returns:
            The id and the predictions.

        >>> list(kit.workspace(data, "work").predict(run))
        ['image_name', 'pred']
        """
        check_choice("on_bad", on_bad, ("raise", "fill"))
        hidden_rows = self._layout.hidden_rows if hidden_rows is None else hidden_rows
        stored = model.test if (hidden_rows, folds, tta) == (None, None, None) else None
        if stored is not None and earlier.predicts(stored, self.test):
            return stored
        images = self.test_images
        source = self.test if images else self.records()[1]
        if hidden_rows is not None:
            hours = model.estimate_hours(source, images, hidden_rows, folds=folds, tta=tta)
            print(
                f"Projection: {hidden_rows:,} hidden images would take about {duration(3600 * hours)} here."
            )
        return model.predict(source, images, folds=folds, tta=tta, on_bad=on_bad)

    def write_submission(self, predictions: pd.DataFrame, *, classes: Sequence[object] | None = None) -> Path:
        """Write submission.csv where Kaggle looks for it, in the shape of the data's sample.

        Args:
            predictions, classes: As for `kit.write_submission`.

        Returns:
            The path of the file.

        >>> path = kit.workspace(data, "work").write_submission(run.test)  # doctest: +ELLIPSIS
        Wrote 24 rows ...submission.csv
        """
        layout, sample = self._layout, self._layout.sample
        if sample is None:
            targets = [layout.target] if isinstance(layout.target, str) else layout.target or ()
            sample = pd.DataFrame({layout.id: self.test.ids, **dict.fromkeys(targets, 0)})
        path = write_submission(predictions, sample, self._root / "submission.csv", classes=classes)
        rows = "rows of the synthetic demo data" if layout.name == SYNTHETIC else "rows"
        print(f"Wrote {len(predictions):,} {rows} to {path}")
        return path

    def _table_source(self, part: str) -> Path | pd.DataFrame:
        if file := getattr(self._layout, part):
            return file
        if files := layouts.record_files(self._layout.folder, part):
            return open_records(files).table.frame
        raise KitError(
            f"'{self._layout.folder}' has no {part} table. Attach the whole data, or give {part!r} in LAYOUT."
        )

    def _default_size(self) -> int:
        sizes = {pair.size for pair in earlier.find_records(self._bases, self.test)}
        return recipes.default_size(self._layout.name, sizes)

    def _with_folds(self, table: Table) -> Table:
        """Stored every time, so that this notebook's output is enough to resume from."""
        if FOLD not in table.frame:
            table, file = earlier.with_saved_folds(table, self._bases) or (make_folds(table), None)
            if file and file.parent != self.folder:
                print(f"Using the folds in '{file}'.")
        self.keep_folds(table)
        return table

    def _sections(self) -> list[str | pd.DataFrame]:
        layout = self._layout
        note = (
            "The pictures and the patients are made up, and scores on them say nothing about real skin. "
            "For real data, attach a competition or set DATA."
        )
        found = {name: getattr(layout, name) for name in layouts.SETTINGS}
        parts = (
            f"{name} = {value}".replace(f"{layout.folder}/", "")
            for name, value in found.items()
            if value is not None
        )
        return [
            _TITLES.get(layout.name, f"Your data: {layout.name}"),
            *([note] if layout.name == SYNTHETIC else []),
            f"Data: {layout.folder} ({', '.join(parts)})",
            f"Work: {self.folder}",
        ]
