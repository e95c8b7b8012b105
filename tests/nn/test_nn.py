import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from programs import convnet
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import normaudit
from normaudit import nn as layers


def test_importing_the_layers_loads_nothing_else_of_ours():
    code = (
        "import sys, normaudit.nn; print(*(m for m in sys.modules if "
        "m.startswith(('normaudit.', 'typer', 'pandas', 'rich'))))"
    )
    assert all(
        name.startswith("normaudit.nn")
        for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


@pytest.mark.parametrize(
    ("activation", "gamma"),
    [(F.relu, 1.7129), (F.gelu, 1.7015), (F.silu, 1.7881), (torch.tanh, 1.5939), (torch.sigmoid, 4.8038)],
)
def test_gains_match_the_published_table(activation, gamma):
    assert layers.activation_gain(activation) == pytest.approx(gamma, rel=1e-3)


def test_standardization_agrees_with_timm():
    from timm.layers import ScaledStdConv2d

    ours, theirs = (
        layers.WSConv2d(8, 6, 3, padding=1, groups=2, gamma=1.7, eps=1e-9),
        ScaledStdConv2d(8, 6, 3, groups=2, gamma=1.7, eps=1e-10),
    )
    theirs.weight, theirs.bias = ours.weight, ours.bias
    x = torch.randn(2, 8, 5, 5)
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        (layers.WSLinear, (4608, 64), (64, 4608)),
        (layers.WSConv1d, (32, 32, 3), (16, 32, 40)),
        (layers.WSConv2d, (32, 32, 3, 1, 0, 1, 4), (8, 32, 12, 12)),
        (layers.WSConv3d, (8, 32, 3), (4, 8, 8, 8, 8)),
        (layers.WSConvTranspose1d, (32, 16, 2, 2), (16, 32, 40)),
        (layers.WSConvTranspose2d, (32, 16, 4, 2, 3, 0, 2), (8, 32, 12, 12)),
        (layers.WSConvTranspose3d, (32, 8, 2, 2), (4, 32, 5, 5, 5)),
    ],
)
def test_standardized_layers_give_zero_mean_and_unit_variance_after_relu(kind, arguments, shape):
    variance, mean = torch.var_mean(
        kind(*arguments, bias=False, gamma=layers.activation_gain(F.relu))(torch.randn(shape).relu())
    )
    assert abs(mean) < 0.05 and variance.item() == pytest.approx(1, abs=0.08)


def with_gradients(scale=1.0):
    torch.manual_seed(0)
    model = convnet()
    (model(torch.randn(4, 3, 8, 8)).square().sum() * 100 * scale).backward()
    return model


def test_clipping_agrees_with_timm_and_spares_the_classifier():
    from timm.utils.agc import adaptive_clip_grad

    ours, theirs, unclipped = with_gradients(), with_gradients(), with_gradients()
    optimizer = torch.optim.SGD(ours.parameters(), 0.0)
    layers.AdaptiveGradientClipping(optimizer, ours)
    optimizer.step()
    adaptive_clip_grad(list(theirs.parameters())[:-2])
    torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    assert not ours[0].weight.grad.allclose(unclipped[0].weight.grad)


def test_the_classifier_is_the_layer_that_runs_last():
    model = nn.ModuleDict({"head": nn.Linear(4, 2), "body": nn.Linear(4, 4)})
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    layers.AdaptiveGradientClipping(optimizer, model)
    optimizer.step(lambda: (model.head(model.body(torch.randn(8, 4))).sum() * 1e3).backward())
    assert model.body.weight.grad.norm() < 0.1 < model.head.weight.grad.norm()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_clipping_under_gradient_scaling(device, fused):
    def stepped(scaled):
        torch.manual_seed(0)
        model = convnet().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=fused)
        layers.AdaptiveGradientClipping(optimizer, model)
        scaler = torch.amp.GradScaler(device, enabled=scaled)
        scaler.scale(model(torch.randn(4, 3, 8, 8, device=device)).square().sum()).backward()
        scaler.step(optimizer)
        return list(model.parameters())

    torch.testing.assert_close(stepped(True), stepped(False), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_are_torchs_when_the_norms_are_taken_out(name):
    settings = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    theirs, ours = getattr(nn, name)(5, 7, **settings), getattr(layers, f"LayerNorm{name}")(5, 7, **settings)
    assert not ours.load_state_dict(theirs.state_dict(), strict=False).unexpected_keys
    for step in ours.norms:
        step.input_norm = step.hidden_norm = step.cell_norm = nn.Identity()
    x = torch.randn(3, 6, 5)
    state = theirs(x)[1]
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours(x[0]), theirs(x[0]))
    packed = pack_padded_sequence(x, [2, 6, 4], batch_first=True, enforce_sorted=False)
    results = [(pad_packed_sequence(output), final) for output, final in (ours(packed, state), theirs(packed, state))]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_cell_is_one_step_of_its_layer(name):
    cell, layer = getattr(layers, f"LayerNorm{name}Cell")(5, 7), getattr(layers, f"LayerNorm{name}")(5, 7)
    cell.load_state_dict(
        {key.replace("_l0", "").replace("norms.0", "norms"): value for key, value in layer.state_dict().items()}
    )
    x = torch.randn(1, 3, 5)
    state = cell(x[0])
    torch.testing.assert_close(state[0] if name == "LSTM" else state, layer(x)[0][0])


def test_layer_normalized_rnn_at_batch_one_and_on_longer_sequences():
    rnn, head = layers.LayerNormGRU(1, 16), nn.Linear(16, 1)
    optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], 0.01)

    def error(steps, batch):
        x = torch.randn(steps, batch, 1).sign()
        return F.mse_loss(head(rnn(x)[0])[1:], x[:-1])

    for _ in range(250):
        optimizer.zero_grad()
        error(8, 1).backward()
        optimizer.step()
    assert error(200, 8) < 0.1


def test_reference_values():
    sample = torch.tensor([[[1.0, 2, -1, 1], [3, 4, -2, 2]]])
    whole = torch.tensor([[[-0.1348, 0.4045, -1.2136, -0.1348], [0.9439, 1.4832, -1.7529, 0.4045]]])
    each = torch.tensor([[[0.2294, 1.1471, -1.6059, 0.2294], [0.5488, 0.9879, -1.6465, 0.1098]]])

    for settings, expected in (
        ({"to": "gn", "groups": 1}, whole),
        ({"to": "gn", "groups": 2}, each),
        ({"to": "in"}, each),
    ):
        model = normaudit.fix(nn.Sequential(nn.BatchNorm1d(2)), sample, **settings).model
        torch.testing.assert_close(model(sample), expected, atol=1e-3, rtol=0)


CHANGES = {
    "scale one weight vector": lambda w, x: (w * torch.tensor([[3.0]] + [[1.0]] * 7), x),
    "scale the weight matrix": lambda w, x: (w * 3, x),
    "shift the weight matrix": lambda w, x: (w + torch.arange(6.0), x),
    "scale the data set": lambda w, x: (w, x * 3),
    "shift the data set": lambda w, x: (w, x + 2),
    "scale one sample": lambda w, x: (w, x * torch.tensor([[3.0]] + [[1.0]] * 15)),
}


def standardized(w, x):
    layer = layers.WSLinear(6, 8, bias=False)
    layer.weight.data = w
    return layer(x)


@pytest.mark.parametrize(
    ("normalized", "invariant"),
    [
        (
            lambda w, x: nn.BatchNorm1d(8)(x @ w.T),
            {"scale one weight vector", "scale the weight matrix", "scale the data set", "shift the data set"},
        ),
        (
            lambda w, x: layers.ChannelLayerNorm(8)(x @ w.T),
            {"scale the weight matrix", "shift the weight matrix", "scale the data set", "scale one sample"},
        ),
        (standardized, {"scale one weight vector", "scale the weight matrix", "shift the data set"}),
    ],
)
def test_invariances(normalized, invariant):
    w, x = torch.randn(8, 6), torch.randn(16, 6)
    assert {
        name for name, change in CHANGES.items() if normalized(*change(w, x)).allclose(normalized(w, x), atol=1e-3)
    } == invariant
