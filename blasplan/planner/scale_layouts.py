"""From scales in their natural layout, one for each block, to the layouts that cuBLASLt reads.

Each function takes a view over `(*batch, rows, blocks along K)`, and returns the steps and the
scratch that they fill. The scratch is a view over the batch axes alone.
"""

import math
from collections.abc import Iterator

from ..core.dtypes import F32, U8, DType
from ..core.views import Shape, View, Views, ceil_div, round_up, scratch_view, split
from ..kernels import passes
from ..kernels.passes.step import Pass


def _buffer(shape: Shape, like: View, dtype: DType, size: int) -> View:
    batch = [axis for axis, stride in enumerate(like.strides[:-2]) if stride]
    pitched = (*shape[:-2], round_up(size, 128 // dtype.bits))
    view = scratch_view(f"arranged {like.slot}", dtype, pitched, [*batch, -1])
    return view.restride(view.strides[:-1])


def _unblocked(shape: Shape, views: Views) -> Iterator[tuple[Shape, Views]]:
    """Split every axis that has blocks in two, so that plain strides describe each piece."""
    sizes = [(a, n) for v in views.values() for a, n in enumerate(v.blocks or ()) if n > 1]
    if not sizes:
        yield shape, views
        return
    for piece in split(shape, views, *sizes[0]):
        yield from _unblocked(*piece)


def by_row(shape: Shape, scales: View, padded_rows: int) -> tuple[list[Pass], View]:
    """VEC128_32F: a scale for each row and block, with the rows contiguous."""
    buffer = _buffer(shape, scales, F32, padded_rows * shape[-1])
    target = buffer.restride((*buffer.strides, 1, padded_rows))
    pieces = _unblocked(target.extents(shape), {"x": scales, "out": target})
    steps = [passes.copy(piece, views["x"], views["out"]) for piece, views in pieces]
    return steps, buffer


def by_square(shape: Shape, scales: View) -> tuple[list[Pass], View]:
    """BLK128x128_32F: a scale for each square, with K contiguous and padded to 4."""
    grid = (*shape[:-2], ceil_div(shape[-2], 128), shape[-1])
    pitch = round_up(grid[-1], 4)
    buffer = _buffer(shape, scales, F32, grid[-2] * pitch)
    target = buffer.restride((*buffer.strides, pitch, 1))
    return [passes.copy(grid, scales.restride(scales.strides), target)], buffer


def _digits(extent: int, places: Shape) -> Iterator[tuple[int, Shape]]:
    """Cover an axis with boxes in mixed radix: each is a start, and an extent for each place."""
    start = 0
    for level, place in enumerate(places):
        if count := (extent - start) // place:
            lower = [places[i - 1] // places[i] for i in range(level + 1, len(places))]
            yield start, (*[1] * level, count, *lower)
            start += count * place


def _tiles(shape: Shape, natural: View, buffer: View) -> Iterator[tuple[Shape, View, View]]:
    """Pieces over which the natural and the tiled layout both have plain strides.

    A tile has 128 rows by 4 blocks. In it, row r and block c lie at
    `r % 32 * 16 + r // 32 * 4 + c`.
    """
    row_places, block_places = (128, 32, 1), (4, 1)
    tiled = (512 * ceil_div(shape[-1], 4), 4, 16, 512, 1)
    *batch, per_row, per_block = natural.strides
    strides = (*batch, *(per_row * n for n in row_places), *(per_block * n for n in block_places))
    for row, rows in _digits(shape[-2], row_places):
        for block, blocks in _digits(shape[-1], block_places):
            offset = row // 128 * tiled[0] + row % 128 // 32 * 4 + block // 4 * 512
            yield (
                (*shape[:-2], *rows, *blocks),
                natural.skip(-2, row).skip(-1, block).restride(strides),
                buffer.restride((*buffer.strides, *tiled))._replace(offset=offset),
            )


def tiled_buffer(shape: Shape, like: View, padded_rows: int) -> View:
    return _buffer(shape, like, like.dtype, round_up(padded_rows, 128) * round_up(shape[-1], 4))


def tiled(shape: Shape, scales: View, padded_rows: int) -> tuple[list[Pass], View]:
    """VEC32_UE8M0 and VEC16_UE4M3: whole tiles, padded with zeros."""
    buffer = tiled_buffer(shape, scales, padded_rows)
    size = round_up(padded_rows, 128) * round_up(shape[-1], 4)
    steps = []
    if size != math.prod(shape[-2:]):
        everything = buffer.restride((*buffer.strides, 1))._replace(dtype=U8)
        steps.append(passes.clear((*shape[:-2], size), everything))
    return steps + [passes.copy(*piece) for piece in _tiles(shape, scales, buffer)], buffer


def untiled(shape: Shape, buffer: View, scales: View) -> list[Pass]:
    """The way back, for the scales that cuBLASLt writes with a block-scaled result."""
    return [
        passes.copy(piece, tiles, natural)
        for piece, natural, tiles in _tiles(shape, scales, buffer)
    ]
