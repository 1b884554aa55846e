"""Moving an array between NumPy on the host and CuPy on a GPU."""

from typing import Any

import numpy as np


def as_integers(x: Any) -> Any:
    """A view of the same bits. CuPy can hold the FP8 types, but has no kernels for them."""
    return x.view(f"u{x.itemsize}")


def transferred(x: Any, gpu: int | None) -> Any:
    """A dense copy on that GPU, or else on the host, with its axes in the same order in memory."""
    try:
        import cupy
    except ImportError:
        raise ImportError(
            "NumPy arrays need CuPy on a GPU; install blasplan[cupy13], or use torch tensors"
        ) from None
    # A broadcast axis goes outermost, so that it cannot come between packed neighbours.
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]) or -np.inf)
    raw = as_integers(x).transpose(order)
    if gpu is None:
        moved = raw.get(order="C")
    else:
        with cupy.cuda.Device(gpu):
            is_on_host = isinstance(raw, np.ndarray)
            moved = cupy.asarray(np.asarray(raw, order="C")) if is_on_host else raw.copy(order="C")
    return moved.view(x.dtype).transpose([order.index(axis) for axis in range(x.ndim)])
