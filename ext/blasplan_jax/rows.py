"""Gathering the rows that `a_index` names, and adding them back.

Both take an index that names no row as a GPU's product does.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad, batching

from blasplan.frontend.routines import row_adder

from . import custom_calls
from .arrays import new_type
from .batching import one_by_one
from .custom_calls import Job, buffer_of


def gather_rows(x: Any, index: Any) -> Any:
    if len(x) == 0:
        return jnp.zeros((len(index), x.shape[1]), x.dtype)
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def add_rows(x: Any, index: Any, count: int) -> Any:
    """Row r of `count` is the sum of the rows of `x` whose index is r, in their own order.

    XLA's scatter would add them in any order.
    """
    if len(x) == 0:
        return jnp.zeros((count, x.shape[1]), x.dtype)
    order = jnp.argsort(index, stable=True)
    rows = jnp.arange(count + 1, dtype=index.dtype)
    bounds = jnp.searchsorted(index[order], rows, method="scan_unrolled")
    return custom_calls.bind(_add, x, order, bounds, index)[0]


def _result_type(x: Any, order: Any, bounds: Any, index: Any) -> list[Any]:
    return [new_type((bounds.shape[0] - 1, x.shape[1]), x.dtype.name, [x])]


def _lower(ctx: Any, *operands: Any, device: int) -> Any:
    """The index itself is only for the transpose."""
    slots, types = ("a", "a_index", "offsets", "out"), (*ctx.avals_in[:3], *ctx.avals_out)
    buffers, ctx = list(map(buffer_of, slots, types)), ctx.replace(avals_in=types[:3])
    return custom_calls.emit(ctx, operands[:3], Job("add_rows", None), buffers, device)


def _derivative(arrays: Any, tangents: Any) -> Any:
    return _add.bind(*arrays), _add.bind(ad.instantiate_zeros(tangents[0]), *arrays[1:])


def _transpose(cotangents: list[Any], x: Any, order: Any, bounds: Any, index: Any) -> list[Any]:
    return [gather_rows(ad.instantiate_zeros(cotangents[0]), index), None, None, None]


_add = custom_calls.define("blasplan_add_rows", _result_type, _lower)
custom_calls.register_maker("add_rows", lambda _, x: row_adder(x["a"], x["a_index"], x["offsets"]))
ad.primitive_jvps[_add], ad.primitive_transposes[_add] = _derivative, _transpose
batching.primitive_batchers[_add] = functools.partial(one_by_one, _add)
