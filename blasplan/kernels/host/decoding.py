"""Decoding packed values in NumPy, and multiplying by them."""

import functools
from collections.abc import Iterator

import numpy as np

from ...core.dtypes import E5M2, F32, F64, I8, DType
from ...core.views import M, Shape, View, Views, with_entry
from ...operands.formats import BIASES, LEVELS, Field, Format, Record
from ...steps.epilogue import UP, Epilogue
from ...steps.packed import PACKED_ROLES, block_of, segment_of
from .epilogue import finish
from .indices import gathered_rows, integers
from .memory import Array, Memory
from .pieces import PROMOTED_K, Piece, cut


@functools.cache
def _levels(value: DType, wide: DType) -> Array:
    """The value of each code."""
    codes = np.arange(1 << value.bits, dtype=np.uint8)
    if value is I8 or value.is_fp8:
        return codes.view(value.numpy).astype(wide.numpy)
    return np.array(LEVELS.get(value) or codes.astype(int) - BIASES[value], wide.numpy)


def _codes(raw: Array, format: Format) -> Array:
    """Of segments whose bytes lie along the last axis, and then of rows."""
    if format.value.bits == 8:
        return raw.reshape(*raw.shape[:-2], -1)
    unit, planes = format.store
    units = raw.reshape(*raw.shape[:-2], -1, format.value.nbytes(unit))
    codes, low = np.zeros((*units.shape[:-1], unit), np.uint8), 0
    for bits, run, start in planes:
        runs = units[..., start : start + unit * bits // 8].reshape(*units.shape[:-1], -1, run)
        layers = codes.reshape(*runs.shape[:-1], 8 // bits, run)
        for level in range(8 // bits):
            layers[..., level, :] |= (runs >> level * bits & (1 << bits) - 1) << low
        low += bits
    return codes.reshape(*codes.shape[:-2], -1)


def _integers(records: Array, fields: tuple[Field, ...]) -> Array:
    low, low_bits, high, high_bits = np.array(fields).T
    parts = [
        records[..., at // 8] >> at % 8 & (1 << n) - 1
        for at, n in ((low, low_bits), (high, high_bits))
    ]
    return np.asarray(parts[0] | parts[1] << low_bits)


def _record_scales(records: Array, record: Record) -> tuple[Array, Array | None]:
    """The scale and the minimum of each part, along one axis for all records of a row."""
    scale, minimum = (
        np.ascontiguousarray(records[..., at : at + 2]).view("<f2").astype(np.float32)
        for at in (record.d, record.m)
    )
    if record.scales:
        scale = scale * ((_integers(records, record.scales) ^ record.flip) - record.bias)
    if record.minima:
        minimum = minimum * _integers(records, record.minima)
    shape = (*records.shape[:-2], -1)
    return scale.reshape(shape), (record.sign * minimum).reshape(shape) if record.sign else None


class _Grid:
    """The blocks that a piece touches."""

    def __init__(self, piece: Piece, blocks: Shape) -> None:
        self._piece, self._blocks = piece, blocks
        self._first = tuple([i // n if n else 0 for i, n in zip(piece.start, blocks, strict=True)])
        ends = zip(piece.start, piece.shape, blocks, self._first, strict=True)
        self.shape = tuple([(i + size - 1) // n - at + 1 if n else 1 for i, size, n, at in ends])

    def view(self, view: View) -> View:
        return Piece(self._first, self.shape).view(view)

    def spread(self, entries: Array, parts: int = 1) -> Array:
        """Each element's entry, where a block has `parts` of them along the last axis."""
        for axis in (-2, -1):
            each = parts if axis == -1 else 1
            size, start = self._blocks[axis] // each, self._piece.start[axis]
            if size > 1 and entries.shape[axis] > 1:
                at = np.arange(start, start + self._piece.shape[axis]) // size
                entries = entries.take(at - self._first[axis] * each, axis)
        return entries


def whole_segments(shape: Shape, segment: int) -> Iterator[Piece]:
    for start, extents in cut((*shape[:-1], shape[-1] // segment, segment), range(len(shape))):
        yield Piece((*start[:-2], start[-2] * segment), (*extents[:-2], extents[-2] * segment))


def decoded(
    piece: Piece, views: Views, format: Format, dtype: DType, memory: Memory, first_row: int = 0
) -> Array:
    """As `dtype`, with extent 1 along any axis that nothing varies on. The codes begin in that row
    of a block of scales."""
    # One factor may take a value out of float32's range, and the next bring it back.
    wide = F64 if dtype is F64 or "global" in views else F32
    segment = segment_of(views["codes"])
    segments = _Grid(piece, with_entry((1,) * len(piece.shape), -1, segment))
    codes = segments.view(views["codes"])
    shape = (*codes.extents(piece.shape)[:-1], segments.shape[-1], format.value.nbytes(segment))
    raw = memory.array(codes.restride((*codes.strides, 1)), shape)
    y = _levels(format.value, wide).take(_codes(raw, format))
    y = -y if codes.neg else y

    blocks = (*(1,) * (len(piece.shape) - 2), block_of(views, -2), block_of(views, -1))
    piece = piece._replace(start=with_entry(piece.start, -2, piece.start[-2] + first_row))
    grid = _Grid(piece, with_entry(blocks, -1, format.span) if format.record else blocks)
    if zero := views.get("zero"):
        y = y - grid.spread(memory.load(grid.view(zero), grid.shape, wide))
    if record := format.record:
        at = grid.view(views["scale"])
        shape = (*at.extents(grid.shape)[:-1], grid.shape[-1], record.size)
        scale, minimum = _record_scales(memory.array(at.restride((*at.strides, 1)), shape), record)
        y = y * grid.spread(scale.astype(wide.numpy), record.parts)
        y = y if minimum is None else y + grid.spread(minimum.astype(wide.numpy), record.parts)
    elif "scale" in views:
        y = y * grid.spread(memory.load(grid.view(views["scale"]), grid.shape, wide))
    if "global" in views:
        y = y * memory.load(views["global"], piece.shape, wide)
    if dtype is not F64 and format.value is not E5M2:  # which alone holds infinities
        np.clip(y, -dtype.largest, dtype.largest, out=y)
    return np.asarray(
        y.astype(F64.numpy if dtype is F64 else F32.numpy, copy=False).astype(
            dtype.numpy, copy=False
        )
    )


def multiply_packed(
    format: Format,
    epilogue: Epilogue,
    up_row: int,
    memory: Memory,
    source: tuple[View, int] | None,
    shape: Shape,
    whole: Views,
) -> None:
    """The view "a" times packed weights, which are rounded to its type.

    With a `source`, a matrix and its number of rows, "a_index" names the rows of that instead.
    """
    *batch, m, n, k = shape
    axes, wide = [*range(len(batch)), -2, -1], F64 if k > PROMOTED_K else F32
    plain = {role: x for role, x in whole.items() if role not in PACKED_ROLES}
    halves = [
        {r: whole[r + half].pick(axes) for r in PACKED_ROLES if r + half in whole}
        for half in ("", UP)[: 1 + epilogue.is_gated]
    ]
    for rows in cut((*batch, n, k), range(len(batch) + 1)):
        (*start, first, _), (*extents, height, _) = rows
        found = [
            decoded(rows, views, format, plain["a"].dtype, memory, half * up_row)
            for half, views in enumerate(halves)
        ]
        weights = [np.broadcast_to(w.astype(wide.numpy), rows.shape).mT for w in found]
        for (row, _), (count, _) in cut((m, max(k, height)), [0]):
            piece = Piece((*start, row, first, 0), (*extents, count, height, k))
            views, results = piece.views(plain), with_entry(piece.shape, -1, 1)
            if source:
                index = integers(views["a_index"], M, count, memory)
                a = gathered_rows(source[0], (source[1], k), index, wide, memory)
            else:
                a = memory.load(views["a"], piece.shape, wide)[..., 0, :]
            a = np.broadcast_to(a, (*a.shape[:-1], k))
            sums = [(a @ w)[..., None].astype(np.float32, copy=False) for w in weights]
            finish(epilogue, results, views, memory, *sums)
