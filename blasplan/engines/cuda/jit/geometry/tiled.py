"""The geometry of tiled.cu."""

from .....core.dtypes import DType
from .....core.limits import ALIGNMENT
from .....core.views import Shape, View, ceil_div, power_dividing
from .....operands.formats import LEVELS
from .....steps.decoding import block_of, codes_alignment, has_gaps
from .....steps.tiled import (
    MAPPED_BATCH_AXES,
    Decoder,
    Tiled,
    decoder_for,
    is_mappable,
)
from ..source import Constants, Launch, TensorMap, access, in_role_order, launch
from . import epilogue, format
from .format import in_pieces

_MULTIPLIES = "wgmma", "mma", "fma"
_LINE = 128  # bytes
_PANEL = 128  # the bytes of each row of activations that are swizzled together
KNOBS: Constants = {}


def _grid_piece(view: View, step: Tiled, decoder: Decoder) -> int:
    """The bytes of scales, or of zero points, that one load takes."""
    record, k, size = step.format.record, step.shape[-1], view.dtype.nbytes(1)
    entry = record.size if record else size
    block = step.format.span if record else block_of(step.views, -1)
    if size * view.strides[-1] == entry and power_dividing(block, decoder.depth) == block:
        run = entry * decoder.depth // block
        return power_dividing(view.alignment(*view.strides[:-1]), run, entry * ceil_div(k, block))
    return power_dividing(view.alignment(*view.strides), entry)


def _is_scattered(view: View) -> bool:
    return view.dtype.nbytes(abs(view.strides[-1])) > _LINE


def _tensor_map(
    view: View, shape: Shape, axis: int, length: int, box: Shape, swizzled: bool
) -> TensorMap:
    """Over K, which has `length` elements, then `axis`, then the batch."""
    size, axes = view.dtype.nbytes(1), [axis, *reversed(range(len(shape) - 3))]
    spare = 1 + MAPPED_BATCH_AXES - len(axes)
    extents = [shape[a] if view.strides[a] else 1 for a in axes] + [1] * spare
    strides = [size * view.strides[a] or ALIGNMENT for a in axes] + [ALIGNMENT] * spare
    return TensorMap(
        size, (length, *extents), tuple(strides), (*box, *[1] * MAPPED_BATCH_AXES), swizzled
    )


def _large_value(value: DType) -> int:
    """A power of two that a block's largest value is sure to reach, and not far beyond."""
    if value not in LEVELS:
        return 1 << value.bits - 2
    return 1 << int(max(map(abs, LEVELS[value]))).bit_length() - 1


def for_tiled(step: Tiled) -> Launch:
    *outer, m, n, k = step.shape
    views, tile, pipeline = in_role_order(step.views), step.tile, step.pipeline
    a, codes, decoder = views["a"], views["codes"], decoder_for(step.format, views)
    grids = [role for role in ("scale", "zero") if role in views]
    row_bytes = step.format.value.nbytes(k)
    piece = codes_alignment(codes, step.format, k)
    sizes = {"codes": piece if piece >= 4 else power_dividing(piece, row_bytes), "a": ALIGNMENT}
    sizes |= {r: _grid_piece(views[r], step, decoder) for r in grids}
    accesses = [
        in_pieces(role, view, sizes[role])
        if role in sizes
        else access(role, view, -2, 8, coarse=True)
        for role, view in views.items()
    ]
    maps_a = step.has_copy_engine and is_mappable(a)
    maps_codes = step.has_copy_engine and is_mappable(codes) and not has_gaps(codes, step.format, k)
    maps_codes = maps_codes and (codes.strides[-2] != 0 or n == 1)
    assert maps_a or tile.multiply != "wgmma"

    constants = epilogue.constants_of(step.formula) | format.constants_of(step.format, views, k)
    constants.update(V=8, LANE=1, MULTIPLY=_MULTIPLIES.index(tile.multiply), BAND=tile.band)
    constants.update(TILE_M=tile.m, TILE_N=tile.n, PER_WARP=tile.per_warp, TEAMS=tile.teams)
    constants.update(PARTS=step.parts)
    constants.update(MAPS_A=maps_a, MAPS_CODES=maps_codes, PAIRED=decoder.is_paired)
    constants.update(LARGE_VALUE=_large_value(step.format.value))
    constants.update(DEPTH=decoder.depth, GROUP=decoder.group, GROUP_WORDS=decoder.words)
    constants.update(PITCH=decoder.pitch, SCALE_PITCH=decoder.scale_pitch)
    constants.update({name.upper(): x for name, x in pipeline._asdict().items()})
    constants.update(USED_M=2 if tile.multiply == "fma" and m <= 2 else tile.m)
    constants.update(CREW=tile.crew, CREWS=tile.crews, BLOCK=tile.threads)
    # A load brings the next entries of its row along, unless they lie far away.
    constants.update(PREFETCHES=any(_is_scattered(views[r]) for r in grids))
    constants.update(KNOBS)

    spare = max(0, MAPPED_BATCH_AXES - len(outer))  # one kernel serves the usual ranks
    axes = [-3, -2, *reversed(range(len(outer))), *[None] * spare, -1]
    batch = [*reversed(outer), *[1] * spare]
    extents = [ceil_div(m, tile.m), ceil_div(n, tile.n), *batch]
    started = launch(
        "tiled",
        views,
        accesses,
        axes,
        extents,
        constants,
        valid=[m, n, *batch],
        numbers=(n, k),
        per_block=1,
    )
    box = _PANEL // a.dtype.nbytes(1), tile.m
    maps = [
        (_tensor_map(a, step.shape, -3, k, box, True), a) if maps_a else None,
        (
            _tensor_map(
                codes, step.shape, -2, row_bytes, (decoder.pitch, tile.n), decoder.pitch == _PANEL
            ),
            codes,
        )
        if maps_codes
        else None,
    ]
    (tiles,) = started.grid
    return started._replace(
        source=started.source._replace(arch_specific=tile.multiply == "wgmma"),
        grid=(tiles * step.parts if step.parts > 1 else min(tiles, step.blocks),),
        block=(tile.threads,),
        shared_bytes=pipeline.shared_bytes,
        cluster=(step.parts,) if step.parts > 1 else (),
        structs=[
            (x[0], (x[1].slot, x[1].dtype.nbytes(x[1].offset))) if x else (bytes(128), None)
            for x in maps
        ],
    )
