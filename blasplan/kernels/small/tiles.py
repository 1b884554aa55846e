"""What one thread of the small kernels computes."""

import itertools
from typing import NamedTuple

from ...core.limits import MAX_SIDE
from ...core.views import ceil_div
from ..common.source import THREADS

_BYTES_PER_THREAD = 128
_STAGED_BYTES, _SUM_BYTES = 46 << 10, 200  # of a block, and of a thread


class ThreadTile(NamedTuple):
    rows: int
    columns: int
    k: int  # that it loads at once


def _even(extent: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return ceil_div(extent, ceil_div(extent, most))


def fixed_tile(m: int, n: int, k: int, bits: int) -> tuple[int, int]:
    """Its rows and columns, where the elements along a row of the result have so many bits."""
    run = 128 // bits
    if m == 1 and k > MAX_SIDE:  # a long row is read only once
        return 1, n
    if m * n <= 16:
        rows, columns = 1, run if n % run == 0 else _even(n, 4 if bits <= 64 else 2)
    else:  # columns that cannot be moved at once are better spread over threads
        columns = run if n % run == 0 else _even(n, 2)
        rows = _even(m, 4)
    # The operands of all the threads of an SM must fit its L1 cache together.
    while rows * columns > 1 and m > 1:
        threads = ceil_div(m, rows) * ceil_div(n, columns)
        if (m + n) * k * bits // 8 <= _BYTES_PER_THREAD * threads:
            break
        rows, columns = (ceil_div(rows, 2), columns) if rows > 1 else (1, ceil_div(columns, 2))
    return rows, columns


def staged_tile(m: int, n: int, k: int, size: int, sum_bytes: int) -> tuple[int, int, int] | None:
    """Its rows and columns, and the matrices of a block, if those of `size` fit shared memory."""
    most, found = max(4, _SUM_BYTES // sum_bytes), []
    for rows, columns in itertools.product(*[{_even(x, y) for y in range(1, 9)} for x in (m, n)]):
        matrices = THREADS // (ceil_div(m, rows) * ceil_div(n, columns))
        if rows * columns <= most and 0 < matrices * size <= _STAGED_BYTES:
            work = k * (rows * columns + 3 * (rows + columns)) + 4 * rows * columns + 60
            found.append((work / matrices, (rows, columns, matrices)))
    return min(found)[1] if found else None


def general_tile(m: int, n: int, bits: int, input_bits: int) -> ThreadTile:
    """One of just three, as each is a kernel: an element, a piece of a row, or a block."""
    k, columns = min(8, 128 // input_bits), max(2, 128 // bits)
    if n == 1 or (m > 1 and (n == 2 or m * n <= 32)):
        return ThreadTile(1, 1, k)
    rows = 4 if columns >= 4 else 1  # wide elements leave no registers for more
    return ThreadTile(1, columns, min(4, k)) if m == 1 else ThreadTile(rows, min(4, columns), k)
