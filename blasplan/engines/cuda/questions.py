"""What to ask cuBLASLt's heuristic. The answer to the plain question is often not the best."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...limits import ALIGNMENT
from ...steps import Gemm
from ...views import round_up

_IN_COMPUTE_TYPE, _NO_SPLIT = 2, 0  # masks of the ways to add up the parts of a split K
_THIN, _LONG, _STEP = 16, 1024, 256


class Question(NamedTuple):
    room: int  # for workspace
    reduction: int = _IN_COMPUTE_TYPE
    alignment: int = ALIGNMENT  # the most that is admitted to
    rounded: bool = False  # ask about `rounded(g)` instead


def _is_brief(g: Gemm) -> bool:
    """Whether any 16-bit kernel would be done long before the host has launched the next."""
    elements = g.batch * (g.m * g.n + (g.m + g.n) * g.k)
    small = elements <= 1 << 18 and g.k <= 128 and g.batch * g.m * g.n * g.k <= 1 << 23
    return small and g.matrices["A"].dtype.bits == 16 and g.epilogue == "DEFAULT"


def rounds(g: Gemm, room: int) -> Iterator[list[Question]]:
    """Each round is only for when those before it gave no algorithm that is safe."""
    plain = Question(room)
    if _is_brief(g):  # the kernels for less aligned operands take a quarter less time to launch
        yield [Question(room, alignment=8), plain]
    # A batch uses workspace only for a counter of tiles, and clearing that is one more launch.
    if g.batch > 1 and "GRAD" not in g.epilogue and g.epilogue not in ("DRELU", "DGELU"):
        yield [Question(0, rounded=g.n <= _THIN and len(g.matrices) == 3)]
    yield [plain]
    yield [Question(room, _NO_SPLIT)]


def rounded(g: Gemm) -> Gemm:
    """A thin product with its long extents rounded up, and as well aligned as before.

    It only streams one operand, so nearby lengths want the same kernel. A decoder, whose length
    grows with every token, then seldom waits for the heuristic.
    """
    bits = g.matrices["A"].dtype.bits
    m, k = (round_up(x, _STEP) if x > _LONG and x % (128 // bits) == 0 else x for x in (g.m, g.k))
    g = g._replace(m=m, k=k)
    matrices = {}
    for role, matrix in g.matrices.items():
        rows, columns = g.extents(role)
        ld = matrix.ld + round_up(max(0, rows - matrix.ld), _STEP)
        stride = matrix.stride and matrix.stride % _STEP + round_up(ld * columns, _STEP)
        matrices[role] = matrix._replace(ld=ld, stride=stride)
    return g._replace(matrices=matrices)


def family(g: Gemm) -> Hashable:
    """All that the heuristic's answer depends on. Of strides, only the alignment counts."""
    matrices = [
        (role, m.dtype, m.align, math.gcd(m.ld * m.dtype.bits, 128), m.stride == 0)
        for role, m in g.matrices.items()
    ]
    return (*g[:6], *g[7:14], *matrices)
