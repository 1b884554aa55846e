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
    for count in 1, 10:
        with pytest.raises(bp.UnsupportedError, match="immutable"):
            bp.einsum(",".join(["ij"] * count) + "->ij", *[x] * count, out=x)
