"""Gains for any activation, by integrating over a standard normal input."""

from collections.abc import Callable

import torch
from torch import Tensor

Activation = Callable[[Tensor], Tensor]


def gaussian_moments(activation: Activation, std: float = 1.0) -> tuple[float, float]:
    """The mean and variance of f(z) for z ~ N(0, std²)."""
    z = torch.linspace(-8, 8, 4001, device="cpu", dtype=torch.float32)
    density = torch.softmax(-z.double().square() / 2, 0)
    with torch.no_grad():
        values = activation(z * std).double()
    mean = (density * values).sum()
    return float(mean), float((density * (values - mean).square()).sum())


def activation_gain(activation: Activation) -> float:
    """Gamma of Scaled Weight Standardization, 1 / std(f(z)): 1.7129 for ReLU."""
    return float(gaussian_moments(activation)[1] ** -0.5)


def init_gain(activation: Activation) -> float:
    """The g for which weights of variance g² / fan_in keep unit variance: √2 for ReLU."""
    mean, variance = gaussian_moments(activation)
    return float((variance + mean**2) ** -0.5)
