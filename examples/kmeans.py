"""k-means, without the matrix of distances, which would take 256 GiB at the size for a GPU."""

from typing import Any

import numpy as np
from device import DEVICE, check, xp

import blasplan as bp

POINTS, CENTRES, WIDTH = (2**22, 2**14, 16) if DEVICE == "cuda" else (20000, 100, 16)


def nearest(z: Any, norms: Any) -> Any:
    """Of each point: its centre, and the squared distance less the point's own norm."""
    distances = norms - 2 * z
    return distances.argmin(-1), distances.min(-1)


def assign(points: Any, centres: Any) -> Any:
    norms = (centres**2).sum(-1)
    return bp.matmul(points, centres.T, epilogue=nearest, epilogue_args=(norms,))


rng = np.random.default_rng(0)
sources = rng.standard_normal((CENTRES, WIDTH), dtype="float32")
noise = rng.standard_normal((POINTS, WIDTH), dtype="float32")
points = xp.asarray(sources[rng.integers(0, CENTRES, POINTS)] + 0.3 * noise)

centres, own, errors = points[:CENTRES], (points**2).sum(-1), []
for step in range(8):
    labels, distances = assign(points, centres)
    errors.append(float((distances + own).mean(dtype="float64")))
    print(f"step {step}: the mean squared distance is {errors[-1]:.4f}")
    counts = xp.bincount(labels, minlength=CENTRES)[:, None]
    sums = xp.stack([xp.bincount(labels, column, CENTRES) for column in points.T], -1)
    centres = xp.where(counts > 0, sums / counts.clip(1), centres).astype("float32")
assert errors[-1] < errors[0] and np.diff(errors).max() < 1e-5 * errors[0]

# No centre is nearer than the one that was found, for a sample of the points.
labels, sample = assign(points, centres)[0][:: POINTS // 100], points[:: POINTS // 100]
exact = ((sample[:, None].astype("float64") - centres) ** 2).sum(-1)
check(exact[xp.arange(len(sample)), labels], np.array(exact.min(-1).tolist()))
