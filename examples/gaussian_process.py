"""Gaussian-process regression by conjugate gradients, without the kernel matrix.

At the size for a GPU, that matrix would take 149 GiB.
"""

from typing import Any

import numpy as np
from device import DEVICE, xp

import blasplan as bp

POINTS = 200_000 if DEVICE == "cuda" else 1000
NOISE, TOLERANCE = 0.25, 1e-2  # a variance, and the residual against the targets


def gaussian_times(z: Any, rows: Any, columns: Any, v: Any) -> Any:
    """`exp(-|x - y|**2 / 2) @ v`, from `z = x @ y.T` and half of the squared norms."""
    return np.exp(z - rows[:, None] - columns) @ v


def kernel_times(x: Any, y: Any, v: Any) -> Any:
    halves = (x**2).sum(-1) / 2, (y**2).sum(-1) / 2
    return bp.matmul(x, y.T, epilogue=gaussian_times, epilogue_args=(*halves, v))


def solve(x: Any, targets: Any) -> Any:
    """The weights for which `(kernel + NOISE * I) @ weights` is `targets`."""
    weights, residual, direction = xp.zeros_like(targets), targets, targets
    size = first = residual @ residual
    for step in range(1, 1001):
        image = kernel_times(x, x, direction) + NOISE * direction
        length = size / (direction @ image)
        weights, residual = weights + length * direction, residual - length * image
        size, before = residual @ residual, size
        if size < TOLERANCE**2 * first:
            print(f"{len(x)} points took {step} steps")
            return weights
        direction = residual + size / before * direction
    raise ArithmeticError("the iteration does not converge")


def truth(x: Any) -> Any:
    return xp.sin(x[:, 0]) + xp.cos(x[:, 1])


# The kernel's length scale is 1. About as many points lie within it, whatever their number.
rng, side = np.random.default_rng(0), (POINTS / 4) ** 0.25
x, new = (xp.asarray(side * (rng.random((n, 4), "float32") - 0.5)) for n in (POINTS, 200))
targets = truth(x) + NOISE**0.5 * xp.asarray(rng.standard_normal(POINTS, "float32"))

weights = solve(x, targets)
error = float(((kernel_times(new, x, weights) - truth(new)) ** 2).mean())
print(f"The mean squared error at new points is {error:.3f}, where the noise's is {NOISE}.")
assert error < NOISE / 2

# Some of the equations, with their rows of the kernel matrix in float64.
rows = xp.exp(-((x[:100, None].astype("float64") - x) ** 2).sum(-1) / 2)
residual = rows @ weights + NOISE * weights[:100] - targets[:100]
assert (residual**2).mean() < (3 * TOLERANCE) ** 2 * (targets**2).mean()
print(f"The solution holds in float64 on {DEVICE}.")
