"""The DINOv2 of `ham10000_best`, beside a plain PyTorch script with the same recipe on the same fold.

The script shares no code with the kit, so its pictures, draws and first head weights are its own.
"""

import math

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image, ImageOps

import kitlib as kit
from benchmarks import ham10000
from benchmarks.ham10000_best import DINOV2, FOLD, image_model

NAME = DINOV2.backbone.removeprefix("transformers:")


class Classifier(torch.nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained(NAME)
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, classes)
        torch.nn.init.xavier_uniform_(self.head.weight)
        torch.nn.init.zeros_(self.head.bias)
        processor = transformers.AutoImageProcessor.from_pretrained(NAME)
        self.mean, self.std = torch.tensor([processor.image_mean, processor.image_std])[..., None, None]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            features = self.backbone((images - self.mean) / self.std).pooler_output
        return self.head(features.float())

    def parameter_groups(self) -> list[dict]:
        blocks, groups = self.backbone.config.num_hidden_layers, []
        for name, parameter in self.named_parameters():
            above = blocks if ".embeddings." in name else 0
            if ".layer." in name:
                above = blocks - 1 - int(name.split(".")[3])
            factor = 1 if name.startswith("head") else DINOV2.backbone_lr * DINOV2.layer_decay**above
            decay = DINOV2.weight_decay * (parameter.ndim > 1 and name.endswith("weight"))
            groups.append({"params": [parameter], "lr": DINOV2.learning_rate * factor, "weight_decay": decay})
        return groups


def pictures(ids: pd.Series) -> torch.Tensor:
    files, size = (ham10000.DATA / "train" / f"{id}.jpg" for id in ids), (DINOV2.size, DINOV2.size)
    squares = [ImageOps.fit(Image.open(file).convert("RGB"), size, Image.Resampling.BOX) for file in files]
    return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2)


def view(images: torch.Tensor, number: int) -> torch.Tensor:
    images = images.flip([axis for bit, axis in ((1, -1), (2, -2)) if number & bit])
    return (images.mT if number & 4 else images) / 255


def augmented(images: torch.Tensor) -> torch.Tensor:
    images = torch.stack([view(image, int(torch.randint(8, ()))) for image in images])
    contrast, brightness = 2 * torch.rand(2, len(images), 1, 1, 1) - 1
    images += (images - images.mean((2, 3), keepdim=True)) * contrast * DINOV2.augment.contrast
    return (images + brightness * DINOV2.augment.brightness).clamp(0, 1)


def order(positive: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One epoch's rows, with the positives repeated up to their share."""
    rows, share = np.arange(len(positive)), DINOV2.positive_share
    repeated = np.resize(random.permutation(rows[positive]), round((~positive).sum() * share / (1 - share)))
    everything = random.permutation(np.concatenate([repeated, rows[~positive]]))
    return np.resize(everything, DINOV2.epoch_size)


def fine_tune(rows: pd.DataFrame, classes: list[str]) -> Classifier:
    torch.manual_seed(0)
    model, random = Classifier(len(classes)).train(), np.random.default_rng(0)
    images, labels = pictures(rows["image_name"]), torch.tensor(rows["dx"].map(classes.index).to_numpy())
    epochs = [order(rows["target"].to_numpy(bool), random) for _ in range(DINOV2.epochs)]
    batches = np.concatenate(epochs).reshape(-1, DINOV2.batch_size)
    warmup = int(len(batches) * DINOV2.warmup_epochs / DINOV2.epochs)

    def share(step: int) -> float:
        cosine = (1 + math.cos(math.pi * (step - warmup) / (len(batches) - warmup))) / 2
        return (step + 1) / warmup if step < warmup else cosine

    optimizer = torch.optim.AdamW(model.parameter_groups(), eps=1e-7, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(augmented(images[batch])), labels[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), DINOV2.clip_norm)
        optimizer.step()
        schedule.step()
    return model.eval()


def through_pytorch() -> pd.DataFrame:
    rows = ham10000.table().frame
    classes, held_out = sorted(set(rows["dx"])), rows[rows["fold"] == FOLD]
    model = fine_tune(rows[rows["fold"] != FOLD], classes)
    with torch.no_grad():
        parts = [
            sum(model(view(images, number)).softmax(1) for number in range(DINOV2.tta)) / DINOV2.tta
            for images in pictures(held_out["image_name"]).split(64)
        ]
    melanoma = torch.cat(parts)[:, classes.index(DINOV2.positive_class)]
    return held_out[["image_name", "target", "fold"]].assign(pred=melanoma.numpy())


def main() -> None:
    theirs, run = through_pytorch(), image_model()[0]
    comparison = kit.compare(run, theirs)
    print(f"The kit: AUC {run.score:.4f}. PyTorch: {run.score - comparison.difference:.4f}.")
    print(comparison.verdict)


if __name__ == "__main__":
    main()
