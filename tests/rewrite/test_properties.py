"""Seeded properties over random architectures."""

import json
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


@settings(max_examples=40)
@given(architectures, st.sampled_from(["auto", "auto", "gn", "ln", "in", "nf", "frozen", "sync"]))
def test_a_fix_verifies_or_is_declined_and_settles(architecture, to):
    model, x = build(architecture)
    state = state_of(model)
    first = normaudit.fix(model, x, to=to, batch_size=4, device="cpu", timing=False)
    assert same_state(model, state) and (first.verified or first.declined)
    assert first.model(x).shape == model(x).shape
    if first.verified:
        assert not normaudit.fix(first.model, x, to=to, batch_size=4, device="cpu", timing=False).changes
    else:
        assert same_state(first.model.train(), state_of(model))


def source_of(chance):
    """A model file, with each activation written as a layer, a function or a method."""
    layers, calls, inputs = [], [], 6
    for number in range(chance.randint(1, 6)):
        width, activation = chance.choice([2, 6, 16, 32]), chance.choice(["relu", "tanh", "sigmoid"])
        layers.append(f"self.conv{number} = nn.Conv2d({inputs}, {width}, 3, padding=1)")
        if (std := chance.choice([None, None, 0.0, 0.01, 1.0])) is not None:
            layers.append(f"nn.init.normal_(self.conv{number}.weight, std={std})")
        value = f"self.conv{number}(x)"
        if chance.random() < 0.4:
            layers.append(f"self.norm{number} = nn.BatchNorm2d({width})")
            value = f"self.norm{number}({value})"
        layers.append(f"self.act{number} = nn.{ACTIVATIONS[activation].__name__}()")
        value = chance.choice([f"self.act{number}({value})", f"torch.{activation}({value})", f"{value}.{activation}()"])
        calls.append(f"x = {'x + ' * (inputs == width)}{value}")
        inputs = width
    start, forward = ("".join(f"        {line}\n" for line in lines) for lines in (layers, [*calls, "return x"]))
    head = "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    return f"{head}{start}\n    def forward(self, x):\n{forward}"


@pytest.mark.parametrize("seed", range(6))
def test_a_source_fix_verifies_or_is_declined_and_settles(repo, seed):
    repo.write("model.py", source_of(random.Random(seed)))
    repo.write("normaudit.toml", 'batch-size = 4\ninputs = ["6x8x8"]\n')

    def fix():
        (model,) = json.loads(repo.run("fix", "--write", "--format", "json", "--device", "cpu").stdout)["models"]
        assert model["verified"] or model["declined"]
        return repo.read("model.py")

    assert fix() == fix()
