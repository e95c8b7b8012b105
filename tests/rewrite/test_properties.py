"""Seeded properties over random architectures."""

import random
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import same_state, state_of
from torch import nn

import normaudit

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "sigmoid": nn.Sigmoid, "leaky_relu": nn.LeakyReLU}
CHOICES = (
    [2, 6, 16, 32],
    [None, None, "batch", "group"],
    list(ACTIVATIONS),
    [None, None, 0.0, 0.01, 1.0],
    [False, True],
)
stages = st.tuples(*map(st.sampled_from, CHOICES))
architectures = st.tuples(st.booleans(), st.lists(stages, min_size=1, max_size=6))


class Functional(nn.Module):
    def __init__(self, layers, activation, residual):
        super().__init__()
        self.layers, self.activation, self.residual = layers, activation, residual

    def forward(self, x):
        y = self.activation(self.layers(x))
        return x + y if self.residual else y


def build(architecture, style="module"):
    torch.manual_seed(0)
    convolutional, listed = architecture
    blocks, inputs = [], 6
    for width, norm, activation, std, residual in listed:
        layer = nn.Conv2d(inputs, width, 3, padding=1) if convolutional else nn.Linear(inputs, width)
        if std is not None:
            nn.init.normal_(layer.weight, std=std)
        batch_norm = nn.BatchNorm2d if convolutional else nn.BatchNorm1d
        layers = nn.Sequential(
            layer, *{None: [], "batch": [batch_norm(width)], "group": [nn.GroupNorm(2, width)]}[norm]
        )
        function = getattr(F, activation) if style == "functional" else ACTIVATIONS[activation]()
        blocks.append(Functional(layers, function, residual and inputs == width))
        inputs = width
    if style == "nested":
        blocks = [nn.Sequential(OrderedDict(attention_bn=nn.Sequential(block))) for block in blocks]
    return nn.Sequential(*blocks), torch.randn(4, 6, 6, 6) if convolutional else torch.randn(4, 6)


@settings(max_examples=40)
@given(architectures)
def test_findings_do_not_depend_on_style_names_or_nesting(architecture):
    found = []
    for style in ("module", "functional", "nested"):
        model, x = build(architecture, style)
        state = state_of(model)
        found.append({(f.rule, f.severity) for f in normaudit.scan(model, x, batch_size=4).findings})
        assert same_state(model, state)
    assert found[0] == found[1] == found[2]


def fixed_and_settled(architecture, to="auto"):
    model, x = build(architecture)
    state = state_of(model)
    first = normaudit.fix(model, x, to=to, batch_size=4, device="cpu", timing=False)
    assert same_state(model, state) and first.model(x).shape == model(x).shape
    if first.verified:
        assert not normaudit.fix(first.model, x, to=to, batch_size=4, device="cpu", timing=False).changes
    else:
        assert same_state(first.model.train(), state_of(model))
    return first


@settings(max_examples=40)
@given(architectures, st.sampled_from(["auto", "auto", "gn", "ln", "in", "nf", "frozen", "sync"]))
def test_a_fix_settles_or_changes_nothing(architecture, to):
    fixed_and_settled(architecture, to)


def test_most_default_fixes_verify():
    """A share needs independent draws, and many of Hypothesis's are variants of one another."""
    draws, outcomes = random.Random(1), []
    for _ in range(25):
        listed = [tuple(map(draws.choice, CHOICES)) for _ in range(draws.randint(1, 6))]
        result = fixed_and_settled((draws.random() < 0.5, listed))
        outcomes += [result.verified] * any(finding.severity != "note" for finding in result.before.findings)
    assert len(outcomes) > 10 and sum(outcomes) >= 0.75 * len(outcomes)


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param([(2, None), (2, None), (2, None), (2, "batch")], id="a bias that is both redrawn and removed"),
        pytest.param(
            [(6, "batch"), (2, None), (2, None), (2, "group")], id="biases of one line, before a kept and a new norm"
        ),
    ],
)
def test_one_fix_settles(layers):
    assert fixed_and_settled((False, [(width, norm, "relu", None, False) for width, norm in layers])).verified


def test_a_zero_layers_bias_is_left_and_does_not_sink_the_fix():
    model, x = build((True, [(32, "batch", "leaky_relu", None, True), (2, "group", "tanh", 0.0, True)]))
    result = normaudit.fix(model, x, batch_size=4, device="cpu", timing=False)
    assert result.verified and result.model[1].layers[0].bias is not None
