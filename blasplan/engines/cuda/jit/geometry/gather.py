"""The geometry of gather.cu."""

from .....core.views import ceil_div
from .....steps.indices import Gather
from .....steps.passes import math_type
from ..source import Constants, Launch, launch
from .epilogue import row_accesses


def for_gather(step: Gather) -> Launch:
    """The rows of "x" are a third axis, along which each thread finds its own way."""
    rows, columns = step.shape
    source = step.views["x"]
    views = {role: view.restride((*view.strides, 0)) for role, view in step.views.items()}
    views["x"] = source.restride((0, *source.strides[::-1]))
    width = min(8, 128 // source.dtype.bits)
    accesses, striped = row_accesses(views, 1, width, False, coarse=True)
    constants: Constants = {"Math": math_type(source.dtype), "V": width, "LANE": 0}
    constants["STRIPED"] = striped
    extents, numbers = [ceil_div(columns, width), rows], (columns, step.gathered)
    return launch("gather", views, accesses, [1, 0, 2], extents, constants, numbers=numbers)
