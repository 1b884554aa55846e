"""The geometry of tiled.cu."""

from .....core.dtypes import DType
from .....core.limits import ALIGNMENT
from .....core.views import View, Views, ceil_div, power_dividing
from .....operands.formats import LEVELS
from .....steps.decoding import block_of, codes_alignment, has_gaps
from .....steps.tiled import Tiled, is_mappable
from .....steps.tiles import Decoder, decoder_for
from ..source import Access, Constants, Launch, Struct, in_role_order
from . import epilogue, format, tensor
from .format import in_pieces


def _width(step: Tiled) -> int:
    """Under a gate a thread holds two sums for each result, and has no more registers."""
    return tensor.WIDTH >> step.formula.gated


def _grid_piece(view: View, step: Tiled, decoder: Decoder) -> int:
    """The bytes of scales, or of zero points, that one load takes."""
    record, k, size = step.format.record, step.shape[-1], view.dtype.nbytes(1)
    entry = record.size if record else size
    block = step.format.span if record else block_of(step.views, -1)
    if size * view.strides[-1] == entry and power_dividing(block, decoder.depth) == block:
        run = entry * decoder.depth // block
        return power_dividing(view.alignment(*view.strides[:-1]), run, entry * ceil_div(k, block))
    return power_dividing(view.alignment(*view.strides), entry)


def _tensor_maps(step: Tiled, decoder: Decoder) -> tuple[Struct | None, Struct | None]:
    """Of the activations and of the codes, where the copy engine can load them."""
    shape, tile, a, codes = step.shape, step.tile, step.views["a"], step.views["codes"]
    if not step.has_copy_engine:
        return None, None
    *_, n, k = shape
    are_dense = not has_gaps(codes, step.format, k) and (codes.strides[-2] != 0 or n == 1)
    panel = tensor.SWIZZLED // a.dtype.nbytes(1), tile.m
    stage = decoder.pitch, tile.n >> step.formula.gated
    return (
        tensor.mapped(a, shape, -3, k, panel) if is_mappable(a) else None,
        tensor.mapped(codes, shape, -2, step.format.value.nbytes(k), stage)
        if are_dense and is_mappable(codes)
        else None,
    )


def _accesses(step: Tiled, views: Views, decoder: Decoder) -> list[Access]:
    k = step.shape[-1]
    piece = codes_alignment(views["codes"], step.format, k)
    if piece < 4:  # only an asynchronous copy can stop inside a piece
        piece = power_dividing(piece, step.format.value.nbytes(k))
    sizes = {"a": ALIGNMENT, "codes": piece}
    sizes |= {r: _grid_piece(views[r], step, decoder) for r in ("scale", "zero") if r in views}
    return [
        in_pieces(role, view, sizes[role])
        if role in sizes
        else tensor.along_rows(step, role, _width(step))
        for role, view in views.items()
    ]


def _large_value(value: DType) -> int:
    """A power of two that a block's largest value is sure to reach, and not far beyond."""
    if value not in LEVELS:
        return 1 << value.bits - 2
    return 1 << int(max(map(abs, LEVELS[value]))).bit_length() - 1


def _constants(step: Tiled, decoder: Decoder) -> Constants:
    *_, m, _, k = step.shape
    tile = step.tile
    constants = epilogue.constants_of(step.formula) | format.constants_of(
        step.format, step.views, k
    )
    constants.update(V=_width(step), LANE=1, BAND=tile.band)
    constants.update(TEAMS=tile.teams, CREW=tile.crew, CREWS=tile.crews, BLOCK=tile.threads)
    constants.update(USED_M=2 if tile.multiply == "fma" and m <= 2 else tile.m)
    constants.update(PAIRED=decoder.is_paired, LARGE_VALUE=_large_value(step.format.value))
    constants.update(DEPTH=decoder.depth, GROUP=decoder.group, GROUP_WORDS=decoder.words)
    constants.update(PITCH=decoder.pitch, SCALE_PITCH=decoder.scale_pitch)
    return constants | {name.upper(): x for name, x in step.pipeline._asdict().items()}


def for_tiled(step: Tiled) -> Launch:
    views = in_role_order(step.views)
    decoder = decoder_for(step.format, views)
    maps, constants = _tensor_maps(step, decoder), _constants(step, decoder)
    constants.update(MAPS_A=maps[0] is not None, MAPS_CODES=maps[1] is not None, STRIP=0)
    accesses = _accesses(step, views, decoder)
    started = tensor.launch_in_tiles("tiled", step, views, accesses, constants, maps)
    return started._replace(block=(step.tile.threads,), shared_bytes=step.pipeline.shared_bytes)
