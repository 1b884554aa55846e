"""`Quantized` and the wrappers as pytrees, so that they pass through JAX's transformations."""

from contextlib import suppress
from typing import Any

import jax

import blasplan as bp
from blasplan.arrays.quantized import unchecked
from blasplan.core.views import Shape
from blasplan.operands.wrappers import Oriented

_PARTS = "values", "scales", "global_scale", "zero_points"


def quantized(form: tuple[bp.QuantScheme, str], arrays: Any) -> bp.Quantized:
    """Its shape follows from the arrays, since `vmap` and `scan` add and remove their axes."""
    (scheme, dtype), (values, scales, overall, zeros) = form, arrays
    shape: Shape = ()
    with suppress(AttributeError, ValueError):  # JAX also puts other things in the arrays' places
        shape = scheme.logical_shape(tuple(values.shape), tuple(scales.shape))
    return unchecked((values, scales, overall, zeros), scheme, dtype, shape)


def _keyed(x: Any, *names: str) -> list[tuple[Any, Any]]:
    return [(jax.tree_util.GetAttrKey(name), getattr(x, name)) for name in names]


jax.tree_util.register_pytree_with_keys(
    bp.Quantized, lambda q: (_keyed(q, *_PARTS), (q.scheme, q.dtype)), quantized
)
jax.tree_util.register_pytree_with_keys(
    Oriented, lambda x: (_keyed(x, "parent"), x.flag), lambda flag, inner: Oriented(flag, *inner)
)
