"""Whether a list's outputs share memory with anything, once their spans are known to meet.

Blocks of one matrix have spans that meet, but lie apart modulo its pitch. So the arrays are parted
by sorting, in turn by address and modulo their strides. Only what that leaves is compared in pairs.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.dtypes import C128, F16, F32, F64, U8
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Layout
from ..problem.overlap import overlap

_NAMES = "a", "b", "out", "c", "alpha", "beta"
_OF_SIZE = {dtype.nbytes(1): dtype for dtype in (U8, F16, F32, F64, C128)}
_MOST_PAIRS = 100_000  # beyond one for each array
_CACHED_BYTES = 1 << 20


class _Block(NamedTuple):
    """Its distances are in bytes, and positive."""

    low: int
    length: int  # of its span
    pitch: int  # between its rows or its columns, whichever is more; 0 if it has only one
    width: int  # the span of one of those
    step: int  # between elements, or a divisor of that
    row: tuple[int, ...]  # of `Lists.crowded`

    @property
    def is_output(self) -> bool:
        return _NAMES[self.row[1]] == "out"

    def __str__(self) -> str:
        entry, name, *_ = self.row
        return _NAMES[name] + f"[{entry}]" * (entry >= 0)

    def shares_with(self, other: "_Block") -> bool:
        x, y = (Layout(_OF_SIZE[z[3]], z[4:6], z[6:]) for z in (self.row, other.row))
        return overlap(x, y, other.row[2] - self.row[2])


def _block(row: tuple[int, ...]) -> _Block:
    _, _, first, size, rows, columns, down, across = row
    (near, inner), (far, outer) = sorted([(abs(down), rows - 1), (abs(across), columns - 1)])
    if near == 0 and far == 1:  # a vector is one run, and has no pitch
        near, inner, far = far, outer, 0
    low = first + size * (min(down, 0) * (rows - 1) + min(across, 0) * (columns - 1))
    width = size * (near * inner + 1)
    return _Block(
        low, width + size * far * outer, size * far, width, size * math.gcd(near, far), row
    )


def _runs(intervals: list[tuple[int, int, _Block]]) -> list[list[_Block]]:
    """The blocks whose intervals, as a start and a length, hang together."""
    runs: list[list[_Block]] = []
    end = -math.inf
    for start, length, block in sorted(intervals):
        if start >= end:
            runs.append([])
        runs[-1].append(block)
        end = max(end, start + length)
    return runs


def _runs_modulo(blocks: list[_Block], modulus: int, widths: list[int]) -> list[list[_Block]]:
    """On a circle, where the intervals that pass its end go on into the first runs."""
    if max(widths) >= modulus:
        return [blocks]
    intervals = [(x.low % modulus, n, x) for x, n in zip(blocks, widths, strict=True)]
    runs, past = _runs(intervals), max([start + n for start, n, _ in intervals]) - modulus
    reached = min(sum([run[0].low % modulus < past for run in runs]), len(runs) - 1)
    return [*runs[reached:-1], [x for run in (*runs[:reached], runs[-1]) for x in run]]


def _partings(blocks: list[_Block]) -> Iterator[list[list[_Block]]]:
    yield _runs([(x.low, x.length, x) for x in blocks])
    yield _runs_modulo(blocks, math.gcd(*[x.pitch for x in blocks]), [x.width for x in blocks])
    yield _runs_modulo(blocks, math.gcd(*[x.step for x in blocks]), [x.row[3] for x in blocks])


def _suspects(blocks: list[_Block]) -> Iterator[tuple[_Block, _Block]]:
    """Pairs with an output, among which is every such pair that shares memory."""
    pending = [blocks]
    while pending:
        blocks = pending.pop()
        if len(blocks) < 2 or not any(x.is_output for x in blocks):
            continue
        if parts := next((x for x in _partings(blocks) if len(x) > 1), None):
            pending += parts
            continue
        outputs: list[_Block] = []
        inputs: list[_Block] = []
        for x in sorted(blocks):
            for others in (outputs, inputs)[: 1 + x.is_output]:
                others[:] = [y for y in others if y.low + y.length > x.low]
                yield from ((x, y) if x.is_output else (y, x) for y in others)
            (outputs if x.is_output else inputs).append(x)


def _check(crowded: bytes) -> None:
    rows = [tuple(row) for row in np.frombuffer(crowded, np.int64).reshape(-1, 8).tolist()]
    distinct = {row if _NAMES[row[1]] == "out" else row[2:]: row for row in reversed(rows)}
    for count, (out, other) in enumerate(_suspects([_block(row) for row in distinct.values()])):
        if out.shares_with(other):
            names = sorted([out, other], key=lambda x: (not x.is_output, x.row))
            raise ValueError("{} shares memory with {}; part them".format(*names))
        if count > _MOST_PAIRS + len(rows):
            raise UnsupportedError(
                Refusal.LIMIT,
                f"{out} is interleaved with too many other arrays to show that they lie apart; "
                "split the lists, or leave out out",
            )


_check_once = functools.lru_cache(maxsize=16)(_check)


def check_apart(crowded: bytes) -> None:
    """Raises if an output shares memory with another array. `crowded` is from `Lists.crowded`."""
    (_check_once if len(crowded) <= _CACHED_BYTES else _check)(crowded)
