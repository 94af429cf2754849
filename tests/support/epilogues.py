"""Example epilogues, shared by the tests that run with and without a GPU."""

import math

import numpy as np

EXAMPLES = ("bias", "residual", "scale", "relu", "gelu", "silu", "bias_gelu", "gated_silu", "position")


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x / (1 + np.exp(-x))


def make_epilogue(name, m, n, place=lambda array: array):
    """One of EXAMPLES for a C of shape (m, n). `place` can move its seeded fp32 arrays to a device."""
    rng = np.random.default_rng(7)
    bias = place(rng.standard_normal(n, np.float32))
    other = place(rng.standard_normal((m, n), np.float32))
    scale = 0.3
    return {
        "bias": lambda idx, value: value + bias[idx[1]],
        "residual": lambda idx, value: value + other[idx],
        "scale": lambda idx, value: value * scale,
        "relu": lambda idx, value: relu(value),
        "gelu": lambda idx, value: gelu(value),
        "silu": lambda idx, value: silu(value),
        "bias_gelu": lambda idx, value: gelu(value + bias[idx[1]]),
        "gated_silu": lambda idx, value: value * silu(other[idx]),
        "position": lambda idx, value: value + 2 * idx[0] + 3 * idx[1],
    }[name]
