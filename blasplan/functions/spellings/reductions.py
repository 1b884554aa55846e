"""Reductions, further products, and what is made of those: softmax, variance and norms."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.dtypes import name_of
from ..proxy import NUMPY, Proxy, as_number, record, unknown
from .elementwise import Operation, cast, constant, maximum
from .keywords import either, integers, refuse_others, spelled, spelled_apart
from .views import getitem

Along = tuple[tuple[int, ...] | None, bool]  # the parameter of a reduction


def _along(name: str, x: Proxy, rest: Sequence[Any], named: dict[str, Any]) -> tuple[Proxy, Along]:
    """With `x` in the type that is asked for.

    After the axis, torch has `keepdim`. NumPy has `dtype`, `out` and `keepdims`, or the last two.
    """
    axis, keeps, dtype = rest[0] if rest else None, False, None
    if named:
        axis = either(named.pop("axis", None), named.pop("dim", None), axis)
        keeps = named.pop("keepdims", False) | named.pop("keepdim", False)
        dtype = named.pop("dtype", None)
        refuse_others(name, named)
    for value in rest[1:]:
        if isinstance(value, int):
            keeps = keeps or value != 0
        elif isinstance(value, Proxy):
            refuse_others(name, {"out": value})
        elif value is not None:
            dtype = value
    x = x if dtype is None else cast(x, dtype)
    return x, (None if axis is None else integers(axis), bool(keeps))


def _reduction(name: str, dtype: str | None = None) -> Operation:
    def apply(input: Proxy, *rest: Any, **named: Any) -> Proxy:
        x, along = _along(name, input if dtype is None else cast(input, dtype), rest, named)
        return x._tape.add((name, (x._node,), along))

    return apply


for _name in "sum", "mean", "argmax", "argmin", "logsumexp":
    spelled(_name)(_reduction(_name))
for _name, _node in ("amax", "max"), ("amin", "min"):
    spelled(_name)(_reduction(_node))
for _name, _node in ("any", "max"), ("all", "min"), ("count_nonzero", "sum"):
    spelled(_name)(_reduction(_node, "bool"))
for _name, _node in (
    ("add", "sum"),
    ("maximum", "max"),
    ("minimum", "min"),
    ("logaddexp", "logsumexp"),
):
    NUMPY[f"{_name}.reduce"] = lambda x, axis=0, f=_reduction(_node), **named: f(x, axis, **named)  # noqa: B008


class Ranked(Proxy):
    """The values that `max`, `min` or `topk` found. In torch they come as a pair with their
    indices, and this serves as that too."""

    __slots__ = ("_indices", "is_pair")

    def __init__(self, name: str, x: Proxy, parameter: Any, is_pair: bool) -> None:
        super().__init__(x._tape, x._tape.add((name, (x._node,), parameter))._node)
        self._indices, self.is_pair = (f"arg{name}", (x._node,), parameter), is_pair

    @property
    def values(self) -> Proxy:
        return Proxy(self._tape, self._node)

    @property
    def indices(self) -> Proxy:
        return self._tape.add(self._indices)

    def __iter__(self) -> Iterator[Proxy]:
        if not (self.is_pair or self._tape.is_torch):
            raise unknown("iteration")
        return iter((self.values, self.indices))

    def __getitem__(self, index: Any) -> Proxy:
        if type(index) is int and self.is_pair:
            return (self.values, self.indices)[index]
        return getitem(self, index)


def _is_array(x: Any) -> bool:
    if isinstance(x, Proxy):
        return x._argument_kind() != "int"
    return hasattr(x, "shape") and not as_number(x)


def _extreme(name: str, is_torch: bool | None, input: Any, *rest: Any, **named: Any) -> Proxy:
    if is_torch is None:
        is_named = "dim" in named or "keepdim" in named
        is_torch = is_named or (input._tape.is_torch and "axis" not in named)
    if is_torch and _is_array(other := named.get("other", rest[0] if rest else None)):
        return record(f"{name}imum", input, other)
    x, (axes, keeps) = _along(name, input, rest, named)
    if axes is None or len(axes) != 1:
        return record(name, x, parameter=(axes, keeps))
    return Ranked(name, x, (axes, keeps, is_torch), is_torch)


for _name in "max", "min":
    spelled_apart(_name)(functools.partial(_extreme, _name))


@spelled("topk")
def _topk(
    input: Proxy, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, axis: Any = None
) -> Proxy:
    return Ranked("topk", input, (*integers((either(axis, dim), k)), bool(largest)), True)


@spelled("take_along_axis take_along_dim")
def _take(input: Any, indices: Any, axis: Any = -1, *, dim: Any = None) -> Proxy:
    return record("take", input, indices, parameter=(operator.index(either(dim, axis)), True))


@spelled("gather")
def _gather(input: Any, dim: int, index: Any) -> Proxy:
    return record("take", input, index, parameter=(operator.index(dim), False))


@spelled("dot")
def _dot(input: Any, other: Any) -> Proxy:
    result = record("matmul", input, other)
    if isinstance(other, Proxy) and other.ndim > 2:
        raise unknown("dot with a batch of matrices")
    return result


@spelled("log_softmax")
def _log_softmax(input: Proxy, *rest: Any, _stacklevel: int = 0, **named: Any) -> Proxy:
    """The maximum is taken off first, as a large one would swallow the logarithm."""
    x, (axes, _) = _along("softmax", input, rest, named)
    if axes is None:
        raise TypeError("softmax needs dim in an epilogue function")
    x = x - record("max", x, parameter=(axes, True)).detach()
    return x - record("logsumexp", x, parameter=(axes, True))


spelled("softmax")(lambda *args, **kwargs: _log_softmax(*args, **kwargs).exp())


def _sum_of_squares(x: Proxy, along: Along) -> Proxy:
    size = abs(x)
    return record("sum", size * size, parameter=along)


def _root(squares: Proxy) -> Proxy:
    """As in torch, the gradient of a norm is 0 at 0."""
    return record("sqrt", squares, parameter=0)


@spelled_apart("var")
def _var(is_torch: bool | None, input: Proxy, *axis: Any, **named: Any) -> Proxy:
    """By default NumPy divides by the number of terms, and torch by one less."""
    if len(axis) > 1 or (axis and isinstance(axis[0], bool)):
        raise TypeError("in an epilogue function, var and std take all but the axis by keyword")
    if is_torch is None:
        is_torch = "dim" in named or input._tape.is_torch
    given = [named.pop(name, None) for name in ("ddof", "correction", "unbiased")]
    x, (axes, keeps) = _along("var", input, axis, named)
    squares = _sum_of_squares(x - record("mean", x, parameter=(axes, True)), (axes, keeps))
    count = math.prod(x.shape if axes is None else [x.shape[i] for i in axes])
    return squares / maximum(count - either(*given, is_torch) * constant(x, 1), constant(x, 0))


spelled_apart("std")(lambda *args, **kwargs: _root(_var(*args, **kwargs)))


@spelled("vector_norm")
def _vector_norm(x: Proxy, ord: Any = 2, *rest: Any, **named: Any) -> Proxy:
    x, along = _along("norm", x, rest, named)
    if (ord := float(ord)) == 2:
        return _root(_sum_of_squares(x, along))
    if math.isinf(ord):
        return record("max" if ord > 0 else "min", abs(x), parameter=along)
    if ord in (0, 1):
        return record("sum", abs(x) if ord else x.bool().float(), parameter=along)
    total = record("sum", record("power", abs(x), ord), parameter=along)
    return record("power", total, 1 / ord, parameter=0)


@spelled("norm")
def _norm(input: Proxy, ord: Any = None, *rest: Any, p: Any = None, **named: Any) -> Proxy:
    """With `ord` and two axes, it would be a norm of matrices."""
    if (order := either(ord, p)) is None or (isinstance(order, str) and order == "fro"):
        return _vector_norm(input, 2, *rest, **named)
    axes = _along("norm", input, rest, dict(named))[1][0]
    if isinstance(order, str) or (p is None and (len(axes) if axes else input.ndim) != 1):
        raise unknown("a norm of a matrix other than Frobenius's")
    return _vector_norm(input, order, *rest, **named)


@spelled("normalize")
def _normalize(input: Proxy, p: Any = 2, dim: int = 1, eps: Any = 1e-12, out: None = None) -> Proxy:
    return input / record("maximum", _vector_norm(input, p, dim, True), eps, parameter=1)


def _last_axes(x: Proxy, shape: Any) -> tuple[int, ...]:
    if x.shape[-len(shape := integers(shape)) :] != shape:
        raise ValueError(f"normalized_shape is {shape}, but the array has the shape {x.shape}")
    return tuple(range(-len(shape), 0))


@spelled("rms_norm")
def _rms_norm(input: Proxy, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Proxy:
    eps = float(np.finfo(name_of(input.dtype)).eps) if eps is None else eps
    x = input * ((input * input).mean(_last_axes(input, normalized_shape), True) + eps).rsqrt()
    return x if weight is None else record("multiply", x, weight)


@spelled("layer_norm")
def _layer_norm(
    input: Proxy, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Proxy:
    x = input - input.mean(_last_axes(input, normalized_shape), True)
    x = _rms_norm(x, normalized_shape, weight, eps)
    return x if bias is None else x + bias
