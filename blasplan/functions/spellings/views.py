"""Indexing, new axes, transposes, and splitting into parts."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from ...core.errors import Refusal, UnsupportedError
from ..proxy import METHODS, NUMPY, TORCH, Proxy
from ..traced import ALL
from .elementwise import refused
from .keywords import either, integers, spelled, spelled_apart


def _view(name: str, x: Proxy, parameter: Any) -> Proxy:
    view = x._tape.add((name, (x._node,), parameter))
    x._is_shared = view._is_shared = True
    return view


def _entry(entry: Any) -> Any:
    if type(entry) is slice:
        start, stop, step = entry.start, entry.stop, entry.step
        return (
            start if start is None else operator.index(start),
            stop if stop is None else operator.index(stop),
            step if step is None else operator.index(step),
        )
    if entry is None or entry is ...:
        return entry and "..."
    if entry._argument_kind() == "int" if isinstance(entry, Proxy) else _is_integer(entry):
        return operator.index(entry)
    raise TypeError(
        "indexing in an epilogue function takes None, ..., slices and integers; for an array use "
        "take_along_axis or where"
    )


def _is_integer(x: Any) -> bool:
    return hasattr(x, "__index__") and not (isinstance(x, bool) or hasattr(x, "__len__"))


@spelled("__getitem__", METHODS)
def getitem(x: Proxy, index: Any) -> Proxy:
    return _view("index", x, tuple(map(_entry, index if type(index) is tuple else (index,))))


@spelled("unsqueeze expand_dims")
def _unsqueeze(input: Proxy, axis: Any = None, *, dim: Any = None) -> Proxy:
    return _view("unsqueeze", input, operator.index(either(axis, dim)))


@spelled("squeeze")
def _squeeze(input: Proxy, axis: Any = None, *, dim: Any = None) -> Proxy:
    axes = either(axis, dim)
    return _view("squeeze", input, None if axes is None else integers(axes))


@spelled("swapaxes swapdims")
def _swapaxes(input: Proxy, dim0: int, dim1: int) -> Proxy:
    return _view("swapaxes", input, integers((dim0, dim1)))


@spelled("permute permute_dims t")
def _permute(input: Proxy, *order: Any, axes: Any = None, dims: Any = None) -> Proxy:
    axes = either(axes, dims, order[0] if len(order) == 1 else order or None)
    return _view("transpose", input, None if axes is None else integers(axes))


@spelled_apart("transpose")
def _transpose(is_torch: bool | None, input: Proxy, *order: Any, **named: Any) -> Proxy:
    if is_torch is None:
        is_torch = input._tape.is_torch and len(order) + len(named) == 2
    return (_swapaxes if is_torch else _permute)(input, *order, **named)


@spelled("reshape view")
def _reshape(input: Proxy, *shape: Any) -> Proxy:
    wanted, own = integers(shape[0] if len(shape) == 1 else shape), input.shape
    rest = math.prod(own) // (-math.prod(wanted) or 1)
    wanted = tuple([rest if n == -1 else n for n in wanted])
    if [n for n in wanted if n != 1] != [n for n in own if n != 1]:
        raise UnsupportedError(
            Refusal.EPILOGUE,
            f"reshape in an epilogue function only adds and drops axes of length 1, so {own} "
            f"cannot become {wanted}",
        )
    return _view("index", _squeeze(input), tuple([None if n == 1 else ALL for n in wanted]))


def _parts(x: Proxy, axis: int, ends: Sequence[int]) -> tuple[Proxy, ...]:
    """Those before, between and after `ends`."""
    before, after = ((ALL,) * axis, ()) if axis >= 0 else (("...",), (ALL,) * (-1 - axis))
    cuts = zip((None, *ends), (*ends, None), strict=True)
    return tuple([_view("index", x, (*before, (*cut, None), *after)) for cut in cuts])


@spelled("chunk")
def _chunk(input: Proxy, chunks: int, dim: int = 0) -> tuple[Proxy, ...]:
    dim, chunks = integers((dim, chunks))
    if chunks == 2:
        return _view("half", input, (dim, 0)), _view("half", input, (dim, 1))
    if chunks < 1 or input.shape[dim] % chunks:
        raise ValueError(f"an axis of length {input.shape[dim]} has no {chunks} equal parts")
    return _parts(input, dim, [input.shape[dim] // chunks * i for i in range(1, chunks)])


@spelled("split", NUMPY)
@spelled("array_split tensor_split")
def _sections(input: Proxy, indices_or_sections: Any, axis: Any = 0, *, dim: Any = None) -> Any:
    axis = operator.index(either(dim, axis))
    if isinstance(indices_or_sections, tuple | list):
        return _parts(input, axis, integers(indices_or_sections))
    return _chunk(input, indices_or_sections, axis)


@spelled("split", METHODS, TORCH)
def _split(input: Proxy, split_size_or_sections: Any, dim: int = 0) -> tuple[Proxy, ...]:
    sizes, extent = integers(split_size_or_sections), input.shape[dim]
    if not isinstance(split_size_or_sections, tuple | list):
        return _parts(input, dim, range(sizes[0], extent, sizes[0]))
    if sum(sizes) != extent:
        raise ValueError(f"split has the sizes {sizes}, but the axis has the length {extent}")
    return _parts(input, dim, [sum(sizes[:i]) for i in range(1, len(sizes))])


@spelled("glu")
def _glu(input: Proxy, dim: int = -1) -> Proxy:
    first, second = _chunk(input, 2, dim)
    return first * second.sigmoid()


METHODS |= {
    "T": property(_permute),
    "mT": property(lambda x: _swapaxes(x, -1, -2)),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "__iter__": refused("iteration"),
    "__setitem__": refused("assignment to an index"),
}
