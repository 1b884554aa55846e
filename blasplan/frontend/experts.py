"""The pieces of `experts`, for a library that must record them or puts them together itself."""

from ..arrays.routing import (
    ID_TYPES,
    ROUTING_SLOTS,
    Routing,
    route,
    router,
    routing_shapes,
    row_summer,
    sum_rows,
)
from ..hidden import first_product
from ..mixture import Mixer, layer, mixer_for

__all__ = [
    "ID_TYPES", "ROUTING_SLOTS", "Mixer", "Routing", "first_product", "layer", "mixer_for",
    "route", "router", "routing_shapes", "row_summer", "sum_rows",
]  # fmt: skip
