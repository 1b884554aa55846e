"""What the kernels that are made of the parts in kernels/tensor have in common."""

from collections.abc import Sequence

from .....core.limits import ALIGNMENT
from .....core.views import N, Shape, View, Views, ceil_div
from .....steps.dense import Dense
from .....steps.tiled import MAPPED_BATCH_AXES, Tiled
from ..source import Access, Constants, Launch, Struct, TensorMap, access, launch

SWIZZLED = 128  # the bytes of a row that are permuted together
WIDTH = 8  # the results that a thread finishes at a time
_MULTIPLIES = "wgmma", "mma", "fma"
_RAGGED = None, -3, -1
_NO_MAP = bytes(128), None


def mapped(view: View, shape: Shape, axis: int, length: int, box: Shape) -> Struct:
    """A tensor map over rows of `length` elements, then `axis`, then the batch."""
    size, axes = view.dtype.nbytes(1), [axis, *reversed(range(len(shape) - 3))]
    spare = 1 + MAPPED_BATCH_AXES - len(axes)
    extents = length, *[shape[a] if view.strides[a] else 1 for a in axes], *[1] * spare
    strides = *[size * view.strides[a] or ALIGNMENT for a in axes], *[ALIGNMENT] * spare
    box = *box, *[1] * MAPPED_BATCH_AXES
    found = TensorMap(size, extents, strides, box, size * box[0] == SWIZZLED)
    return found, (view.slot, size * view.offset)


def along_rows(step: Tiled | Dense, role: str, width: int = WIDTH) -> Access:
    """Under a gate, it has to suit both halves."""
    view, half = step.views[role], step.shape[N] // 2 * (step.formula.gated and role != "out")
    each = [access(role, x, N, width, coarse=True) for x in (view, view.skip(N, half))]
    return min(each, key=lambda found: found.align)


def launch_in_tiles(
    kernel: str,
    step: Tiled | Dense,
    views: Views,
    accesses: Sequence[Access],
    constants: Constants,
    maps: Sequence[Struct | None],
    gathered: int | None = None,
    is_stacked: bool = False,
) -> Launch:
    """The kernel's axes count tiles, and their valid extents elements.

    A gathered operand adds a last axis, whose valid extent is its number of rows.
    """
    *outer, m, n, k = step.shape
    tile, parts, gated = step.tile, step.parts, step.formula.gated
    spare = max(0, MAPPED_BATCH_AXES - len(outer))  # one kernel serves the usual ranks
    rest = [*[1] * spare, *[gathered or 0] * (gathered is not None)]
    extents = [ceil_div(m, tile.m), ceil_div(n, tile.n), *reversed(outer), *[1] * len(rest)]
    if step.ragged == -3:  # each group may begin a new tile, and so may what is in none
        extents[0], extents[2] = extents[0] + outer[0], 1
    if is_stacked:
        extents[0], extents[2] = ceil_div(2 * m, tile.m), ceil_div(outer[-1], 2)
    constants.update(MULTIPLY=_MULTIPLIES.index(tile.multiply), TILE_M=tile.m, TILE_N=tile.n)
    constants.update(
        RAGGED=_RAGGED.index(step.ragged), GATED=gated, STACKED=is_stacked, PARTS=parts
    )
    columns = n // 2 if gated else n
    started = launch(
        kernel,
        views,
        accesses,
        [-3, -2, *reversed(range(len(outer))), *[None] * len(rest), -1],
        extents,
        constants,
        valid=[m, columns, *reversed(outer), *rest],
        numbers=(columns, k),
        per_block=1,
    )
    (tiles,) = started.grid
    return started._replace(
        grid=(tiles * parts if parts > 1 else min(tiles, step.blocks),),
        cluster=(parts,) if parts > 1 else (),
        source=started.source._replace(arch_specific=tile.multiply == "wgmma"),
        structs=[x or _NO_MAP for x in maps],
    )
