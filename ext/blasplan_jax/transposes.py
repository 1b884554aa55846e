"""Running a product backwards: from its result's cotangent to that of its linear operand.

A ragged product's is a ragged product with the same offsets, in one of the other two forms.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

import blasplan as bp
from blasplan.frontend import Oriented, compose
from blasplan.frontend.arguments import Shape
from blasplan.frontend.gradients import folded_into_k, summed_axes

from .calls import Form
from .products import multiply
from .rows import add_rows, gather_rows

_LINEAR = {"alpha", "offsets", "a_index", "compute", "max_workspace", "out_dtype"}
_HARMLESS = {"strategy", "fast_accum", "batch_invariant"}


def wide_type(dtype: Any) -> Any:
    """The type in which to do arithmetic on such numbers."""
    return jnp.dtype(jnp.float32) if dtype.itemsize < 4 else dtype


def in_groups(x: Any, offsets: Any, axis: str | None) -> Any:
    """With zeros in the rows or columns past the last end."""
    if axis in (None, "K"):
        return x
    is_owned = jnp.arange(x.shape[axis == "N"]) < offsets.max(initial=0)
    return jnp.where(is_owned[:, None] if axis == "M" else is_owned, x, 0)


def _flipped(x: Oriented) -> Oriented:
    return Oriented(compose("T", x.flag), x.parent)


def _is_complex(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(x.dtype), jnp.complexfloating))


def _plain(x: Any) -> Any:
    return bp.dequantize(x) if isinstance(x, bp.Quantized) else x


def _fold(x: Oriented, summed: list[int], rank: int, is_left: bool) -> Oriented:
    """With those batch axes moved into K, and left behind with a length of 1."""
    k = -1 if is_left != (x.flag in "TC") else -2
    padded, order, folded = folded_into_k(x.parent.shape, rank, summed, k)
    return Oriented(x.flag, x.parent.reshape(padded).transpose(order).reshape(folded))


def _summed_product(
    x: Oriented, y: Oriented, shape: Shape, dtype: Any, arguments: dict[str, Any]
) -> Any:
    """`x @ y` as an array of this shape and dtype, summed over the batch axes that it lacks."""
    rank, summed = max(x.ndim, y.ndim), []
    if arguments["offsets"] is None:
        summed = summed_axes(jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2]), shape)
    if summed and not any(isinstance(each.parent, bp.Quantized) for each in (x, y)):
        x, y, summed = _fold(x, summed, rank, True), _fold(y, summed, rank, False), []
    stored = wide_type(dtype) if summed else dtype
    if _is_complex(x) or _is_complex(y):
        stored = jnp.promote_types(wide_type(dtype), jnp.complex64)
    if not jnp.dtype(x.dtype) == jnp.dtype(y.dtype) == dtype:  # the mode may not suit these types
        arguments = arguments | {"compute": None}
    found = multiply(x, y, **arguments, out_dtype=stored)
    found = found.sum(summed) if summed else found
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        found = found.real
    return found.astype(dtype).reshape(shape)


def _scaled(cotangent: Any, alpha: Any) -> Any:
    wide = wide_type(cotangent.dtype)
    factor = (alpha.reshape(()) if alpha.size == 1 else alpha).astype(wide)
    return (cotangent.astype(wide) * factor).astype(cotangent.dtype)


def transpose(cotangents: list[Any], *arrays: Any, form: Form) -> list[Any]:
    linear = [slot for slot, x in zip(form.slots, arrays, strict=True) if ad.is_undefined_primal(x)]
    a, b, arguments = form.join([x.aval if ad.is_undefined_primal(x) else x for x in arrays])
    if linear not in (["a"], ["b"]) or arguments.keys() - _LINEAR - _HARMLESS:
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            "only a product without an epilogue can be transposed, and only in a or b; use jax.vjp",
        )
    cotangent, is_left = cotangents[0], linear == ["a"]
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    kept = {name: arguments.get(name) for name in ("alpha", "offsets", "compute", "max_workspace")}
    if isinstance(kept["alpha"], jax.Array):
        cotangent, kept["alpha"] = _scaled(cotangent, kept["alpha"]), None
    if b.ndim == 1:
        cotangent = cotangent[..., None]
    if a.ndim == 1:
        cotangent = cotangent[..., None, :]

    own, other = (a, b) if is_left else (b, a)
    index, shape = arguments.get("a_index"), own.parent.shape
    if other.ndim == 1:
        vector = _plain(other.parent)
        other = Oriented(other.flag, vector[:, None] if is_left else vector[None])
    if own.ndim == 1:
        shape = (1, *shape) if is_left else (*shape, 1)
    is_flipped = own.flag in "TC"  # then its transpose is computed, which is how it is stored
    if index is not None and is_left:
        shape, is_flipped = (len(index), a.shape[1]), False
    elif index is not None:
        rows = _plain(a.parent).T if a.flag in "TC" else _plain(a.parent)
        other = Oriented("R" if a.flag in "RC" else "N", gather_rows(rows, index))

    x, y = Oriented("N", cotangent), _flipped(other)
    x, y = (x, y) if is_left else (y, x)
    x, y = (_flipped(y), _flipped(x)) if is_flipped else (x, y)
    found = _summed_product(x, y, shape, own.parent.dtype, kept)
    if index is not None and is_left:
        found = add_rows(found, index, a.shape[0])
        found = found.T if a.flag in "TC" else found
    found = (found.conj() if own.flag in "RC" else found).reshape(own.parent.shape)
    return [found if slot in linear else None for slot in form.slots]
