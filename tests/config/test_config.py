import dataclasses

import pytest

import kitlib as kit
from tests.support import mean_colour


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "efficientnet_b9"}, "Choose from: .*'efficientnet_b7'"),
        ({"optimizer": "lion"}, "Choose from: 'adam', 'adamw', 'sgd'"),
        ({"schedule": "step"}, "'cosine', 'reference', 'plateau'"),
        ({"augment": "heavy"}, "'none', 'flips', 'light', 'reference', 'winner'"),
        ({"augment": None}, "'none', 'flips'"),
        ({"precision": "float8"}, "'auto', 'float32', 'bfloat16', 'float16'"),
        ({"metric": "dice"}, "'auc'"),
        ({"loss": "dice"}, "'cross_entropy', 'focal'"),
        ({"weights": "imagenett"}, "'imagenet'"),
        ({"backbone": "resnet18", "weights": "noisy-student"}, "not valid for backbone='resnet18'"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"batch_size": 0}, "whole number"),
        ({"epochs": 2.5}, "whole number"),
        ({"learning_rate": float("nan")}, "Give a number"),
        ({"class_weights": "auto"}, "balanced"),
        ({"best_epoch": "yes"}, "True, False"),
        ({"clip_weight_min": 1, "clip_weight_max": -1}, "must be below"),
        ({"crop_from": 128}, "larger than size"),
        ({"positive_class": "mel"}, "needs train_target"),
        ({"train_target": "dx", "positive_class": "mel", "metadata": ["dx"]}, "cannot be metadata"),
        ({"weight_decay": 0.1}, "adamw"),
        ({"momentum": 0.5}, "sgd"),
        ({"focal_gamma": 1}, "focal"),
        ({"plateau_patience": 5}, "plateau"),
        ({"monitor": "val_loss"}, "early_stopping"),
        ({"resample": "up"}, "positive_share"),
        ({"warmup_epochs": 12}, "below epochs"),
        ({"tta": 9}, "only 8 flips"),
        ({"tta": 2, "tta_views": "augment", "augment": "none"}, "changes nothing"),
        ({"backbone": mean_colour, "weights": "imagenet"}, "its own weights"),
    ],
)
def test_a_wrong_setting_fails_at_once(settings, message):
    with pytest.raises(kit.KitError, match=message):
        kit.Config(**settings)


@pytest.mark.parametrize(
    "config",
    [
        kit.Config.preset("reference"),
        kit.Config.preset("winner", size=384),
        kit.Config(augment=kit.Augment(mixup=0.2), class_weights={0: 1, 1: 5}, clip_weight_max=0),
    ],
)
def test_json_gives_the_same_config_back(config):
    restored = kit.Config.from_json(config.to_json())
    assert restored == config != kit.Config()
    assert hash(restored) == hash(config)


def test_a_function_is_stored_by_name_and_asked_for_again():
    restored = kit.Config.from_json(kit.Config(backbone=mean_colour).to_json())
    assert restored == kit.Config(backbone=mean_colour)
    with pytest.raises(kit.KitError, match="backbone=mean_colour"):
        restored.backbone()


def test_a_config_is_frozen_and_replace_checks_again():
    with pytest.raises(dataclasses.FrozenInstanceError):
        kit.Config().epochs = 3
    with pytest.raises(kit.KitError, match="epochs=0"):
        kit.Config().replace(epochs=0)


def test_a_newer_format_is_refused():
    with pytest.raises(kit.KitError, match="newer"):
        kit.Config.from_json('{"version": 5}')


def test_only_an_earlier_format_s_remat_off_was_the_default():
    assert kit.Config.from_json('{"version": 3, "remat": false}').remat == "auto"
    assert kit.Config.from_json('{"version": 3, "remat": true}').remat is True
    assert kit.Config.from_json(kit.Config(remat=False).to_json()).remat is False
