"""A block that a model runs more than once."""

import torch
from programs import Lambda, alarms
from torch import nn

import normaudit


def test_a_block_that_is_used_twice_on_like_inputs_is_no_recurrence():
    def passes(count):
        def forward(self, x):
            for _ in range(count):
                x = x + 1e-3 * self.block(x)
            return x

        block = nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU())
        return alarms(normaudit.scan(Lambda(forward, block=block), torch.randn(64, 16), batch_size=64))

    assert "bn-recurrent" not in passes(2)
    assert "bn-recurrent" in passes(5)
