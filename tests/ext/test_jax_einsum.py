"""`einsum` on JAX arrays: eagerly, and under jit, grad and vmap."""

from functools import partial

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..contractions.random_contractions import assert_right

jax = pytest.importorskip("jax")

CASES = [
    ("fij,fj,fkj->fik", [(2, 3, 4), (2, 4), (2, 5, 4)]),
    ("iji,xj->i", [(3, 2, 3), (4, 2)]),
    ("...i,...ij,jk->...k", [(1, 3), (2, 2, 3, 4), (4, 2)]),
]
each_case = pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=[x for x, _ in CASES])


def values(shapes, dtypes):
    rng = np.random.default_rng(0)
    return [ref.random(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=False)]


@each_case
def test_eager_and_jit(jax_lib, subscripts, shapes):
    given = values(shapes, ["float32"] * 3)
    arrays, function = list(map(jax_lib.array, given)), partial(bp.einsum, subscripts)
    for each in function, jax.jit(function), jax.jit(bp.plan_einsum(subscripts, *arrays)):
        found = each(*arrays)
        assert found.devices() == {jax_lib.place}
        assert_right(np.asarray(found), subscripts, given)


@each_case
def test_gradients_of_a_mapped_function_are_jaxs(jax_lib, subscripts, shapes):
    given = values([(*shapes[0], 3), *shapes[1:]], ["complex128", "float64", "complex128"])

    def gradients(einsum):
        def loss(*arrays):
            mapped = jax.vmap(partial(einsum, subscripts), (-1, None, None)[: len(arrays)])
            return abs(mapped(*arrays)).sum()

        return jax.jit(jax.grad(loss, range(len(given))))(*map(jax_lib.array, given))

    with jax.enable_x64(True):
        for found, expected in zip(gradients(bp.einsum), gradients(jax.numpy.einsum), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12, strict=True)


def test_a_transpose_ahead_of_it_becomes_strides(jax_lib):
    a, b = values([(4, 3), (4, 5)], ["float32"] * 2)
    function = jax.jit(lambda a, b: bp.einsum("ij,jk", a.T, b))
    assert "transpose(" not in function.lower(a, b).compile().as_text()
    assert_right(np.asarray(function(a, b)), "ji,jk", [a, b])


def test_out_is_refused(jax_lib):
    x = jax_lib.array(np.eye(2), "float32")
    for count in 1, 20:
        with pytest.raises(bp.UnsupportedError, match="immutable"):
            bp.einsum(",".join(["ij"] * count) + "->ij", *[x] * count, out=x)


@pytest.mark.parametrize(
    "rows, product, is_eager",
    [
        (41, lambda x, y: bp.matmul(x, bp.transpose(y)), True),
        (51, lambda x, y: bp.matmul(x, bp.transpose(y)), False),
        (61, lambda x, y: bp.matmul(x, y.T), False),
        (71, partial(bp.einsum, "ik,jk->ij"), True),
        (81, partial(bp.einsum, "ik,jk->ij"), False),
    ],
)
def test_one_array_twice_is_a_gram_product(jax_lib, gram_products, rows, product, is_eager):
    given = values([(rows, 90)] * 2, ["float32"] * 2)
    (x, y), wrap = map(jax_lib.array, given), (lambda f: f) if is_eager else jax.jit
    ref.assert_product(np.asarray(wrap(product)(x, y)), given[0], given[1].T)
    assert not gram_products
    ref.assert_product(np.asarray(wrap(lambda x: product(x, x))(x)), given[0], given[0].T)
    assert gram_products
    slope = jax.grad(lambda x: product(x, x).sum())(x)
    ref.assert_product(np.asarray(slope), np.full((rows, rows), 2, "float32"), given[0])


def test_a_plan_for_one_array_takes_two(jax_lib):
    given = values([(41, 90)] * 2, ["float32"] * 2)
    x, y = map(jax_lib.array, given)
    plan = bp.plan_matmul(x, bp.transpose(x))
    assert plan._compiled.problem.shares_operands
    ref.assert_product(np.asarray(plan(x, bp.transpose(y))), given[0], given[1].T)


@pytest.mark.parametrize("max_workspace", [None, 1500])
def test_an_update_and_a_wrapper_under_every_transform(jax_lib, max_workspace):
    given = values([(9, 3, 4), (9, 5, 4), (5, 6), (2,), (), (6, 1)], ["complex128"] * 6)

    def ours(x, y, z, alpha, beta, c):
        update = {"alpha": alpha, "beta": beta, "c": c, "max_workspace": max_workspace}
        return bp.einsum("bij,bjk,kl->bli", x, bp.batched_adjoint(y), z, **update)

    def jaxs(x, y, z, alpha, beta, c):
        return alpha * jax.numpy.einsum("bij,bkj,kl->bli", x, y.conj(), z) + beta * c

    def results(function):
        arrays, mapped = (
            list(map(jax_lib.array, given)),
            jax.vmap(function, (None,) * 3 + (0, None, None)),
        )
        gradients = jax.jit(jax.grad(lambda *x: abs(mapped(*x)).sum(), range(6)))(*arrays)
        return function(*arrays[:3], 2j, -0.5, given[5]), *gradients

    with jax.enable_x64(True):
        for found, expected in zip(results(ours), results(jaxs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10, strict=True)


def test_a_beta_of_zero_does_not_read_c(jax_lib):
    x, nans = (jax_lib.array(np.full((3, 3), value), "float32") for value in (1, np.nan))
    for beta in 0, 0 * x[0, 0]:
        np.testing.assert_array_equal(bp.einsum("ij,jk", x, x, c=nans, beta=beta), 3)


def test_xla_is_asked_for_bounded_scratch(jax_lib):
    def scratch(n, **options):
        x, w = (jax.ShapeDtypeStruct((n,) * rank, "float32") for rank in (4, 2))
        function = jax.jit(partial(bp.einsum, "pi,qj,pqrs,rk,sl->ijkl", **options))
        return function.lower(w, w, x, w, w).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16, max_workspace=1 << 16) <= 2 << 16 < scratch(16)
    assert scratch(200) < 1 << 30


def test_max_workspace_cannot_bound_many_operands(jax_lib):
    x = jax_lib.array(np.eye(2), "float32")
    with pytest.raises(bp.UnsupportedError, match="max_workspace"):
        bp.einsum(",".join(["ij"] * 20) + "->ij", *[x] * 20, max_workspace=1 << 20)
