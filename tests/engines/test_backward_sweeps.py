"""The sweeps of a backward pass, against float64."""

from types import SimpleNamespace

import numpy as np
import pytest

from blasplan.arrays import backward
from blasplan.core.dtypes import BF16, F32, I64
from blasplan.core.views import Layout
from blasplan.operands.libraries import HOST

from .. import reference as ref
from .test_tiled_kernels import GENERATIONS, faults_of

# Rows that one warp takes and that a block takes, aligned and not.
CASES = [
    ((70, 1024), "bfloat16"),
    ((9, 8200), "float16"),
    ((37, 2051), "float32"),
    ((5, 1), "float64"),
]


def close(lib, found, expected, size):
    error = ref.TERM_ERROR["f64" if found.dtype == np.float64 else "f32"] * size
    ref.assert_within(lib.host(found), expected, error)


@pytest.mark.parametrize(("activation", "case"), [*zip(ref.ACTIVATIONS, CASES, strict=True)])
def test_back_through_a_gate(engine, activation, case):
    rng, ((rows, columns), dtype) = np.random.default_rng(0), case
    grad, z = ref.random(rng, (rows, columns), dtype), ref.random(rng, (rows, 2 * columns), dtype)
    found = backward.before_gate(engine.array(grad), engine.array(z), activation)
    gate, up = np.split(ref.wide(z), 2, -1)
    slope = gate > 0 if activation == "relu" else ref.derivative(activation, gate)
    expected = np.hstack([slope * up, ref.ACTIVATIONS[activation](gate)]) * np.tile(
        ref.wide(grad), 2
    )
    ref.assert_within(engine.host(found), expected, 1e-10 if dtype == "float64" else 1e-6)


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_weighing_rows(engine, shape, dtype, is_ragged):
    rng, end = np.random.default_rng(1), shape[0] - 3 * is_ragged
    values = [ref.random(rng, x, dtype) for x in (shape, shape, (shape[0], 1))]
    for x in values:
        x[end:] = np.nan
    grad, rows, alpha = map(engine.array, values)
    dots, weighted = engine.poisoned(alpha.shape, dtype), engine.poisoned(shape, dtype)
    offsets = engine.array(np.array([1, end], "int32")) if is_ragged else None
    backward.weigh(grad, rows, alpha, offsets, dots, weighted)
    x, a, weights = (np.nan_to_num(ref.wide(x)) for x in values)
    close(engine, grad, x * weights, np.abs(x * weights))
    close(engine, weighted, a * weights, np.abs(a * weights))
    close(engine, dots, (x * a).sum(1, keepdims=True), np.abs(x * a).sum(1, keepdims=True))


def test_without_groups_no_row_is_weighed(engine):
    grad, rows, weighted = (engine.poisoned((5, 8), "float32") for _ in range(3))
    alpha, dots = (engine.poisoned((5, 1), "float32") for _ in range(2))
    offsets = engine.array(np.full(3, 5, "int32"))[1:1]  # between numbers that own every row
    backward.weigh(grad, rows, alpha, offsets, dots, weighted)
    assert not any(engine.host(x).any() for x in (grad, dots, weighted))


@pytest.mark.parametrize(
    ("shape", "dtype"), [*CASES, ((1020, 300), "complex64"), ((20011, 8), "float32")]
)
def test_rows_are_added_in_the_order_given(engine, shape, dtype):
    rng, count = np.random.default_rng(2), shape[0] // 4 + 3
    x, index = ref.random(rng, shape, dtype), rng.integers(-1, count + 1, shape[0])
    index[rng.random(shape[0]) < 0.3] = count // 2
    order = np.argsort(index, kind="stable")
    bounds = np.searchsorted(index[order], np.arange(count + 1))
    expected = np.zeros((count + 2, shape[1]), "float32" if x.itemsize == 2 else dtype)
    for row, target in zip(x, index, strict=True):
        expected[target] += row.astype(expected.dtype)
    for found in (
        backward.add_indexed_rows(engine.array(x), engine.array(index), count),
        backward.add_rows(*map(engine.array, (x, order, bounds))),
    ):
        assert engine.host(found).tobytes() == expected[:count].astype(x.dtype).tobytes()


@pytest.mark.parametrize("capability", GENERATIONS, ids=str)
def test_the_kernels_compile_without_spills(capability):
    def matrix(columns, dtype=BF16):
        return Layout(dtype, (4096, columns), (columns, 1))

    def reading(arrays):
        return SimpleNamespace(arrays=arrays, device=HOST)

    x, column, index = matrix(8192), matrix(1, F32), Layout(I64, (4096,), (1,))
    arrays = {"a": x, "b": x, "c": column, "a_sum": column, "out": x, "aux": x}
    steps = [
        *backward._weigh(reading(arrays | {"offsets": index}), None)[1:],
        *backward._add_indexed(reading({"a": x, "a_index": index}), 1000)[1:],
        *backward._ungate(reading({"a": x, "b": matrix(16384)}), "gelu_erf")[1:],
    ]
    for step in steps:
        assert faults_of(step.launch().source, capability) == []
