"""A PyTorch network on the kit's one compute path."""

import json
import shutil

import numpy as np
import pytest

import kitlib as kit
from kitlib.runs.gradcam import gradcam_of
from tests.support import TINY, folder_of, python

pytest.importorskip("timm")
pytestmark = pytest.mark.slow


def small_net():
    from timm.layers import DropPath
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            layers = (
                nn.Conv2d(8, 8, 3, padding=1, bias=False),
                nn.BatchNorm2d(8),
                nn.SiLU(),
                nn.Conv2d(8, 8, 1),
            )
            self.branch = nn.Sequential(*layers, DropPath(0.3))

        def forward(self, x):
            return x + self.branch(x)

    # GeM's gradient jumps where a channel's largest value passes zero, and so magnifies rounding a
    # hundredfold there, on one device as on eight. Softplus keeps the map away from that.
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), Block(), nn.Softplus(), nn.Dropout(0.1))


CONFIG = TINY.replace(backbone=small_net, batch_size=4, epochs=2, epoch_size=320, optimizer="sgd", pool="gem")


@pytest.fixture(scope="module")
def unbroken(noisy, test, tmp_path_factory):
    kit.setup(simulate=8)
    return kit.cross_validate(CONFIG, noisy, test, out=tmp_path_factory.mktemp("unbroken") / "run")


def weights_of(run):
    return np.concatenate([np.ravel(one) for one in run.model(0).get_weights()])


def test_8_by_4_equals_1_by_32(unbroken, fit, noisy, capsys):
    alone = fit(CONFIG.replace(batch_size=32), noisy, folds=[0])
    np.testing.assert_allclose(weights_of(alone), weights_of(unbroken), atol=2e-6)
    assert "Translating" not in capsys.readouterr().out  # The cache has it.
    variables = alone.model(0).get_layer("backbone").get_layer("translated").by_name()
    assert np.abs(variables["network.1.branch.1.running_mean"]).max() > 0.01


def test_a_resumed_run_equals_an_unbroken_one(unbroken, fit, simulate, noisy, test):
    def stop(row):
        raise InterruptedError

    simulate(8)
    with pytest.raises(InterruptedError):
        fit(CONFIG, noisy, test, out="run", callbacks=[stop])
    resumed = fit(CONFIG, noisy, test, out="run")
    assert (weights_of(resumed) == weights_of(unbroken)).all() and resumed.test.equals(unbroken.test)


WITHOUT_TORCH = """
import sys
class NoTorch:
    def find_spec(self, name, *_):
        if name in ("torch", "timm", "transformers"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, NoTorch())
import numpy as np, kitlib as kit
kit.setup(simulate=8)
run = kit.load_run(sys.argv[1])
np.testing.assert_allclose(run.predict(kit.open_records(sys.argv[2]))["pred"], run.test["pred"], atol=1e-5)
"""


def test_its_run_predicts_where_pytorch_cannot_be_imported(unbroken, test, tmp_path):
    python("-c", WITHOUT_TORCH, unbroken.path, folder_of(test), KERAS_HOME=str(tmp_path))


def test_embeddings_gradcam_and_the_saved_keras_model(unbroken, simulate, test, tmp_path):
    import keras

    simulate(1)
    assert unbroken.embed(test, 0).shape == (5, 1 + 8)
    for _, evidence, _, value in gradcam_of(unbroken, test, np.arange(2), 0):
        assert evidence.shape == (4, 4) and np.isfinite(evidence).all() and 0 < value < 1
    (model := unbroken.model(0)).save(tmp_path / "model.keras")
    images = np.full((1, 16, 16, 3), 99, np.float32)
    assert (keras.saving.load_model(tmp_path / "model.keras")(images) == model(images)).all()


def test_the_graph_lies_beside_the_weights_and_damage_to_it_is_named(unbroken, tmp_path):
    graph = shutil.copytree(unbroken.path, tmp_path / "copy") / "graph.json"
    assert json.loads(graph.read_text()).items() >= {"format": "kitlib.graph", "version": 2}.items()
    graph.write_text(graph.read_text().replace("1e-05", "1e-01"))
    with pytest.raises(kit.KitError, match=r"graph\.json' is missing, damaged"):
        kit.load_run(graph.parent)
