"""Weights load whole or not at all, and a network gets the pixels that it was trained on."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import kitlib as kit
from kitlib.models.backbones import backbone_of
from kitlib.models.translation import translations
from kitlib.models.translation.exchange import Request
from kitlib.models.translation.graph import Graph
from tests.models.comparing import relative_error
from tests.support import TINY

torch, timm, transformers = map(pytest.importorskip, ("torch", "timm", "transformers"))
libraries = pytest.importorskip("kitlib.models.translation.libraries")
save_file = pytest.importorskip("safetensors.torch").save_file
pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
ARGS = {"depth": 1, "act_layer": "relu"}


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """The environment of each child. Their work is done in this process, which has loaded the libraries."""
    environments, run = [], subprocess.run

    def child(command, **options):
        if libraries.__name__ not in command:
            return run(command, **options)
        environments.append(options["env"])
        request = Request(*json.loads(command[3]))
        libraries.load(request).translated(request.shape, "it").save(Path(command[4]))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", child)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return environments


def saved_vit(folder, *prefixes, model_args=ARGS, without=None):
    network = timm.create_model("test_vit", num_classes=3, img_size=32, **ARGS)
    state = {name: one for name, one in network.state_dict().items() if name != without}
    tensors = {prefix + name: one.clone() for prefix in prefixes or [""] for name, one in state.items()}
    folder.mkdir(exist_ok=True)
    save_file({**tensors, "fc.1.weight": torch.ones(2)}, folder / "model.safetensors")
    stated = {"architecture": "test_vit", "model_args": model_args, "pretrained_cfg": network.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(stated))
    return network


@pytest.fixture(params=["weights", "hf-hub", "local-dir"])
def load_vit(request, tmp_path, monkeypatch):
    """Loads what lies in `tmp_path`, by each of the three roads."""

    def download(repo_id, filename, **_):
        from huggingface_hub.errors import EntryNotFoundError

        if not (tmp_path / filename).exists():
            raise EntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    name = {"weights": "test_vit", "hf-hub": "hf-hub:owner/vit", "local-dir": f"local-dir:{tmp_path}"}
    config = kit.Config(backbone=f"timm:{name[request.param]}", size=48)
    monkeypatch.setattr(translations, "of_name", lambda asked: Exported(libraries.load(asked).model.network))
    config = config.replace(weights=tmp_path) if request.param == "weights" else config
    return lambda: backbone_of(config).architecture


class Exported:
    """Hands the network on in place of its graph, which takes long to make."""

    def __init__(self, network):
        self.graph = network


def test_timm_weights_load_under_any_prefix_with_their_model_args(load_vit, tmp_path):
    theirs = saved_vit(tmp_path, "_orig_mod.my_net.")
    ours = load_vit()
    assert len(ours.blocks) == 1 and isinstance(ours.blocks[0].mlp.act, torch.nn.ReLU)
    assert ours.pos_embed.shape[1] == 1 + 3 * 3
    for name, value in ours.state_dict().items():
        assert name == "pos_embed" or torch.equal(value, theirs.state_dict()[name])


def test_timm_weights_that_do_not_fit_are_named(load_vit, tmp_path):
    saved_vit(tmp_path, "model.", without="norm.bias")
    with pytest.raises(kit.KitError, match=r"lack norm\.bias\."):
        load_vit()
    saved_vit(tmp_path, model_args={"depth": 1, "qkv_bias": False})
    with pytest.raises(kit.KitError, match=r"no place for the weights blocks\.0\.attn\.qkv\.bias\."):
        load_vit()
    saved_vit(tmp_path, "model.", "ema.module.")
    with pytest.raises(kit.KitError, match=r"each of \['ema\.module\.', 'model\.'\]"):
        load_vit()


def test_no_road_reads_a_pickle(load_vit, tmp_path):
    torch.save(saved_vit(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(kit.KitError, match=r"pickles are never loaded|holds no .*safetensors file"):
        load_vit()


def test_a_file_of_weights_comes_before_those_of_the_name(tmp_path):
    saved_vit(tmp_path / "named")
    theirs, file = saved_vit(tmp_path / "given"), str(tmp_path / "given/model.safetensors")
    ours = libraries.load(Request(f"timm:local-dir:{tmp_path}/named", (32, 32), True, file)).model.network
    assert torch.equal(ours.patch_embed.proj.weight, theirs.patch_embed.proj.weight)


def test_the_cache_follows_the_content_and_a_later_stage_keeps_the_model_args(
    tmp_path, children, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "hf_secret")
    config = kit.Config(backbone=f"timm:local-dir:{tmp_path}", size=32)
    for _ in range(2):
        theirs = saved_vit(tmp_path)
        os.utime(tmp_path / "model.safetensors", (0, 0))
        first = backbone_of(config)
    assert (first._translation.arrays["network.pos_embed"] == theirs.pos_embed.detach().numpy()).all()
    later = backbone_of(
        kit.Config(backbone="timm:test_vit", weights=None, size=48), earlier=first.architecture
    )
    assert later._translation.arrays.keys() == first._translation.arrays.keys()
    assert '"relu", [' in later.architecture and '"gelu"' not in later.architecture
    assert children[-1]["HF_TOKEN"] == "hf_secret"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"do_normalize": False, "rescale_factor": 1 / 64}),
        ("MobileViT", {"do_center_crop": False}),
    ],
)
def test_a_network_gets_the_pixels_that_its_processor_gives(family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(do_resize=False, **options)
    mean, deviation, bgr = libraries._scaling_of(processor)
    ours = ((IMAGES / 255 - mean) / deviation)[..., :: -1 if bgr else 1]
    theirs = processor(list(IMAGES), return_tensors="pt")["pixel_values"].permute(0, 2, 3, 1)
    assert relative_error(ours, theirs.numpy()) < 1e-5


def test_a_processor_that_does_more_than_scale_is_refused():
    def cubing(image, **options):
        return {"pixel_values": transformers.ViTImageProcessor()(image, **options)["pixel_values"] ** 3}

    with pytest.raises(kit.KitError, match="more than scale"):
        libraries._scaling_of(cubing)


def test_a_classifier_that_takes_blue_first_is_the_same_network_in_a_later_stage(tmp_path, train, simulate):
    theirs = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)).eval()
    processor = transformers.MobileViTImageProcessor(do_resize=False, do_center_crop=False)
    theirs.save_pretrained(tmp_path / "vit")
    processor.save_pretrained(tmp_path / "vit")
    simulate(1)
    config = TINY.replace(backbone=f"transformers:{tmp_path}/vit", batch_size=32, epochs=1, backbone_lr=0)
    first = kit.fit_all(config, train, out=tmp_path / "first")
    second = kit.fit_all(config.replace(weights=first), train, out=tmp_path / "second")
    tokens = theirs.vit(**processor(list(IMAGES), return_tensors="pt")).last_hidden_state.detach().numpy()
    ours = jax.jit(second.model().get_layer("backbone"))(IMAGES.astype(np.float32))
    assert relative_error(ours, tokens[:, 0]) < 1e-4


def test_a_fine_tuned_clip_needs_its_image_tower_alone_and_all_of_it(tmp_path):
    from safetensors.torch import load_file

    towers = transformers.CLIPConfig(text_config=SMALL, vision_config=VISION)
    theirs = transformers.CLIPForImageClassification(towers)
    theirs.save_pretrained(tmp_path)
    transformers.CLIPImageProcessor().save_pretrained(tmp_path)
    request = Request(f"transformers:{tmp_path}", (16, 16), pretrained=True)
    ours = libraries.load(request).model.network.state_dict()
    assert all(torch.equal(ours[name], value) for name, value in theirs.vision_model.state_dict().items())
    tensors = load_file(file := tmp_path / "model.safetensors")
    kept = {name: one.clone() for name, one in tensors.items() if "post_layernorm.bias" not in name}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(kit.KitError, match=r"lack post_layernorm\.bias"):
        libraries.load(request)


def test_dinov3_moves_its_positions_at_random_in_training_alone(tmp_path):
    options = {"num_register_tokens": 4, "pos_embed_shift": 0.1, "pos_embed_jitter": 1.5}
    transformers.DINOv3ViTConfig(**VISION, **options, initializer_range=0.5).save_pretrained(tmp_path)
    translation = translations.of_name(Request(f"transformers:{tmp_path}", (16, 16), pretrained=False))
    run = jax.jit(Graph.from_json(translation.graph).run, static_argnums=2)
    for training in (False, True):
        one, other = (run(translation.arrays, IMAGES / 255, training, jax.random.key(n)) for n in (1, 2))
        assert (relative_error(one.features, other.features) > 1e-4) == training
        assert one.map.shape == (2, 2, 2, 16)
