"""Networks by name, through timm's and transformers' own loaders. Nothing is downloaded."""

import importlib.util
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import kitlib as kit
from kitlib.config.blueprint import Blueprint
from kitlib.models.backbones import backbone_of
from kitlib.models.network import Network
from kitlib.models.translation.exchange import Request
from kitlib.tasks.kinds import Multiclass
from tests.models.comparing import relative_error

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 48, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def scaled(mean, deviation):
    import torch

    return torch.from_numpy((IMAGES / 255 - mean) / deviation).permute(0, 3, 1, 2)


def test_without_pytorch_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with pytest.raises(kit.KitError, match=r"needs torch, .*timm.*pip install torch torchvision timm"):
        backbone_of(kit.Config(backbone="timm:resnet18", weights=None))


def test_a_notebook_on_colab_installs_timm_and_keeps_its_own_torch(monkeypatch):
    version, commands = pytest.importorskip("torch").__version__.partition("+")[0], []
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr("kitlib._bootstrap._missing", lambda module: module == "timm")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "timm")
    done = subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(" ".join(command)) or done)
    with pytest.raises(kit.KitError, match=f"pip install timm torch=={version}"):
        backbone_of(kit.Config(backbone="timm:resnet18", weights=None))
    assert len(commands) == 1 and f"-m pip install timm torch=={version}" in commands[0]


@pytest.mark.slow
@pytest.mark.program
def test_a_timm_transformer_from_a_folder_at_another_size(tmp_path, capsys, monkeypatch):
    timm = pytest.importorskip("timm")
    from safetensors.torch import save_file

    name, file = "test_vit", tmp_path / "model.safetensors"
    save_file(timm.create_model(name).state_dict(), file)
    stated = {"mean": [0.3] * 3, "std": [0.2] * 3, "license": "cc-by-nc-4.0"}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": stated}))
    config = kit.Config(backbone=f"timm:{name}", weights=tmp_path, size=(32, 48), drop_path=0.2)
    backbone = backbone_of(config)
    network = Network(Blueprint(config, Multiclass(("a", "b")), {}, backbone.architecture), "float32")
    backbone.load_weights(network.backbone, config.weights)
    assert "cc-by-nc-4.0" in capsys.readouterr().out

    theirs = timm.create_model(
        name, True, pretrained_cfg_overlay={"file": file}, img_size=(32, 48), num_classes=0
    )
    features = jax.jit(network.backbone)(IMAGES)
    assert relative_error(features, theirs.eval()(scaled(0.3, 0.2)).detach().numpy()) < 1e-4

    layer = network.backbone.get_layer("translated")
    assert sum(node.operation == "bernoulli.p" for node in layer.graph.training.nodes) == 2 * 5
    depths = dict(zip(map(id, network.logits.trainable_variables), network.depths(), strict=True))
    found = {key: ("kernel" in one.name, depths[id(one)]) for key, one in layer.by_name().items()}
    for key, decays_and_depth in {
        "pos_embed": (False, 6),
        "cls_token": (False, 6),
        "patch_embed.proj.weight": (True, 6),
        "blocks.0.norm1.weight": (False, 5),
        "blocks.4.attn.qkv.bias": (False, 1),
        "blocks.5.mlp.fc2.weight": (True, 0),
        "norm.weight": (False, 0),
    }.items():
        assert found[f"network.{key}"] == decays_and_depth

    maps, rest = network.around_the_last_map(IMAGES, {})
    logits, backward = jax.vjp(rest, maps)
    assert relative_error(logits, network.head()([features])) < 1e-4
    assert maps.shape == (2, 2, 3, 64) and np.abs(backward(np.ones((2, 2), np.float32))[0]).min() > 0

    monkeypatch.setattr(subprocess, "run", None)  # The second time, there is no child.
    assert backbone_of(config.replace(pool="max")).architecture == backbone.architecture


@pytest.mark.slow
def test_a_transformers_classifier_from_a_folder_gives_its_class_token(tmp_path):
    transformers = pytest.importorskip("transformers")
    from kitlib.models.translation.graph import Graph
    from kitlib.models.translation.libraries import load

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    theirs = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=64, **sizes)).eval()
    theirs.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(image_mean=[0.4] * 3, image_std=[0.1] * 3).save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    request = Request(f"transformers:{tmp_path}", (32, 48), pretrained=True)
    translation = load(request).translated(request.shape, "it")
    mean, deviation = np.float32(translation.scaling)
    results = jax.jit(Graph.from_json(translation.graph).run)(translation.arrays, (IMAGES - mean) / deviation)
    tokens = theirs.vit(scaled(0.4, 0.1), interpolate_pos_encoding=True).last_hidden_state.detach().numpy()
    assert relative_error(results.features, tokens[:, 0]) < 1e-4 and translation.licence == "mit"
    assert relative_error(results.map, tokens[:, 1:].reshape(2, 2, 3, 8)) < 1e-4
    with pytest.raises(kit.KitError, match="no stochastic depth"):
        load(request._replace(drop_path=0.1))


@pytest.mark.slow
def test_a_name_that_timm_lacks_and_a_pickle_are_refused(tmp_path):
    pytest.importorskip("timm")
    with pytest.raises(kit.KitError, match=r"(?s)Unknown model.*Check the name"):
        backbone_of(kit.Config(backbone="timm:resnet19", weights=None))
    (tmp_path / "model.pth").touch()
    with pytest.raises(kit.KitError, match="pickles are never loaded"):
        backbone_of(kit.Config(backbone="timm:resnet18", weights=tmp_path / "model.pth"))
