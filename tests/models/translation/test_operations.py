"""Each operation gives PyTorch's values and gradients, and what cannot be translated is refused."""

import json
import re

import jax
import numpy as np
import pytest

import kitlib as kit
from kitlib.models.translation.graph import Graph
from kitlib.models.translation.operations import OPERATIONS

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow
SHAPE = (6, 7)
IMAGES = np.random.default_rng(0).standard_normal((5, *SHAPE, 3), np.float32)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Conv2d(3, 4, 3, 2, 1),
                nn.Conv2d(3, 3, 3, 2, 1, groups=3),
                nn.Conv2d(3, 3, 2, groups=3, bias=False),
                nn.Conv2d(3, 6, (1, 3), padding=(0, 2), dilation=2, groups=3),
                nn.Conv2d(3, 2, 1),
                nn.Linear(7, 2),
                nn.BatchNorm2d(3),
                nn.Sequential(nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), nn.ConvTranspose2d(4, 6, 2, groups=2)),
                nn.ConvTranspose2d(3, 3, (2, 3), (3, 2), (2, 0), (2, 0), groups=3, dilation=(1, 2)),
                nn.InstanceNorm2d(3),
                nn.GroupNorm(1, 3),
                nn.LayerNorm(7),
                nn.Dropout(0.25),
                nn.MaxPool2d(3, 2, 1),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
                nn.AvgPool2d(3, 2, 1, ceil_mode=True),
                nn.AdaptiveAvgPool2d(1),
                nn.AdaptiveAvgPool2d((4, 3)),
                *(nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.Sigmoid(), nn.Hardswish(), nn.Hardsigmoid()),
                *(nn.Mish(), nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Softplus(2), nn.GELU(), nn.GELU("tanh")),
                *(nn.Softmax(1), nn.LogSoftmax(2)),
            ]
        )
        self.line, self.table = nn.Conv1d(3, 2, 3, padding=1), nn.Embedding(4, 7)
        self.register_buffer("order", torch.tensor([2, 0, 1]))

    def forward(self, x):
        batch, rows, positive, order = x.shape[0], x[:, 0, 0], x.abs() + 0.5, self.order
        square, written, picked = self.table.weight.T, x.clone(), x.clone()
        written[:, 1], written[:, :, 1:3] = x[:, 0], 2 * x[:, :, :2]
        picked[:, order[:1]] = x[:, 1:2]
        flags = torch.logical_or(torch.logical_and(x > 0, x <= 1), torch.logical_not(x >= -1))
        bits = (~(x < 0) & (x.round() != 1)) | (x.floor() == -1)
        results = [
            *(layer(x) for layer in self.layers),
            self.line(x.flatten(2)),
            *(one(x) for one in (torch.ceil, torch.cos, torch.exp, torch.expm1, torch.sign, torch.sin)),
            *(one(x) for one in (torch.tanh, torch.erf, torch.neg, torch.detach)),
            *(one(positive) for one in (torch.log, torch.log1p, torch.log2, torch.sqrt, torch.rsqrt)),
            *(1 / positive, x / positive, positive**1.5, x % 0.7, torch.div(x, 0.3, rounding_mode="trunc")),
            *(torch.add(x, positive, alpha=2), 1 - x, x.clamp(-0.5, 1), torch.where(flags, x, 2.0)),
            *(torch.maximum(x, 1 - x), torch.minimum(x, 1 - x), bits.float(), bits.any(1).float()),
            *(x.mean((1, 2)), x.sum(-1, keepdim=True), x.amax(1), x.amin(2), x.var(3), x.cumsum(2)),
            *(x.norm(dim=(2, 3)), (0 * x).norm(dim=1)),
            *(x @ square, rows.mm(square), torch.addmm(square[0], rows, square), x[:, 0].bmm(x[:, 1].mT)),
            F.scaled_dot_product_attention(x, x, x, x[..., :6], 0.1 * self.training),
            F.scaled_dot_product_attention(x, x, x, torch.arange(6)[None] < 4, scale=0.5),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (9, 4), mode="bilinear"),
            F.interpolate(x, (4, 9), mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=(0.7, 1.3), mode="bicubic"),
            *(F.interpolate(x, (4, 9), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
            *(x.flip(2), x.roll((1, -2), (2, 3)), x.repeat(1, 2, 1, 1), x.unfold(2, 3, 2), *x.split(2, 1)),
            *(F.pad(x, (1, -1, 0, 2), value=3), x[:, None].expand(-1, 2, -1, -1, -1), x[:, :1].squeeze(1)),
            *(x[:, order], x.index_select(2, order), x[:, :, ::2, -3:], written, picked, x[...]),
            x.select_scatter(x[:, 0], 1, 2),
            rows.gather(1, order.expand(batch, 3)),
            rows[:, None] * self.table(order),
            x.reshape(batch * 3, -1).reshape(batch * 6 // 2, -1).reshape(batch, -1),
            x * x.new_empty(batch, 1, 1, 1).bernoulli_(0.8) * torch.empty_like(x).bernoulli_(0.5),
            x * torch.rand(batch, 1, 1, 1) + torch.full((7,), 2.0) + torch.ones_like(x),
            x * x.new_empty(7).uniform_(-2, 3) + x.new_empty(1).uniform_(),
            x.masked_fill(x > 1, -torch.inf).exp(),
        ]
        return torch.cat([one.flatten(1) for one in results], 1)


def translated(module, shape=SHAPE):
    from kitlib.models.translation.exporting import Features, translate

    return translate(Features(module), shape, "Your backbone")


@pytest.fixture(scope="module")
def everything():
    from kitlib.models.translation.exporting import Features, export

    torch.manual_seed(0)
    module = Everything()
    with torch.no_grad():
        for array in (*module.parameters(), module.layers[6].running_mean, module.layers[6].running_var):
            array.uniform_(0.2, 1)
    graph, arrays = export(Features(module), SHAPE, "it")
    return module, Graph.from_json(graph.to_json()), arrays


@pytest.mark.parametrize("training", [False, True])
def test_values_gradients_and_statistics_are_pytorchs(everything, training):
    from kitlib.models.translation.exporting import Steady

    module, graph, arrays = everything
    pixels = torch.from_numpy(IMAGES).permute(0, 3, 1, 2).contiguous().requires_grad_()
    with Steady():
        expected = module.train(training)(pixels)
    direction = np.random.default_rng(1).standard_normal(expected.shape, np.float32)
    module.zero_grad()
    expected.backward(torch.from_numpy(direction))

    def product(images, trained):
        results = graph.run(arrays | trained, images, training)
        return (results.features * direction).sum(), results

    trained = {one.name: arrays[one.name] for one in graph.weights if one.kind != "buffer"}
    (for_images, for_weights), results = jax.jit(jax.grad(product, (0, 1), has_aux=True))(IMAGES, trained)
    close = {"rtol": 1e-4, "atol": 2e-4}
    np.testing.assert_allclose(results.features, expected.detach(), **close)
    np.testing.assert_allclose(for_images, pixels.grad.permute(0, 2, 3, 1), **close)
    for name, parameter in module.named_parameters("network"):
        np.testing.assert_allclose(for_weights[name], parameter.grad, **close, err_msg=name)
    assert len(results.updates) == 2 * training
    for name, value in results.updates.items():
        np.testing.assert_allclose(value, module.get_buffer(name.removeprefix("network.")), **close)


def test_that_network_uses_every_operation(everything):
    _, graph, _ = everything
    used = {node.operation for mode in (graph.training, graph.evaluation) for node in mode.nodes}
    # Whether these appear depends on PyTorch's version.
    assert OPERATIONS.keys() - used <= {
        "alias",
        "empty_permuted",
        "floordiv",
        "mod",
        "truediv",
        "select_scatter",
    }


def test_the_kernels_of_convolutions_and_dense_layers_alone_decay(everything):
    module, graph, _ = everything
    layers = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
    kernels = {
        f"{name}.weight" for name, one in module.named_modules(prefix="network") if isinstance(one, layers)
    }
    assert {one.name for one in graph.weights if one.kind == "kernel"} == kernels


def test_in_bfloat16_products_are_narrow_and_norms_and_softmax_are_not(everything):
    _, graph, arrays = everything
    jaxpr = jax.make_jaxpr(graph.run, 2)(arrays, IMAGES.astype("bfloat16"), True)
    assert set(re.findall(r":(\w+)\[[\d,]*\] = (?:conv_general_dilated|dot_general)", str(jaxpr))) == {"bf16"}
    assert jaxpr.out_avals[0].dtype == "bfloat16"
    assert {aval.dtype.name for aval in jaxpr.out_avals[1:]} == {"float32"}  # Batch norm's statistics.
    for layer in (nn.LayerNorm(7), nn.Softmax(3)):
        graph, arrays = translated(layer)
        text = str(jax.make_jaxpr(graph.run)(arrays, IMAGES.astype("bfloat16")))
        assert set(re.findall(r":(\w+)\[[\d,]*\] = (?:rsqrt|exp|sub|reduce_sum)", text)) == {"f32"}


def test_any_pooling_window_gives_pytorchs_values_and_is_cut_to_the_map():
    x = torch.from_numpy(IMAGES[:1]).permute(0, 3, 1, 2)
    # Each is a side, a step, a padding and ceil_mode.
    huge = [(1280, 1280, 0, True), (1001, 1, 500, False), (900, 3, 450, True), (40, 500, 20, False)]
    for side, step, pad, ceil in [*huge, (2, 4, 0, True), (2, 3, 1, True), (4, 9, 1, False), (7, 2, 1, True)]:
        window = ([side], [step], [pad])
        for name, theirs, options in [
            ("avg_pool2d", F.avg_pool2d, (ceil, True)),
            ("avg_pool2d", F.avg_pool2d, (ceil, False)),
            ("max_pool2d_with_indices", F.max_pool2d, ([1], ceil)),
        ]:
            ours = jax.jit(lambda x: jax.tree.leaves(OPERATIONS[name](x, *window, *options))[0])  # noqa: B023
            np.testing.assert_allclose(ours(x.numpy()), theirs(x, *window, *options), rtol=1e-4, atol=1e-8)
            sides = re.search(r"window_dimensions=\(1, 1, (\d+), (\d+)", str(ours.trace(x.numpy()).jaxpr))
            assert max(map(int, sides.groups())) <= 3 * max(SHAPE)


def test_dropout_follows_its_key_and_its_rate():
    graph, arrays = translated(nn.Sequential(nn.Dropout(0.25), nn.Dropout2d(0.5), nn.Flatten()))
    ones = np.ones((200, *SHAPE, 3), np.float32)
    first, again, other = (graph.run(arrays, ones, True, jax.random.key(n)).features for n in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    assert (first > 0).mean() == pytest.approx(0.75 * 0.5, abs=0.05) and first.mean() == pytest.approx(
        1, abs=0.1
    )
    assert (graph.run(arrays, ones).features == 1).all()


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Lambda(torch.lgamma), "cannot translate: aten.lgamma"),
        (nn.MaxPool2d(2, dilation=2), "a dilated pool"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), "cannot export Your backbone at 6 × 7"),
        (Lambda(lambda x: (x, x)), "must give one tensor"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(module, message):
    with pytest.raises(kit.KitError, match=message):
        translated(module)


@pytest.mark.parametrize(("operation", "mode"), [("relu", "evaluation"), ("native_dropout", "training")])
def test_a_wrong_translation_is_caught(monkeypatch, operation, mode):
    wrong = {"relu": jax.nn.silu, "native_dropout": lambda draw, x, p, train: (x,)}
    monkeypatch.setitem(OPERATIONS, operation, wrong[operation])
    with pytest.raises(kit.KitError, match=f"does not give PyTorch's features in {mode} mode"):
        translated(nn.Sequential(nn.ReLU(), nn.Dropout()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "is damaged"),
        (lambda text: json.dumps({**json.loads(text), "weights": [1]}), "is damaged"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "newer kitlib"),
        (lambda text: text.replace(', "relu", ', ', "os.getcwd", '), "this kitlib lacks: os.getcwd"),
        (lambda text: text.replace('{"of": "images"}', '{"of": "nothing"}'), "cannot be run.*nothing"),
    ],
)
def test_a_damaged_graph_is_a_clear_error(everything, damage, message):
    _, graph, arrays = everything
    with pytest.raises(kit.KitError, match=message):
        Graph.from_json(damage(graph.to_json())).run(arrays, IMAGES)
