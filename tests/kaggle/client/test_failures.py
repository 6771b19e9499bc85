"""Failures that any call can meet."""

import socket
from unittest.mock import Mock

import pytest

from kitlib import KitError, kaggle
from tests.kaggle.client.samples import CALLS, SIIM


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


def test_a_new_version_or_a_code_submission_that_is_turned_down_is_raised(site):
    kaggle.publish("run", "my-run-1")
    site.answers["CreateDatasetVersion"] = 200, {"status": "Error", "error": "Still processing"}
    with pytest.raises(KitError, match=r"refused it \(Still processing"):
        kaggle.publish("run", "my-run-1")
    site.answers["CreateCodeSubmission"] = 200, {"message": "Internet must be off"}
    with pytest.raises(KitError, match=r"no submission .*Internet must be off"):
        kaggle.submit("submission.csv", SIIM, "first", notebook="my-infer", version=1)
