"""What `compute="fp8"` makes of an operand, worked out a block at a time without blasplan."""

import ml_dtypes
import numpy as np

from . import reference as ref

PINNED = {"compute": "fp8", "strategy": "fp8"}


def rounded(x, rows=1):
    """The float64 numbers that stand for matrices whose rows lie along K."""
    x = np.asarray(x).astype(np.float32)
    found = np.empty(x.shape)
    for i in range(0, x.shape[-2], rows):
        for k in range(0, x.shape[-1], 128):
            block = x[..., i : i + rows, k : k + 128]
            peak = np.abs(block).max((-2, -1), keepdims=True)
            scale = np.maximum(peak / np.float32(448), np.float32(2.0**-126))
            codes = (block * (1 / scale)).astype(ml_dtypes.float8_e4m3fn)
            found[..., i : i + rows, k : k + 128] = ref.wide(codes) * ref.wide(scale)
    return found


def uneven(rng, shape, dtype="bfloat16"):
    """Random numbers whose sizes vary along both axes, so that neighbouring scales differ."""
    rows, columns = (2.0 ** np.sin(np.arange(n) / 37 + rng.random()) for n in shape[-2:])
    sizes = rows[:, None] * columns * 2 ** rng.uniform(-1, 1, (*shape[:-1], 1))
    return (rng.standard_normal(shape) * sizes).astype(ref.np_dtype(dtype))
