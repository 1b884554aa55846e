"""What to ask cuBLASLt's heuristic. The answer to the plain question is often not the best."""

import operator
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ....core.limits import ALIGNMENT
from ....core.views import ceil_div, power_dividing
from ....steps.cublaslt import Algorithm, Gemm, misalignment, uses_tensor_cores
from ....steps.machine import Machine
from ..driver import lt
from .defects import NVJET

_IN_COMPUTE_TYPE, _NO_SPLIT = 2, 0  # masks of the ways to add up the parts of a split K
_COUNTER_PAYS = 65  # microseconds, past which balancing its tiles wins a batch one launch back
_HOST_CALL = 10.0  # microseconds that the host takes to issue one
_NARROW = 64  # the rows of the tiles that the heuristic likes for thin products
_NARROW_TILES = {tile for tile in lt.MatmulTile if re.fullmatch(r"TILE_\d\d?x\d+", tile.name)}
_settings = operator.attrgetter(*(name for name in Gemm._fields if name != "matrices"))


class Question(NamedTuple):
    room: int  # for workspace
    reduction: int = _IN_COMPUTE_TYPE
    alignment: int = ALIGNMENT  # the most that is admitted to


def _is_brief(g: Gemm, machine: Machine) -> bool:
    """Whether an older 16-bit kernel would be done while the host is halfway to the next call."""
    a = g.matrices["A"]
    if a.dtype.bits != 16 or g.epilogue != "DEFAULT":
        return False
    older = g._replace(matrices=g.matrices | {"A": a._replace(align=min(a.align, 8))})
    return older.time(machine) < _HOST_CALL / 2


def _gets_older_kernels(g: Gemm) -> bool:
    return uses_tensor_cores(g.matrices["A"].dtype, g.compute) and misalignment(g) > 0


def only_counts_tiles(algorithm: Algorithm) -> bool:
    """Whether that is all that it wants workspace for, so that it also runs without any."""
    return algorithm.id == NVJET and algorithm.split_k in (0, 1)


def spares_counter(g: Gemm, machine: Machine) -> bool:
    """A batch uses workspace only to count tiles, and clearing the counter is one more launch.

    Denying it changes nothing else, except among the older kernels, which it ranks worse.
    """
    gradient = "GRAD" in g.epilogue or g.epilogue in ("DRELU", "DGELU")
    is_short = g.batch > 1 and g.time(machine) < _COUNTER_PAYS
    return is_short and not gradient and not _gets_older_kernels(g)


def rounds(g: Gemm, room: int, machine: Machine) -> Iterator[list[Question]]:
    """Each round is only for when those before it gave no algorithm that is safe."""
    plain = Question(room)
    if _is_brief(g, machine):  # the kernels for less aligned operands launch a quarter faster
        yield [Question(room, alignment=8), plain]
    if spares_counter(g, machine):
        yield [Question(0)]
    yield [plain]
    yield [Question(room, _NO_SPLIT)]


def wants_wide_tiles(g: Gemm, machine: Machine) -> bool:
    """Behind a table each tile is slow to start, which the heuristic does not know.

    That matters where starting narrow tiles would take longer than all the work.
    """
    if not g.tabled or g.matrices["A"].dtype.bits != 16 or _gets_older_kernels(g):
        return False
    tiles = g.batch * ceil_div(g.m, _NARROW) * ceil_div(g.n, 128)
    return tiles * machine.rates["cublaslt"]["pointer_tile"] / machine.speed > g.time(machine)


def has_narrow_tiles(algorithm: Algorithm) -> bool:
    return algorithm.tile in _NARROW_TILES


def subject(g: Gemm) -> Hashable:
    """All that the heuristic's answer depends on. Of strides, only the alignment counts."""
    matrices = [
        (role, m.dtype, m.align, power_dividing(m.ld * m.dtype.bits, 128), m.stride == 0)
        for role, m in g.matrices.items()
    ]
    return _settings(g), *matrices
