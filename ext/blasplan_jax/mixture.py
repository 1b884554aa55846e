"""The primitives around the products of `experts`: sorting its ids, and summing its rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from blasplan.frontend import experts as shared
from blasplan.frontend.experts import ID_TYPES, ROUTING_SLOTS, Mixer, Routing

from . import custom_calls
from .arrays import as_jax, new_type
from .batching import one_by_one
from .custom_calls import Job, buffer_of
from .transposes import wide_type


def _define(name: str, slots: tuple[str, ...], result_types: Any, make: Any) -> Any:
    def lower(ctx: Any, *operands: Any, device: int, **_: Any) -> Any:
        buffers = list(map(buffer_of, slots, (*ctx.avals_in, *ctx.avals_out)))
        return custom_calls.emit(ctx, operands, Job(name, None), buffers, device)

    primitive = custom_calls.define(f"blasplan_{name}", result_types, lower)
    custom_calls.register_maker(name, lambda _, specs: make(specs))
    batching.primitive_batchers[primitive] = functools.partial(one_by_one, primitive)
    return primitive


def _routing_types(ids: Any, *, count: int) -> list[Any]:
    return [new_type(shape, "int32", [ids]) for shape in shared.routing_shapes(ids.shape, count)]


def _sum_type(x: Any, index: Any, weights: Any) -> list[Any]:
    return [new_type((index.shape[0], x.shape[1]), x.dtype.name, [x])]


_route = _define("route", ("a_index", *ROUTING_SLOTS), _routing_types, shared.router)
_sum = _define("sum_rows", ("a", "a_index", "alpha", "out"), _sum_type, shared.row_summer)


def _formula(places: Any, rows: Any, weights: Any) -> Any:
    """The sum in JAX's operations. No row has two places, so its transpose adds nothing up."""
    wide = jnp.promote_types(wide_type(rows.dtype), weights.dtype)
    if len(rows) == 0:
        return jnp.zeros((len(places), rows.shape[1]), rows.dtype)
    unique = jnp.where(places >= 0, places, -1 - jnp.arange(places.size).reshape(places.shape))
    terms = rows.at[unique].get(
        mode="fill", fill_value=0, unique_indices=True, wrap_negative_indices=False
    )
    factors = jnp.where(places >= 0, weights, 0).astype(wide)
    return (terms.astype(wide) * factors[..., None]).sum(1).astype(rows.dtype)


def _derivative(arrays: Any, tangents: Any) -> Any:
    (rows, places, weights), moving = arrays, tuple(map(ad.instantiate_zeros, tangents[::2]))
    _, tangent = jax.jvp(functools.partial(_formula, places), (rows, weights), moving)
    return _sum.bind(*arrays), [tangent]


ad.primitive_jvps[_sum] = _derivative


def route(ids: Any, count: int) -> Routing:
    if isinstance(ids, np.ndarray):  # JAX may keep only the low 32 bits
        ids = as_jax(ids.astype(np.int64).clip(-1, count))
    ids = ids if ids.dtype.name in ID_TYPES else ids.astype(int)
    return Routing(*custom_calls.run(_route, [ids], count=count))


def mix(multiply: Callable[..., Any], h: Any, routing: Routing, weights: Any) -> Any:
    return custom_calls.run(_sum, [multiply(h), routing.places, as_jax(weights)])[0]


for _kind in jax.Array, jax.core.Tracer:
    shared.mixer_for.register(_kind, lambda _: Mixer(route, mix))
