"""The shapes of the tiled kernel's tiles, and what each needs of a multiprocessor."""

from typing import Literal, NamedTuple

from ..core.dtypes import F32, DType
from ..core.views import Views, power_dividing, round_up
from ..operands.formats import BIASES, LEVELS, Format
from .cost import Machine
from .decoding import block_of

SLAB = 64  # the terms that are decoded, and then multiplied, at a time
LEAST_GROUP = 8  # the terms that must share a scale
_MOST_GROUPS = 16  # in one stage
_PAIR_TABLE = 256 * 32 * 4  # bytes: each pair of levels, once for each bank
_BARRIERS = 1024  # bytes, with the table of single levels


class Tile(NamedTuple):
    """One block's share of the result, and how its threads work on it."""

    multiply: Literal["wgmma", "mma", "fma"]
    m: int
    n: int
    teams: int = 1  # of warps, which take turns along K
    crews: int = 3  # that load weights, and take turns too
    crew: int = 2  # the warps in one

    @property
    def warps(self) -> int:
        """That multiply."""
        return self.teams * self.n // 16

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
    *(Tile("mma", m, n, 4) for m in (8, 16) for n in range(32, 129, 16)),
    *(Tile("mma", 32, n, 2) for n in (64, 128)),
    *(Tile("mma", 64, n, 128 // n, crew=1) for n in (64, 128)),
    *(Tile("wgmma", m, n, 2 if m * n <= 4096 else 1) for m in (32, 64) for n in (64, 128)),
    *(Tile("wgmma", m, 128, crews=1) for m in (128, 256)),
    *(Tile("fma", 8, n, 3, crew=1) for n in (32, 64)),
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
    """The stages in shared memory, of weights and of activations."""

    stages: int
    a_stages: int
    a_depth: int
    shared_bytes: int


def _pipeline(tile: Tile, decoder: Decoder, inputs: DType, machine: Machine) -> Pipeline | None:
    """The deepest that fits, if any does."""
    room = machine.shared_memory - 1024
    fixed = 4 * tile.teams * tile.band * (tile.n + 4) + decoder.table + _BARRIERS
    weights = tile.n * (decoder.pitch + decoder.scale_pitch)
    slab, slabs = inputs.nbytes(tile.m * SLAB), decoder.depth // SLAB
    if tile.m <= 32 or tile.teams > 1:  # the activations come with their weights
        stages = min(12, (room - fixed) // (weights + slabs * slab))
        stages -= stages % tile.teams
        size = fixed + stages * (weights + slabs * slab)
        return Pipeline(stages, stages, decoder.depth, size) if stages >= 2 * tile.teams else None
    for stages, least in (4, 3 * slabs), (3, 2 * slabs), (2, 3):
        if (count := min(16, (room - fixed - stages * weights) // slab)) >= least:
            return Pipeline(stages, count, SLAB, fixed + stages * weights + count * slab)
    return None


def _most_threads(tile: Tile, decoder: Decoder, machine: Machine) -> int:
    """The more a block has, the fewer registers each gets."""
    if not machine.is_hopper:
        return 512
    words = decoder.words * decoder.depth // decoder.group
    return 1024 if decoder.is_light or (tile.m <= 8 and words <= 16) else 768


def fitted(
    tile: Tile, decoder: Decoder, inputs: DType, machine: Machine
) -> tuple[Tile, Pipeline] | None:
    """With as many of its teams as a block has threads for, and shared memory has stages for."""
    if tile.m >= 256 and decoder.words * SLAB > 8 * decoder.group:
        return None  # the sums leave no registers for so many scales
    tile = tile._replace(crew=1) if decoder.is_light and tile.crews > 1 else tile
    for teams in range(tile.teams, 0, -1):
        pipeline = _pipeline(fewer := tile._replace(teams=teams), decoder, inputs, machine)
        if pipeline and fewer.threads <= _most_threads(tile, decoder, machine):
            return fewer, pipeline
    return None
