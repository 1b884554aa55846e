"""The geometry of the two kernels for small matrices.

small.cu has the sides compiled in, and small_general.cu takes them as arguments. Both add the terms
in the order of K, so they give the same bits.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from .....core.limits import MAX_SIDE
from .....core.views import M, ceil_div
from .....steps.steps import Small
from ..source import THREADS, Access, Constants, Launch, Quicker, access, in_role_order, launch
from .epilogue import constants_of, row_accesses, striped_accesses, writes_mask

_BYTES_PER_THREAD = 128
_STAGED_BYTES, _SUMS = 46 << 10, 200  # of a block, and of a thread
_FEW = 2048  # matrices, for which neither kernel takes much longer than its launch
_RUNTIME = 1 << 30  # in place of a stride that is not compiled in


class Tile(NamedTuple):
    """What one thread computes, and how many terms it loads at once."""

    rows: int
    columns: int
    depth: int


def for_small(step: Small) -> Launch:
    if step.earns_a_kernel:
        return specialised(step)
    launch = general(step, general_tile(step))
    if math.prod(step.shape[:-3]) < _FEW:
        return launch
    return launch._replace(quicker=Quicker(specialised(step), partial(_kin, step)))


def _kin(step: Small) -> Iterator[Hashable]:
    """Two sides, or else the batch, stay as they are while a length grows."""
    *batch, m, n, k = step.shape
    kind = step.formula, step.views["a"].dtype
    for sides in (None, n, k), (m, None, k), (m, n, None):
        yield kind, *[side and int(side) for side in sides]
    yield kind, int(math.prod(batch))


def _bits(step: Small) -> int:
    """The width of the elements that lie along a row of the result."""
    return max(16, step.views["b"].dtype.bits, step.views["out"].dtype.bits)


def _launch(
    kernel: str, step: Small, tile: Tile, accesses: list[Access], constants: Constants
) -> Launch:
    *batch, m, n, k = step.shape
    constants = constants_of(step.formula) | constants
    constants.update(ROWS=tile.rows, V=tile.columns, DEPTH=tile.depth, LANE=0)
    axes = [-2, -3, *reversed(range(len(batch))), -1]
    extents = [ceil_div(n, tile.columns), ceil_div(m, tile.rows), *reversed(batch)]
    valid = [n, m, *reversed(batch)]
    return launch(
        kernel, step.views, accesses, axes, extents, constants, valid=valid, numbers=(n, k)
    )


def _even(extent: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return ceil_div(extent, ceil_div(extent, most))


def small_tile(m: int, n: int, k: int, bits: int) -> tuple[int, int]:
    """The rows and columns of the result that one thread computes."""
    run = 128 // bits
    if m == 1 and k > MAX_SIDE:  # a long row is read only once
        return 1, n
    if m * n <= 16:
        rows, columns = 1, run if n % run == 0 else _even(n, 4 if bits <= 64 else 2)
    else:  # columns that cannot be moved at once are better spread over threads
        columns = run if n % run == 0 else _even(n, 2)
        rows = _even(m, 4)
    # The operands of all the threads of a multiprocessor must fit its L1 cache together.
    while rows * columns > 1 and m > 1:
        threads = ceil_div(m, rows) * ceil_div(n, columns)
        if (m + n) * k * bits // 8 <= _BYTES_PER_THREAD * threads:
            break
        rows, columns = (ceil_div(rows, 2), columns) if rows > 1 else (1, ceil_div(columns, 2))
    return rows, columns


def _staging(step: Small, runs: dict[str, int]) -> tuple[int, int, int] | None:
    """The rows and columns of a thread, and the matrices of a block, if those fit shared memory."""
    m, n, k = map(int, step.shape[M:])
    size = sum([step.views[role].dtype.nbytes(int(count)) for role, count in runs.items()])
    most = max(4, _SUMS // step.formula.math.nbytes(1))
    found = []
    for rows, columns in itertools.product(*[{_even(x, y) for y in range(1, 9)} for x in (m, n)]):
        matrices = THREADS // (ceil_div(m, rows) * ceil_div(n, columns))
        if rows * columns <= most and 0 < matrices * size <= _STAGED_BYTES:
            work = k * (rows * columns + 3 * (rows + columns)) + 4 * rows * columns + 60
            found.append((work / matrices, (rows, columns, matrices)))
    return min(found)[1] if found else None


def specialised(step: Small) -> Launch:
    m, n, k = map(int, step.shape[-3:])
    a, b = step.views["a"], step.views["b"]
    masked = writes_mask(step.views, step.formula)
    rows, columns = small_tile(m, n, k, _bits(step))
    columns = 8 if masked else columns
    runs = {} if masked else step.runs
    rows, columns, matrices = _staging(step, runs) or (rows, columns, 0)
    depth = next(d for d in (8, 4, 3, 2, 1) if k % d == 0 and d * a.dtype.bits <= 128)
    accesses, striped = row_accesses(step.views, -2, columns, masked)
    b_along_k = b.strides[-1] == 1 and b.strides[-2] != 1
    along_k = ("a", "b") if b_along_k else ("a",)
    accesses = [
        access(x.role, step.views[x.role], -1, depth) if x.role in along_k else x for x in accesses
    ]
    constants: Constants = {"M": m, "N": n, "K": k, "STRIPED": striped}
    constants.update(B_ALONG_K=b_along_k, RUNTIME=_RUNTIME)
    for name, stride in zip(
        ("A_ROW", "A_DEPTH", "B_COLUMN", "B_DEPTH"),
        (a.strides[-3], a.strides[-1], b.strides[-2], b.strides[-1]),
        strict=True,
    ):
        constants[name] = int(stride) if abs(stride) <= 64 else _RUNTIME
    constants |= {f"{role.upper()}_SIZE": int(runs.get(role, 0)) for role in ("a", "b", "out")}
    constants.update(MATRICES=matrices)
    found = _launch("small", step, Tile(rows, columns, depth), accesses, constants)
    return found._replace(grid=(ceil_div(step.shape[0], matrices),)) if matrices else found


def general_tile(step: Small) -> Tile:
    """One of just three, as each is a kernel: an element, a piece of a row, or a block."""
    *_, m, n, _ = step.shape
    depth = min(8, 128 // max(step.views["a"].dtype.bits, step.views["b"].dtype.bits))
    columns = max(2, 128 // _bits(step))
    if writes_mask(step.views, step.formula):
        return Tile(1, 8, min(4, depth))
    if n == 1 or (m > 1 and (n == 2 or m * n <= 32)):
        return Tile(1, 1, depth)
    rows = 4 if columns >= 4 else 1  # wide elements leave no registers for more
    return Tile(1, columns, min(4, depth)) if m == 1 else Tile(rows, min(4, columns), depth)


def general(step: Small, tile: Tile) -> Launch:
    *_, n, k = step.shape
    spare = 5 - len(step.shape)  # one kernel serves up to two batch axes
    views = {r: v.restride((0,) * spare + v.strides) for r, v in in_role_order(step.views).items()}
    step = step._replace(shape=(1,) * spare + step.shape, views=views)
    masked = writes_mask(views, step.formula)
    whole = n % tile.columns == 0
    if whole or masked:
        accesses, striped = row_accesses(views, -2, tile.columns, masked, coarse=True)
    else:
        accesses, striped = striped_accesses(views, -2, tile.columns), True

    # The kernel itself looks whether the runs along K are aligned, so that is no other variant.
    along_k = {role: k == 1 or views[role].strides[-1] == 1 for role in "ab"}
    along_k["b"] = tile.columns == 1 or (along_k["b"] and views["b"].strides[-2] != 1)
    for slot, x in enumerate(accesses):
        if along_k.get(x.role):
            accesses[slot] = x._replace(mode="RUN", align=x.dtype.nbytes(tile.depth))
        elif x.role == "a" or (x.role == "b" and not whole):
            accesses[slot] = x._replace(mode="STRIDED", align=0)
    constants: Constants = {"STRIPED": striped, "B_ALONG_K": along_k["b"]}
    return _launch("small_general", step, tile, accesses, constants)
