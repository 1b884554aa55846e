"""The step that multiplies packed weights where they lie, and the shapes of its tiles."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..core.dtypes import BF16, F16, F32, DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, Shape, View, Views, ceil_div, power_dividing, round_up
from ..operands.formats import BIASES, LEVELS, Format
from .cost import LAUNCH, Machine
from .decoding import PACKED_ROLES, block_of, packed_traffic
from .formula import Formula, applied, array_text, traffic

SLAB = 64  # the terms that are decoded, and then multiplied, at a time
LEAST_GROUP = 8  # the terms that must share a scale
MAPPED_BATCH_AXES = 2  # that a tensor map has
_PAIR_TABLE = 256 * 32 * 4  # bytes: each pair of levels, once for each bank
_BARRIERS = 1024  # bytes, with the table of single levels


class Tile(NamedTuple):
    """One block's share of the result, and how its threads work on it."""

    multiply: Literal["wgmma", "mma", "fma"]
    m: int
    n: int
    per_warp: int = 1  # how many times 16 of `n` one warp takes
    teams: int = 1  # of warps, which take turns along K
    residents: int = 1  # blocks on one multiprocessor

    @property
    def warps(self) -> int:
        """That multiply. Four more load."""
        return self.teams * self.n // (16 * self.per_warp)

    @property
    def band(self) -> int:
        """The rows of the result that leave through shared memory at a time."""
        return min(self.m, 32)


class Decoder(NamedTuple):
    """How weights get from their codes to the multiply."""

    depth: int  # the terms in one stage of the pipeline
    group: int  # the terms that share a scale, within a stage
    is_paired: bool  # in 16-bit arithmetic, two at a time; and else each in float32
    words: int  # that stand for a group's scale and zero point
    pitch: int  # the bytes of shared memory from one row of codes to the next
    scale_pitch: int  # likewise for those words
    table: int  # bytes


def _pitch(size: int) -> int:
    """An odd multiple of 16 bytes, so that eight rows lie in different banks."""
    return round_up(size, 16) | 16


def decoder_for(format: Format, views: Views) -> Decoder:
    value, record, zero = format.value, format.record, views.get("zero")
    inputs, depth = views["a"].dtype, 128 if value.bits == 8 else 256
    group = power_dividing(format.span // record.parts if record else block_of(views, -1), depth)
    has_offset = bool(zero or (record and record.sign))
    if value in LEVELS:
        is_paired = inputs is not F32 and not has_offset
    else:
        is_whole = not has_offset or (zero is not None and zero.dtype.kind != "float")
        is_in_range = inputs is BF16 or (inputs is F16 and has_scales_of(F16, views))
        is_paired = value in BIASES and value.bits < 8 and is_whole and is_in_range
    words = ("scale" in views) + has_offset
    pitches = _pitch(value.nbytes(depth)), words and _pitch(4 * words * depth // group)
    return Decoder(
        depth, group, is_paired, words, *pitches, _PAIR_TABLE * (is_paired and value in LEVELS)
    )


def has_scales_of(dtype: DType, views: Views) -> bool:
    return "global" not in views and "scale" in views and views["scale"].dtype is dtype


class Pipeline(NamedTuple):
    """The stages in shared memory. Weights and activations each have a ring of their own."""

    stages: int
    a_stages: int
    a_depth: int
    shared_bytes: int


def pipeline_for(tile: Tile, decoder: Decoder, inputs: DType, machine: Machine) -> Pipeline | None:
    """The deepest that fits, if any does."""
    room = machine.shared_memory // tile.residents - 1024
    fixed = 4 * tile.teams * tile.band * (tile.n + 4) + decoder.table + _BARRIERS
    weights = tile.n * (decoder.pitch + decoder.scale_pitch)
    slab, slabs = inputs.nbytes(tile.m * SLAB), decoder.depth // SLAB
    if tile.m <= 32 or tile.teams > 1:  # the two rings turn together
        stages = min(8, (room - fixed) // (weights + slabs * slab))
        stages -= stages % tile.teams
        size = fixed + stages * (weights + slabs * slab)
        return Pipeline(stages, stages, decoder.depth, size) if stages >= 2 * tile.teams else None
    for stages, least in (4, 3 * slabs), (3, 2 * slabs), (2, 3):
        if (count := min(16, (room - fixed - stages * weights) // slab)) >= least:
            return Pipeline(stages, count, SLAB, fixed + stages * weights + count * slab)
    return None


def is_mappable(view: View, inner: int = -1) -> bool:
    """Whether the copy engine can follow a view over `(*batch, M, N, K)`, given dense rows."""
    outer = view.strides[:inner]
    return (
        len(view.strides) - 3 <= MAPPED_BATCH_AXES
        and view.alignment(*outer) >= ALIGNMENT
        and all(0 <= view.dtype.nbytes(stride) < 1 << 40 for stride in outer)
    )


class Tiled(NamedTuple):
    """A product over `(*batch, m, n, k)` of "a" and of packed weights, with its epilogue.

    Each weight is rounded to the type of "a". That view's rows are contiguous and aligned. `parts`
    blocks share K for each tile, and their sums are added in order.
    """

    shape: Shape
    views: Views
    formula: Formula
    format: Format
    tile: Tile
    pipeline: Pipeline
    parts: int
    blocks: int  # the most that the GPU runs at once
    has_copy_engine: bool

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = self.shape
        tile = self.tile
        plain = {role: x for role, x in self.views.items() if role not in PACKED_ROLES}
        size = packed_traffic(self.shape, self.views, self.format) + traffic(self.shape, plain)
        tiles = math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n)
        waves = ceil_div(tiles * self.parts, machine.multiprocessors)
        return LAUNCH + max(
            size / machine.bandwidth, waves * tile.n * k / self.parts * max(tile.m, 48) / 3e6
        )

    def text(self) -> str:
        *batch, m, n, k = self.shape
        tile, views = self.tile, self.views
        parts = f", K in {self.parts} parts" * (self.parts > 1)
        return (
            f"tiled kernel, {tile.multiply} on tiles of {tile.m} x {tile.n}{parts}: "
            f"{math.prod(batch)} x ({m} x {k}) @ ({k} x {n}), {array_text(views['a'])} @ "
            f"{views['codes'].slot} ({self.format.value}) -> {array_text(views['out'])}"
            f"{applied(views, self.formula)}"
        )
