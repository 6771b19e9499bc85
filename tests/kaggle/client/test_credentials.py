"""Where credentials are found, and that they never show."""

import builtins
import io
import json
import os
import sys
import traceback
from types import SimpleNamespace

import pytest

from kitlib import KitError, kaggle
from tests.kaggle.client.samples import (
    CALLS,
    SIIM,
    assert_no_credentials,
    write,
)
from tests.kaggle.server import BASIC, KEY, TOKEN, USER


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
