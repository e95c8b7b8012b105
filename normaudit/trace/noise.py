"""Random inputs that resemble real data, in which neighbours are alike and samples differ as wholes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Shares of the variance, roughly as in photographs.
_SAMPLES, _REGIONS, _PIXELS = 0.3, 0.5, 0.2
_REGION_SIDE = 8


def natural_noise(shape: Sequence[int]) -> Tensor:
    """Of zero mean and unit variance. Only images and volumes have axes that are known to be smooth."""
    white = torch.randn(tuple(shape))
    if white.ndim not in (4, 5) or min(shape[2:]) < 4 or shape[1] > max(shape[2:]):
        return white
    coarse = torch.randn(*shape[:2], *(max(side // _REGION_SIDE, 2) for side in shape[2:]))
    regions = F.interpolate(coarse, tuple(shape[2:]), mode="bilinear" if white.ndim == 4 else "trilinear")
    wholes = torch.randn(*shape[:2], *[1] * (white.ndim - 2))
    mixed = _SAMPLES**0.5 * wholes + _REGIONS**0.5 * regions / regions.std() + _PIXELS**0.5 * white
    return (mixed - mixed.mean()) / mixed.std()
