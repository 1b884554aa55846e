"""The steps that decode packed values, in NumPy."""

import functools
from collections.abc import Iterator

import numpy as np

from ...core.constants import Constant
from ...core.dtypes import E5M2, F32, F64, I8, DType
from ...core.views import Shape, View, Views, with_entry
from ...operands.formats import BIASES, LEVELS, Field, Format, Record
from ...steps.decoding import PACKED_ROLES, Decode, block_of, segment_of
from ...steps.tiled import Tiled
from ...steps.vector import Vector
from .epilogue import finish, second_half
from .indices import by_groups
from .memory import Array, Memory
from .pieces import Piece, cut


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


def _pieces(shape: Shape, segment: int, kept: int) -> Iterator[Piece]:
    for start, extents in cut(
        (*shape[:-1], shape[-1] // segment, segment), range(len(shape) - kept)
    ):
        yield Piece((*start[:-2], start[-2] * segment), (*extents[:-2], extents[-2] * segment))


def _decoded(piece: Piece, views: Views, format: Format, dtype: DType, memory: Memory) -> Array:
    """As `dtype`, with extent 1 along any axis that nothing varies on."""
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
        limit = Constant.highest(dtype).value.real
        np.clip(y, -limit, limit, out=y)
    return np.asarray(
        y.astype(F64.numpy if dtype is F64 else F32.numpy, copy=False).astype(
            dtype.numpy, copy=False
        )
    )


def run_decode(step: Decode, memory: Memory) -> None:
    out = step.views["out"]
    for piece in _pieces(step.shape, segment_of(step.views["codes"]), 0):
        y = _decoded(piece, step.views, step.format, out.dtype, memory)
        memory.store(piece.view(out), piece.shape, y)


def _multiply(step: Tiled | Vector, memory: Memory, shape: Shape, whole: Views) -> None:
    *batch, m, n, k = shape
    axes = [*range(len(batch)), -2, -1]
    weights = {role: x.pick(axes) for role, x in whole.items() if role in PACKED_ROLES}
    plain = {role: x for role, x in whole.items() if role not in PACKED_ROLES}
    formula, width = step.formula, n >> step.formula.gated
    second = {role: x.skip(-2, width) for role, x in plain.items()} if formula.gated else {}

    def columns(rows: Piece, further: int) -> Array:
        rows = Piece(with_entry(rows.start, -2, rows.start[-2] + further), rows.shape)
        w = _decoded(rows, weights, step.format, plain["a"].dtype, memory).astype(np.float32)
        return np.broadcast_to(w, rows.shape).swapaxes(-1, -2)

    # Eight rows of weights at least, which are a whole byte of a mask.
    for start, extents in cut((*batch, -(-width // 8), 8 * k), range(len(batch) + 1)):
        first = 8 * start[-2]
        height = min(8 * extents[-2], width - first)
        rows = Piece((*start[:-2], first, 0), (*extents[:-2], height, k))
        halves = [columns(rows, further) for further in range(0, n, width)]
        for (row, _), (count, _) in cut((m, max(k, height)), [0]):
            piece = Piece((*start[:-2], row, first, 0), (*extents[:-2], count, height, k))
            views, results = piece.views(plain), with_entry(piece.shape, -1, 1)
            a = memory.load(views["a"], piece.shape, F32)[..., 0, :]
            a = np.broadcast_to(a, (*a.shape[:-1], k))
            y, *ups = [(a @ w)[..., None].astype(formula.math.numpy) for w in halves]
            ups = [second_half(up, results, piece.views(second), formula, memory) for up in ups]
            finish(y, results, views, formula, memory, *ups)


def run_tiled(step: Tiled, memory: Memory) -> None:
    multiply = functools.partial(_multiply, step, memory)
    by_groups(step.shape, step.views, step.ragged, step.formula, memory, multiply)


def run_vector(step: Vector, memory: Memory) -> None:
    _multiply(step, memory, step.shape, step.views)
