"""A stand-in for Kaggle on a loopback port, and the isolation that keeps the real client on it.

Routes, fields and the upload protocol follow the source of `kaggle` and `kagglesdk`. What that source
cannot show, such as that Kaggle unpacks a lone uploaded archive, is this module's assumption.
"""

import base64
import importlib.util
import io
import ipaddress
import json
import os
import socket
import sys
import tempfile
import threading
import time
import zipfile
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

USER, KEY, TOKEN = "alice", "dummy0key0123456789abcdef", "KGAT_dummy0token0123456789"
BASIC = base64.b64encode(f"{USER}:{KEY}".encode()).decode()
ZIPPED_FROM = 2000  # Kaggle serves a large single file inside a zip.


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


class Refusal(Exception):
    """Arguments: the HTTP status and Kaggle's message."""


class Kaggle:
    """The site's state, with a method named after each remote call."""

    def __init__(self):
        self.url = ""
        self.competitions, self.unaccepted = {}, set()
        self.datasets = {}  # "owner/name" -> {"private": bool, "versions": [{path: bytes}], "notes": [str]}
        self.kernels, self.submissions = {}, []
        self.calls, self.ranges = [], []
        self.blobs, self.downloads = {}, {}
        self.answers = {}  # Call -> (HTTP status, body), in place of the usual answer.
        self.upload_status = 200
        self.cut_downloads_at = None
        self.damage = lambda content: content

    def add_dataset(self, ref, files, private=False):
        self.datasets[ref] = {"private": private, "versions": [files], "notes": []}

    def IntrospectToken(self, request, user):
        return {"active": True, "username": USER} if request["token"] == TOKEN else {}

    def DownloadDataFiles(self, request, user):
        return self._redirect(self._competition(request), request.get("fileName"))

    DownloadDataFile = DownloadDataFiles

    def DownloadDataset(self, request, user):
        return self._redirect(self._dataset(request, user)["versions"][-1], request.get("fileName"))

    def GetDataset(self, request, user):
        return {"isPrivate": self._dataset(request, user)["private"]}

    def GetDatasetStatus(self, request, user):
        self._dataset(request, user)
        return {"status": "READY"}

    def StartBlobUpload(self, request, user):
        token = f"blob{len(self.blobs)}"
        self.blobs[token] = {"name": request.get("name") or request["fileName"], "content": None}
        return {"token": token, "createUrl": f"{self.url}/upload/{token}"}

    StartSubmissionUpload = StartBlobUpload

    def CreateDataset(self, request, user):
        ref = f"{request['ownerSlug']}/{request['slug']}"
        self.add_dataset(ref, self._unpack(request.get("files", [])), request.get("isPrivate", False))
        return {"ref": ref, "status": "Ok"}

    def CreateDatasetVersion(self, request, user):
        dataset = self._dataset(request, user)
        dataset["versions"].append(self._unpack(request["body"].get("files", [])))
        dataset["notes"].append(request["body"]["versionNotes"])
        return {"status": "Ok"}

    def SaveKernel(self, request, user):
        versions = self.kernels.setdefault(request["slug"], [])
        versions.append(request)
        unknown = [ref for ref in request.get("datasetDataSources", []) if ref not in self.datasets]
        return {"versionNumber": len(versions), "invalidDatasetSources": unknown}

    def GetKernelSessionStatus(self, request, user):
        if f"{request['userName']}/{request['kernelSlug']}" not in self.kernels:
            raise Refusal(403, "Permission 'kernels.get' was denied")
        return {"status": "RUNNING"}

    def CreateSubmission(self, request, user):
        self._competition(request)
        self.submissions.append({**request, **self.blobs.get(request.get("blobFileTokens"), {})})
        return {"message": "Successfully submitted", "ref": 1000 + len(self.submissions)}

    CreateCodeSubmission = CreateSubmission

    def _competition(self, request):
        if request["competitionName"] in self.unaccepted:
            raise Refusal(403, "Permission 'competitions.participate' was denied")
        if request["competitionName"] not in self.competitions:
            raise Refusal(404, "Not found")
        return self.competitions[request["competitionName"]]

    def _dataset(self, request, user):
        dataset = self.datasets.get(f"{request['ownerSlug']}/{request['datasetSlug']}")
        if dataset is None or (dataset["private"] and request["ownerSlug"] != user):
            raise Refusal(403, "Permission 'datasets.get' was denied")
        return dataset

    def _redirect(self, files, name):
        if name is None:
            name, content = "archive.zip", zipped(files)
        elif name not in files:
            raise Refusal(404, "Not found")
        elif len(files[name]) >= ZIPPED_FROM:
            name, content = f"{name}.zip", zipped({name.rpartition("/")[2]: files[name]})
        else:
            content = files[name]
        self.downloads[name] = self.damage(content)
        return f"{self.url}/storage/{quote(name)}?signature=1"

    def _unpack(self, files):
        blobs = [self.blobs[file["token"]] for file in files]
        if len(blobs) == 1 and blobs[0]["name"].endswith(".zip"):
            with zipfile.ZipFile(io.BytesIO(blobs[0]["content"])) as archive:
                return {name: archive.read(name) for name in archive.namelist()}
        return {blob["name"]: blob["content"] for blob in blobs}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        site, call, request = self.server.site, self.path.rpartition("/")[2], json.loads(self.body())
        site.calls.append(call)
        header = self.headers.get("Authorization")
        user = USER if header in (f"Basic {BASIC}", f"Bearer {TOKEN}") else None
        try:
            if call in site.answers:
                status, answer = site.answers[call]
            elif user or call == "IntrospectToken" or (call == "DownloadDataset" and not header):
                status, answer = 200, getattr(site, call)(request, user)
            else:
                raise Refusal(401, "Unauthenticated")
        except Refusal as refusal:
            status, answer = refusal.args[0], {"code": refusal.args[0], "message": refusal.args[1]}
        if isinstance(answer, str):
            return self.reply(302, {"Location": answer})
        headers = {"Content-Type": "application/json", **({"Retry-After": "30"} if status == 429 else {})}
        self.reply(status, headers, json.dumps(answer).encode())

    def do_GET(self):
        site = self.server.site
        content = site.downloads[unquote(self.path.removeprefix("/storage/").partition("?")[0])]
        headers = {"Accept-Ranges": "bytes", "ETag": f'"{zlib.crc32(content)}"'}
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        site.ranges.append(start)
        sent = None if site.cut_downloads_at is None else max(site.cut_downloads_at - start, 0)
        self.reply(206 if "Range" in self.headers else 200, headers, content[start:], sent)

    def do_PUT(self):
        site, content = self.server.site, self.body()
        if self.headers.get("Content-Range", "").startswith("bytes */"):  # "How much has arrived?"
            return self.reply(308, {})
        if site.upload_status == 200:
            site.blobs[self.path.rpartition("/")[2]]["content"] = content
        self.reply(site.upload_status, {})

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, headers, content=b"", sent=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content[:sent])

    def log_message(self, *_):
        pass


def loopback_only(function, host_of):
    """Wrap a socket function so that the test fails, past any `except Exception`, before it is called."""

    def guarded(*args, **kwargs):
        host = host_of(*args, **kwargs)
        try:
            allowed = ipaddress.ip_address(host).is_loopback
        except ValueError:
            allowed = False
        if not allowed:
            pytest.fail(f"a test tried to reach {host!r}")
        return function(*args, **kwargs)

    return guarded


def guard_network(monkeypatch):
    for name in ("connect", "connect_ex"):
        guarded = loopback_only(getattr(socket.socket, name), lambda _, address: address[0])
        monkeypatch.setattr(socket.socket, name, guarded)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only(socket.getaddrinfo, lambda host, *_, **__: host))


def forget_client():
    """The client signs in, and fixes its folders, when it is imported."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "kaggle"]:
        del sys.modules[name]


@contextmanager
def loopback_kaggle(folder, patch):
    """Yield a `Kaggle` that the real client talks to, with a home in `folder` and dummy credentials.

    `patch` is the test's own `monkeypatch`, so that its patches and these are undone in order.
    """
    if importlib.util.find_spec("kaggle") is None:  # Not importorskip: the import itself signs in.
        pytest.skip("the kaggle client is not installed")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        guard_network(patch)
        for name in list(os.environ):
            if name.upper().startswith(("KAGGLE_", "XDG_CONFIG", "NETRC")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name in ("home", "temp"):
            (folder / name).mkdir()
        settings = {"HOME": folder / "home", "USERPROFILE": folder / "home", "NO_PROXY": "*"}
        for name, value in {**settings, "KAGGLE_USERNAME": USER, "KAGGLE_KEY": KEY}.items():
            patch.setenv(name, str(value))
        patch.setattr(tempfile, "tempdir", str(folder / "temp"))
        patch.setattr(time, "sleep", lambda seconds: None)  # The client backs off for minutes.

        from kagglesdk.kaggle_env import _env_to_endpoint

        server.site = site = Kaggle()
        server.handle_error = lambda *_: None  # The client hangs up on a download that it does not want.
        site.url = f"http://127.0.0.1:{server.server_port}"
        for environment in _env_to_endpoint:
            patch.setitem(_env_to_endpoint, environment, site.url)
        forget_client()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()
            forget_client()
