"""Layers of experts and their pieces, with ids that name no expert, against float64."""

import random

import numpy as np

import blasplan as bp
from blasplan.arrays import routing

from . import layouts
from . import reference as ref

# The ids' shape and type, and the experts. A warp sorts them, a small block, a large one, a
# cluster, or two launches; and there are several ranges of keys from 255 experts on.
ROUTINGS = [
    ((1, 8), "int64", 128),
    ((8, 4), "int32", 600),
    ((3, 7), "uint8", 3),
    ((37, 3), "int8", 5),
    ((64, 8), "uint8", 255),
    ((171, 3), "int32", 254),
    ((512, 8), "int64", 256),
    ((4097, 1), "int64", 1),
    ((4096, 8), "int64", 128),
    ((1500, 6), "uint32", 8192),
    ((2731, 10), "int64", 600),
    ((22001, 3), "int64", 384),
    ((5, 2), "int64", 0),
]
# The tokens, their choices and the columns; and the types of the rows and of the weights.
SUMS = [
    ((1, 8, 2048), "bfloat16", "float32"),
    ((170, 10, 264), "float16", "float16"),
    ((33, 17, 77), "float32", "float64"),
    ((300, 1, 1), "bfloat16", None),
    ((9, 2, 6), "float64", "bfloat16"),
]
# The tokens, their choices, the experts and the widths K, H and N; and more of `Layer`'s arguments.
LAYERS = [
    ((1, 8, 128, 64, 32, 64), "bfloat16"),
    ((150, 3, 5, 128, 64, 72), "bfloat16"),
    ((23, 2, 4, 128, 128, 64), "bfloat16", "silu", True, "Q4_0"),
    ((19, 4, 3, 17, 9, 5), "float32", "gelu", False),
]


def random_ids(rng, shape, dtype, count):
    """A fifth name no expert, some only by their high bits. Tokens repeat some of the rest."""
    info = np.iinfo(dtype)
    bad = [-1, count, info.min, info.max, 1 << 32, -(1 << 32) + 1, 1 << 31, 256, 1 << 16]
    bad = np.array([x for x in bad if info.min <= x <= info.max and not 0 <= x < count], dtype)
    good = (count * rng.random(shape) ** 2).astype(dtype)
    return np.where(rng.random(shape) < 0.2, rng.choice(bad, shape), good)


def check_routing(lib, shape, dtype, count):
    ids = random_ids(np.random.default_rng(count), shape, dtype, count)
    found = routing.route(layouts.place(random.Random(shape[0]), lib, ids).array, count)
    offsets, tokens, order, places = map(lib.host, found)
    keys = [x if 0 <= x < count else count for x in ids.ravel().tolist()]
    expected = sorted(range(ids.size), key=keys.__getitem__)
    rows = {position: row for row, position in enumerate(expected) if keys[position] < count}
    assert offsets.tolist() == np.bincount(keys, minlength=count + 1).cumsum()[:-1].tolist()
    assert tokens.tolist() == [position // shape[1] for position in expected]
    assert order.tolist() == [*rows, *[-1] * (ids.size - len(rows))]
    assert places.shape == shape
    assert places.ravel().tolist() == [rows.get(position, -1) for position in range(ids.size)]


def check_sum(lib, shape, dtype, weights_dtype):
    rng, (tokens, choices, columns), count = np.random.default_rng(0), shape, 50
    x = ref.random(rng, (count, columns), dtype)
    index = random_ids(rng, (tokens, choices), "int32", count)
    index[index == 0], x[0] = -1, np.nan  # which the kernel reads in place of a missing row
    is_row = (index >= 0) & (index < count)
    weights, given = np.ones(index.shape), None
    if weights_dtype:
        weights = ref.random(rng, index.shape, weights_dtype)
        weights[~is_row] = np.nan
        given = layouts.place(random.Random(tokens), lib, weights).array
    found = routing.sum_rows(lib.array(x), lib.array(index), given)
    terms = ref.wide(weights)[..., None] * ref.wide(x)[np.where(is_row, index, 0)]
    terms[~is_row] = 0
    error = ref.TERM_ERROR["f64" if dtype == "float64" else "f32"] * np.abs(terms).sum(1)
    ref.assert_within(lib.host(found), terms.sum(1), error)


class Layer:
    """Random arguments of `experts`. The weight of an id that names no expert is NaN."""

    def __init__(self, sizes, dtype, activation="silu", gated=True, scheme=None, ids="int64"):
        rng, (t, choices, count, k, h, n) = np.random.default_rng(sum(sizes)), sizes
        self.options, self.dtype = {"activation": activation, "gated": gated}, dtype
        shapes = (t, k), (count, h * (1 + gated), k), (count, n, h)
        self.x, *self.matrices = [ref.random(rng, shape, dtype) for shape in shapes]
        self.ids = random_ids(rng, (t, choices), ids, count)
        self.is_expert = (self.ids >= 0) & (self.ids.astype(float) < count)
        self.weights = ref.random(rng, (t, choices), "float64" if dtype == "float64" else "float32")
        self.weights[~self.is_expert] = np.nan
        self.scheme = scheme and getattr(bp.schemes, scheme)
        if scheme:
            self.matrices = [bp.quantize(w, self.scheme) for w in self.matrices]

    def arrays(self, lib):
        def upload(w):
            if not self.scheme:
                return lib.array(w)
            return bp.Quantized(lib.array(w.values), lib.array(w.scales), w.scheme, dtype=w.dtype)

        x, ids, weights = map(lib.array, (self.x, self.ids, self.weights))
        return x, *map(upload, self.matrices), ids, weights

    def run(self, *arrays):
        return bp.experts(*arrays, **self.options)

    def wide(self):
        """`x`, the numbers that the two weights stand for, and the routing weights."""
        matrices = [
            bp.dequantize(w.to(dtype="float64")) if self.scheme else w for w in self.matrices
        ]
        return [ref.wide(array) for array in (self.x, *matrices, self.weights)]

    def _terms(self, x, w_in, w_out, weights):
        """For each id that names an expert: its token, its term, and that term's error."""
        name, mode = self.options["activation"], "f64" if self.dtype == "float64" else "f32"
        # A product may round the numbers that a packed weight stands for.
        unit = ref.TERM_ERROR[mode] + (ref.rounding(self.dtype, 1) if self.scheme else 0)
        for token, choice in np.argwhere(self.is_expert):
            first, second = (w[self.ids[token, choice]] for w in (w_in, w_out))
            z, error = first @ x[token], unit * (np.abs(first) @ np.abs(x[token]))
            if self.options["gated"]:
                (z, up), (error, up_error) = np.split(z, 2), np.split(error, 2)
            else:
                up, up_error = 1, 0
            gate, error = ref.ACTIVATIONS[name](z), 1.2 * error
            h, error = gate * up, error * (np.abs(up) + up_error) + np.abs(gate) * up_error
            error += ref.rounding(self.dtype, np.abs(h) + error)
            row, error = second @ h, np.abs(second) @ (error + unit * np.abs(h))
            error += ref.rounding(self.dtype, np.abs(row) + error) + unit * np.abs(row)
            yield token, weights[token, choice] * row, abs(weights[token, choice]) * error

    def expected(self, *arrays):
        """And its error, for arrays as `wide` gives them."""
        total, errors = np.zeros((2, len(self.x), self.matrices[1].shape[1]))
        for token, term, error in self._terms(*arrays):
            total[token] += term
            errors[token] += error
        return total, errors

    def check(self, found):
        assert found.dtype == self.x.dtype
        ref.assert_within(found, *self.expected(*self.wide()))

    def gradients(self, grad):
        """Of the arrays that `wide` gives, by hand."""
        arrays, name = self.wide(), self.options["activation"]
        (x, w_in, w_out, weights), found = arrays, [np.zeros_like(array) for array in arrays]
        for token, choice in np.argwhere(self.is_expert):
            expert, weight = self.ids[token, choice], weights[token, choice]
            z = w_in[expert] @ x[token]
            z, up = np.split(z, 2) if self.options["gated"] else (z, 1)
            gate, back = ref.ACTIVATIONS[name](z), grad[token] @ w_out[expert]
            halves = [back * up * ref.derivative(name, z), back * gate]
            before = weight * np.concatenate(halves[: 1 + self.options["gated"]])
            found[0][token] += before @ w_in[expert]
            found[1][expert] += np.outer(before, x[token])
            found[2][expert] += weight * np.outer(grad[token], gate * up)
            found[3][token, choice] = back @ (gate * up)
        return found

    def check_gradients(self, found, grad):
        """None stands for one that was not asked for. Those of what no id names are exactly 0."""
        limit = {"float64": 1e-9, "float32": 2.0**-17, "bfloat16": 2.0**-6}[self.dtype]
        for each, expected in zip(found, self.gradients(ref.wide(grad)), strict=True):
            if each is not None:
                error = limit * np.abs(expected).max(initial=0) * (expected != 0)
                ref.assert_within(each, expected, error)
