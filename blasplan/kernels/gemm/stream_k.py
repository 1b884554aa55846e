"""Stream-K's scratch and its cost. A step asks for that scheduler by having the view of `partials`.

See stream_k.cuh. It needs float32 sums, and no groups or clusters. Only the mixed-input mainloop
gains from it.
"""

from typing import NamedTuple

from ...core.dtypes import F32
from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, Scratch, View, Views, ceil_div
from ...products.product import Product
from ...steps.machine import Machine

PARTIALS = "partials"
_COUNTERS = 256  # bytes for each block
_MOST_PARTS = 8  # blocks for each tile
_LONGEST = 1 << 22  # K; the shared k-tiles are counted in 32 bits


def may_stream(p: Product) -> bool:
    return not (p.ragged or p.batch_invariant) and 0 < p.shape[K] <= _LONGEST


def partials(p: Product, tile_m: int, tile_n: int, blocks: int) -> Views:
    """Each block may leave parts of two tiles."""
    if not may_stream(p):
        raise UnsupportedError(Refusal.SHAPE, "stream-K takes no offsets or batch_invariant")
    size = blocks * (_COUNTERS + F32.nbytes(2 * tile_m * tile_n))
    return {PARTIALS: View(Scratch("partial sums", size), F32, (0,) * len(p.shape))}


def blocks_for(tiles: int, blocks: int) -> int:
    """To launch, if the GPU runs so many at once."""
    return min(_MOST_PARTS * tiles, blocks)


class Share(NamedTuple):
    """What the busiest block does."""

    tiles: float  # that it multiplies, allowing for the speed that it loses
    stores: int  # of tiles
    fix_up: float  # the time to pass partial sums on, and to add them


def share_of(tiles: int, k_tiles: int, elements: int, reread: int, machine: Machine) -> Share:
    """Of tiles with so many elements, at one block on an SM, which share `reread` bytes of `a`."""
    blocks, rates = blocks_for(tiles, machine.multiprocessors), machine.rates["stream_k"]
    each, size = ceil_div(tiles * k_tiles, blocks), F32.nbytes(elements)
    writes = reads = 1
    if each < k_tiles:  # then the parts of a tile are finished at about the same time
        straddles = k_tiles % each > 0
        writes, reads = 1 + straddles, ceil_div(k_tiles, each) + straddles - 1
        reads += reads > 1
    fix_up = (
        writes * rates["write"] + reads * rates["read"] + (writes + reads) * size / rates["copy"]
    )
    # Blocks are out of step for up to two tiles, so what L2 cannot hold is read again.
    misses = min(max(reread / rates["cached"] - 1, 0), 1) * min(each / k_tiles, 2)
    busy = rates["slower"] * each / k_tiles + rates["uncached"] * misses
    return Share(busy, ceil_div(tiles, blocks), fix_up)
