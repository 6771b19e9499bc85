"""Trained backbones go back to PyTorch."""

import os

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
@pytest.mark.program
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


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
PICTURE = {"image_size": SIZE, "patch_size": 8, **SMALL}


def loaded(*request):
    from kitlib.models.translation.exchange import Request
    from kitlib.models.translation.libraries import load

    return load(Request(request[0], (SIZE, SIZE), *request[1:]))


@pytest.mark.parametrize("family", ["Dinov2", "CLIP", "Siglip"])
def test_an_export_has_the_names_of_the_librarys_own_files(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    from safetensors.numpy import load_file

    kind = getattr(transformers, f"{family}Config")
    config = kind(**PICTURE) if family == "Dinov2" else kind(vision_config=PICTURE, text_config=SMALL)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    theirs = set(load_file(tmp_path / "model.safetensors"))
    network = loaded(f"transformers:{tmp_path}", False)
    name, weight = next(iter(network.model.network.named_parameters()))
    network.save_with({name: np.full(weight.shape, 7, "float32")}, tmp_path / "ours.safetensors")
    ours = load_file(tmp_path / "ours.safetensors")
    assert set(ours) == {key for key in theirs if family == "Dinov2" or key.startswith("vision_model.")}
    assert sum((array == 7).all() for array in ours.values()) == 1


def test_pickled_weights_are_refused_with_a_conversion_that_works(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    config = transformers.Dinov2Config(**PICTURE)
    config.save_pretrained("1")
    torch.save(transformers.AutoModel.from_config(config).state_dict(), "1/pytorch_model.bin")
    (tmp_path / "1/preprocessor_config.json").write_text('{"image_processor_type": "BitImageProcessor"}')
    with pytest.raises(kit.KitError, match="only pickled weights") as refusal:
        loaded("transformers:1", True)
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"
    for line in str(refusal.value).splitlines()[1:]:
        exec(line.strip(), {"transformers": transformers})
    assert loaded("transformers:converted", True).described["mean"].shape == (3,)


@pytest.mark.parametrize("licence", ["cc-by-nc-4.0", None])
def test_the_licence_is_that_of_the_weights_or_none(licence, tmp_path):
    from safetensors.torch import save_file

    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    if licence:
        (tmp_path / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    assert (
        loaded("timm:test_resnet", True, str(tmp_path / "model.safetensors")).described.get("license")
        == licence
    )


def test_what_cannot_be_exported_is_refused(run, tmp_path):
    with pytest.raises(kit.KitError, match=r"must end in \.safetensors"):
        run.export(0, tmp_path / "model.pt")
    with pytest.raises(kit.KitError, match="Save this one as a Keras model"):
        run.export(0, tmp_path / "model.safetensors")
