"""Inputs with a structure, with sizes that depend on each other, or for a model that is costly to run."""

import pytest
import torch
import torch.nn.functional as F
from programs import Lambda, convnet
from torch import nn

from normaudit.inputs.hollow import Hollow
from normaudit.inputs.search import Search
from normaudit.inputs.stated import stated_shape
from normaudit.trace.example import Example
from normaudit.trace.recorder import record


def searched(model, **settings):
    """The call that was found, and the number of runs that it took."""
    runs = []
    example = Search(model, run=lambda one: runs.append(one) or record(model, one), **settings).run()
    assert record(model, example).error is None
    return example.calls[0], len(runs)


def test_nested_keys_and_attributes():
    def forward(self, batch):
        return self.eyes(batch["views"]["left"]) + self.eyes(batch["views"]["right"]) + self.joints(batch.angles)

    (batch,) = searched(Lambda(forward, eyes=convnet(), joints=nn.Linear(7, 4)))[0].args
    assert batch["views"].keys() == {"left", "right"}
    assert batch["angles"].shape == (2, 7)


def test_a_dict_that_is_not_the_first_argument():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.shift = nn.Linear(5, 3), nn.Linear(9, 3)

        def forward(self, x, extras):
            return self.body(x) + self.shift(extras["goal"])

    x, extras = searched(Conditioned())[0].args
    assert (x.shape, extras["goal"].shape) == ((2, 5), (2, 9))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.bands = 37
        self.letters, self.frames = nn.Embedding(30, 8), nn.Conv1d(37, 8, 1)

    def forward(self, text, text_lengths, y, y_lengths):
        """
        text: (B, letters)
        y (Tensor): the spectrograms.
            shape: (batch_size, bands, frames)
        y_lengths: (B,) with the frames of each
        """
        real = torch.arange(int(y_lengths.max())) < y_lengths[:, None]  # (B, T, D) would mislead
        return (self.frames(y) * real[:, None]).mean(2) + self.letters(text).sum(1) / text_lengths[:, None]


def test_shapes_that_a_docstring_states():
    model = Speech()
    stated = {name: stated_shape(model, model.forward, name) for name in ("text", "y", "y_lengths", "text_lengths")}
    assert stated == {"text": (None,), "y": (37, None), "y_lengths": None, "text_lengths": None}


def test_each_sequence_has_lengths_of_its_own():
    call, runs = searched(Speech())
    assert call.args[2].shape[1:] == (37, int(call.args[3].max()))
    assert runs == 1


@pytest.mark.parametrize(
    "classes_of",
    [
        lambda targets: torch.cat([target["labels"] for target in targets]),
        lambda targets: targets[:, 0, 0].long() + targets[..., 1:5].reshape(2, 4).sum(1).long(),
        lambda targets: F.one_hot(targets[:, 0].long(), 2).sum(1) * targets[:, 2:6].view(2, 4).sum(1).long(),
    ],
)
def test_a_detectors_targets(classes_of):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = convnet()

        def forward(self, images, targets=None):
            scores = self.body(images)
            assert targets is not None
            return F.cross_entropy(scores, classes_of(targets))

    assert len(searched(Detector())[0].args) == 2


def test_a_list_of_targets_is_resized_with_its_images():
    example = Example.of((torch.zeros(2, 3, 8, 8), [{"labels": torch.tensor([n])} for n in (5, 7)]))
    images, targets = example.take(torch.tensor([0, 1, 1])).calls[0].args
    assert (len(images), [int(target["labels"]) for target in targets]) == (3, [5, 7, 7])


def test_a_keyword_that_is_passed_on_to_a_part():
    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(6, 2), nn.Linear(6, 2)])

        def encode(self, x, level_id):
            return self.layers[level_id](x)

        def forward(self, x, **settings):
            return self.encode(x, **settings)

    assert searched(Codec())[0].kwargs.keys() == {"level_id"}


def test_changes_that_make_no_difference_do_not_use_up_the_attempts():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.conv = nn.Conv2d(9, 9, 1), nn.Conv2d(4, 8, 2, 2)

        def forward(self, x, first, second, third):
            assert x.shape[2:] == (40, 40), f"the side is {x.shape[2]} and should be 40"
            return self.conv(x)

    call, runs = searched(Patches())
    assert call.args[0].shape == (2, 4, 40, 40)
    assert runs < 10


def test_a_hollow_run_has_the_shapes_and_errors_of_a_real_one():
    model = convnet(64)
    for channels in (3, 5):
        example = Example.of(torch.randn(2, channels, 160, 160))
        real = record(model, example)
        with Hollow():
            hollow = record(model, example)
        assert [op.shape for op in hollow.ops] == [op.shape for op in real.ops]
        assert str(hollow.error) == str(real.error)
        assert (real.error is None) == (channels == 3)


def test_a_hollow_run_does_not_compute_large_tensors():
    large = torch.ones(512, 512)
    with Hollow():
        product = large @ large
    assert product.shape == large.shape
    assert not product.any()


def test_frames_stacked_along_the_channels_beside_a_goal():
    class Navigator(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair, self.frame = nn.Conv2d(6, 8, 3), nn.Conv2d(3, 7, 3)

        def forward(self, views, goal):
            aim = self.pair(torch.cat([views[:, -3:], goal], 1)).mean((2, 3))
            frames = self.frame(torch.cat(views.split(3, 1))).mean((2, 3))
            return torch.cat([frames.reshape(5, -1, 7).mean(0), aim], 1)

    views, goal = searched(Navigator())[0].args
    assert (views.shape[1], goal.shape[1]) == (15, 3)


def test_a_map_large_enough_for_the_queries_that_are_picked():
    model = Lambda(lambda self, x: self.conv(x).flatten(1).topk(700)[0], conv=nn.Conv2d(3, 1, 16, 16))
    assert searched(model)[1] < 8


def test_a_model_that_takes_a_dict_or_its_first_entry():
    def forward(self, given):
        batch = given if isinstance(given, dict) else {"image": given}
        return self.eyes(batch["image"]) + self.words(batch["text"]).mean(1)

    (batch,) = searched(Lambda(forward, eyes=convnet(), words=nn.Embedding(9, 4)))[0].args
    assert batch.keys() == {"image", "text"}
