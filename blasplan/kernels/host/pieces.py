"""Cutting a step into pieces, so that NumPy's temporaries stay small and in the cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.views import Shape, View, Views, ceil_div
from .memory import Array

PIECE = 1 << 17  # elements
PROMOTED_K = 4096  # the most of a sum that is left to BLAS in float32


class Piece(NamedTuple):
    start: Shape
    shape: Shape

    def view(self, view: View) -> View:
        """The view that begins at this piece."""
        if not any(self.start):
            return view
        moved = sum([i * stride for i, stride in zip(self.start, view.strides, strict=True)])
        return view._replace(offset=view.offset + moved)

    def views(self, views: Views) -> Views:
        return {role: self.view(v) for role, v in views.items()} if any(self.start) else views

    def of(self, array: Array) -> Array:
        """This piece of an array that may have extent 1 along any axis."""
        cuts = zip(self.start, self.shape, array.shape, strict=True)
        return array[tuple([slice(i, i + n) if whole > 1 else slice(1) for i, n, whole in cuts])]


def cut(shape: Shape, axes: Sequence[int], size: int | None = None) -> Iterator[Piece]:
    """Pieces of at most `size` elements, as far as cutting `axes`, in that order, can make them."""
    steps, rest, size = list(shape), math.prod(shape), size or PIECE
    if rest <= size:
        yield Piece((0,) * len(shape), shape)
        return
    for axis in axes:
        rest //= shape[axis]
        steps[axis] = ceil_div(shape[axis], ceil_div(shape[axis], max(1, size // rest)))
        if rest <= size:
            break
    for start in itertools.product(*map(range, [0] * len(shape), shape, steps)):
        ends = zip(start, steps, shape, strict=True)
        yield Piece(start, tuple([min(step, n - i) for i, step, n in ends]))


def pieces(shape: Shape, lead: View, kept: int = 0) -> Iterator[Piece]:
    """Pieces that lie close together in `lead`, and have all of the last `kept` axes."""
    axes = sorted(range(len(shape) - kept), key=lambda axis: -abs(lead.strides[axis]))
    return cut(shape, axes)
