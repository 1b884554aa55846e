"""`experts`: a layer of a mixture of experts, in four launches. Compilers trace this file."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .api import matmul
from .arrays.routing import ID_TYPES, Routing, read_sum, route, sum_rows
from .core.dtypes import name_of
from .core.errors import Refusal, UnsupportedError
from .hidden import first_product
from .operands.hooks import Hook, peel, stored
from .operands.libraries import TO_WATCH, device_index, device_name, library_of
from .operands.tracing import constant, tracer, untraced
from .operands.wrappers import Oriented, shape_of

Arrays = tuple[Any, Any, Any, Any, Any]
_AXES = {"x": "T, K", "w_in": "G, H, K", "w_out": "G, N, H", "ids": "T, k", "weights": "T, k"}
_FLOATS = "float16", "bfloat16", "float32", "float64"
_INTEGERS = *ID_TYPES, "int16", "uint16", "uint64"


class Mixer(NamedTuple):
    """How an array library does what lies around the products."""

    route: Callable[[Any, int], Routing]  # (ids of any integer type, the number of experts)
    # (multiply, h, routing, weights) gives the weighted sum of each token's rows of `multiply(h)`,
    # which is the second product. That takes an `alpha` too.
    mix: Callable[[Callable[..., Any], Any, Routing, Any], Any]


def _route(ids: Any, count: int) -> Routing:
    return route(ids if _name(ids.dtype) in ID_TYPES else ids.astype("int64"), count)


def _mix(multiply: Callable[..., Any], h: Any, routing: Routing, weights: Any) -> Any:
    rows = multiply(h)
    call = read_sum(rows, routing.places, weights)
    taker = call.interceptor()
    if taker and taker.wants(taker.tracked(rows) or taker.tracked(weights)) != TO_WATCH:
        raise UnsupportedError(
            Refusal.GRADIENT, f"the library of a {type(rows).__name__} cannot record experts"
        )
    return sum_rows(rows, routing.places, weights, call)


_DIRECT = Mixer(_route, _mix)


@Hook
def mixer_for(x: Any, /) -> Mixer:
    """An extension registers its own, for the type of its arrays."""
    return _DIRECT


def experts(
    x: Any,
    w_in: Any,
    w_out: Any,
    ids: Any,
    weights: Any,
    *,
    activation: Any,
    gated: bool = True,
    compute: str | None = None,
) -> Any:
    """Give each token to the experts that it names, and sum their results with these weights.

    Expert `g` computes `activation(x @ w_in[g].T) @ w_out[g].T`. No id is read on the host.

    Args:
        x: The tokens, `(T, K)`.
        w_in: `(G, H, K)`; or if `gated`, `(G, 2H, K)` with the gate's rows first.
        w_out: `(G, N, H)`. Both may be quantized.
        ids: `(T, k)` integers. One outside `0 <= id < G` adds nothing, whatever its weight.
        weights: `(T, k)` floats.
        activation, gated, compute: As for `matmul`.
    """
    arrays = x, w_in, w_out, ids, weights
    options = {"activation": activation, "gated": gated, "compute": compute}
    if traced := tracer():
        return traced.experts(arrays, options)
    try:
        return layer(_mixer_of(arrays), arrays, **options)
    except (TypeError, ValueError):
        _check_together(arrays)  # which a product would report under its own names
        raise


def layer(mixer: Mixer, arrays: Arrays, activation: Any, gated: bool, compute: str | None) -> Any:
    x, w_in, w_out, ids, weights = arrays
    _check_types(arrays)
    routing = mixer.route(ids, _count_experts(arrays, gated))
    ragged: dict[str, Any] = {"offsets": routing.offsets, "compute": compute}
    up, down = Oriented("T", w_in), Oriented("T", w_out)

    def second(h: Any, alpha: Any = None) -> Any:
        return matmul(h, down, alpha=alpha, **ragged)

    first = {"a_index": routing.tokens, "activation": activation, "gated": gated}
    h = first_product(x, up, down, weights, **first, **ragged)
    return mixer.mix(second, h, routing, weights)


def _memory_of(x: Any) -> Any:
    """The array inside any wrappers, or the values of a quantized one."""
    return stored(peel(x)[1])[0]


def _mixer_of(arrays: Arrays) -> Mixer:
    if not isinstance(ids := arrays[3], np.ndarray):
        return mixer_for(ids)
    for array in map(_memory_of, arrays):  # a compiler takes NumPy arrays as constants
        if (library := library_of(type(array))) and library.deferred:
            return mixer_for(array)
    return _DIRECT


_cached_name = functools.lru_cache(maxsize=64)(name_of)


@constant
def _name(dtype: Any) -> str:
    return _cached_name(dtype)


def _check_types(arrays: Arrays) -> None:
    x, _, _, ids, weights = arrays
    for name, array, kinds in (
        ("x", x, _FLOATS),
        ("ids", ids, _INTEGERS),
        ("weights", weights, _FLOATS),
    ):
        if not hasattr(array, "dtype") or (type(array) is Oriented and name != "x"):
            raise TypeError(f"{name} is a {type(array).__name__}, but must be an array")
        if (found := _name(array.dtype)) not in kinds:
            raise TypeError(f"{name} is {found}, but must be one of {', '.join(kinds)}")


def _count_experts(arrays: Arrays, gated: bool) -> int:
    """It checks the shapes."""
    shapes = x, w_in, w_out, ids, weights = [shape_of(array) for array in arrays]
    if not (
        [len(shape) for shape in shapes] == [2, 3, 3, 2, 2]
        and ids == weights
        and x == (ids[0], w_in[2])
        and w_in[:2] == (w_out[0], w_out[2] * (2 if gated else 1))
    ):
        needed = _AXES | ({"w_in": "G, 2H, K"} if gated else {})
        pairs = zip(needed.items(), shapes, strict=True)
        listed = [f"{name} has {shape} for ({axes})" for (name, axes), shape in pairs]
        raise ValueError(f"the shapes do not fit together: {'; '.join(listed)}")
    return w_in[0]


@untraced
def _check_together(arrays: Arrays) -> None:
    """That they are arrays of one library, on one device."""
    found = {}
    for name, array in zip(_AXES, map(_memory_of, arrays), strict=True):
        if (library := library_of(type(array))) is None:
            raise TypeError(
                f"{name} is a {type(array).__name__}; pass a NumPy, CuPy, torch or JAX array"
            ) from None
        if library.deferred:  # which places the arrays itself
            return
        found[name] = library, array
    home, x = found["x"]
    for name, (library, array) in found.items():
        if library is not home:
            raise TypeError(
                f"{name} is a {type(array).__name__}, but x is a {type(x).__name__}; "
                "convert them all to one library"
            ) from None
        here, there = (device_name(device_index(home.view(y).device)) for y in (array, x))
        if here != there:
            raise ValueError(
                f"{name} is on {here}, but x is on {there}; move one of them"
            ) from None
