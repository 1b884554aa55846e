"""Random contractions in random layouts, and their check against NumPy in float64."""

import ml_dtypes
import numpy as np

import blasplan as bp

from .. import reference as ref
from ..backends import NumPy, np_dtype
from ..layouts import place

TYPES = ["float32"] * 3 + ["float64", "float16", "bfloat16", "complex64", "complex128"]


def assert_right(found, subscripts, values, alpha=1, plus=0):
    """Each operand may cost a rounding, in its own type or the result's, and so may the result."""
    wide = [ref.wide(x) for x in values]
    expected = alpha * np.einsum(subscripts, *wide, optimize="greedy") + plus
    sizes = abs(alpha) * np.einsum(subscripts, *map(abs, wide), optimize="greedy") + abs(plus)
    limits = ml_dtypes.finfo(found.dtype)
    term = ref.TERM_ERROR["f64" if limits.bits == 64 else "f32"]
    narrowest = max(float(ml_dtypes.finfo(x.dtype).eps) for x in (*values, found))
    allowed = (term + len(values) * narrowest) * sizes + 64 * float(limits.smallest_subnormal)
    assert found.shape == expected.shape
    assert np.all(abs(ref.wide(found) - expected) <= allowed), subscripts


def random_subscripts(draw, count, extents=(1, 2, 2, 3, 4, 5, 8)):
    """And shapes for them: with repeats, ellipses, extents that broadcast, and an empty one."""
    sizes = {label: draw.choice(extents) for label in draw.sample("abcdijXY", draw.randint(1, 6))}
    if draw.random() < 0.03:
        sizes[draw.choice(list(sizes))] = 0
    hidden = [draw.choice(extents[:4]) for _ in range(draw.choice([0, 0, 0, 1, 2]))]
    terms, shapes = [], []
    for _ in range(count):
        labels = draw.sample(list(sizes), min(len(sizes), draw.choice([0, 1, 2, 2, 3, 3, 4, 4])))
        if labels and draw.random() < 0.1:
            labels.insert(draw.randrange(len(labels)), draw.choice(labels))
        own = {label: 1 if draw.random() < 0.06 else n for label, n in sizes.items()}
        shape = [own[label] for label in labels]
        if hidden and draw.random() < 0.7:
            at = draw.randint(0, len(labels))
            labels.insert(at, "...")
            shape[at:at] = [draw.choice([n, n, 1]) for n in hidden[draw.randint(0, 1) :]]
        terms.append("".join(labels))
        shapes.append(tuple(shape))
    text = ",".join(terms)
    if draw.random() < 0.85:
        result = [label for label in sizes if label in text and draw.random() < 0.55]
        result += ["..."] * ("..." in text)
        draw.shuffle(result)
        text += "->" + "".join(result)
    return text, shapes


class RandomContraction:
    def __init__(self, draw, lib, subscripts=None, shapes=None, dtype=None, tidy=0.5):
        if subscripts is None:
            subscripts, shapes = random_subscripts(draw, draw.choice([1, 2, 2, 2, 3, 3, 4, 5]))
        self.lib, self.subscripts = lib, subscripts
        rng = np.random.default_rng(draw.getrandbits(32))
        dtypes = [dtype or draw.choice(TYPES)] * len(shapes)
        if dtype is None and len(shapes) > 1 and draw.random() < 0.2:
            dtypes[draw.randrange(len(shapes))] = draw.choice(TYPES)
        self.operands = [
            place(draw, lib, ref.random(rng, shape, name), tidy=tidy)
            for shape, name in zip(shapes, dtypes, strict=True)
        ]
        self.arrays = [x.array for x in self.operands]
        self.values = [x.values for x in self.operands]
        self.shape = np.einsum(
            subscripts, *[np.empty(x, bool) for x in shapes], optimize=True
        ).shape
        is_complex = any("complex" in name for name in dtypes)
        is_double = not {"float64", "complex128"}.isdisjoint(dtypes)
        mixed = [["float32", "float64"], ["complex64", "complex128"]][is_complex][is_double]
        self.dtype = dtypes[0] if len(set(dtypes)) == 1 else mixed
        self._draw, self._tidy = draw, tidy

    def poisoned(self):
        values = NumPy().poisoned(self.shape, self.dtype)
        return place(self._draw, self.lib, values, written=True, tidy=self._tidy)

    def random_update(self):
        """Some of alpha, beta and c, each in any form: numbers, and `Placed` arrays."""
        draw = self._draw
        rng = np.random.default_rng(draw.getrandbits(32))

        def array(shape, **more):
            return place(
                draw, self.lib, ref.random(rng, shape, self.dtype), tidy=self._tidy, **more
            )

        def broadcast():
            shape = [draw.choice([n, n, 1]) for n in self.shape]
            return array(shape[draw.choice([0, 0, 1]) :])

        number = complex(0.5, -2) if "complex" in self.dtype else -1.5
        update = {"alpha": draw.choice([None, number, number, array(()), broadcast()])}
        if draw.random() < 0.75:
            update["beta"] = draw.choice([None, 0.75, 0.75, array(())])
            update["c"] = draw.choice([broadcast(), array(self.shape), "out", "out"])
        if update.get("c") == "out":
            update["c"] = update["out"] = array(self.shape, written=True)
        return {name: x for name, x in update.items() if x is not None}

    def check(self, with_out, update={}, **options):  # noqa: B006
        arguments = {name: getattr(x, "array", x) for name, x in update.items()} | options
        given = {k: ref.wide(x.values) if hasattr(x, "values") else x for k, x in update.items()}
        if with_out or "out" in update:
            out = update.get("out") or self.poisoned()
            arguments["out"] = out.array
            assert bp.einsum(self.subscripts, *self.arrays, **arguments) is out.array
            found = out.read()
        else:
            result = bp.einsum(self.subscripts, *self.arrays, **arguments)
            assert is_contiguous(result)
            found = self.lib.host(result)
        assert found.dtype == np_dtype(self.dtype)
        plus = given.get("beta", 1) * given.get("c", 0)
        assert_right(found, self.subscripts, self.values, given.get("alpha", 1), plus)
        for operand in self.operands:
            operand.assert_untouched()


def is_contiguous(x):
    return x.is_contiguous() if hasattr(x, "is_contiguous") else x.flags.c_contiguous
