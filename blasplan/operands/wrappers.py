"""Lazy transposes and adjoints."""

from collections.abc import Sequence
from typing import Any, overload

from .extensions import load_if_jax
from .foreign import export
from .hooks import Packed, compose, peel, stored, unwrap_op
from .libraries import library_of
from .tracing import untraced


class Oriented:
    """`parent` with its last two axes transposed, conjugated or both. Nothing is copied."""

    __slots__ = ("flag", "parent")

    def __init__(self, flag: str, parent: Any) -> None:
        self.flag = flag
        self.parent = parent

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self)

    @property
    def ndim(self) -> int:
        return _rank(self.parent)

    @property
    def dtype(self) -> Any:
        return _dtype(self)

    def __repr__(self) -> str:
        return f"<{type(self.parent).__name__} as {self.flag!r}: {self.shape} {self.dtype}>"


@unwrap_op.register
def unwrap_oriented(x: Oriented) -> tuple[str, Any]:
    return x.flag, x.parent


def _contents(x: Any) -> Any:
    storage = stored(x)
    if isinstance(storage, Packed):
        return storage
    array = storage.array
    if hasattr(array, "shape"):
        return array
    if library := library_of(type(array)):
        return library.view(array)
    exported = export(array, "the wrapped array")
    return exported.view if exported else array


@untraced
def _shape(x: Any) -> tuple[int, ...]:
    flag, parent = peel(x)
    contents = _contents(parent)
    if not hasattr(contents, "shape"):
        raise TypeError(f"a {type(parent).__name__} is not an array, so it cannot be wrapped")
    shape = tuple(contents.shape)
    return (*shape[:-2], *shape[:-3:-1]) if flag in "TC" else shape


@untraced
def _dtype(x: Any) -> Any:
    return _contents(peel(x)[1]).dtype


def shape_of(x: Any) -> tuple[int, ...]:
    """Of any operand. A compiler can follow this for its own arrays, wrapped or not."""
    if type(x) is not Oriented:
        return tuple(x.shape) if hasattr(x, "shape") else _shape(x)
    shape = shape_of(x.parent)
    return (*shape[:-2], *shape[:-3:-1]) if x.flag in "TC" else shape


def _rank(x: Any) -> int:
    return x.ndim if hasattr(x, "ndim") else len(_shape(x))


def _wrap(x: Any, flag: str, name: str, batched: bool) -> Oriented:
    rank = _rank(x)
    if rank < 2 or (rank > 2 and not batched):
        for_vector = "for a vector x, pass x.conj()" if flag == "C" else "a vector needs no wrapper"
        fix = f"use batched_{name}" if rank > 2 else for_vector
        raise ValueError(f"{name} needs a matrix, but the array has rank {rank}; {fix}")
    if type(x) is Oriented:
        return Oriented(compose(flag, x.flag), x.parent)
    load_if_jax(x)
    return Oriented(flag, x)


@overload
def transpose(x: Any, axes: None = None) -> Oriented: ...
@overload
def transpose(x: Any, axes: Sequence[int]) -> Any: ...
def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """The transpose of a matrix, as an operand.

    With `axes`, as opt_einsum calls it, it is the array's own view with its axes in that order.
    """
    if axes is None:
        return _wrap(x, "T", "transpose", False)
    if not hasattr(x, "transpose"):
        raise TypeError(f"a {type(x).__name__} cannot permute its axes; use einsum's subscripts")
    return x.permute(tuple(axes)) if hasattr(x, "permute") else x.transpose(tuple(axes))


def adjoint(x: Any) -> Oriented:
    """The conjugate transpose of a matrix, as an operand."""
    return _wrap(x, "C", "adjoint", False)


def batched_transpose(x: Any) -> Oriented:
    """`x` with its last two axes exchanged, as an operand."""
    return _wrap(x, "T", "transpose", True)


def batched_adjoint(x: Any) -> Oriented:
    """`x` conjugated, with its last two axes exchanged, as an operand."""
    return _wrap(x, "C", "adjoint", True)
