"""A new array library joins by saying where an array's elements lie, and how to allocate one."""

import math
from typing import Any

import numpy as np
from device import DEVICE, check, xp

import blasplan as bp


class Buffer:
    """A C-contiguous array that is only a pointer, a shape and the name of a type."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype = shape, dtype
        self.memory = xp.empty(math.prod(shape), dtype)
        self.pointer = self.memory.ctypes.data if DEVICE == "cpu" else self.memory.data.ptr


def view(x: Buffer) -> bp.ArrayView:
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
    return bp.ArrayView(x.pointer, x.shape, strides, x.dtype, DEVICE)


def empty(like: Buffer, shape: tuple[int, ...], dtype: str, stream: int | None) -> Buffer:
    return Buffer(shape, dtype)


bp.register_array_library(Buffer, view=view, empty=empty)


def upload(values: Any) -> Buffer:
    buffer = Buffer(values.shape, "float32")
    buffer.memory[:] = xp.asarray(values.ravel())
    return buffer


rng = np.random.default_rng(0)
x, w, bias = rng.normal(size=(4, 32, 64)), rng.normal(size=(16, 64)), rng.normal(size=16)

y = bp.matmul(upload(x), bp.transpose(upload(w)), bias=upload(bias), activation="relu")
print(f"The result is a {type(y).__name__} of shape {y.shape}.")
check(y.memory.reshape(y.shape), np.maximum(x @ w.T + bias, 0))
