"""The assignment step of flash-kmeans, with both sets of norms given."""

from collections.abc import Callable

from flash_kmeans.assign_euclid_triton import euclid_assign_triton
from torch import Tensor

from ..reductions import Row


def nearest(row: Row) -> Callable[[], Tensor]:
    points, centres, norms = (x[None] for x in row.operands())
    own = points.float().square().sum(-1)
    return lambda: euclid_assign_triton(points, centres, own, c_sq=norms)[0]
