"""The calls of `kit.kaggle`."""

import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kitlib._arguments import as_list, check_choice, local_path
from kitlib._errors import KitError, some, warn
from kitlib._files import PACKAGE, PathLike
from kitlib._version import __version__
from kitlib.kaggle.downloading import WHOLE, download_missing
from kitlib.kaggle.embed import embed, package_files
from kitlib.kaggle.session import credentials, full_name, session
from kitlib.kaggle.uploading import files_under, upload

_MACHINES = {"tpu": "TpuV5E8", "gpu": "NvidiaTeslaT4", "cpu": None}
_NOTEBOOK_BYTES = 1_000_000
_WORD = r"\w[\w.-]*"
_END = "from the end of its page's address"
_SLUG = r"(?=.{6,50}$)[a-z0-9]+(-[a-z0-9]+)*"
_FORMS = {
    "source": (rf"{_WORD}(/{_WORD})?", f"a competition as 'name' or a dataset as 'owner/name', {_END}"),
    "competition": (_WORD, "the name at the end of the competition's address"),
    "input": (rf"{_WORD}/{_WORD}", f"'owner/name', {_END}"),
    "notebook": (rf"({_WORD}/)?{_WORD}", f"'name' or 'owner/name', {_END}"),
    "new": (rf"({_WORD}/)?{_SLUG}", "6 to 50 lower-case letters, digits and single hyphens, as in 'my-data'"),
}


def download(
    source: str, out: PathLike, *, files: str | Iterable[str] | None = None, refresh: bool = False
) -> Path:
    """Download and unpack a competition or a dataset.

    The free disk is checked first, and an interrupted download resumes.

    Args:
        source: A competition as "name", or a dataset as "owner/name".
        out: The folder to unpack in.
        files: Single files, by their paths in the set. By default, all.
        refresh: Fetch again what an earlier call has fetched.

    Returns:
        The folder.

    >>> download("cdeotte/melanoma-256x256", "data")  # doctest: +SKIP
    """
    _check_name("source", source, "source")
    names = [WHOLE] if files is None else [_inside(name) for name in as_list(files)]
    if not names:
        raise KitError("files is empty. Name at least one file, or leave it out to download everything.")
    folder = local_path("out", out)
    download_missing(source, names, folder, refresh)
    return folder


def publish(folder: PathLike, name: str, *, notes: str = "") -> str:
    """Upload a folder, such as records or a run, as a private dataset.

    Args:
        folder: It is only read. Subfolders are included, and hidden files are not.
        name: The dataset's name. If you already have one of that name, this adds a version.
        notes: What that version changes.

    Returns:
        The dataset's "owner/name".

    >>> publish("records", "melanoma-records")  # doctest: +SKIP
    """
    _check_name("name", name, "new")
    return upload(files_under(local_path("folder", folder)), name, notes)


def publish_kitlib(*, name: str = "kitlib") -> str:
    """Upload this kitlib as a private dataset, to attach where the internet is off.

    Args:
        name: The dataset's name.

    Returns:
        The dataset's "owner/name".

    >>> publish_kitlib()  # doctest: +SKIP
    """
    _check_name("name", name, "new")
    return upload({f"kitlib/{file}": PACKAGE / file for file in package_files()}, name, __version__)


def push(
    notebook: PathLike,
    name: str,
    *,
    accelerator: str,
    internet: bool = True,
    competitions: str | Iterable[str] = (),
    datasets: str | Iterable[str] = (),
    notebooks: str | Iterable[str] = (),
) -> str:
    """Upload a notebook with kitlib inside it as a private notebook, and start it.

    Args:
        notebook: An .ipynb file.
        name: Its name on Kaggle.
        accelerator: "tpu", "gpu" or "cpu".
        internet: Whether it may use the internet.
        competitions, datasets, notebooks: The data, and the notebooks' outputs, to attach as inputs.

    Returns:
        The notebook's "owner/name".

    >>> push("03_train_kfold.ipynb", "melanoma-train", accelerator="tpu")  # doctest: +SKIP
    """
    _check_name("name", name, "new")
    check_choice("accelerator", accelerator, _MACHINES)
    inputs = {
        "competition_sources": _check_names("competitions", competitions, "competition"),
        "dataset_sources": _check_names("datasets", datasets, "input"),
        "kernel_sources": _check_names("notebooks", notebooks, "input"),
    }
    text = _notebook_to_push(local_path("notebook", notebook))
    with session(f"push {name}") as api, tempfile.TemporaryDirectory(prefix="kitlib-") as staging:
        if any(secret in text for secret in credentials(api)):
            raise KitError(f"'{notebook}' contains your Kaggle key or token. Remove it, then push again.")
        ref = full_name(api, name)
        metadata = {
            "id": ref,
            "title": ref.partition("/")[2],
            "code_file": "notebook.ipynb",
            "language": "python",
            "kernel_type": "notebook",
            "is_private": True,
            "enable_tpu": accelerator == "tpu",
            "enable_gpu": accelerator == "gpu",
            "machine_shape": _MACHINES[accelerator],
            "enable_internet": bool(internet),
            **inputs,
        }
        Path(staging, "notebook.ipynb").write_text(text)
        Path(staging, "kernel-metadata.json").write_text(json.dumps(metadata))
        answer = api.kernels_push(staging)
        if answer.error:
            raise KitError(f"Could not push {ref}: Kaggle refused it ({answer.error}). Correct that first.")
        if refused := [name for kind in inputs for name in getattr(answer, f"invalid_{kind}") or ()]:
            raise KitError(
                f"{ref} was pushed, but Kaggle could not attach {some(refused)}. Cancel the run at "
                f"https://www.kaggle.com/code/{ref}. Check the names, that a competition's rules are "
                "accepted and that a new dataset has finished processing, then push again."
            )
    print(f"Pushed version {answer.version_number}: https://www.kaggle.com/code/{ref}")
    return ref


def status(notebook: str) -> str:
    """The state of a pushed notebook. Kaggle's reason for an error is given as a warning.

    Args:
        notebook: Its "name" or "owner/name".

    Returns:
        "queued", "running", "complete", "error" or "cancelled".

    >>> status("melanoma-train")  # doctest: +SKIP
    """
    _check_name("notebook", notebook, "notebook")
    with session(f"read the status of {notebook}") as api:
        answer = api.kernels_status(full_name(api, notebook))
    if answer.failure_message:
        warn(f"{notebook} failed on Kaggle: {answer.failure_message}")
    state = answer.status.name.lower()
    if state.startswith("cancel"):
        return "cancelled"
    return "queued" if state == "new_script" else state


def submit(
    file: PathLike, competition: str, message: str, *, notebook: str | None = None, version: int | None = None
) -> int:
    """Submit to a competition.

    Args:
        file: The submission. For a code competition, the name of the notebook's output.
        competition: The name at the end of the competition's address.
        message: The submission's description.
        notebook, version: For a code competition, the finished notebook and its version's number.

    Returns:
        Kaggle's number for the submission.

    >>> submit("submission.csv", "siim-isic-melanoma-classification", "Baseline")  # doctest: +SKIP
    """
    _check_name("competition", competition, "competition")
    if (notebook is None) != (version is None):
        raise KitError("A code submission needs both notebook= and version=, the number that push printed.")
    file = local_path("file", file)
    if notebook is not None:
        _check_name("notebook", notebook, "notebook")
    elif not file.is_file() or not file.stat().st_size:
        raise KitError(f"'{file}' is missing or empty. Write it with write_submission first.")
    with session(f"submit to {competition}", competition=competition) as api:
        if notebook is None:
            answer = api.competition_submit(str(file), message, competition, quiet=True)
        else:
            ref = full_name(api, notebook)
            answer = api.competition_submit_code(file.name, message, competition, ref, version)
        if not answer.ref:
            raise KitError(
                f"Could not submit to {competition}: no submission was registered "
                f"({answer.message or 'no reason given'}). Look at "
                f"https://www.kaggle.com/competitions/{competition}/submissions, then try again."
            )
    return answer.ref


def _check_name(argument: str, value: str, form: str) -> str:
    pattern, expected = _FORMS[form]
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise KitError(f"{argument}={value!r} is not a valid name on Kaggle. Give {expected}.")
    return value


def _check_names(argument: str, values: str | Iterable[str], form: str) -> list[str]:
    return [_check_name(argument, value, form) for value in as_list(values)]


def _inside(name: str) -> str:
    path = PurePosixPath(str(name).replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.name:
        raise KitError(f"{name!r} is not a path inside the data. Give one such as 'jpeg/train/a.jpg'.")
    return path.as_posix()


def _notebook_to_push(path: Path) -> str:
    try:
        notebook = embed(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        remedy = "Pass the path of an .ipynb file."
        raise KitError(f"'{path}' cannot be read as a notebook ({cause}). {remedy}") from error
    notebook["metadata"].pop("kaggle", None)  # The settings of an earlier session must not rival these.
    # Kaggle has one Python kernel, and cannot start a notebook that names another or none.
    notebook["metadata"]["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    text = json.dumps(notebook)
    if len(text) > _NOTEBOOK_BYTES:
        raise KitError(
            f"With kitlib inside, '{path}' has {len(text):,} bytes, and Kaggle takes {_NOTEBOOK_BYTES:,}. "
            "Remove pasted pictures and data from its cells."
        )
    return text
