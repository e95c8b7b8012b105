"""Finding an input with no evidence but the model."""

from functools import partial

import pytest
import torch
from programs import Lambda, convnet
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import normaudit
from normaudit.inputs.sizing import fit
from normaudit.trace.example import Example
from normaudit.trace.recorder import record


def found(model):
    return normaudit.scan(model, batch_size=64).models[0].setup.inputs.value


def flattening(conv, features):
    return nn.Sequential(conv, nn.ReLU(), nn.Flatten(), nn.Linear(features, 2))


@pytest.mark.parametrize(
    ("conv", "features", "shape"),
    [
        (nn.Conv2d(1, 4, 5), 4 * 24 * 24, "1x28x28"),
        (nn.Conv2d(4, 2, 8, 4), 2 * 20 * 20, "4x84x84"),
        (nn.Conv1d(12, 2, 3), 2 * 998, "12x1000"),
        (nn.Conv3d(2, 2, 3), 2 * 18**3, "2x20x20x20"),
    ],
)
def test_size_from_a_flattened_map(conv, features, shape):
    assert found(flattening(conv, features)) == shape


def test_non_square():
    model = Lambda(
        lambda self, x: self.rnn(self.conv(x).flatten(1, 2).mT)[0],
        conv=nn.Conv2d(1, 4, 3, padding=1),
        rnn=nn.GRU(4 * 33, 8, batch_first=True),
    )
    assert found(model).startswith("1x33x")


def test_tokens_lengths_and_hidden_state():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(50, 8), nn.LSTM(8, 12, 2, batch_first=True)

        def forward(self, words, lengths, hidden):
            return self.rnn(pack_padded_sequence(self.embed(words), lengths, True), hidden)[1][0]

    assert found(Tagger()) == "16:int64, scalar:int64, 2x12, 2x12"


def test_dict_and_tuple_arguments():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(5, 4), nn.Linear(7, 4)

        def forward(self, pair):
            state, goal = pair
            return self.left(state) + self.right(goal)

    by_key = Lambda(
        lambda self, x: self.conv(x["image"]).mean((2, 3)) + self.fc(x["speed"]),
        conv=nn.Conv2d(3, 4, 3),
        fc=nn.Linear(9, 4),
    )
    assert found(Pair()) == "5, 7"
    assert found(by_key) == "3x96x96, 9"


def test_detection_targets():
    import torchvision

    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, min_size=96, rpn_post_nms_top_n_train=8
    )
    assert found(model).startswith("3x96x96")


def test_a_small_probe_is_not_blamed_on_the_model():
    halvings = [
        layer for n in range(7) for layer in (nn.Conv2d(8 if n else 3, 8, 3, 2, 1, bias=False), nn.GroupNorm(8, 8))
    ]
    assert not normaudit.scan(nn.Sequential(*halvings), torch.randn(1, 3, 256, 256)).findings
    assert not normaudit.scan(nn.Sequential(*halvings)).findings


def test_a_wrong_input_is_an_error():
    with pytest.raises(normaudit.AuditError, match="forward pass fails on 5"):
        normaudit.scan(nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 5))


def test_a_spectrogram_is_cropped_along_time_whichever_axis_that_is():
    for model, shape in ((nn.Conv1d(201, 4, 3), (201, 300)), (nn.Linear(201, 4), (300, 201))):
        example, trace = fit(model, Example.of(torch.randn(2, *shape)), partial(record, model))
        assert trace.error is None and sorted(example.tensors[0].shape[1:]) == [32, 201]


def test_the_api_refuses_what_it_cannot_see_into():
    model, images = convnet(), torch.randn(2, 3, 8, 8)
    with pytest.raises(normaudit.AuditError, match="as_tensor"):
        normaudit.scan(model, images.numpy())
    if hasattr(torch.jit, "trace"):  # the newest torch has dropped it
        with pytest.raises(normaudit.AuditError, match="TorchScript"):
            normaudit.scan(torch.jit.trace(model, images), images, batch_size=2)
