"""The settings of well-known recipes, for `Config.preset`."""

from typing import Any

# docs/settings.md says where each departs from its original.
PRESETS: dict[str, dict[str, Any]] = {
    # Chris Deotte's "Triple Stratified KFold with TFRecords".
    "reference": {
        "backbone": "efficientnet_b6",
        "weights": "imagenet",
        "size": 384,
        "batch_size": 32,
        "epochs": 12,
        "schedule": "reference",
        "label_smoothing": 0.05,
        "augment": "reference",
        "tta": 11,
        "tta_views": "augment",
    },
    # One member of the ensemble that won SIIM-ISIC 2020 (Ha, Liu and Liu).
    "winner": {
        "backbone": "efficientnet_b3",
        "weights": "noisy-student",
        "size": 512,
        "dropout": 0.5,
        "metadata": ("sex", "age_approx", "anatom_site_general_challenge"),
        "train_target": "diagnosis",
        "positive_class": "melanoma",
        "batch_size": 16,
        "epochs": 15,
        "schedule": "cosine",
        "warmup_epochs": 1,
        "augment": "winner",
        "tta": 8,
        "ensemble": "rank",
    },
    # The EVA02 image model of the solution that won ISIC 2024 (ilyanovo/isic-2024).
    "winner_2024": {
        "backbone": "timm:eva02_small_patch14_336.mim_in22k_ft_in1k",
        "size": 336,
        "batch_size": 8,
        "epochs": 100,
        "learning_rate": 1e-4,
        "warmup_epochs": 0,
        "validate_every": 5,
        "positive_share": 0.5,
        "augment": "winner",
        "metric": "pauc",
    },
}
