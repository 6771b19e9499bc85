"""Trained backbones go back to PyTorch."""

import numpy as np
import pytest

import kitlib as kit
from kitlib.inputs.readers import record_pixels
from tests.support import SIZE, TINY

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.slow


def from_timm(folder):
    def features(file):
        from safetensors.torch import load_file

        network = timm.create_model("test_resnet", num_classes=0)
        network.load_state_dict(load_file(file))
        return network.eval()

    return "timm:test_resnet", features


def from_transformers(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.Dinov2Config(image_size=SIZE, patch_size=8, **sizes).save_pretrained(folder)

    def features(file):
        network, report = transformers.AutoModel.from_pretrained(file.parent, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        return lambda images: network(images).pooler_output

    return f"transformers:{folder}", features


@pytest.mark.parametrize("library", [from_timm, from_transformers])
def test_an_exported_backbone_gives_the_kits_features_in_pytorch(library, fit, noisy, tmp_path):
    import torch

    backbone, features = library(tmp_path)
    config = TINY.replace(backbone=backbone, weights=None, epochs=1, batch_size=16)
    run = fit(config, noisy, folds=[0])
    file = kit.load_run(run.path).export(0, tmp_path / "model.safetensors")
    mean, deviation = run.model(0).get_layer("backbone").get_layer("scaling").get_weights()
    pixels = (np.stack(record_pixels([noisy], config).get(np.arange(8))) - mean) / deviation
    with torch.no_grad():
        found = features(file)(torch.from_numpy(pixels).float().permute(0, 3, 1, 2))
    np.testing.assert_allclose(found, run.embed(noisy, 0).iloc[:8, 1:], atol=1e-4, rtol=0)


def test_what_cannot_be_exported_is_refused(run, tmp_path):
    with pytest.raises(kit.KitError, match=r"must end in \.safetensors"):
        run.export(0, tmp_path / "model.pt")
    with pytest.raises(kit.KitError, match="Save this one as a Keras model"):
        run.export(0, tmp_path / "model.safetensors")
