"""Random epilogue functions, on random products. The reference is the function on float64 arrays.

Operands and arguments are small multiples of 1/4, so z is exact in any order of summation. Only
exact values are compared or ranked, which gives many ties and no chance disagreement.
"""

import random

import numpy as np

import blasplan as bp

from . import reference as ref
from .backends import np_dtype
from .layouts import place

# Each takes two values and a number. The exact ones keep to a few bits.
EXACT = [
    lambda x, y, s: x + y,
    lambda x, y, s: y - 2 * x,
    lambda x, y, s: abs(x) - s,
    lambda x, y, s: np.maximum(x, y),
    lambda x, y, s: np.minimum(-x, s),
    lambda x, y, s: np.clip(x, -1.5, s),
    lambda x, y, s: np.where(x > y, x, s),
    lambda x, y, s: np.where((x <= s) & ~(y == 0) | (x != y), -x, y),
    lambda x, y, s: (x >= y) * s + np.floor(x),
    lambda x, y, s: x % 1.5 + np.sign(y),
    lambda x, y, s: x.astype(np.int32) // 2 + y,
]
SMOOTH = [
    lambda x, y, s: x * np.tanh(y),
    lambda x, y, s: np.exp(-abs(x) * s) + y,
    lambda x, y, s: np.log1p(abs(x)) - np.log(1 + y**2),
    lambda x, y, s: np.sqrt(x * x + s),
    lambda x, y, s: np.sin(x) + np.cos(y * s),
    lambda x, y, s: x / (1 + abs(y)),
    lambda x, y, s: (1 + abs(x)) ** -s,
    lambda x, y, s: x / (1 + np.exp(-x)),
    lambda x, y, s: np.logaddexp(x, y),
]
REDUCTIONS = {
    "sum": lambda x, axis, keeps: x.sum(axis, keepdims=keeps) / 8,
    "mean": lambda x, axis, keeps: np.mean(x, axis=axis, keepdims=keeps),
    "max": lambda x, axis, keeps: np.max(x, axis, keepdims=keeps),
    "min": lambda x, axis, keeps: np.amin(x, axis, keepdims=keeps),
    "logsumexp": lambda x, axis, keeps: np.logaddexp.reduce(x, axis, keepdims=keeps),
    "norm": lambda x, axis, keeps: np.linalg.norm(x, axis=axis, keepdims=keeps),
}
_EXTENTS = 1, 2, 3, 8, 16, 33, 64, 70, 136


def quarters(rng, shape, dtype="float64"):
    return np.array(rng.integers(-4, 5, shape) / 4).astype(np_dtype(dtype))


class RandomFunctionProblem:
    def __init__(self, seed, lib, dtypes=("float32", "float64", "bfloat16", "float16")):
        self.draw, self.rng, self.lib = random.Random(seed), np.random.default_rng(seed), lib
        self.dtype = self.draw.choice(dtypes)
        self._product()
        self.extras, self.steps, self.ends = [], [], []
        self._function()

    def _array(self, values):
        """It in the library's memory, and in float64."""
        placed = place(self.draw, self.lib, values, tidy=0.7)
        found = placed.values
        return placed.array, found if found.dtype.kind in "biu" else ref.wide(found)

    def _product(self):
        draw, rng = self.draw, self.rng
        m, n, k = draw.choice(_EXTENTS), 2 * draw.choice(_EXTENTS), draw.choice([0, 1, 8, 24, 64])
        form = draw.choice(["plain"] * 4 + ["batch", "batch", "rows", "columns", "sum", "gathered"])
        shapes, indices = {"a": (m, k), "b": (k, n)}, {}
        if form == "batch":
            shapes = {"a": (draw.choice([1, 3]), m, k), "b": (*draw.choice([(), (2, 1)]), k, n)}
        elif form == "gathered":
            shapes["a"], indices = (5, k), {"a_index": rng.integers(0, 5, m)}
        elif form != "plain":
            name, total = {"rows": ("b", m), "columns": ("a", n), "sum": (None, k)}[form]
            shapes |= {name: (3, *shapes[name])} if name else {}
            indices = {"offsets": np.sort(rng.integers(0, total + 1, 3))}
        shapes |= {"bias": (n,)} if draw.random() < 0.2 else {}
        shapes |= {"c": (m, n)} if draw.random() < 0.2 else {}
        both = {x: self._array(quarters(rng, shape, self.dtype)) for x, shape in shapes.items()}
        both |= {name: (self.lib.array(x), x) for name, x in indices.items()}
        options = draw.choice([{}] * 4 + [{"alpha": 0.5}, {"activation": "relu"}])
        options = options | ({"gated": True} if "activation" in options and k <= 8 else {})
        self.arguments, wide = ({name: x[i] for name, x in both.items()} | options for i in (0, 1))
        self.a, self.b = self.arguments.pop("a"), self.arguments.pop("b")
        self.z = bp.matmul(wide.pop("a"), wide.pop("b"), **wide)

    def _extra(self, values):
        self.extras.append(self._array(values) if isinstance(values, np.ndarray) else (values,) * 2)
        return len(self.extras) - 1

    def _term(self, shape):
        """Gives a function of the arguments, whose value broadcasts to `shape`."""
        draw, dtype = self.draw, self.draw.choice([self.dtype, "float32", "int32", "int64"])
        if len(self.extras) > 8:
            return lambda extras: 0.75
        own = draw.choice([shape[-1:], shape[-2:-1], shape[-2:], shape, ()])
        if draw.random() < 0.2:
            i, own = self._extra(draw.choice([-1, 0.25, 2])), ()
        else:
            i = self._extra(quarters(self.rng, own, dtype))
        is_column = len(own) == 1 and own != shape[-1:]
        return lambda extras: extras[i][:, None] if is_column else extras[i]

    def _function(self):
        draw, shape = self.draw, self.z.shape
        self.halves = (
            draw.choice([None, None, None, "halves", "alternate"]) if shape[-1] % 2 == 0 else None
        )
        self.shift = self._term(shape) if draw.random() < 0.4 else lambda extras: 0
        shape = (*shape[:-1], shape[-1] // 2) if self.halves else shape
        exact = [True, True]  # for each value so far
        for _ in range(draw.randrange(5)):
            i, j, number = (
                draw.randrange(len(exact)),
                draw.randrange(len(exact)),
                draw.choice([0.5, 1.25]),
            )
            other, is_exact = (lambda values, extras, j=j: values[j]), exact[j]
            if draw.random() < 0.4:
                term = self._term(shape)
                other, is_exact = (lambda values, extras, term=term: term(extras)), True
            elif draw.random() < 0.3:
                name, axis = draw.choice(list(REDUCTIONS)), draw.choice([-1, -1, -2])
                is_exact &= name in ("max", "min")

                def other(values, extras, j=j, name=name, axis=axis):
                    return REDUCTIONS[name](values[j], axis, True)

            is_exact &= exact[i] and draw.random() < 0.6
            self.steps.append((draw.choice(EXACT if is_exact else SMOOTH), i, other, number))
            exact.append(is_exact)
        for count in range(draw.choice([1, 1, 2, 3])):
            i = draw.randrange(len(exact)) if count else len(exact) - 1
            self.ends.append((self._end(shape, exact[i]), i))

    def _end(self, shape, is_exact):
        draw, axis, keeps = self.draw, self.draw.choice([-1, -1, -2]), self.draw.random() < 0.3
        kind = draw.choice(
            ["whole"] * 3
            + ["reduced"] * 3
            + ["take", "matmul", "all"]
            + ["ranked", "count"] * is_exact
        )
        if kind == "reduced":
            reduce = draw.choice(list(REDUCTIONS.values()))
            return lambda x, extras: reduce(x, axis, keeps)
        if kind == "take":
            own = (*shape[:axis], 1, *shape[len(shape) + axis + 1 :])
            i = self._extra(self.rng.integers(-shape[axis], shape[axis], own))
            return lambda x, extras: np.take_along_axis(x, extras[i], axis)
        if kind == "matmul":
            width = draw.choice([(), (1,), (3,), (40,)])
            own = (shape[axis], *width) if axis == -1 else (*width, shape[axis])
            i = self._extra(quarters(self.rng, own, self.dtype) / 4)
            return lambda x, extras: x @ extras[i] if axis == -1 else extras[i] @ x
        return {
            "whole": lambda x, extras: x,
            "all": lambda x, extras: np.max(x, axis).mean(),
            "ranked": lambda x, extras: (np.argmax if keeps else np.argmin)(x, axis),
            "count": lambda x, extras: (x > 0).sum(axis),
        }[kind]

    def function(self, z, *extras):
        z = z + self.shift(extras)
        n = z.shape[-1] // 2
        values = {
            None: lambda: [z, z * 0.5],
            "halves": lambda: [z[..., :n], z[..., n:]],
            "alternate": lambda: [z[..., 1::2], z[..., ::2]],
        }[self.halves]()
        for operation, i, other, number in self.steps:
            y = other(values, extras)
            values.append(operation(values[i], y + 0.0, number) + 0 * values[i])
        results = tuple([end(values[i], extras) for end, i in self.ends])
        return results if len(results) > 1 else results[0]

    @property
    def call(self):
        return self.arguments | {
            "epilogue": self.function,
            "epilogue_args": [x for x, _ in self.extras],
        }

    @property
    def expected(self):
        return as_tuple(self.function(self.z, *[x for _, x in self.extras]))

    def verify(self, results):
        found = [self.lib.host(x) for x in as_tuple(results)]
        assert_close(found, self.expected)
        return found

    def check(self, **more):
        """Into new arrays, and into poisoned ones that lie anyhow."""
        found = self.verify(bp.matmul(self.a, self.b, **self.call, **more))
        outs = [place(self.draw, self.lib, poison(x), written=True) for x in found]
        out = tuple([x.array for x in outs]) if len(outs) > 1 else outs[0].array
        assert bp.matmul(self.a, self.b, out=out, **self.call, **more) is out
        assert_close([x.read() for x in outs], self.expected)


def poison(like):
    return np.full((*like.shape, like.itemsize), 0xFF, np.uint8).view(like.dtype)[..., 0]


def as_tuple(x):
    return tuple(x) if isinstance(x, tuple) else (x,)


def assert_close(results, expected, tolerance=2e-5):
    """Integers must be equal. Others may be off by that share of the largest, and one rounding."""
    assert len(results) == len(expected)
    for found, wanted in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
        assert found.shape == wanted.shape
        if found.dtype.kind in "biu":
            assert wanted.dtype.kind in "biu"
            np.testing.assert_array_equal(found, wanted)
            continue
        wanted, is_finite = ref.wide(wanted), np.isfinite(wanted)
        np.testing.assert_array_equal(ref.wide(found)[~is_finite], wanted[~is_finite])
        found, wanted = found[is_finite], wanted[is_finite]
        share = tolerance * (2.0**-29 if found.dtype in (np.float64, np.complex128) else 1)
        bound = share * (1 + np.abs(wanted).max(initial=0))
        ref.assert_within(found, wanted, bound)
