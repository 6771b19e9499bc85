"""`workspace`: the data that a notebook works on, and the place of what it makes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib._arguments import as_list, check_choice, local_path, real_number, whole_number
from kitlib._display import Report
from kitlib._errors import KitError, setting, some, spelling_settings, warn
from kitlib._files import PathLike
from kitlib._optional import prefer_jax_backend
from kitlib.config.catalog import as_shape
from kitlib.config.config import Config, Size
from kitlib.data.folds import check_folds, make_folds
from kitlib.data.images.decoding import Preprocess, image_size
from kitlib.data.records.opening import open_any, open_records
from kitlib.data.records.records import Records
from kitlib.data.records.writer import write_records
from kitlib.data.tables.parsing import read_frame, spelled
from kitlib.data.tables.reading import read_table, with_group
from kitlib.data.tables.table import FOLD, Table, fold_numbers
from kitlib.entry.combining import best_with
from kitlib.hardware import devices as hardware, machine
from kitlib.leaks.columns import Reading, other_columns, read_columns
from kitlib.members.base import Member, Request, can_predict, preprocess_names
from kitlib.members.in_time import predict_in_time
from kitlib.members.submission import read_sample, write_submission
from kitlib.notebook import data_choice, earlier, layouts, places, recipes, shipping
from kitlib.notebook.earlier import Choices
from kitlib.notebook.layouts import ISIC_2024, SIIM, SYNTHETIC
from kitlib.notebook.roles import Sample, suited_metric, training_table
from kitlib.notebook.settings import COLUMNS, SETTINGS, TEST_COLUMNS, Layout, as_key, values_of
from kitlib.runs.cross_validation import cross_validate
from kitlib.tasks.kinds import TASKS
from kitlib.tasks.metrics import Metric

_TITLES = {SYNTHETIC: "The demo, on synthetic data", SIIM: "SIIM-ISIC 2020", ISIC_2024: "ISIC 2024"}
_DEMO_REPLICAS = 8
_TPU_HOURS = 9  # After these, Kaggle ends a session.
_OTHER_HOURS = 12
_SPARE_HOURS = 0.5
_DEMO_NOTE = (
    "The pictures and the patients are made up, and scores on them say nothing about real skin. "
    "For real data, attach a competition or set DATA."
)


def workspace(data: PathLike = "auto", work: PathLike = "auto", **layout: Any) -> "Workspace":
    """Find the data, and choose where to work.

    Args:
        data: "auto" takes what is attached on Kaggle, and the synthetic demo data if nothing is. Or "demo",
            a folder, the name of an attached input, or "kaggle:<competition or owner/dataset>" to download.
        work: "auto", a folder, or on Colab "drive".
        layout: What the files do not say, or to overrule them: what `read_table` takes, such as `id`,
            `target`, `group`, `task`, `case` and `slot`; the competition's `metric`; and the paths `train`,
            `test`, `sample`, `train_images` and `test_images`, from the data's folder. What an earlier
            notebook kept with `keep_choices` need not be given again, and neither need `data`.

    Returns:
        The Workspace.

    >>> kit.workspace(data, "work").folder.name
    'synthetic'
    """
    for name in layout:
        check_choice("A key of LAYOUT", name, SETTINGS)
    layout = {name: value for name, value in layout.items() if value is not None}
    prefer_jax_backend()  # A later cell may import Keras before any model is loaded.
    root = places.work_folder(work)
    inputs = places.attached_inputs()
    folder, choices = data_choice.find_data(data, layout, root, inputs)
    with spelling_settings(as_key):
        space = Workspace(layouts.read_layout(folder, choices.layout), root, inputs)
    space._choices = choices
    return space


class Workspace(Report):
    """Where a notebook's data is, and where its work goes. Made by `workspace`.

    Attributes:
        name: "synthetic" for the demo, "siim-isic-2020", "isic-2024", or else the name of the data's folder.
        folder: It holds the choices, folds, records and runs of this data set.
        train_images, test_images: None where the data comes as records alone.
        submission: Where Kaggle looks for submission.csv.

    >>> space = kit.workspace(data, "work")
    >>> space.train.target, space.test.target
    ('target', None)
    """

    def __init__(self, layout: Layout, root: Path, inputs: Sequence[Path]) -> None:
        self._layout = layout
        self._root = root
        self._folds = 5  # A column is a group only if it can fill so many.
        self._choices = Choices(layout.folder.resolve().name, str(layout.folder), {}, {})
        self.name: str = layout.name
        self.folder: Path = root / layout.name
        self.submission: Path = root / "submission.csv"
        self.train_images: Path | None = layout.train_images
        self.test_images: Path | None = layout.test_images
        # An attached input is a whole earlier output, or a part of one that was published as a dataset.
        attached = [place / layout.name for place in inputs]
        attached += [place for place in inputs if layouts.is_demo_work(place) == (layout.name == SYNTHETIC)]
        own = [self.folder, places.fast_disk(root) / layout.name]
        self._bases = list(dict.fromkeys([*own, *attached, layout.folder]))

    @cached_property
    def train_source(self) -> Path | pd.DataFrame:
        """The training table's file, or the features of the records where there is none."""
        layout = self._layout
        source = self._table_source("train")
        if not layout.case_parts or isinstance(source, pd.DataFrame):
            return source
        joiner, *parts = layout.case_parts
        text = [layout.id, *as_list(layout.target or ()), *parts, *filter(None, [layout.group, layout.slot])]
        frame = read_frame(source, text_columns=text, encoding=layout.encoding)
        first, *others = (frame[name] for name in parts)
        return frame.assign(**{str(layout.case): first.str.cat(others, joiner) if others else first})

    @cached_property
    def test_source(self) -> Path | pd.DataFrame:
        """The same for the test table. Of a sample submission that stands in for it, only the ids."""
        layout = self._layout
        if layout.test or not layout.sample or not self._sample:
            return self._table_source("test")
        key = self._sample.key
        ids = read_frame(layout.sample, text_columns=[key], encoding=layout.encoding)[key]
        return ids.to_frame(layout.id)

    @property
    def columns(self) -> dict[str, Any]:
        """What `read_table` needs to know of the training table: the settings, and what the files say."""
        groups = self._reading and self._reading.groups
        if groups and (split := [*groups.kept[1:], *groups.split]):
            warn(
                f"Rows with the same {some(map(repr, split))} share their labels, and may lie in different "
                f"folds, which would flatter the score. To keep them together, set {as_key('group')}."
            )
        return values_of(replace(self._labelled[1], group=self.train.group), COLUMNS)

    @property
    def test_columns(self) -> dict[str, Any]:
        """The same of the test table."""
        return values_of(self._layout, TEST_COLUMNS)

    @property
    def sample(self) -> Path | pd.DataFrame:
        """The sample submission, or a stand-in where the data has none."""
        layout = self._layout
        if layout.sample and layout.encoding:  # Whoever takes it then need not know the encoding.
            return read_sample(layout.sample, layout.encoding)
        column = self.test.case or self.test.id
        targets = dict.fromkeys(as_list(layout.target or ()), 0)
        return layout.sample or pd.DataFrame({column: self.test.frame[column].unique(), **targets})

    @property
    def metric(self) -> str | Metric:
        """The one in the settings, or else the competition's if that is known, or else one for the sample."""
        return self._layout.metric or self._suited_metric[0]

    @property
    def size(self) -> Size:
        """The size chosen in an earlier notebook, or else one that suits the data and its records."""
        if chosen := self._choices.records.get("size"):
            return image_size("size", chosen)
        sizes = {min(pair.shape) for pair in earlier.find_records(self._bases, self.test)}
        return recipes.default_size(self.name, sizes)

    @property
    def hours(self) -> float:
        """How long this session can work: 9 hours on a TPU and 12 elsewhere, less half an hour to spare."""
        return (_TPU_HOURS if machine.tpu_chips() else _OTHER_HOURS) - _SPARE_HOURS

    @property
    def is_known(self) -> bool:
        """Whether the data is the demo's, or a competition for which the kit has a recipe."""
        return self.name in _TITLES

    @cached_property
    def train(self) -> Table:
        """The training table."""
        table = self._labelled[0]
        if self._reading and self._reading.groups.kept:
            table = with_group(table, self._reading.groups.kept[0])
        return shipping.with_layout(table, self._choices.layout, self._layout.folder)

    @cached_property
    def test(self) -> Table:
        """The test table."""
        with spelling_settings(as_key):
            table = read_table(self.test_source, **self.test_columns)
        roles = self.test_columns.values()
        others = [name for name in self._layout.spellings if name not in roles]
        names = zip(table.frame, spelled(list(table.frame), others), strict=True)
        table.frame.columns = pd.Index([own if own in roles else name for own, name in names])
        return table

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
        return hardware.setup(*self.needs(require, simulate), cores_per_replica)

    def needs(
        self, require: str | None = "auto", simulate: int | None = None
    ) -> tuple[str | None, int | None]:
        """What to ask of `kit.setup` for this data.

        Args:
            require, simulate: As for `Workspace.setup`.

        Returns:
            `kit.setup`'s `require` and `simulate`.

        >>> kit.workspace(data, "work").needs("auto", 4)
        (None, 4)
        """
        check_choice("require", require, ("auto", None, "tpu", "gpu", "cpu"))
        demo = self.name == SYNTHETIC
        accelerated = machine.tpu_chips() or machine.has_nvidia_gpu()
        if demo and not accelerated and simulate is None and require in ("auto", None):
            simulate = _DEMO_REPLICAS
        if require == "auto":
            require = None if demo or simulate else "accelerator"
        return require, simulate

    def recipe(self, **changes: Any) -> Config:
        """A recipe that suits this data and the records that exist.

        Args:
            changes: Settings to change in it. `preset` starts from that preset instead.

        Returns:
            The Config.

        >>> kit.workspace(data, "work").recipe(epochs=3).backbone
        'tiny'
        """
        size = image_size("size", changes["size"]) if "size" in changes else self.size
        if "preset" in changes:
            return Config.preset(changes.pop("preset"), **changes)
        suited = {**recipes.recipe(self.name, size), "metric": self.metric}
        if not isinstance(size, int):
            suited["tta"] = min(suited["tta"], 4)
        if self._layout.task and TASKS[self._layout.task].scaled:
            suited.pop("label_smoothing", None)
        config = Config(**{**suited, **changes})
        if self.name not in _TITLES and not {"augment", "tta"} <= changes.keys():
            print(
                f"This data is not known, so the recipe takes the metric {config.metric}, "
                f"augment={config.augment!r} and {config.tta} views, which can turn a picture upside down."
            )
        return config

    def suit(self, config: Config) -> Config:
        """Adapt notebook 03's plain recipe to this data, and say what was changed.

        Args:
            config: The recipe. A setting that you have changed from the plain recipe's stays as it is.

        Returns:
            A recipe that is tiny for the demo, draws more positives for ISIC 2024, and keeps pictures upright
            for data that the kit does not know.

        >>> plain = kit.Config(backbone="efficientnet_b0", epochs=3)
        >>> kit.workspace(data, "work").suit(plain).epochs  # doctest: +ELLIPSIS
        The demo has to be quick on a CPU: backbone='tiny'...
        3
        """
        return recipes.suited(config, self.name)

    def records(
        self, size: Size | Config | None = None, *, refresh: bool = False, **options: Any
    ) -> tuple[Records, Records]:
        """The records of this data: found if they can be, and else written.

        Args:
            size: Their side in pixels, (height, width), or the Config to train. By default, what suits the
                data.
            refresh: Bring records that were written here up to date with `options` and with the images.
            options: For `write_records`, and `on_missing` for `open_records`.

        Returns:
            The training records with their folds, and the test records.

        >>> train, test = kit.workspace(data, "work").records(16)
        >>> "fold" in train.table.frame
        True
        """
        if isinstance(size, Config):
            size = size.crop_from or size.size
        size = self.size if size is None else image_size("size", size)
        out = self.records_folder(size)
        shape = as_shape(size)
        options = {name: value for name, value in self._choices.records.items() if name != "size"} | options
        # The public melanoma records leave out the competition's duplicates.
        on_missing = options.pop("on_missing", "skip" if self.name == SIIM else "raise")
        found = earlier.find_records(self._bases, self.test)
        large = (pair for pair in found if min(np.subtract(pair.shape, shape)) >= 0)
        usable = (pair for pair in large if not (refresh and pair.folder.parent == out.parent))
        pair = min(usable, key=lambda pair: pair.shape, default=None)
        if pair is None and self.train_images and self.test_images:
            train = write_records(self.train, self.train_images, out / "train", size, **options)
            options["value_range"] = train
            test = write_records(self.test, self.test_images, out / "test", size, **options)
        elif pair := pair or max(found, key=lambda pair: pair.shape, default=None):
            print(f"Using the {pair.size} px records in '{pair.folder}'.")
            train = open_records(pair.train, self.train, on_missing)
            test = open_records(pair.test, self.test, "skip")  # A submission refuses to lack rows.
        else:
            raise KitError(
                f"'{self._layout.folder}' has no images to train on, and no records of them are attached. "
                f"Add either, or name them with {setting('train_images')} and {setting('test_images')}."
            )
        train.table.frame[FOLD] = fold_numbers(self._with_folds(train.table))
        return train, test

    def records_folder(self, size: Size) -> Path:
        """Where later notebooks look for records. With the work on Drive, that is on the machine's own disk.

        Args:
            size: Their side in pixels, or (height, width).

        Returns:
            The folder that holds their `train` and `test` folders.

        >>> kit.workspace(data, "work").records_folder(64).name
        '64'
        """
        name = "x".join(map(str, as_list(image_size("size", size), int)))
        return places.fast_disk(self._root) / self.name / "records" / name

    def keep_choices(self, **records: Any) -> None:
        """Store where the data is and how it is laid out, so that later notebooks need not be told again.

        Args:
            records: The `size` and other plain options that `write_records` was given.

        >>> kit.workspace(data, "work").keep_choices(size=32, fit="pad")
        >>> kit.workspace(data, "work").size  # doctest: +ELLIPSIS
        Using the choices in ...
        32
        """
        if functions := [name for name, value in records.items() if callable(value)]:
            remedy = "Pass it in each notebook."
            raise KitError(f"{some(functions)} is a function, which cannot be stored. {remedy}")
        given = self._choices.layout.items()
        layout = {name: value for name, value in given if not isinstance(value, Metric)}
        self._choices = replace(self._choices, records=records)
        replace(self._choices, layout=layout).save(self.folder)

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

    def runs(self, names: Sequence[str] | None = None) -> list[Member]:
        """The complete runs and the probes, here and attached. Parts of a run are merged.

        Args:
            names: Only these, which may also be fits on all rows and saved members. By default, all that
                have a score, or else the fits on all rows.

        Returns:
            The members. One that cannot be used is named and left out.

        >>> space = kit.workspace(data, "work")
        >>> _ = kit.merge_runs([run], space.folder / "runs" / "baseline")
        >>> [member.name for member in space.runs()]
        ['baseline']
        """
        folders = earlier.member_folders(self._bases)
        if not folders and not names and earlier.entry_folders(self._places):
            return []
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
        chosen = [folder for folder in folders if folder.name in wanted]
        members = earlier.complete_members(chosen, self.folder / "runs", named=bool(names))
        return [earlier.for_test(member, self.test) for member in members]

    def with_entry(self, member: Member | None) -> Member | None:
        """The best of a member, of the entry that `baseline` left here or in an input, and of their blend.

        Args:
            member: Any member, or None. One that has no score cannot be compared, and is given back.

        Returns:
            Whichever scores best out of fold. None if there is neither.

        >>> kit.workspace(data, "work").with_entry(run) is run
        True
        """
        if member is not None and not member.has_score:
            return member
        entry = earlier.find_entry(self._places, self.train if self._has_train else None, member)
        if entry and member:
            return best_with(entry, member)
        return entry or member

    def predict(
        self,
        model: Member,
        *,
        hidden_rows: int | None = None,
        folds: list[int] | None = None,
        tta: int | None = None,
        on_bad: str = "fill",
        preprocess: Preprocess | None = None,
        hours: float | None = None,
    ) -> pd.DataFrame:
        """Predict the test table from its files, as a code competition's hidden run will.

        A model's predictions from training serve only for a large test set whose pixels are all the same. The
        model is loaded and run on a few of them even then.

        Args:
            model: Any member.
            hidden_rows: Project the time for this many images first. A known code competition has a default.
            folds, tta, on_bad, preprocess: As for `Member.predict`.
            hours: End within this time from the call. It drops views, then folds, and then the members of
                least weight, and says which. If even that is not enough, it refuses at the start.

        Returns:
            The id and the predictions.

        >>> list(kit.workspace(data, "work").predict(run, hours=1))
        ['image_name', 'pred']
        """
        check_choice("on_bad", on_bad, ("raise", "fill"))
        hours = None if hours is None else real_number("hours", hours, "(0, inf)")
        hidden_rows = self._layout.hidden_rows if hidden_rows is None else hidden_rows
        hidden_rows = None if hidden_rows is None else whole_number("hidden_rows", hidden_rows, 1, 10**9)
        stored = None if can_predict(model) else model.test
        if stored is not None and earlier.predicts(stored, self.test):
            print("Some members came as files, so nothing is predicted. A hidden test set would fail here.")
            return stored
        source = self.test if self.test_images else self.records()[1]
        request = Request(source, self.test_images, folds, tta, on_bad, preprocess=preprocess)
        return predict_in_time(model, request, hours, hidden_rows)

    def pack(self, member: Member, out: PathLike) -> Path:
        """Gather all that a code competition's offline run needs, and say what Kaggle's GPU image lacks.

        Args:
            member: What is to predict there.
            out: It gets the saved `member`, `kitlib`, and wheels of the decoders that this data's files need.

        Returns:
            That folder, to publish as a dataset and attach.

        >>> kit.workspace(data, "work").pack(run, "shipment").name
        Kaggle's GPU image has all that this data needs.
        'shipment'
        """
        training = [(self.train, self.train_images)] if self._has_train else []
        packages = shipping.missing_offline([*training, (self.test, self.test_images)])
        if packages:
            print(f"This data needs {some(packages)}, which Kaggle's GPU image lacks. Gathering the wheels.")
        else:
            print("Kaggle's GPU image has all that this data needs.")
        if functions := preprocess_names(member):
            print(f"No code is stored: define {some(functions)} again in the notebook that predicts.")
        shipping.gather(member, packages, local_path("out", out))
        return local_path("out", out)

    def write_submission(
        self,
        predictions: Member | pd.DataFrame | PathLike,
        *,
        classes: Sequence[object] | None = None,
        top: int | None = None,
    ) -> Path:
        """Write submission.csv where Kaggle looks for it, in the shape of the data's sample.

        Args:
            predictions, classes, top: As for `kit.write_submission`.

        Returns:
            The path of the file.

        >>> path = kit.workspace(data, "work").write_submission(run.test)  # doctest: +ELLIPSIS
        Wrote 24 rows ...submission.csv
        """
        path = write_submission(predictions, self.sample, self.submission, classes=classes, top=top)
        rows = "rows of the synthetic demo data" if self.name == SYNTHETIC else "rows"
        print(f"Wrote {len(pd.read_csv(path)):,} {rows} to {path}")
        return path

    @property
    def _places(self) -> list[Path]:
        """Where the command's `out` may lie. The data's own folder is too large to look through."""
        return [place for place in (*self._bases, self._root) if place != self._layout.folder]

    @property
    def _has_train(self) -> bool:
        """A folder that is only predicted needs no training table."""
        return bool(self._layout.train or layouts.records_of(self._layout.folder, "train"))

    def _table_source(self, part: str) -> Path | pd.DataFrame:
        if file := getattr(self._layout, part):
            return file
        if files := layouts.records_of(self._layout.folder, part):
            return open_any(files, None, guess=True).table.frame
        raise KitError(
            f"'{self._layout.folder}' has no {part} table. Add it, or name it with {setting(part)}."
        )

    @cached_property
    def _sample(self) -> Sample | None:
        return layouts.sample_of(self._layout)

    @cached_property
    def _labelled(self) -> tuple[Table, Layout]:
        """The training table before any group is found, and the layout with what its labels are."""
        with spelling_settings(as_key):
            return training_table(self._layout, self.train_source, self._sample)

    @cached_property
    def _reading(self) -> Reading | None:
        """Of the other columns, where the group has to be found among them."""
        table = self._labelled[0]
        return None if table.group else read_columns(table, self.test, other_columns(table), self._folds)

    @property
    def _suited_metric(self) -> tuple[str, str]:
        if self.name in _TITLES:
            return "pauc" if self.name == ISIC_2024 else "auc", "it is this competition's"
        return suited_metric(self.train, self._sample)

    def _with_folds(self, table: Table) -> Table:
        """Stored every time, so that this notebook's output is enough to resume from."""
        if FOLD not in table.frame:
            table, file = earlier.with_saved_folds(table, self._bases) or (make_folds(table), None)
            if file and file.parent != self.folder:
                print(f"Using the folds in '{file}'.")
        self.keep_folds(table)
        if self._choices.records:
            self.keep_choices(**self._choices.records)
        return table

    def _sections(self) -> list[str | pd.DataFrame]:
        layout = self._layout
        found = {name: getattr(layout, name) for name in SETTINGS}
        parts = ", ".join(f"{name} = {value}" for name, value in found.items() if value is not None)
        return [
            _TITLES.get(layout.name, f"Your data: {layout.name}"),
            *([_DEMO_NOTE] if layout.name == SYNTHETIC else []),
            f"Data: {layout.folder} ({parts.replace(f'{layout.folder}/', '')})",
            f"Work: {self.folder}",
        ]
