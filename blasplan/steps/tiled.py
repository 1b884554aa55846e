"""The step that multiplies packed weights where they lie, and the shapes of its tiles."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..core.dtypes import F32, DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, Shape, View, Views, ceil_div, power_dividing, round_up
from ..operands.formats import BIASES, LEVELS, Format
from .cost import LAUNCH, Machine
from .decoding import PACKED_ROLES, block_of, codes_alignment, packed_traffic
from .formula import Formula, applied, array_text, traffic

SLAB = 64  # the terms that are decoded, and then multiplied, at a time
LEAST_GROUP = 8  # the terms that must share a scale
_MOST_GROUPS = 16  # in one stage
MAPPED_BATCH_AXES = 2  # that a tensor map has
_PAIR_TABLE = 256 * 32 * 4  # bytes: each pair of levels, once for each bank
# What one multiprocessor of an H100 does in a microsecond: weights, multiply-adds and bytes.
_DECODE_RATE, _RATES, _LOAD_RATE = 90e3, {"wgmma": 3.5e6, "mma": 1.4e6, "fma": 0.12e6}, 90e3
_UNALIGNED = 4  # times the time of memory, for codes that are loaded one or two bytes at a time
_BARRIERS = 1024  # bytes, with the table of single levels


class Tile(NamedTuple):
    """One block's share of the result, and how its threads work on it."""

    multiply: Literal["wgmma", "mma", "fma"]
    m: int
    n: int
    per_warp: int = 1  # how many times 16 of `n` one warp takes
    teams: int = 1  # of warps, which take turns along K
    crews: int = 3  # that load weights, and take turns too
    crew: int = 2  # the warps in one

    @property
    def warps(self) -> int:
        """That multiply."""
        return self.teams * self.n // (16 * self.per_warp)

    @property
    def threads(self) -> int:
        """One more warp loads the activations. Registers are handed between fours of them."""
        return 32 * (self.warps + max(4, self.crews * self.crew + 1))

    @property
    def band(self) -> int:
        """The rows of the result that leave through shared memory at a time."""
        return min(self.m, 32)


# By their height. A width in steps of 16 lets any N fill the GPU evenly. With few rows a warp has
# little to do while it waits for shared memory, so there are as many as the registers allow.
TILES = (
    *(Tile("mma", m, n, 1, 4) for m in (8, 16) for n in range(32, 129, 16)),
    *(
        Tile(multiply, m, n, 1, 1 if m * n > 4096 else 2)
        for m in (32, 64)
        for multiply in ("mma", "wgmma")
        for n in (64, 128)
    ),
    *(Tile("wgmma", m, 128, crews=1) for m in (128, 256)),
    *(Tile("fma", 8, n, 1, 2, crew=1) for n in (64, 128)),
)


class Decoder(NamedTuple):
    """How weights get from their codes to the multiply."""

    depth: int  # the terms in one stage of the pipeline
    group: int  # the terms that share a scale, within a stage
    is_paired: bool  # in 16-bit arithmetic, two at a time; and else each in float32
    words: int  # that stand for a group's scale and zero point
    pitch: int  # the bytes of shared memory from one row of codes to the next
    scale_pitch: int  # likewise for those words
    table: int  # bytes
    is_light: bool  # one warp can keep up with the scales of a stage


def _pitch(size: int) -> int:
    """An odd multiple of 16 bytes, so that eight rows lie in different banks."""
    return round_up(size, 16) | 16


def decoder_for(format: Format, views: Views) -> Decoder:
    value, record, zero = format.value, format.record, views.get("zero")
    inputs, depth = views["a"].dtype, 128 if value.bits == 8 else 256
    group = power_dividing(format.span // record.parts if record else block_of(views, -1), depth)
    if format.store.unit < depth:  # a loader holds a row's scales for one stage in registers
        depth = min(depth, _MOST_GROUPS * max(group, LEAST_GROUP))
    has_offset = bool(zero or (record and record.sign))
    is_paired = inputs is not F32 and (value in BIASES or (value in LEVELS and not has_offset))
    words, size = ("scale" in views) + has_offset, value.nbytes(depth)
    pitches = size if size == 128 else _pitch(size), words and _pitch(4 * words * depth // group)
    table = _PAIR_TABLE * (is_paired and value in LEVELS)
    return Decoder(depth, group, is_paired, words, *pitches, table, depth <= 4 * group)


class Pipeline(NamedTuple):
    """The stages in shared memory. Weights and activations each have a ring of their own."""

    stages: int
    a_stages: int
    a_depth: int
    shared_bytes: int


def pipeline_for(tile: Tile, decoder: Decoder, inputs: DType, machine: Machine) -> Pipeline | None:
    """The deepest that fits, if any does."""
    room = machine.shared_memory - 1024
    fixed = 4 * tile.teams * tile.band * (tile.n + 4) + decoder.table + _BARRIERS
    weights = tile.n * (decoder.pitch + decoder.scale_pitch)
    slab, slabs = inputs.nbytes(tile.m * SLAB), decoder.depth // SLAB
    if tile.m <= 32 or tile.teams > 1:  # the two rings turn together
        stages = min(12, (room - fixed) // (weights + slabs * slab))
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


def busy_time(shape: Shape, format: Format, tile: Tile, parts: int, machine: Machine) -> float:
    """How long the busiest multiprocessor works, if memory keeps up with it."""
    *batch, m, n, k = shape
    blocks = math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n) * parts
    # Large clusters leave some multiprocessors over, in each of the GPU's groups of them.
    waves = ceil_div(blocks, machine.multiprocessors * (100 if parts <= 2 else 85) // 100)
    terms = round_up(ceil_div(k, parts), 256)
    decode = (1 + 16 / (min(tile.warps, 24) + 8)) / _DECODE_RATE
    multiply = min(tile.m, max(m, 2) if tile.multiply == "fma" else tile.m) / _RATES[tile.multiply]
    pace = machine.speed * 132 / machine.multiprocessors
    work = tile.n * terms * math.hypot(decode, multiply) / pace
    loaded = terms * (tile.n * format.value.bits / 8 + 2 * min(m, tile.m)) / _LOAD_RATE
    drain = ceil_div(min(m, tile.m), tile.band) * (0.4 if parts == 1 else 0.5 + 0.15 * parts)
    restart = 2.5 * (parts > 1)  # only a block that has a tile to itself goes on to the next
    return waves * (math.hypot(work, loaded) + drain) + (waves - 1) * restart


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
        plain = {role: x for role, x in self.views.items() if role not in PACKED_ROLES}
        size = packed_traffic(self.shape, self.views, self.format) + traffic(self.shape, plain)
        busy = busy_time(self.shape, self.format, self.tile, self.parts, machine)
        if codes_alignment(self.views["codes"], self.format, self.shape[-1]) < 4:
            size *= _UNALIGNED
        # The larger bound rules, but bounds that are alike do not quite hide behind each other.
        return LAUNCH + float(((size / machine.bandwidth) ** 4 + busy**4) ** 0.25)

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
