import pytest

import kitlib as kit
from tests.support import mean_colour


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "vit_small_patch16_224"}, "'timm:<name>'"),
        ({"backbone": "timm:"}, "'timm:<name>'"),
        ({"backbone": "timm:resnet18", "weights": "imagenet"}, "Choose from: None, 'auto', 'hf:"),
        ({"backbone": "transformers:a/b", "weights": "hf:a/b"}, "not valid for backbone"),
        ({"pool": "mean"}, "'avg', 'max', 'gem'"),
        ({"drop_path": 1}, "drop_path=1"),
        ({"drop_path": 0.1, "backbone": mean_colour}, "Set it in your function"),
        ({"drop_path_rate": 0.1}, "Did you mean 'drop_path'"),
        ({"backbone_lr": -1}, "backbone_lr=-1"),
        ({"backbone_lr": 0, "layer_decay": 0.5}, "freezes the backbone throughout"),
        ({"layer_decay": 1.5}, "layer_decay=1.5"),
        ({"freeze_epochs": 12}, "use backbone_lr=0"),
        ({"micro_batch_size": 5}, "must divide batch_size=32"),
        ({"remat": 1}, "True, False"),
    ],
)
def test_a_wrong_setting_fails_at_once(settings, message):
    with pytest.raises(kit.KitError, match=message):
        kit.Config(**settings)


def test_the_2024_preset_survives_json():
    config = kit.Config.preset("winner_2024", layer_decay=0.9, micro_batch_size=4)
    assert kit.Config.from_json(config.to_json()) == config and config.backbone.startswith("timm:eva02")
