"""What a release offered is still there, under the same names and in the same positions."""

import json

import pytest

import kitlib as kit
from tests.compatibility.released import RELEASE, parameters, public_api, records, weight_layout

WEIGHTS, REGISTERED = (
    json.loads((RELEASE / "expected" / f"{name}.json").read_text()) for name in ("weights", "registered")
)
# Defaults that were changed on purpose. CHANGELOG.md gives the step for each.
NEW_DEFAULTS = {"keyword remat=False": "keyword remat='auto'"}


def by_position(listed):
    return [one for one in listed if not one.startswith(("keyword ", "**"))]


@pytest.mark.parametrize("release", ["release_1", "release_2", "release_3"])
def test_every_public_name_keeps_its_parameters_their_positions_and_their_defaults(release):
    api = json.loads((RELEASE.with_name(release) / "expected/api.json").read_text())
    today = {name: parameters(item) for name, item in public_api().items()}
    assert api.keys() - today.keys() == set()
    for name, released in api.items():
        now = today[name]
        if released is None:
            assert now is None, f"{name} has become a method"
            continue
        if name in ("Blend", "Stack"):  # Only `blend` and `stack` could ever call these.
            continue
        if "**options" in released:  # They were passed on to a run, and now have their names.
            released = (
                api[f"Run.{name.partition('.')[2]}"] if name.startswith(("Blend.", "Stack.")) else released
            )
        released = [NEW_DEFAULTS.get(parameter, parameter) for parameter in released]
        assert [one for one in released if one not in now] == [], name
        assert by_position(now)[: len(by_position(released))] == by_position(released), name
        assert [one for one in now if one not in released and "=" not in one and "*" not in one] == [], name


def test_attributes_that_only_instances_have_are_kept(tmp_path):
    run = kit.load_run(RELEASE / "runs/metadata")
    assert (run.path.name, run.name, run.config.ema, len(run.table)) == ("metadata", "metadata", 0.9, 64)
    assert list(run.history)[:10] == [
        *("fold", "epoch", "step", "learning_rate", "loss", "val_loss", "val_score"),
        *("seconds", "images_per_second", "input_wait"),
    ]
    space = kit.workspace(RELEASE / "data", tmp_path)
    assert (space.folder, space.train_images) == (tmp_path / "synthetic", None)
    assert space.test_images == RELEASE / "data/jpeg/test" and len(records(RELEASE)[1]) == len(space.test)


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.usefixtures("shapes_only")
def test_a_backbones_weights_keep_their_order_and_shapes(name):
    from kitlib.models.backbones import built_in

    assert weight_layout(built_in(name).build(32)) == WEIGHTS[name]


def test_saved_models_find_the_kits_layers():
    import keras

    from kitlib.models.backbones import built_in

    built_in("tiny").build(32)
    assert set(REGISTERED) <= keras.saving.get_custom_objects().keys()
