"""The mixed-input mainloop's tiles, and what each needs of an SM."""

from typing import Literal, NamedTuple

from ....core.dtypes import F32, DType
from ....core.views import Views, power_dividing, round_up
from ....operands.formats import BIASES, LEVELS, Format
from ....steps.machine import Machine
from ....steps.packed import block_of
from ..launch import ROW_STEP

K_BLOCK = 64  # that is dequantized, and then multiplied, at a time
LEAST_GROUP = 8  # of K, that must share a scale
TALL = range(192, 256 + 1, ROW_STEP)  # heights whose wgmma lasts long enough to hide a branch
_MOST_GROUPS = 16  # in one k-tile
_PAIR_TABLE = 256 * 32 * 4  # bytes: each pair of levels, once for each bank
_BARRIERS = 1024  # bytes, with the table of single levels


class Tile(NamedTuple):
    """One block's share of the result, and how its warps work on it. See layout.cuh."""

    instruction: Literal["wgmma", "mma", "fma"]
    m: int
    n: int
    k_groups: int = 1
    loaders: int = 3
    loader_warps: int = 2
    a_warps: int = 1

    @property
    def consumers(self) -> int:
        return self.k_groups * self.n // 16

    @property
    def threads(self) -> int:
        """Registers are reallocated between warpgroups."""
        return 32 * (self.consumers + max(4, self.loaders * self.loader_warps + self.a_warps))

    @property
    def may_gather(self) -> bool:
        """A taller one would wait for its rows longer than it takes to copy them."""
        return self.m <= 128

    def adapted(self, gathers: bool, is_stream_k: bool) -> "Tile":
        """With enough warps to gather rows as fast as they are multiplied. That and stream-K each
        take a few more registers, which a crowded block gets by having fewer loader warps."""
        lacks_registers = (gathers or is_stream_k) and self.m >= 32 and self.consumers >= 16
        return self._replace(
            loader_warps=1 if lacks_registers else self.loader_warps,
            a_warps=1 + (gathers and self.m >= 64),
        )

    def shares_kernel(self, is_ragged: bool, is_stream_k: bool, decoder: "Decoder") -> bool:
        """Whether the tallest tile's serves it, so that a growing length meets few. Groups have
        steps of their own, and stream-K or a scale for each 16 leaves too few registers."""
        return self.m in TALL and not (is_ragged or is_stream_k or decoder.group_k <= 16)

    def row_step(self, is_ragged: bool) -> int:
        """To which the rows that it multiplies are rounded up. Fewer than 64 would save nothing,
        as dequantizing then takes longer, and the tallest tile has too few stages to gain."""
        return 64 if is_ragged and self.m in (128, 192) else self.m

    @property
    def store_bytes(self) -> int:
        """For the partial sums of all K groups but the first, and then for staging the result.

        Low tiles count the first too, as the deeper pipelines that would fit otherwise are slower.
        """
        partials = (self.k_groups - (self.m >= 32)) * 4 * self.m * self.n
        return max(partials, self.n // 16 * 32 * 48 * (self.m >= 32))


# By their height. A width in steps of 16 lets any N fill the GPU evenly. With few rows a warp has
# little to do while it waits for shared memory, so there are as many as the registers allow.
TILES = (
    *(Tile("mma", m, n, 4) for m in (8, 16) for n in range(32, 129, 16)),
    *(Tile("mma", 32, n, 2, loader_warps=128 // n) for n in (64, 128)),
    *(Tile("mma", 64, n, 128 // n, loader_warps=1) for n in (64, 128)),
    *(Tile("wgmma", 32, n, 2) for n in (64, 128)),
    Tile("wgmma", 48, 128, 2, loader_warps=1),  # any more warps would leave it too few registers
    Tile("wgmma", 64, 64, 2),
    Tile("wgmma", 64, 128),
    *(Tile("wgmma", m, 128, loaders=1) for m in (96, 128, 160, *TALL)),
    *(Tile("fma", 8, n, 3, loader_warps=1) for n in (32, 64)),
)


class Decoder(NamedTuple):
    """How weights get from their codes to the tensor cores. See layout.cuh."""

    tile_k: int
    group_k: int
    is_paired: bool
    group_words: int
    code_pitch: int
    scale_pitch: int
    table_bytes: int

    @property
    def has_few_scales(self) -> bool:
        """So that one warp can keep up with those of a k-tile."""
        return self.tile_k <= 4 * self.group_k

    @property
    def has_many_scales(self) -> bool:
        """So that they leave a consumer no registers to spare."""
        return self.group_words * K_BLOCK > 8 * self.group_k


def _pitch(size: int) -> int:
    """An odd multiple of 16 bytes, so that eight rows lie in different banks."""
    return round_up(size, 16) | 16


def decoder_for(format: Format, views: Views) -> Decoder:
    value, record, zero = format.value, format.record, views.get("zero")
    inputs, k = views["a"].dtype, 128 if value.bits == 8 else 256
    group = power_dividing(format.span // record.parts if record else block_of(views, -1), k)
    if format.store.unit < k:  # a loader holds a row's scales for one k-tile in registers
        k = min(k, _MOST_GROUPS * max(group, LEAST_GROUP))
    has_offset = bool(zero or (record and record.sign))
    is_paired = inputs is not F32 and (value in BIASES or (value in LEVELS and not has_offset))
    words, size = ("scale" in views) + has_offset, value.nbytes(k)
    pitches = size if size == 128 else _pitch(size), words and _pitch(4 * words * k // group)
    table = _PAIR_TABLE * (is_paired and value in LEVELS)
    return Decoder(k, group, is_paired, words, *pitches, table)


class Pipeline(NamedTuple):
    """The stages in shared memory, of weights and of activations."""

    stages: int
    a_stages: int
    a_k: int
    shared_bytes: int


def _pipeline(tile: Tile, decoder: Decoder, inputs: DType, machine: Machine) -> Pipeline | None:
    """The deepest that fits, if any does."""
    fixed = tile.store_bytes + decoder.table_bytes + _BARRIERS
    room = machine.shared_memory - 1024 - fixed
    weights = tile.n * (decoder.code_pitch + decoder.scale_pitch)
    block, blocks = inputs.nbytes(tile.m * K_BLOCK), decoder.tile_k // K_BLOCK
    if tile.m <= 32 or tile.k_groups > 1:  # the activations come with their weights
        stages = min(12, room // (weights + blocks * block))
        stages -= stages % tile.k_groups
        size = fixed + stages * (weights + blocks * block)
        return (
            Pipeline(stages, stages, decoder.tile_k, size) if stages >= 2 * tile.k_groups else None
        )
    for stages, least in (4, 3 * blocks), (3, 2 * blocks), (2, 3):
        if (count := min(16, (room - stages * weights) // block)) >= least:
            return Pipeline(stages, count, K_BLOCK, fixed + stages * weights + count * block)
    return None


def _most_threads(tile: Tile, decoder: Decoder, machine: Machine) -> int:
    """The more a block has, the fewer registers each gets, and without TMA each needs more."""
    if not machine.has("tma"):
        return 512
    words = decoder.group_words * decoder.tile_k // decoder.group_k
    return 1024 if decoder.has_few_scales or (tile.m <= 8 and words <= 16) else 768


def fitted(
    tile: Tile, decoder: Decoder, inputs: DType, machine: Machine
) -> tuple[Tile, Pipeline] | None:
    """With as many of its K groups as a block has threads for, and shared memory has stages for."""
    if tile.m > 128 and decoder.has_many_scales:
        return None
    tile = tile._replace(loader_warps=1) if decoder.has_few_scales and tile.loaders > 1 else tile
    for k_groups in range(tile.k_groups, 0, -1):
        pipeline = _pipeline(fewer := tile._replace(k_groups=k_groups), decoder, inputs, machine)
        if pipeline and fewer.threads <= _most_threads(tile, decoder, machine):
            return fewer, pipeline
    return None
