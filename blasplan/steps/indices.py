"""The steps that only follow indices: one gathers rows, and one checks indices on the host."""

from collections.abc import Mapping
from typing import NamedTuple

from ..core.views import Buffer, Shape, View, Views
from .cost import LAUNCH, Machine
from .formula import sweep_text


class Gather(NamedTuple):
    """Over `(rows, columns)`, copy to "out" the rows of "x" that "a_index" names.

    "x" has `gathered` rows, and any other index gives zeros.
    """

    shape: Shape
    views: Views
    gathered: int

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        size = self.views["out"].dtype.nbytes(self.shape[0] * self.shape[1])
        return LAUNCH + 2.5 * size / machine.bandwidth

    def text(self) -> str:
        return f"gather: {sweep_text(self.views)}, {self.shape[0]} rows of {self.gathered}"


class Check(NamedTuple):
    """Raise ValueError for `length` running ends that fall or leave 0 to `extent`, or for indices
    that name none of `extent` rows. Only the host has this step: a GPU's kernels clamp."""

    view: View
    length: int
    extent: int
    are_ends: bool

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return {"x": self.view}

    def time(self, machine: Machine) -> float:
        return 0

    def text(self) -> str:
        return f"check {self.view.slot} against {self.extent}"
