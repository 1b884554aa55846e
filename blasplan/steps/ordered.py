"""The step that multiplies without tensor cores, and adds the terms in the order of K."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.views import Buffer, Shape, Views, round_up, with_entry
from .cost import LAUNCH, Machine
from .formula import Formula, applied, array_text, product_text

TILE = 64  # the rows that a block computes, and the least of its columns
_RATE = 8e6  # multiply-adds a microsecond


class Ordered(NamedTuple):
    """A product over `(*batch, m, n, k)` with its epilogue, but no gate.

    `ragged`, `gathered` and the views that go with them are as in a `Product`. Rows or columns in
    no group are zero in "out", and in an "aux" that is written. Without terms it has no "a" or "b".
    """

    shape: Shape
    views: Views
    formula: Formula
    sums: DType
    ragged: int | None
    gathered: int | None
    batch_invariant: bool  # a GPU always is; the host must then do without BLAS

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        shape = self.shape
        if self.ragged:  # each group ends in a tile that is half full
            padded = shape[self.ragged] + shape[0] * TILE // 2
            shape = with_entry(shape, self.ragged, padded)[1:]
        *batch, m, n, k = shape
        work = math.prod(batch) * round_up(m, TILE) * round_up(n, TILE)
        work = max(work, machine.multiprocessors * TILE * TILE) * k
        is_complex = self.sums.kind == "complex"
        speed = machine.double_speed / 2 if self.sums.bits >= 64 << is_complex else machine.speed
        return LAUNCH + work * (4 if is_complex else 1) / (_RATE * speed)

    def text(self) -> str:
        return (
            f"ordered kernel: {product_text(self.shape, self.ragged)} -> "
            f"{array_text(self.views['out'])}{applied(self.views, self.formula)}"
        )
