"""The geometry of decode.cu."""

import math

from .....core.constants import Constant
from .....core.dtypes import E4M3, E5M2, F16, F32, F64
from .....core.views import ceil_div
from .....steps.decoding import Decode, codes_alignment
from ..source import HUGE, Launch, access, launch
from .format import constants_of, in_pieces


def for_decode(step: Decode) -> Launch:
    """Each thread takes 8 neighbours of a row."""
    *outer, rows, columns = step.shape
    views, out = step.views, step.views["out"]
    sizes = {"codes": min(8, codes_alignment(views["codes"], step.format, columns))}
    accesses = [
        access(role, view, -1, 8, coarse=math.prod(step.shape) < HUGE)
        if role == "out"
        else in_pieces(role, view, sizes.get(role, 0))
        for role, view in views.items()
    ]
    axes: list[int | None] = [-1, -2, *(reversed(range(len(outer))) if outer else [None]), None]
    extents = [ceil_div(columns, 8), rows, *(reversed(outer) if outer else [1])]
    # To transpose, neighbouring threads follow the source.
    if lane := views["codes"].strides[-2] == 1 and columns > 1:
        axes[:2], extents[:2] = axes[1::-1], extents[1::-1]
    # A wide scale may take a value out of float32's range, and the global one bring it back.
    needs_range = "global" in views and views["scale"].dtype not in (F16, E4M3)
    saturates = out.dtype is not F64 and step.format.value is not E5M2
    constants = constants_of(step.format, views, columns)
    constants.update(V=8, LANE=lane, Math=F64 if out.dtype is F64 or needs_range else F32)
    constants.update(LIMIT=Constant.highest(out.dtype) if saturates else 0)
    return launch("decode", views, accesses, axes, extents, constants, numbers=(columns, 0))
