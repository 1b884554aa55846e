"""No route loses digits as K grows. The terms are positive, so that no errors cancel."""

import itertools

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import np_dtype
from ..layouts import Maker
from ..packed_weights import plan_of

K = (1 << 18) + 72
# Of the sum. Tensor cores truncate as they add, even in the few thousand terms between promotions.
ERROR = {"float32": 3e-5, "bfloat16": 2e-4}
every_type = pytest.mark.parametrize("dtype", ERROR)
both_kinds = pytest.mark.parametrize("is_constant", [False, True], ids=["random", "constant"])


def terms(count, dtype, is_constant, k=K):
    """Equal terms are the worst: each is rounded the same way."""
    values = np.random.default_rng(count).uniform(0.1, 1, (count, 1 if is_constant else k))
    return np.broadcast_to(values, (count, k)).astype(np_dtype(dtype), order="C")


def assert_exact(found, expected, dtype):
    ref.assert_within(found, expected, ERROR[dtype] * expected)


@every_type
@both_kinds
@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_invariant": True},
        {"max_workspace": 0},
        {"strategy": "ordered"},
        {"strategy": "medium"},
        {},
    ],
    ids=str,
)
def test_a_product(engine, dtype, is_constant, arguments):
    if not engine.on_gpu and arguments.keys() <= {"max_workspace"}:
        arguments = {"strategy": "split_k"}  # the host's one call is NumPy's own
    a, b = terms(16, dtype, is_constant), terms(24, dtype, is_constant)
    out = Maker(engine).poisoned((16, 24), "float32")
    bp.matmul(engine.array(a), bp.transpose(engine.array(b)), out=out.array, **arguments)
    assert_exact(out.read(), ref.wide(a) @ ref.wide(b).T, dtype)


@both_kinds
@pytest.mark.parametrize("variant", ["mma 64x128x1", "wgmma 128x256x1", "wgmma 64x64x2 in 2 parts"])
def test_the_dense_gemm(engine, is_constant, variant):
    a, b = terms(16, "bfloat16", is_constant), terms(24, "bfloat16", is_constant)
    left, right = engine.array(a), bp.transpose(engine.array(b))
    out = Maker(engine).poisoned((16, 24), "float32")
    plan_of(left, right, variant, "dense", out=out.array)(left, right, out=out.array)
    assert_exact(out.read(), ref.wide(a) @ ref.wide(b).T, "bfloat16")


@every_type
@both_kinds
def test_groups_along_k(engine, dtype, is_constant):
    a, b, ends = terms(16, dtype, is_constant), terms(24, dtype, is_constant), [0, 900, 20_001, K]
    out = Maker(engine).poisoned((3, 16, 24), "float32")
    offsets = engine.array(ends[1:], "int32")
    bp.matmul(engine.array(a), bp.transpose(engine.array(b)), offsets=offsets, out=out.array)
    parts = [slice(*pair) for pair in itertools.pairwise(ends)]
    expected = np.stack([ref.wide(a[:, part]) @ ref.wide(b[:, part]).T for part in parts])
    assert_exact(out.read(), expected, dtype)


@every_type
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_packed_weights(engine, dtype, rows):
    k = 1 << 17
    a, codes = terms(rows, dtype, True, k), np.full((16, k), 3, np.int8)
    out = Maker(engine).poisoned((rows, 16), "float32")
    bp.matmul(engine.array(a), bp.transpose(engine.array(codes)), out=out.array, strategy="tiled")
    assert_exact(out.read(), ref.wide(a) @ ref.wide(codes).T, dtype)


@every_type
@both_kinds
def test_the_sums_of_the_operands(engine, dtype, is_constant):
    a, b = terms(16, dtype, is_constant), terms(24, dtype, is_constant)
    a_sum, b_sum = (Maker(engine).poisoned((n,), "float32") for n in (16, 24))
    for sums in {"a_sum": a_sum.array}, {"b_sum": b_sum.array}:
        bp.matmul(bp.transpose(engine.array(a.T.copy())), engine.array(b.T.copy()), **sums)
    assert_exact(a_sum.read(), ref.wide(a).sum(1), "float32")
    assert_exact(b_sum.read(), ref.wide(b).sum(1), "float32")


def test_a_pass_that_sums_much_for_each_of_many_results(engine):
    row = terms(1 << 17, "float32", True, 1)[:, 0]
    expanded = engine.strided(
        engine.upload(row.view(np.uint8)), "float32", 0, (4096, 1 << 17), (0, 1)
    )
    assert_exact(engine.host(bp.einsum("kn->n", expanded)), 4096 * ref.wide(row), "float32")


def test_an_infinity_survives_promotion(engine):
    a, b = terms(16, "float32", True, 2000), terms(24, "float32", True, 2000)
    a[3, 5] = np.inf
    found = engine.host(bp.matmul(engine.array(a), engine.array(b).T, strategy="ordered"))
    assert np.isposinf(found[3]).all() and np.isfinite(np.delete(found, 3, 0)).all()
