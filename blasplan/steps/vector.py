"""The step that multiplies one row by weights of 4-bit integers, and how long it takes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.dtypes import BF16, BIT, F16, I4, I8, U4, U8
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, K, M, Shape, Views, ceil_div
from ..operands.formats import STORES, Format
from .cost import LAUNCH, Machine, bound
from .decoding import PACKED_ROLES, block_of, codes_alignment, packed_traffic
from .formula import Formula, applied, array_text, product_text, traffic

ROWS = 16  # of weights, for each block
_STORE = STORES["runs", 4]
_ROUND = 4 * _STORE.unit  # the terms that a warp multiplies at a time
_WAIT = 0.4  # microseconds, each time that a block's warps wait for their loads
_MOST_WEIGHTS = 20_000_000  # beyond which the tiled kernel's ring keeps memory the busier


class Team(NamedTuple):
    """A block's warps, which take turns along K."""

    warps: int
    residents: int  # the blocks on one multiprocessor

    def busy_time(self, shape: Shape, machine: Machine) -> float:
        *batch, _, n, k = shape
        blocks = math.prod(batch) * ceil_div(n, ROWS)
        waves = ceil_div(blocks, self.residents * machine.multiprocessors)
        return _WAIT * waves * ceil_div(k, self.warps * _ROUND)


TEAMS = Team(4, 8), Team(8, 4), Team(16, 2), Team(32, 1)


def suits(shape: Shape, views: Views, format: Format) -> bool:
    """Whether it is brief, with one row of 16 bits and aligned runs of integers with one scale."""
    zero, aux = views.get("zero"), views.get("aux")
    return (
        format.value in (I4, U4)
        and format.store == _STORE
        and not format.record
        and "global" not in views
        and (zero is None or zero.dtype in (I8, U8))
        and (aux is None or aux.dtype is not BIT)
        and views["a"].dtype in (F16, BF16)
        and shape[M] == 1
        and math.prod(shape) <= _MOST_WEIGHTS
        and block_of(views, K) % _STORE.unit == 0
        and codes_alignment(views["codes"], format, shape[K]) >= ALIGNMENT
    )


class Vector(NamedTuple):
    """As `Tiled`, for a product that `suits`. The sums of a team's warps are added in order."""

    shape: Shape
    views: Views
    formula: Formula
    format: Format
    team: Team

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        plain = {role: x for role, x in self.views.items() if role not in PACKED_ROLES}
        size = packed_traffic(self.shape, self.views, self.format) + traffic(self.shape, plain)
        busy = self.team.busy_time(self.shape, machine)
        return LAUNCH + bound(4, busy, size / machine.bandwidth)

    def text(self) -> str:
        views = self.views
        return (
            f"vector kernel, K in {self.team.warps} parts: {product_text(self.shape)}, "
            f"{array_text(views['a'])} @ {views['codes'].slot} ({self.format.value}) -> "
            f"{array_text(views['out'])}{applied(views, self.formula)}"
        )
