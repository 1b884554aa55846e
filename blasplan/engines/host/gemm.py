"""`cublasLtMatmul` in NumPy, from the same flags, leading dimensions and scale layouts."""

from collections.abc import Iterator

import numpy as np

from ...core.dtypes import F16, F32, F64, I32, POINTER, U8
from ...core.views import View, Views
from ...kernels.host.epilogue import finish
from ...kernels.host.memory import Array, Memory
from ...kernels.host.pieces import Piece, cut
from ...kernels.quantize import quantize
from ...operands.schemes import MXFP8
from ...steps.cublaslt import Gemm
from ...steps.epilogue import Builtin, Epilogue
from .gemm_operands import Operand, scale_index, view_of

_ROLES = {"D": "out", "C": "c", "aux": "aux"}
_SCALARS = {"alpha": "alpha", "beta": "beta", "D_scale": "out_scale", "amax": "amax"}
# BLAS packs the other operand anew for each band, so bands are few, and not too thin.
_BANDS, _LEAST_BAND, _LEAST_ROWS = 8, 1 << 18, 512


def _epilogue(g: Gemm) -> tuple[Views, Builtin]:
    """The views over (batch, n, m), and what to do with them."""
    matrices, words = g.matrices, g.epilogue.split("_")
    views = {role: view_of(matrices[name]) for name, role in _ROLES.items() if name in matrices}
    views |= {
        r: view_of(matrices[name], (0, 0, 0)) for name, r in _SCALARS.items() if name in matrices
    }
    if "BIAS" in words:
        views["bias"] = view_of(matrices["bias"], (matrices["bias"].stride, 0, 1))
    if "D_out_scale" in matrices:
        del views["out"]
    out = views.get("out")
    return views, Builtin(
        F32 if g.scale_type is F16 else g.scale_type,
        frozenset(views),
        frozenset(["alpha"] * (g.host_alpha and "alpha" not in views)),
        next((name for name in ("relu", "gelu") if name.upper() in words[0]), None),
        words[0] in ("DRELU", "DGELU"),
        limit=out.dtype.saturation if out else None,
    )


def _bands(g: Gemm) -> Iterator[Piece]:
    """Parts of the result for which the longer operand is read a band at a time."""
    along_m = g.m > g.n and "D_out_scale" not in g.matrices
    long, short = (g.m, g.n) if along_m else (g.n, g.m)
    rows = max(g.batch * long // _BANDS, _LEAST_BAND // max(short, g.k), _LEAST_ROWS)
    return cut((g.batch, g.n, g.m), (0, 2 if along_m else 1), rows * short)


def _store_block_scaled(g: Gemm, band: Piece, y: Array, memory: Memory) -> None:
    top, rows = band.start[1], band.shape[1]
    y, scales = np.ascontiguousarray(y[0], np.float32), np.empty((rows, g.m // 32), np.uint8)
    inner = Memory(memory.pointers | {"y": y.ctypes.data, "scales": scales.ctypes.data}, {})
    tiles = g.matrices["D_out_scale"]
    packed = {
        "out": band.view(view_of(g.matrices["D"])).pick([1, 2]),
        "out_blocks": View("scales", tiles.dtype, (g.m // 32, 1), blocks=(1, 32)),
    }
    for step in quantize(y.shape, MXFP8, View("y", F32, (g.m, 1)), packed):
        step.run(inner)
    index = scale_index("VEC32_UE8M0", g.n, g.m)[top : top + rows]
    memory.array(view_of(tiles._replace(dtype=U8), (1,)), (int(index.max()) + 1,))[index] = scales


def _run_tabled(g: Gemm, memory: Memory) -> None:
    tables = {
        role: memory.array(view_of(matrix._replace(dtype=POINTER), (1,)), (g.batch,))
        for role, matrix in g.matrices.items()
        if role in ("A", "B", "C", "D")
    }
    each = {role: g.matrices[role]._replace(slot=role, offset=0, stride=0) for role in tables}
    single = g._replace(batch=1, tabled=False, matrices=g.matrices | each)
    epilogue = _epilogue(single)
    for i in range(g.batch):
        pointers = memory.pointers | {role: int(table[i]) for role, table in tables.items()}
        _run(single, *epilogue, Memory(pointers, memory.scalars))


def run(g: Gemm, memory: Memory) -> None:
    if g.tabled:
        _run_tabled(g, memory)
    else:
        _run(g, *_epilogue(g), memory)


def _run(g: Gemm, views: Views, fused: Builtin, memory: Memory) -> None:
    left, right = Operand(g, "B", memory), Operand(g, "A", memory)
    if left.needs_float64() or right.needs_float64():
        fused = fused._replace(math=F64)
    epilogue = fused.epilogue()
    if "out" not in views:  # then it only gives the result
        epilogue = Epilogue(fused.math, (*epilogue.effects[:-1], epilogue.effects[-1].args[1]))
    exact = F64 if fused.math is I32 else fused.math  # float64 holds these sums, and has BLAS
    out, c = views.get("out"), views.get("c")
    if out and (out.dtype is not exact or (c and memory.address(c) == memory.address(out))):
        out = None  # otherwise BLAS writes its product straight into it
    unit = not fused.numbers or memory.scalars["alpha"] == 1
    done = out and len(views) == 1 and unit and not fused.activation
    sums = None
    if "BGRAD" in g.epilogue:
        sums = np.zeros((g.batch, g.n if g.epilogue == "BGRADB" else g.m), exact.numpy)

    whole = out and left.is_in_place(exact) and right.is_in_place(exact)
    for band in [Piece((0, 0, 0), (g.batch, g.n, g.m))] if whole else _bands(g):
        (first, top, side), (count, rows, columns) = band
        b = left.read(first, count, top, rows, exact)
        a = right.read(first, count, side, columns, exact)
        y = memory.array(band.view(out), band.shape) if out else np.empty(band.shape, exact.numpy)
        np.matmul(b, a.mT, out=y)
        if not done:
            keep = "D_out_scale" in g.matrices or g.epilogue.endswith("_BGRAD")
            _finish_band(y, band.views(views), epilogue, memory, keep)
        if "D_out_scale" in g.matrices:
            _store_block_scaled(g, band, y, memory)
        if sums is not None:
            if g.epilogue == "BGRADB":
                sums[first : first + count, top : top + rows] = b.sum(2)
            elif g.epilogue == "BGRADA":
                sums[first : first + count, side : side + columns] = a.sum(2)
            else:
                sums[first : first + count, side : side + columns] += y.sum(1)
        del a, b, y  # before the next band's are made
    if sums is not None:
        vector = g.matrices["bias"]
        memory.store(view_of(vector, (vector.stride, 1)), sums.shape, sums)


def _finish_band(y: Array, views: Views, epilogue: Epilogue, memory: Memory, keep: bool) -> None:
    """With `keep`, the unrounded results take the place of the products in `y`."""
    for piece in cut(y.shape, range(3)):
        values = piece.of(y)
        if epilogue.math is I32:
            values = values.astype(np.int64).astype(np.int32)
        values = finish(epilogue, piece.shape, piece.views(views), memory, values)
        if keep:
            piece.of(y)[...] = values
