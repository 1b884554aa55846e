"""Epilogue functions that reduce, on numbers whose products are exact, and so are full of ties."""

import numpy as np

import blasplan as bp

from . import reference as ref
from .layouts import Maker
from .packed_weights import plan_of

E4M3 = "float8_e4m3fn"


class Reference(np.ndarray):
    """A float64 array with the methods that NumPy lacks."""

    def logsumexp(self, axis):
        shift = np.nan_to_num(np.fmax.reduce(np.asarray(self), axis, keepdims=True))
        return (shift + np.log(np.exp(self - shift).sum(axis, keepdims=True))).squeeze(axis)

    def topk(self, k, axis, largest=True):
        keys = np.where(np.isnan(self), -np.inf, np.clip(-self if largest else self, -1e300, 1e300))
        index = np.argsort(keys, axis, kind="stable").take(range(k), axis)
        return np.take_along_axis(self, index, axis), index


def taken(y, index, axis):
    if not isinstance(y, Reference):
        return np.take_along_axis(y, index, axis)
    is_inside = (-y.shape[axis] <= index) & (index < y.shape[axis])
    return np.where(is_inside, np.take_along_axis(y, index * is_inside, axis), np.nan)


def times(y, v, axis):
    return y @ v if axis == -1 else v.mT @ y


# Each gives some results of y along an axis. `index` and `v` suit that axis.
REDUCTIONS = {
    "extremes": lambda y, axis, index, v: (y.argmax(axis), y.max(axis), y.argmin(axis)),
    "sums": lambda y, axis, index, v: (y.sum(axis), y.logsumexp(axis), taken(y, index, axis)),
    "nearest": lambda y, axis, index, v: (y.argmin(axis),),
    "largest": lambda y, axis, index, v: tuple(y.topk(10, axis)),
    "smallest": lambda y, axis, index, v: (*y.topk(32, axis, largest=False), y.min(axis)),
    "vectors": lambda y, axis, index, v: (times(y, v, axis),),
    "stored": lambda y, axis, index, v: (times(y, v, axis), y.max(axis), y),
    "linear": lambda y, axis, index, v: (y.sum(axis), taken(y, index, axis), times(y, v, axis)),
}
ROWS, COLUMNS, BOTH = (-1,), (-2,), (-2, -1)


def whole_numbers(rng, shape, dtype):
    values = rng.integers(-3, 4, shape)
    return (values + 1j * rng.integers(-3, 4, shape) if "complex" in dtype else values).astype(
        ref.np_dtype(dtype)
    )


class Reducing:
    """`x @ w.T / 8` plus a number for each row and one for each column, some of them special."""

    def __init__(self, lib, name, axes, shape, dtypes, width=2, seed=0, **arguments):
        *batch, m, n, k = shape
        self.new, self.name, self.axes, self.arguments = Maker(lib, seed), name, axes, arguments
        rng, (left, right) = self.new.rng, [dtypes] * 2 if isinstance(dtypes, str) else dtypes
        self.a, self.b = whole_numbers(rng, (*batch, m, k), left), whole_numbers(rng, (n, k), right)
        self.z = ref.wide(self.a) @ ref.wide(self.b).T
        self.extras = [whole_numbers(rng, size, "float32") for size in ((m, 1), (n,))]
        if "complex" not in left:
            for x, count in zip(self.extras, (min(3, m - 1), seed % 4), strict=True):
                x[rng.permutation(len(x))[:count]] = np.reshape(
                    [-np.inf, np.inf, np.nan][:count], (-1, *x.shape[1:])
                )
        for axis in axes:
            length, lines = self.z.shape[axis], list(self.z.shape)
            lines[axis] = 1
            self.extras.append(rng.integers(-length - 2, length + 2, lines))
            self.extras.append(whole_numbers(rng, (length, width), "float32"))

    def function(self, z, rows, columns, *more):
        y = z / 8 + rows + columns
        each = zip(self.axes, more[::2], more[1::2], strict=True)
        return tuple(x for given in each for x in REDUCTIONS[self.name](y, *given))

    def plan(self, strategy, variant=None):
        self.inputs = [self.new.of(x) for x in (self.a, self.b, *self.extras)]
        a, b, *extras = (x.array for x in self.inputs)
        with np.errstate(all="ignore"):
            self.expected = self.function(self.z.view(Reference), *self.extras)
        is_double = self.a.dtype.name in ("float64", "complex128")
        types = {"i": "int64", "f": f"float{32 << is_double}", "c": f"complex{64 << is_double}"}
        self.outputs = [self.new.poisoned(x.shape, types[x.dtype.kind]) for x in self.expected]
        self.call = {"out": tuple(x.array for x in self.outputs), "epilogue_args": tuple(extras)}
        self.call |= {
            name: self.arguments[name] for name in {"offsets", "a_index"} & {*self.arguments}
        }
        self.operands = a, bp.batched_transpose(b)
        given = self.arguments | self.call | {"epilogue": self.function}
        return plan_of(*self.operands, variant, strategy, **given)

    def check(self, strategy, variant=None):
        """Into poisoned outputs. Returns the plan."""
        plan = self.plan(strategy, variant)
        plan(*self.operands, **self.call)
        for output, expected in zip(self.outputs, self.expected, strict=True):
            found = output.read()
            error = 0 if found.dtype.kind == "i" else 8 * np.finfo(found.dtype).eps
            np.testing.assert_allclose(found, np.asarray(expected), error, error)
        for x in self.inputs:
            x.assert_untouched()
        return plan


BF16 = "bfloat16"
# The strategy that fuses, the reductions and their axes, the extents, and the operands' types.
FUSED = [
    ("dense", "nearest", ROWS, (2, 300, 777, 128), BF16),
    ("dense", "extremes", COLUMNS, (1300, 70, 72), "float16"),
    ("dense", "sums", ROWS, (131, 2100, 384), BF16),
    ("dense", "largest", ROWS, (3, 9001, 64), BF16),
    ("dense", "smallest", ROWS, (140, 530, 64), BF16),
    ("dense", "stored", ROWS, (200, 600, 67), BF16),
    ("dense", "sums", BOTH, (150, 300, 64), BF16),
    ("split", "vectors", ROWS, (130, 700, 32), "float32"),
    ("split", "linear", ROWS, (70, 300, 128), "complex64"),
    ("split", "nearest", BOTH, (150, 300, 128), "float32"),
    ("double", "sums", ROWS, (70, 600, 20), "float64"),
    ("double", "largest", COLUMNS, (600, 70, 20), "float64"),
    ("block_scaled", "extremes", ROWS, (140, 600, 256), E4M3),
    ("tiled", "sums", ROWS, (5, 600, 256), (BF16, E4M3)),
    ("tiled", "nearest", ROWS, (100, 600, 256), (BF16, E4M3)),
    ("small", "extremes", ROWS, (500, 7, 9, 5), "float32"),
    ("small", "vectors", COLUMNS, (3000, 50, 3), "float32"),
    ("small", "largest", ROWS, (300, 5, 13, 8), BF16),
    ("medium", "sums", BOTH, (200, 33, 47, 40), BF16),
    ("medium", "largest", ROWS, (200, 48, 64, 100), "float32"),
]
