"""What a backward pass needs of an array library."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import BY_NAME, DType, name_of
from ...core.views import Shape
from ...functions.backward.sweeps import ALTERNATE

Window = dict[int, tuple[Any, int, int]]  # for some axes: a start, a length and a step
Form = tuple[Shape, str]  # a shape and the name of a type


class Library(NamedTuple):
    """Its arrays also have `shape`, `dtype`, `reshape`, `sum` and `conj`.

    Attributes:
        module: With NumPy's `clip`, `flip` and `moveaxis`.
        fused: Runs a call with a function, given its arguments and the forms of its results. With
            a split, it joins the first two of those as `halves_of` says.
        backward: Given the arguments of a call without a function, the gradient of its result, and
            a type for some of them, gives the gradients of those by name.
        is_plain: Whether an operand is an array.
        dequantize: One that is not.
        zeros: Of a form, on the device of an array, and laid out as that is if it has this shape.
        add: To a window of its first argument. It gives the sum, and may work in place.
        loop: Given count, step and state, does `state = step(i, state)` for each i below the count.
        scatter: Given values, their indices along an axis, that axis and its new length. It drops
            those that are out of range, and leaves zeros between the others.
    """

    module: Any
    fused: Callable[[dict[str, Any], Sequence[Form], str | None], list[Any]]
    backward: Callable[[dict[str, Any], Any, dict[str, str]], dict[str, Any]]
    is_plain: Callable[[Any], bool]
    dequantize: Callable[[Any], Any]
    zeros: Callable[[Form, Any], Any]
    cast: Callable[[Any, str], Any]
    window: Callable[[Any, Window], Any]
    add: Callable[[Any, Window, Any], Any]
    loop: Callable[[int, Callable[[Any, Any], Any], Any], Any]
    scatter: Callable[[Any, Any, int, int], Any]


def halves_of(columns: int, split: str) -> tuple[slice, slice]:
    if split == ALTERNATE:
        return slice(0, None, 2), slice(1, None, 2)
    return slice(columns // 2), slice(columns // 2, None)


def shape_in(window: Window, shape: Shape) -> Shape:
    return tuple([window[axis][1] if axis in window else n for axis, n in enumerate(shape)])


@functools.lru_cache(maxsize=64)
def typed(dtype: Any) -> DType:
    """Of a library's own."""
    return BY_NAME[name_of(dtype)]
