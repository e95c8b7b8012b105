"""Seeded properties over random architectures."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import same_state, state_of
from torch import nn

import normaudit

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "sigmoid": nn.Sigmoid, "leaky_relu": nn.LeakyReLU}
stages = st.tuples(
    st.sampled_from([2, 6, 16, 32]),
    st.sampled_from([None, None, "batch", "group"]),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from([None, None, 0.0, 0.01, 1.0]),
    st.booleans(),
)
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


def test_most_fixes_verify_and_then_settle():
    outcomes = []

    @settings(max_examples=40)
    @given(architectures, st.sampled_from(["auto", "auto", "gn", "ln", "in", "nf", "frozen", "sync"]))
    def check(architecture, to):
        model, x = build(architecture)
        state = state_of(model)
        first = normaudit.fix(model, x, to=to, batch_size=4, device="cpu", timing=False)
        assert same_state(model, state) and first.model(x).shape == model(x).shape
        if first.verified:
            assert not normaudit.fix(first.model, x, to=to, batch_size=4, device="cpu", timing=False).changes
        else:
            assert same_state(first.model.train(), state_of(model))
        if to == "auto" and any(finding.severity != "note" for finding in first.before.findings):
            outcomes.append(first.verified)

    check()
    assert len(outcomes) > 3 and sum(outcomes) >= 0.75 * len(outcomes)
