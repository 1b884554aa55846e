"""The steps over whole rows that a backward pass needs. A `shape` is `(rows, columns)`."""

from collections.abc import Mapping
from typing import NamedTuple

from ..core.views import Buffer, Shape, Views
from .cost import LAUNCH, Machine
from .formula import sweep_text, sweep_time

MOST_INVERTED = 1 << 17, 1 << 15  # terms and rows; with more, a radix sort is faster
_PER_TERM = 2e-4  # microseconds


class Invert(NamedTuple):
    """Find, for each of `rows`, the positions among the `terms` of "a_index" that name it.

    "out" receives them in order, row after row, and "offsets" the `rows + 1` bounds between rows.
    Both are contiguous int32. An index that names no row is left out.
    """

    views: Views
    terms: int
    rows: int

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        return LAUNCH + _PER_TERM * self.terms

    def text(self) -> str:
        return f"invert {self.views['a_index'].slot}: {self.terms} indices of {self.rows} rows"


class AddRows(NamedTuple):
    """Row r of "out" is the sum of some of the `terms` rows of "x", added in the order given.

    They are those that "a_index" names from position `offsets[r]` up to `offsets[r + 1]`. Both
    arrays come from a sort, never from a caller, so they are not checked.
    """

    shape: Shape
    views: Views
    terms: int

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        size = self.views["out"].dtype.nbytes((self.shape[0] + self.terms) * self.shape[1])
        return LAUNCH + 1.25 * size / machine.bandwidth

    def text(self) -> str:
        return f"add rows: {sweep_text(self.views)}, {self.terms} into {self.shape[0]}"


class Weigh(NamedTuple):
    """Multiply each row of "x" by its "alpha" into "out", and of "a" into "aux" if there is one.

    "dots" receives the sum of x * a over each row. "offsets" is one number, the last end of a
    ragged product: from that row on, nothing is read and all is zero.
    """

    shape: Shape
    views: Views

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        return sweep_time(self.shape, self.views, machine)

    def text(self) -> str:
        return f"weigh: {sweep_text(self.views)}, {self.shape[0]} rows"
