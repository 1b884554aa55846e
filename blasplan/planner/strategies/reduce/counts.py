"""Into how many parts to cut the rows, for a kernel that reduces as it multiplies."""

from ....core.limits import CHUNK_BYTES, MAX_SIDE
from ....core.views import ceil_div
from ....kernels.gemm.reducing import RUN
from ....products.product import Product
from ....steps.machine import Machine

_LONGEST_SUM = 1 << 14  # columns that four lanes add up
_CACHED = 18 << 20  # bytes of `a`, that the blocks which run together read again and again
_WAVES = 16  # of runs, beyond which they are even enough


def _least(p: Product, machine: Machine) -> int:
    """With which `b` can be copied in chunks, `a` stays cached, and sums keep their digits."""
    *_, m, n, k = p.out_shape
    row, least = p.inputs[0].nbytes(k), [1]
    least.append(ceil_div(n * row, CHUNK_BYTES // 4))
    if p.batch * m * row > _CACHED:
        least.append(min(ceil_div(machine.multiprocessors * 256 * row, _CACHED), 16))
    for x in p.epilogue.reductions:
        if x.kind in ("sum", "matmul", "logsumexp"):  # see `add_products` in lines.cuh
            least.append(ceil_div(n, _LONGEST_SUM if x.width <= 2 else _LONGEST_SUM // 4))
    return max(least)


def counts_of_parts(p: Product, machine: Machine) -> list[int]:
    """For each height of a tile, the one with which its runs end soonest."""
    *_, m, n, k = p.out_shape
    count, across, least = machine.multiprocessors, ceil_div(n, RUN), _least(p, machine)
    entries = sum([x.width for x in p.epilogue.reductions if x.is_topk])
    start = 1 + entries * 1024 / max(k, 128)  # what it costs to begin a run, in tiles

    def best(rows: int, blocks: int) -> int:
        down = p.batch * ceil_div(m, rows)
        waves = range(ceil_div(least * down, blocks), ceil_div(least * down, blocks) + _WAVES)
        return min(
            [min(parts, across) for parts in (least, *[x * blocks // down for x in waves])],
            key=lambda x: ceil_div(down * x, blocks) * (ceil_div(across, x) + start) + (x > 1),
        )

    tiles = [(256, count), (128, count)] if m > 64 else [(64, 2 * count)]
    return list(dict.fromkeys([best(*x) for x in tiles + [(4, 32 * count)] * (k <= MAX_SIDE)]))
