"""JAX arrays as blasplan operands. It loads by itself when blasplan first meets one."""

import operator

import jax

import blasplan as bp
from blasplan.frontend import Methods
from blasplan.frontend.routines import Deferred, register_deferred_library

from . import arrays, contractions, conversions, products
from . import batching as batching  # which, like the next four, registers its rules
from . import derivatives as derivatives
from . import jaxprs as jaxprs
from . import mixture as mixture
from . import trees as trees

__all__: list[str] = []

for _function, _name in (jax.nn.relu, "relu"), (jax.nn.gelu, "gelu"), (jax.nn.silu, "silu"):
    bp.register_activation(_function, _name)
# Last, so that no array is served by an extension whose import was cut short.
register_deferred_library(
    (jax.Array, jax.core.Tracer),
    view=arrays.view,
    interceptor=bp.Interceptor(
        tracked=lambda x: True,
        wants=bool,
        call=products.intercept,
        check=lambda x, name: None,
        contract=contractions.intercept,
    ),
    methods=Methods(operator.getitem, arrays.move),
    deferred=Deferred(conversions.quantize, conversions.dequantize),
)
