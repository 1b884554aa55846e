"""Arrays in awkward layouts, with guard bytes all around their elements."""

import numpy as np

from .backends import NumPy
from .reference import random

GUARD = 256  # bytes
POISON = 0xFF  # a NaN in every floating type


class Placed:
    """`values` in the memory of `lib`, at these strides and this many elements off alignment."""

    def __init__(self, lib, values, strides, shift=0):
        self.lib, size = lib, values.dtype.itemsize
        reach = [s * (n - 1) for s, n in zip(strides, values.shape, strict=True) if n]
        below, above = -sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + 1
        offset = GUARD // size + shift + below
        self._layout = values.dtype.name, offset, values.shape, strides
        self._before = np.full((offset + above) * size + GUARD, POISON, np.uint8)
        view = self._view(self._before)
        view[...] = values
        self.values = view.copy()  # a zero stride repeats some of them
        self._raw = lib.upload(self._before)
        self.array = lib.strided(self._raw, *self._layout)

    def _view(self, raw):
        return NumPy().strided(raw, *self._layout)

    def read(self):
        """The elements now. Every other byte must be as it was."""
        after = self.lib.host(self._raw)
        found = self._view(after).copy()
        self._view(after)[...] = self._view(self._before)
        assert np.array_equal(after, self._before), "bytes outside the array were written"
        return found

    def assert_untouched(self):
        assert np.array_equal(self.lib.host(self._raw), self._before), "an input was written"


def dense_strides(shape, order=None, pads=None, step=1):
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(1, shape[axis] + (pads[axis] if pads else 0))
    return strides


def place(draw, lib, values, *, written=False, tidy=0.5):
    """Lay `values` out at random; with probability `tidy`, as an allocator would."""
    shape, rank = values.shape, values.ndim
    if not written and draw.random() < 0.15:  # as `expand` and `broadcast_to` give
        chances = [0.7] * (rank - 2) + [0.2] * min(rank, 2)
        own = [1 if draw.random() < x else n for x, n in zip(chances, shape, strict=True)]
        strides = [s * (n > 1) for s, n in zip(dense_strides(own), own, strict=True)]
        return Placed(lib, values, strides)
    if draw.random() < tidy:
        return Placed(lib, values, dense_strides(shape))
    order = list(range(rank))
    if draw.random() < 0.25:
        draw.shuffle(order)
    elif draw.random() < 0.5:
        order[-2:] = order[-2:][::-1]
    pads = [draw.choice([0, 0, 0, 1, 8, -n % 8]) for n in shape]
    strides = dense_strides(shape, order, pads, draw.choice([1, 1, 1, 1, 1, 2]))
    for axis, extent in enumerate(shape):
        if extent == 1:
            strides[axis] = draw.choice([0, 1, 77])
        elif not written and draw.random() < 0.06:
            strides[axis] = 0
        elif lib.negative_strides and draw.random() < 0.08:
            strides[axis] *= -1
    return Placed(lib, values, strides, draw.choice([0, 0, 1, 2, 4]))


class Maker:
    """Makes `Placed` arrays, C-contiguous by default: seeded inputs, and poisoned outputs."""

    def __init__(self, lib, seed=0):
        self.lib, self.rng = lib, np.random.default_rng(seed)

    def of(self, values, strides=None, shift=0):
        strides = dense_strides(values.shape) if strides is None else strides
        return Placed(self.lib, values, strides, shift)

    def random(self, shape, dtype="float32", strides=None, shift=0):
        return self.of(random(self.rng, shape, dtype), strides, shift)

    def poisoned(self, shape, dtype="float32", strides=None, shift=0):
        return self.of(NumPy().poisoned(shape, dtype), strides, shift)
