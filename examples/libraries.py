"""Arrays of the library that the command line names, on a GPU if that library finds one."""

import argparse
from typing import Any

import numpy as np

_parser = argparse.ArgumentParser()
_parser.add_argument(
    "library", nargs="?", choices=["numpy", "cupy", "torch", "jax"], default="numpy"
)
LIBRARY = _parser.parse_args().library

if LIBRARY == "torch":
    import torch as xp

    DEVICE = "cuda" if xp.cuda.is_available() else "cpu"
    xp.set_default_device(DEVICE)
elif LIBRARY == "jax":
    import jax
    import jax.numpy as xp

    jax.config.update("jax_enable_x64", True)
    DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
elif LIBRARY == "cupy":
    import cupy as xp

    DEVICE = "cuda"
else:
    xp, DEVICE = np, "cpu"


def check(found: Any, expected: Any) -> None:
    """Compare a float64 result, wherever it is, with one on the host."""
    np.testing.assert_allclose(found.tolist(), expected, rtol=0, atol=1e-11 * abs(expected).max())
    print(f"The result from {LIBRARY} matches float64 on {DEVICE}.")
