"""Finding weights. Every download here is from a server on the loopback interface."""

import hashlib
import importlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from kitlib._errors import KitError
from kitlib.config.catalog import BACKBONES, family
from kitlib.models.backbones import built_in
from kitlib.models.weights import finding as sources
from kitlib.models.weights.checksums import CHECKSUMS

COMMIT = "c0ffee00" * 5
REPO = "/timm/resnet18.a1_in1k/resolve/main"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, with the headers of the Hugging Face hub. A number there is a status."""

    def do_HEAD(self):
        body = self.server.files.get(self.path.replace(COMMIT, "main"), 404)
        status, body = (body, b"") if isinstance(body, int) else (200, body)
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        monkeypatch.setattr(sources, "RELEASES", {key: f"{server.url}/{key}/" for key in sources.RELEASES})
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    client = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    download = partial(client.hf_hub_download, endpoint=server.url, cache_dir=tmp_path, token=False)
    monkeypatch.setattr(client, "hf_hub_download", download)
    return server


@pytest.mark.parametrize(
    ("name", "weights", "path"),
    [
        ("efficientnet_b4", "auto", "/efficientnet/efficientnetb4_notop.h5"),
        ("efficientnet_b3", "noisy-student", "/noisy-student/efficientnet-b3_noisy-student_notop.h5"),
        ("efficientnet_v2_s", "imagenet", "/efficientnet_v2/efficientnetv2-s_notop.h5"),
        ("convnext_base", "imagenet", "/convnext/convnext_base_notop.h5"),
    ],
)
def test_published_weights_are_downloaded_once(server, monkeypatch, name, weights, path):
    file = path.rpartition("/")[2]
    checksum = hashlib.sha256 if len(CHECKSUMS[file]) == 64 else hashlib.md5
    monkeypatch.setitem(CHECKSUMS, file, checksum(b"weights").hexdigest())
    server.files[path] = b"weights"
    assert built_in(name).find_weights(weights).read_bytes() == b"weights"
    server.files.clear()
    assert built_in(name).find_weights(weights).read_bytes() == b"weights"


@pytest.mark.parametrize(("answer", "reason"), [(404, "404"), (b"damaged", "hash does not match")])
def test_a_failed_download_says_how_to_work_offline(server, answer, reason):
    server.files["/efficientnet/efficientnetb0_notop.h5"] = answer
    for _ in range(2):  # What the first attempt left behind is not trusted.
        with pytest.raises(KitError, match=f"{reason}.*\n.*{server.url}.*attach it as a Kaggle dataset"):
            built_in("efficientnet_b0").find_weights("imagenet")


@pytest.mark.parametrize("name", [name for name in BACKBONES if family(name) not in ("tiny", "resnet")])
def test_addresses_and_checksums_are_those_that_keras_uses(name):
    module = importlib.import_module(f"keras.src.applications.{family(name)}")
    size = name.rpartition("_")[2]
    key = name if family(name) == "convnext" else size if size.startswith("b") else f"-{size}"
    folder, _, file = built_in(name).published().rpartition("/")
    assert (f"{folder}/", CHECKSUMS[file]) == (module.BASE_WEIGHTS_PATH, module.WEIGHTS_HASHES[key][1])


def test_noisy_student_files_are_those_of_the_efficientnet_package():
    package = pytest.importorskip("efficientnet.weights")
    for number in range(8):
        name, file = f"efficientnet-b{number}", f"efficientnet-b{number}_noisy-student_notop.h5"
        assert (
            built_in(f"efficientnet_b{number}").published("noisy-student") == package.NS_WEIGHTS_PATH + file
        )
        assert CHECKSUMS[file] == package.NS_WEIGHTS_HASHES[name][1]


def test_the_hub_gives_the_weights_and_their_scaling(hub, backbone, resnet18_state):
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.2] * 3, "std": [0.4] * 3}}
    hub.files[f"{REPO}/model.safetensors"] = pytest.importorskip("safetensors.numpy").save(resnet18_state)
    hub.files[f"{REPO}/config.json"] = json.dumps(config).encode()
    model = backbone("resnet18").model
    built_in("resnet18").load_weights(model, "hf:timm/resnet18.a1_in1k")
    np.testing.assert_array_equal(model.get_layer("bn1").gamma, resnet18_state["bn1.weight"])
    np.testing.assert_allclose(model.get_layer("scaling").get_weights(), [[51] * 3, [102] * 3], rtol=1e-6)


@pytest.mark.parametrize("weights", ["auto", "imagenet", "hf:timm/resnet18.a1_in1k"])
def test_a_repository_needs_no_config(hub, weights):
    hub.files[f"{REPO}/model.safetensors"] = b"weights"
    assert built_in("resnet18").find_weights(weights).read_bytes() == b"weights"


def test_a_config_that_is_out_of_reach_is_not_taken_for_none(hub):
    hub.files.update({f"{REPO}/model.safetensors": b"weights", f"{REPO}/config.json": 403})
    with pytest.raises(KitError, match="could not be downloaded from the Hugging Face hub"):
        built_in("resnet18").find_weights("hf:timm/resnet18.a1_in1k")


def test_an_unknown_repository_says_how_to_go_on(hub):
    with pytest.raises(KitError, match=r"'timm/nothing' could not be.*\nCheck the name.*Kaggle dataset"):
        built_in("resnet18").find_weights("hf:timm/nothing")


def fill(folder, files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return str(folder)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (
            "efficientnet_b1",
            ["efficientnet-b1_noisy-student_notop.h5", "efficientnet-b0_noisy-student_notop.h5"],
        ),
        (
            "efficientnet_b0",
            ["keras/EfficientNetB0_notop.h5", "keras/EfficientNetB0.h5", "efficientnetv2-b0.h5"],
        ),
        ("efficientnet_v2_b0", ["efficientnetv2-b0.h5", "efficientnetb0.h5"]),
        ("resnet18", ["timm/resnet18.a1_in1k/model.safetensors", "timm/resnet34.a1_in1k/model.safetensors"]),
        ("resnet50", ["a/b/mine.safetensors", "train.csv", ".cache/other.safetensors"]),
    ],
)
def test_the_backbones_file_is_found_in_an_attached_dataset(tmp_path, name, files):
    assert built_in(name).find_weights(fill(tmp_path, files)) == tmp_path / files[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            ["efficientnetb0_notop.h5", "efficientnet-b0_noisy-student.h5"],
            "several files.*Pass the path of one",
        ),
        (
            ["efficientnetb1.h5", "efficientnetb2.h5"],
            "only efficientnetb1.h5, efficientnetb2.h5.*b0_notop.h5",
        ),
        (["efficientnet_b0.pth"], "holds no .h5.*weights='imagenet'"),
    ],
)
def test_a_dataset_without_one_clear_file_is_refused(tmp_path, files, message):
    with pytest.raises(KitError, match=message):
        built_in("efficientnet_b0").find_weights(fill(tmp_path, files))


def test_a_missing_path_says_where_to_get_the_weights(tmp_path):
    with pytest.raises(KitError, match=r"do not exist.*attach https://.*/efficientnetb5_notop.h5"):
        built_in("efficientnet_b5").find_weights(str(tmp_path / "b5.h5"))
