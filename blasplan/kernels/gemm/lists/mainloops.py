"""Which mainloop serves a list, and which of its entries are better off as ordinary products."""

from typing import NamedTuple

from ....core.dtypes import DType
from ....core.views import Shape, Views
from ....steps.epilogue import Epilogue
from ....steps.machine import Machine
from ..dense.step import Dense
from ..dense.tiles import PANEL, DenseTile, loading_of
from .step import Listed, capacity_for


class Tiling(NamedTuple):
    """What the hot path needs in order to sort a list."""

    m: int
    n: int
    k: int
    blocks: int  # the most that the GPU runs at once
    capacity: int  # of a table
    most_work: float  # an entry's tiles times its K, past which it goes alone
    launch_k: float  # the K that a tile gets through in the time that such a product adds


def tiling_for(dtype: DType, compute: str, has_c: bool, machine: Machine) -> Tiling | None:
    if dtype.bits < 16:
        return None
    return Tiling(64, 64, 16, 264, capacity_for(has_c), 2e5, 700)


def step_for(views: Views, epilogue: Epilogue, k: int, machine: Machine) -> Listed:
    return Listed((1 << 12, 1 << 12, k), views, epilogue, epilogue.math, None)
