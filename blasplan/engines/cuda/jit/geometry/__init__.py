"""How each of our kernels spreads a step over threads.

Extents and strides meet only integer arithmetic and comparisons here, unless they are compiled
in. So whatever takes the same branches gets the same kernel.
"""

from collections.abc import Callable
from typing import Any

from .....steps.boxes import Boxes
from .....steps.decoding import Decode
from .....steps.dense import Dense
from .....steps.indices import Gather
from .....steps.medium import Medium
from .....steps.ordered import Ordered
from .....steps.rows import AddRows, Invert, Weigh
from .....steps.steps import Pass, Quantize, Small, Step, Table
from .....steps.tiled import Tiled
from .....steps.vector import Vector
from ..source import Launch
from .boxes import for_boxes
from .decode import for_decode
from .dense import for_dense
from .gather import for_gather
from .medium import for_medium
from .ordered import for_ordered
from .passes import for_pass
from .quantize import for_quantize
from .rows import for_add_rows, for_invert, for_weigh
from .small import for_small
from .table import for_table
from .tiled import for_tiled
from .vector import for_vector

GEOMETRIES: dict[type, Callable[[Any], Launch]] = {
    Pass: for_pass,
    Small: for_small,
    Medium: for_medium,
    Quantize: for_quantize,
    Decode: for_decode,
    Tiled: for_tiled,
    Vector: for_vector,
    Dense: for_dense,
    Ordered: for_ordered,
    Boxes: for_boxes,
    Gather: for_gather,
    Invert: for_invert,
    AddRows: for_add_rows,
    Weigh: for_weigh,
    Table: for_table,
}


def geometry(step: Step) -> Launch:
    if type(step) not in GEOMETRIES:
        raise TypeError(f"no kernel runs a {type(step).__name__} step; add one to GEOMETRIES")
    return GEOMETRIES[type(step)](step)
