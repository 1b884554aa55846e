"""`xp` is CuPy where that finds a GPU, and NumPy elsewhere."""

from typing import Any

import numpy as np

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

DEVICE = "cpu" if xp is np else "cuda"


def check(found: Any, expected: Any) -> None:
    """Compare a float32 result, wherever it is, with a float64 one on the host."""
    found = found.get() if hasattr(found, "get") else found
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max())
    print(f"The result matches float64 on {DEVICE}.")
