"""Reading and writing views of raw host memory as NumPy arrays."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import I4, U8, DType
from ...core.limits import MAX_BYTES
from ...core.views import Layout, Shape, Slot, View, ceil_div, span

Array = np.ndarray[Any, Any]

_Bytes = ctypes.c_char * MAX_BYTES  # one type for every size, as making one is slow


def raw_bytes(address: int, size: int) -> Array:
    return np.frombuffer(memoryview(_Bytes.from_address(address)), np.uint8, size)


@functools.lru_cache(maxsize=1024)
def _in_bytes(dtype: DType, shape: Shape, strides: Shape) -> tuple[int, Shape]:
    """How far the lowest element lies before the first, and the strides."""
    size = dtype.bits // 8
    return -size * span(Layout(dtype, shape, strides))[0], tuple([size * s for s in strides])


@functools.cache
def _decoded(narrow: DType, dtype: DType) -> Array:
    """The value of each code. Looking it up is several times faster than ml_dtypes' cast."""
    return np.arange(1 << narrow.bits, dtype=np.uint8).view(narrow.numpy).astype(dtype.numpy)


def _unpacked(raw: Array, bits: int) -> Array:
    """The codes in the bytes along the last axis, lowest bits first."""
    if bits == 1:
        return np.unpackbits(raw, -1, bitorder="little")
    pairs = raw.astype("<u2", order="C")
    return np.asarray((pairs | pairs << 4) & 0x0F0F, "<u2").view(np.uint8)


def _packed(codes: Array, bits: int) -> Array:
    if bits == 1:
        return np.packbits(codes, -1, bitorder="little")
    return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4)


def numbers(values: Array, view: View, dtype: DType) -> Array:
    """What these elements of a view's memory mean, as `dtype`."""
    if view.dtype.kind == "float" and view.dtype.bits <= 8 and dtype.kind == "float":
        values = _decoded(view.dtype, dtype)[values.view(np.uint8)]
    values = values.astype(dtype.numpy, copy=False)
    values = values.conj() if view.conj else values
    return -values if view.neg else values


class Memory(NamedTuple):
    """The addresses and the host scalars of one call."""

    pointers: dict[Slot, int]
    scalars: dict[str, complex]

    def address(self, view: View) -> int:
        return self.pointers[view.slot] + view.offset * view.dtype.bits // 8

    def array(self, view: View, shape: Shape) -> Array:
        """The memory itself, for a type of whole bytes."""
        before, strides = _in_bytes(view.dtype, shape, view.strides)
        raw: Any = _Bytes.from_address(self.address(view) - before)
        return np.ndarray(shape, view.dtype.numpy, raw, before, strides)

    def _window(self, view: View, shape: Shape) -> tuple[Array, Array, Array]:
        """For a type narrower than a byte: the bytes that hold the view's elements, a copy with one
        code to a cell, and the view over those cells."""
        each = 8 // view.dtype.bits
        # Some axes step by whole bytes. The others make one run of bytes at each such step.
        within = tuple([stride if stride % each else 0 for stride in view.strides])
        low, high = span(Layout(view.dtype, shape, within))
        first, start = divmod(view.offset + low, each)
        steps = [0 if stride % each else stride // each for stride in view.strides]
        runs = View(view.slot, U8, (*steps, 1), first)
        raw = self.array(runs, runs.extents((*shape, ceil_div(start + high - low, each))))
        cells = np.ascontiguousarray(_unpacked(raw, view.dtype.bits))
        strides = [
            apart if step else near
            for step, apart, near in zip(steps, cells.strides, within, strict=False)
        ]
        return raw, cells, np.ndarray(shape, np.uint8, cells, start - low, strides)

    def load(self, view: View, shape: Shape, dtype: DType) -> Array:
        """The values as `dtype`, with extent 1 along each axis that the view is constant on."""
        if view.dtype.bits >= 8:
            values = self.array(view, view.extents(shape))
        else:
            codes = self._window(view, view.extents(shape))[2]
            values = codes.view(np.int8) - 8 if view.dtype is I4 else codes.view(view.dtype.numpy)
        return numbers(values, view, dtype)

    def store(self, view: View, shape: Shape, values: Array) -> None:
        dtype = view.dtype
        values = values.conj() if view.conj else values
        values = -values if view.neg else values
        if dtype.bits >= 8:
            np.copyto(self.array(view, shape), values, casting="unsafe")
            return
        raw, cells, target = self._window(view, shape)
        target[...] = values + 8 if dtype is I4 else values.astype(dtype.numpy).view(np.uint8)
        raw[...] = _packed(cells, dtype.bits)
