"""Gathering the rows that `a_index` names, and adding them back.

Both take an index that names no row as a GPU's product does.
"""

from typing import Any

import jax
import jax.numpy as jnp


def gather_rows(x: Any, index: Any) -> Any:
    if len(x) == 0:
        return jnp.zeros((len(index), x.shape[1]), x.dtype)
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.jit(static_argnums=2)
def add_rows(x: Any, index: Any, count: int) -> Any:
    """Row r of `count` is the sum of the rows of `x` whose index is r.

    XLA's scatter would add them in any order. So they are sorted, and each run is added as a tree.
    """
    if len(x) == 0:
        return jnp.zeros((count, x.shape[1]), x.dtype)
    order = jnp.argsort(index, stable=True)
    targets = index[order]

    def join(left: Any, right: Any) -> Any:
        is_one_run = (left[0] == right[0])[:, None]
        return right[0], right[1] + jnp.where(is_one_run, left[1], 0)

    wide = jnp.result_type(jnp.float32 if x.itemsize < 4 else x.dtype)
    _, sums = jax.lax.associative_scan(join, (targets, x[order].astype(wide)))
    rows = jnp.arange(count, dtype=index.dtype)
    last = jnp.searchsorted(targets, rows, side="right", method="scan_unrolled") - 1
    return gather_rows(sums, jnp.where(targets[last] == rows, last, -1)).astype(x.dtype)
