"""Published weights, through the kit and through PyTorch, on four HAM10000 images.

    python -m benchmarks.translated_real [timm:<name> | transformers:<repo> ...]

The models are downloaded from the Hugging Face hub. Of a transformers model, the class token is compared.
"""

import sys

import jax
import numpy as np
from PIL import Image

import kitlib as kit
from benchmarks import REAL_DATA
from kitlib.models.backbones import backbone_of

SIZES = {
    "timm:resnet18.a1_in1k": 224,
    "transformers:facebook/dinov2-small": 112,
    "transformers:google/vit-base-patch16-224": 224,
}


def through_the_kit(name: str, images: np.ndarray) -> np.ndarray:
    backbone = backbone_of(kit.Config(backbone=name, size=images.shape[1]))
    backbone.load_weights(model := backbone.build(images.shape[1]), "auto")
    weights = (
        [one.value for one in group] for group in (model.trainable_variables, model.non_trainable_variables)
    )
    return np.asarray(jax.jit(model.stateless_call)(*weights, images.astype(np.float32))[0])


def through_pytorch(name: str, images: np.ndarray) -> np.ndarray:
    import timm
    import torch
    import transformers

    library, _, name = name.partition(":")
    with torch.no_grad():
        if library == "timm":
            model = timm.create_model(name, pretrained=True, num_classes=0).eval()
            scaled = (images / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
            return model(torch.from_numpy(scaled).float().permute(0, 3, 1, 2)).numpy()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        pixels = processor(list(images), do_resize=False, do_center_crop=False, return_tensors="pt")
        return transformers.AutoModel.from_pretrained(name).eval()(**pixels).last_hidden_state[:, 0].numpy()


def main(names: list[str]) -> None:
    files = sorted((REAL_DATA / "ham10000" / "test").glob("*.jpg"))[:4]
    for name in names or SIZES:
        side = SIZES.get(name, 224)
        images = np.stack(
            [np.asarray(Image.open(file).convert("RGB").resize((side, side))) for file in files]
        )
        found, expected = through_the_kit(name, images), through_pytorch(name, images)
        error = np.abs(found - expected).max() / np.abs(expected).max()
        print(f"{name} at {side} px: {error:.0e} of the largest")


if __name__ == "__main__":
    main(sys.argv[1:])
