"""Reading the matrices of a `Gemm`, and their scales, as cuBLASLt lays them out."""

import numpy as np

from ...core.dtypes import F32, DType
from ...core.views import Shape, View, ceil_div, round_up
from ...kernels.host.memory import Array, Memory
from ...steps.cublaslt import Gemm, Matrix

_BLOCK_WIDTHS = {"VEC128_32F": 128, "BLK128x128_32F": 128, "VEC32_UE8M0": 32, "VEC16_UE4M3": 16}
_MODERATE = 2.0**40  # with scales this near to 1, no term leaves the range of float32


def view_of(matrix: Matrix, strides: Shape | None = None) -> View:
    """A matrix over (batch, columns, rows), which is its transpose in C order."""
    strides = (matrix.stride, matrix.ld, 1) if strides is None else strides
    return View(matrix.slot, matrix.dtype, strides, matrix.offset * 8 // matrix.dtype.bits)


def scale_index(mode: str, rows: int, k: int) -> Array:
    """Where the scale of each block of a (rows, k) operand lies, as NVIDIA documents it."""
    blocks = ceil_div(k, _BLOCK_WIDTHS.get(mode, k))
    i, j = np.ogrid[:rows, :blocks]
    if mode in ("SCALAR_32F", "OUTER_VEC_32F"):
        return np.asarray(i * (mode == "OUTER_VEC_32F"))
    if mode == "VEC128_32F":
        return np.asarray(j * rows + i)
    if mode == "BLK128x128_32F":
        return np.asarray(i // 128 * round_up(blocks, 4) + j)
    tile_row = i // 128 * 512 * ceil_div(blocks, 4)
    return np.asarray(tile_row + i % 32 * 16 + i % 128 // 32 * 4 + (j // 4 * 512 + j % 4))


class Operand:
    """op(A) transposed or op(B), that is (batch, m or n, k), with its scales applied."""

    def __init__(self, g: Gemm, role: str, memory: Memory) -> None:
        trans, rows = (g.trans_a, g.m) if role == "A" else (g.trans_b, g.n)
        matrix, along_k = g.matrices[role], (trans != "N") == (role == "A")
        view = view_of(matrix, None if along_k else (matrix.stride, 1, matrix.ld))
        self._view = view._replace(conj=True) if trans == "C" else view
        self._memory, self._k = memory, g.k
        self._scales: Array | None = None
        self._last: tuple[object, Array] | None = None
        if scale := g.matrices.get(f"{role}_scale"):
            assert g.scale_modes is not None
            mode = g.scale_modes[role == "B"]
            index, self._width = scale_index(mode, rows, g.k), _BLOCK_WIDTHS.get(mode, g.k)
            self._scales = memory.load(view_of(scale, (1,)), (int(index.max()) + 1,), F32)[index]

    def needs_float64(self) -> bool:
        if self._scales is None:
            return False
        sizes = np.abs(self._scales)
        return bool(((sizes > _MODERATE) | ((sizes < 1 / _MODERATE) & (sizes != 0))).any())

    def is_in_place(self, dtype: DType) -> bool:
        """Whether reading it as `dtype` makes no copy."""
        return self._view.dtype is dtype and not self._view.conj

    def read(self, first: int, count: int, top: int, rows: int, dtype: DType) -> Array:
        """`rows` rows from `top` on, of `count` matrices from `first` on."""
        view = self._view.skip(0, first).skip(1, top) if first or top else self._view
        shape = view.extents((count, rows, self._k))
        if self._last is None or self._last[0] != (view.offset, shape):
            self._last = None  # frees it first
            x = self._memory.load(view, shape, dtype)
            if self._scales is not None:  # only narrow types have them, so x is a copy
                self._scale(x, self._scales[top : top + rows].astype(dtype.numpy))
            self._last = (view.offset, shape), x
        return self._last[1]

    def _scale(self, x: Array, scales: Array) -> None:
        blocks, width = self._k // self._width, self._width
        whole = x[..., : blocks * width].reshape(*x.shape[:-1], blocks, width)
        whole *= scales[:, :blocks, None]
        x[..., blocks * width :] *= scales[:, -1:]
