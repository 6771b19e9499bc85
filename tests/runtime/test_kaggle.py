"""The real `kaggle` client, driven through `kitlib.kaggle` against a loopback server."""

import builtins
import io
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import kitlib
from kitlib import KitError, KitWarning, kaggle
from kitlib.runtime.embed import TAG, package_files
from tests.runtime.kaggle_server import BASIC, KEY, TOKEN, USER, guard_network, loopback_kaggle, zipped

SIIM = "siim-isic-melanoma-classification"
FILES = {
    "train.csv": b"image_name,target\n" + b"a,0\n" * 1000,
    "sample_submission.csv": b"image_name,target\nb,0\n",
    "jpeg/train/a b.jpg": random.Random(0).randbytes(3000),
    "jpeg/test/b.jpg": b"small",
    "extra.zip": zipped({"kept.txt": b"zipped"}),
}
NOTEBOOK = {
    "cells": [{"cell_type": "code", "metadata": {}, "outputs": [{"text": "old"}], "source": ["x = '×'"]}],
    "metadata": {"kaggle": {"dockerImageVersionId": 31090, "accelerator": "none"}},
    "nbformat": 4,
    "nbformat_minor": 4,
}
CALLS = {
    "DownloadDataFiles": lambda: kaggle.download(SIIM, "out"),
    "CreateDataset": lambda: kaggle.publish("run", "my-run-1"),
    "SaveKernel": lambda: kaggle.push("train.ipynb", "my-train", accelerator="tpu"),
    "GetKernelSessionStatus": lambda: kaggle.status("my-train"),
    "CreateSubmission": lambda: kaggle.submit("submission.csv", SIIM, "first"),
}
RUN = {"run.json": b"{}", "fold_0/model.keras": b"weights", "fold_0/deep/dataset-metadata.json": b"mine"}


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def read(folder, hidden=False):
    files = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if hidden or not name.startswith(".")}


@pytest.fixture
def site(tmp_path, monkeypatch, capfd):
    """Kaggle with one competition and one public dataset. Afterwards, no credential may be anywhere."""
    monkeypatch.chdir(tmp_path)
    write("run", RUN)
    write(
        ".", {"submission.csv": b"image_name,target\nb,0.5\n", "train.ipynb": json.dumps(NOTEBOOK).encode()}
    )
    with loopback_kaggle(tmp_path, monkeypatch) as site:
        site.competitions[SIIM] = dict(FILES)
        site.add_dataset("cdeotte/melanoma-256x256", dict(FILES))
        yield site
    written = [content for name, content in read(tmp_path, True).items() if not name.startswith("home/")]
    assert_no_credentials("".join([*capfd.readouterr(), *map(repr, written)]))


@pytest.fixture
def signed_out(site, monkeypatch):
    monkeypatch.delenv("KAGGLE_USERNAME")
    monkeypatch.delenv("KAGGLE_KEY")


def assert_no_credentials(text):
    assert not [secret for secret in (KEY, TOKEN, BASIC) if secret in text]


def free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def test_the_guard_stops_every_address_but_loopback_before_connecting(monkeypatch):
    connect, resolve = Mock(), Mock()
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, connect)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    guard_network(monkeypatch)
    for host in ("host.invalid", "192.0.2.1", "2001:db8::1"):
        for attempt in (socket.socket.connect, socket.socket.connect_ex):
            with pytest.raises(pytest.fail.Exception, match="tried to reach"):
                attempt(Mock(), (host, 443))
        with pytest.raises(pytest.fail.Exception, match="tried to reach"):
            socket.getaddrinfo(host, 443)
    assert not connect.called and not resolve.called
    socket.socket.connect(Mock(), ("127.0.0.1", 80))
    assert connect.called


def test_importing_the_module_does_not_import_the_client():
    # With the client made unimportable, this cannot sign in even if it fails.
    code = "import sys; sys.modules.update(kaggle=None, kagglesdk=None); import kitlib.kaggle"
    subprocess.run([sys.executable, "-c", code], check=True)


# Credentials


@pytest.mark.parametrize("call", CALLS)
def test_missing_credentials_name_the_remedy(call, site, signed_out, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    with pytest.raises(KitError, match=r"no valid Kaggle credentials.*KAGGLE_API_TOKEN.*Secrets"):
        CALLS[call]()
    assert (site.calls, capfd.readouterr().out, sys.stdin.closed) == ([], "", False)


def test_missing_credentials_in_ipython_which_hides_exit(signed_out, monkeypatch):
    monkeypatch.delattr(builtins, "exit")
    with pytest.raises(KitError, match="no valid Kaggle credentials"):
        kaggle.download(SIIM, "out")


@pytest.mark.parametrize(
    "files", [{"access_token": TOKEN + "\n"}, {"kaggle.json": json.dumps({"username": USER, "key": KEY})}]
)
def test_credentials_saved_after_a_failed_call_are_found(files, signed_out):
    with pytest.raises(KitError):
        kaggle.publish("run", "my-run-1")
    write("home/.kaggle", {name: text.encode() for name, text in files.items()})
    assert kaggle.publish("run", "my-run-1") == "alice/my-run-1"


@pytest.mark.parametrize(
    "secrets", [{"KAGGLE_API_TOKEN": TOKEN + "\n"}, {"KAGGLE_USERNAME": USER, "KAGGLE_KEY": KEY}]
)
def test_colab_secrets_sign_in_and_do_not_stay_in_the_environment(secrets, signed_out, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab.userdata", SimpleNamespace(get=secrets.__getitem__))
    before = dict(os.environ)
    assert kaggle.publish("run", "my-run-1") == "alice/my-run-1"
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "variables", [{"KAGGLE_API_TOKEN": "expired"}, {"KAGGLE_USERNAME": USER, "KAGGLE_KEY": "revoked"}]
)
def test_wrong_credentials(variables, signed_out, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(KitError, match=r"credentials.*Make a token"):
        kaggle.download(SIIM, "out")


def test_credentials_stay_out_of_verbose_output_and_tracebacks(site, monkeypatch):
    monkeypatch.setenv("VERBOSE", "1")
    site.answers["DownloadDataFiles"] = 400, {"code": 400, "message": f"Bad key {KEY} in Basic {BASIC}"}
    with pytest.raises(KitError, match=r"Bad key \*\*\* in Basic \*\*\*") as echoed:
        kaggle.download(SIIM, "out")
    monkeypatch.setenv("KAGGLE_API_TOKEN", TOKEN + "\n")  # `requests` quotes a header that it refuses.
    with pytest.raises(KitError) as quoted:
        kaggle.download(SIIM, "out")
    assert_no_credentials("".join(traceback.format_exception(echoed.value)))
    assert_no_credentials("".join(traceback.format_exception(quoted.value)))


def test_a_missing_client_names_the_install_command(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaggle", None)
    with pytest.raises(KitError, match="pip install kaggle"):
        kaggle.download(SIIM, "out")


# Failures that any call can meet


@pytest.mark.parametrize("call", CALLS)
def test_a_rate_limit_says_how_long_to_wait(call, site):
    site.answers[call] = 429, {}
    with pytest.raises(KitError, match=r"429, its rate limit\. Wait 30 seconds"):
        CALLS[call]()


@pytest.mark.parametrize("call", ["DownloadDataFiles", "CreateSubmission"])
def test_rules_not_accepted_link_to_the_rules(call, site):
    site.unaccepted.add(SIIM)
    with pytest.raises(
        KitError, match=f"Accept the rules at https://www.kaggle.com/competitions/{SIIM}/rules"
    ):
        CALLS[call]()


@pytest.mark.parametrize(
    ("call", "answer", "expected"),
    [
        ("CreateDataset", {"status": "Error", "error": "Quota exceeded"}, "refused it .Quota exceeded"),
        ("SaveKernel", {"error": "Maximum TPU session count"}, "refused it .Maximum TPU session count"),
        ("CreateSubmission", {"message": "Daily limit reached"}, "no submission .*Daily limit reached"),
        ("CreateSubmission", {"code": 400, "message": "Closed"}, r"answered 400 \(Closed\)"),
        ("DownloadDataFiles", {"code": 503, "message": "Down"}, "503 .Down.*try again later"),
    ],
)
def test_failures_inside_a_successful_answer_are_raised(call, answer, expected, site):
    site.answers[call] = 200, answer
    with pytest.raises(KitError, match=expected):
        CALLS[call]()


@pytest.mark.parametrize("call", ["CreateDataset", "CreateSubmission"])
@pytest.mark.parametrize("status", [400, 503])
def test_a_failed_upload_is_raised_and_creates_nothing(call, status, site):
    site.upload_status = status
    with pytest.raises(KitError, match=r"the upload failed|no submission was registered"):
        CALLS[call]()
    assert call not in site.calls


def test_no_network(site, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=socket.gaierror("no such host")))
    with pytest.raises(KitError, match="switch on Internet"):
        kaggle.download(SIIM, "out")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: kaggle.download("https://host.invalid/c/siim", "out"), "'owner/name'"),
        (lambda: kaggle.download(SIIM, "out", files=["../train.csv"]), "not a path inside"),
        (lambda: kaggle.download(SIIM, "out", files=[]), "files is empty"),
        (lambda: kaggle.publish("run", "b4"), "6 to 50"),
        (lambda: kaggle.publish("run", "My_Run_1"), "lower-case"),
        (lambda: kaggle.publish("absent", "my-run-1"), "not a folder"),
        (lambda: kaggle.publish("temp", "my-run-1"), "holds no files"),
        (lambda: kaggle.push("train.ipynb", "my-train", accelerator="TPU v3"), "'tpu', 'gpu', 'cpu'"),
        (lambda: kaggle.push("train.ipynb", "my-train", accelerator="cpu", datasets="x"), "'owner/name'"),
        (lambda: kaggle.push("submission.csv", "my-train", accelerator="cpu"), "as a notebook"),
        (lambda: kaggle.push("run/run.json", "my-train", accelerator="cpu"), "as a notebook"),
        (lambda: kaggle.submit("absent.csv", SIIM, "first"), "missing or empty"),
        (lambda: kaggle.submit("submission.csv", SIIM, "first", notebook="my-train"), "version="),
    ],
)
def test_bad_arguments_are_refused_before_any_request(call, expected, site):
    with pytest.raises(KitError, match=expected):
        call()
    assert site.calls == []


# Downloading


@pytest.mark.parametrize("source", [SIIM, "cdeotte/melanoma-256x256"])
@pytest.mark.parametrize("files", [None, list(FILES), "jpeg/train/a b.jpg"])
def test_downloads_arrive_unpacked_under_their_own_paths(source, files, site):
    assert kaggle.download(source, "out", files=files) == Path("out")
    assert read("out") == ({files: FILES[files]} if isinstance(files, str) else FILES)
    assert [path.name for path in Path("out").glob(".*")] == [".kitlib-downloads.json"]


def test_only_a_public_dataset_needs_no_credentials(site, signed_out):
    assert read(kaggle.download("cdeotte/melanoma-256x256", "out")) == FILES
    site.add_dataset("alice/private", FILES, private=True)
    with pytest.raises(KitError, match="credentials are missing"):
        kaggle.download("alice/private", "other")


def test_unknown_names_are_explained(site):
    for source, files in [("nobody/nothing", None), ("no-competition", None), (SIIM, "absent.csv")]:
        with pytest.raises(KitError, match=f"download {files or source}.*Check the names"):
            kaggle.download(source, "out", files=files)


def test_a_download_is_repeated_only_if_asked_for_or_incomplete(site):
    kaggle.download(SIIM, "out")
    site.competitions[SIIM]["train.csv"] = b"newer"
    kaggle.download(SIIM, "out")
    kaggle.download(SIIM, "out", files="train.csv")
    assert (len(site.calls), read("out")) == (1, FILES)
    assert read(kaggle.download(SIIM, "out", refresh=True))["train.csv"] == b"newer"
    Path("out/jpeg/test/b.jpg").unlink()
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]
    kaggle.download("cdeotte/melanoma-256x256", "out", files="train.csv")
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]


def test_the_free_disk_is_checked_before_downloading_and_before_unpacking(site, monkeypatch):
    site.competitions[SIIM] = {"noise": random.Random(0).randbytes(1_000_000)}
    free_disk(monkeypatch, 1_500_000)
    with pytest.raises(KitError, match=r"Downloading .* needs about 2\.0 MB.* 1\.5 MB free"):
        kaggle.download(SIIM, "out")
    assert read("out", hidden=True) == {}
    site.competitions[SIIM] = {"zeros": bytes(3_000_000)}
    with pytest.raises(KitError, match=r"Unpacking .* needs about 3\.0 MB"):
        kaggle.download(SIIM, "out")
    assert read("out") == {}
    free_disk(monkeypatch, 4_000_000)
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_download_resumes_unless_the_data_changed(changed, site):
    site.competitions[SIIM] = {"noise": random.Random(0).randbytes(3 << 20)}
    site.cut_downloads_at = 2 << 20
    with pytest.raises(KitError, match="connection to Kaggle failed"):
        kaggle.download(SIIM, "out")
    assert read("out") == {}
    site.cut_downloads_at = None
    if changed:
        site.competitions[SIIM] = {"noise": random.Random(1).randbytes(3 << 20)}
    assert read(kaggle.download(SIIM, "out")) == site.competitions[SIIM]
    assert site.ranges[-1] == (0 if changed else 2 << 20)


def test_a_damaged_archive_is_dropped_and_leaves_no_files(site):
    site.damage = lambda content: content[:1500] + b"\0\0\0\0" + content[1504:]
    with pytest.raises(KitError, match="arrived damaged"):
        kaggle.download(SIIM, "out")
    assert read("out", hidden=True) == {}


def test_an_archive_cannot_write_outside_the_folder(site):
    site.competitions[SIIM] = {"../../../escaped.txt": b"x"}
    kaggle.download(SIIM, "a/b/out")
    assert list(Path().rglob("escaped.txt")) == [Path("a/b/out/escaped.txt")]


# Publishing


def test_a_folder_arrives_whole_as_a_private_dataset_and_then_as_a_new_version(site):
    write("run", {".run.json.partial": b"half", ".git/config": b"private"})
    before = read("run", hidden=True), Path("run").stat().st_mtime_ns
    assert kaggle.publish("run", "my-run-1") == "alice/my-run-1"
    assert (read("run", hidden=True), Path("run").stat().st_mtime_ns) == before
    write("run", {"fold_1/model.keras": b"more"})
    kaggle.publish("run", "my-run-1", notes="Second fold")

    versions = [RUN, {**RUN, "fold_1/model.keras": b"more"}]
    assert site.datasets["alice/my-run-1"] == {
        "private": True,
        "versions": versions,
        "notes": ["Second fold"],
    }
    assert read(kaggle.download("alice/my-run-1", "back")) == versions[1]
    assert not list(Path("temp").glob("kitlib-*"))


def test_links_are_followed_and_a_broken_one_is_named(site):
    write("elsewhere", {"shard.tfrec": b"pixels"})
    Path("run/records").symlink_to("../elsewhere")
    Path("run/fold_0/up").symlink_to("..")
    kaggle.publish("run", "my-run-1")
    assert site.datasets["alice/my-run-1"]["versions"] == [{**RUN, "records/shard.tfrec": b"pixels"}]
    Path("run/gone").symlink_to("nowhere")
    with pytest.raises(KitError, match="gone' cannot be read"):
        kaggle.publish("run", "my-run-1")


def test_kitlib_is_published_as_an_importable_folder(site):
    assert kaggle.publish_kitlib() == "alice/kitlib"
    (files,) = site.datasets["alice/kitlib"]["versions"]
    assert set(files) == {f"kitlib/{name}" for name in package_files()}
    assert files["kitlib/kaggle.py"] == Path(kaggle.__file__).read_bytes()


def test_nothing_is_sent_to_a_public_dataset_from_a_full_disk_or_with_credentials(site, monkeypatch):
    site.add_dataset("alice/public-run", {})
    with pytest.raises(KitError, match="is public"):
        kaggle.publish("run", "public-run")
    free_disk(monkeypatch, 3)
    with pytest.raises(KitError, match="TMPDIR"):
        kaggle.publish("run", "my-run-1")
    write("run", {"fold_0/kaggle.json": b"{}"})
    with pytest.raises(KitError, match="looks like your Kaggle credentials"):
        kaggle.publish("run", "my-run-1")
    assert site.blobs == {}


# Notebooks and submissions


@pytest.mark.parametrize(
    ("accelerator", "shape"), [("tpu", "TpuV5E8"), ("gpu", "NvidiaTeslaT4"), ("cpu", None)]
)
def test_push_asks_for_the_machine_and_carries_kitlib(accelerator, shape, site):
    inputs = {"competitions": SIIM, "datasets": ["cdeotte/melanoma-256x256"], "notebooks": "alice/records"}
    ref = kaggle.push("train.ipynb", "my-train", accelerator=accelerator, internet=shape is None, **inputs)

    (request,) = site.kernels[ref]
    assert (ref, request["isPrivate"], request["enableInternet"]) == ("alice/my-train", True, shape is None)
    assert (request["enableTpu"], request["enableGpu"]) == (accelerator == "tpu", accelerator == "gpu")
    assert request.get("machineShape") == shape
    sources = [request[f"{kind}DataSources"] for kind in ("competition", "dataset", "kernel")]
    assert sources == [[SIIM], ["cdeotte/melanoma-256x256"], ["alice/records"]]
    assert not [key for key in request if "docker" in key]
    pushed = json.loads(request["text"])
    assert list(pushed["metadata"]) == ["kernelspec"]
    assert pushed["cells"][0]["metadata"]["tags"] == [TAG]
    assert (pushed["cells"][1]["source"], pushed["cells"][1]["outputs"]) == ("x = '×'", [])
    assert json.loads(Path("train.ipynb").read_text()) == NOTEBOOK


def test_an_input_that_kaggle_could_not_attach_is_an_error(site):
    with pytest.raises(KitError, match=r"could not attach alice/typo\. Cancel the run"):
        kaggle.push("train.ipynb", "my-train", accelerator="tpu", datasets="alice/typo")


@pytest.mark.parametrize(
    ("source", "expected"),
    [(f"key = '{KEY}'", "contains your Kaggle key"), ("#" * 1_000_000, "Kaggle takes 1,000,000")],
    ids=["key", "size"],
)
def test_a_notebook_with_credentials_or_over_the_limit_is_not_pushed(source, expected, site):
    Path("home/a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": source}]}))
    with pytest.raises(KitError, match=expected):
        kaggle.push("home/a.ipynb", "my-train", accelerator="cpu")
    assert site.kernels == {}


def test_status(site):
    with pytest.raises(KitError, match="Check the names"):
        kaggle.status("my-train")
    assert kaggle.status(kaggle.push("train.ipynb", "my-train", accelerator="cpu")) == "running"
    states = {"QUEUED": "queued", "COMPLETE": "complete", "CANCEL_ACKNOWLEDGED": "cancelled"}
    for state, expected in states.items():
        site.answers["GetKernelSessionStatus"] = 200, {"status": state}
        assert kaggle.status("my-train") == expected
    site.answers["GetKernelSessionStatus"] = 200, {"status": "ERROR", "failureMessage": "Out of memory"}
    with pytest.warns(KitWarning, match="Out of memory"):
        assert kaggle.status("my-train") == "error"


def test_submit_a_file_and_a_notebooks_output(site):
    assert kaggle.submit(Path("submission.csv"), SIIM, "first") == 1001
    assert kaggle.submit("out.csv", SIIM, "second", notebook="my-infer", version=3) == 1002
    file, code = site.submissions
    assert (file["content"], file["submissionDescription"]) == (Path("submission.csv").read_bytes(), "first")
    named = [code[key] for key in ("kernelOwner", "kernelSlug", "kernelVersion", "fileName")]
    assert named == ["alice", "my-infer", 3, "out.csv"]


def test_the_code_in_the_manual(site):
    write("notebooks", {"03_train_kfold.ipynb": json.dumps(NOTEBOOK).encode()})
    page = (Path(__file__).parents[2] / "docs" / "kaggle-client.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"kit": kitlib})
    assert site.datasets["alice/melanoma-records"]["versions"] == [FILES, FILES]
    assert (list(site.kernels), len(site.submissions)) == (["alice/melanoma-train"], 2)
