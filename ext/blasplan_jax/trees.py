"""`Quantized` and the wrappers as pytrees, so that they pass through JAX's transformations."""

from typing import Any

import jax

import blasplan as bp
from blasplan.frontend import Oriented
from blasplan.frontend.routines import quantized

_PARTS = "values", "scales", "global_scale", "zero_points"


def _keyed(x: Any, *names: str) -> list[tuple[Any, Any]]:
    return [(jax.tree_util.GetAttrKey(name), getattr(x, name)) for name in names]


jax.tree_util.register_pytree_with_keys(
    bp.Quantized,
    lambda q: (_keyed(q, *_PARTS), (q.scheme, q.dtype)),
    lambda form, arrays: quantized(arrays, *form),
)
jax.tree_util.register_pytree_with_keys(
    Oriented, lambda x: (_keyed(x, "parent"), x.flag), lambda flag, inner: Oriented(flag, *inner)
)
