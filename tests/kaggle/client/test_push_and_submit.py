"""Pushing notebooks, reading their status and submitting."""

import json
from pathlib import Path

import pytest

from kitlib import KitError, KitWarning, kaggle
from kitlib.kaggle.embed import TAG
from tests.kaggle.client.samples import NOTEBOOK, SIIM
from tests.kaggle.server import KEY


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
