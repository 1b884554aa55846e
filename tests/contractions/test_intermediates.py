"""An intermediate has the range and the digits that the result needs."""

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref

# Subscripts, and each operand's shape and size. The result fits float16, but a part of it does not.
RANGES = {
    "a sum of one operand": ("ti,i->", [((4096, 4), 60), ((4,), 1e-3)]),
    "a chain that rises": ("ij,jk,kl->il", [((9, 64), 200), ((64, 40), 200), ((40, 8), 1e-4)]),
    "a chain that falls": ("ij,jk,kl->il", [((9, 4), 2e-4), ((4, 40), 2e-4), ((40, 8), 3e4)]),
    "a factor on the terms": ("ik,k,kj->ij", [((70, 48), 900), ((48,), 900), ((48, 70), 2e-4)]),
    "a factor on the result": ("ik,kj,j->ij", [((70, 48), 900), ((48, 70), 900), ((70,), 2e-4)]),
    "factors alone": ("i,i,i,i->i", [((9,), 900), ((9,), 900), ((9,), 900), ((9,), 2e-5)]),
}


def positive(shapes_and_sizes, dtype):
    rng = np.random.default_rng(0)
    return [(size * rng.uniform(0.5, 1, shape)).astype(dtype) for shape, size in shapes_and_sizes]


def assert_relative(found, subscripts, operands, error):
    expected = np.einsum(subscripts, *map(ref.wide, operands))
    ref.assert_within(np.asarray(found), expected, error * expected)


@pytest.mark.parametrize("name", RANGES)
def test_float16_keeps_what_the_result_can_hold(lib, name):
    subscripts, operands = RANGES[name][0], positive(RANGES[name][1], "float16")
    found = lib.host(bp.einsum(subscripts, *map(lib.array, operands), optimize=False))
    assert found.dtype == np.float16
    assert_relative(found, subscripts, operands, 2.0**-10)


@pytest.mark.parametrize("name", RANGES)
def test_likewise_in_jax(jax_lib, name):
    subscripts, operands = RANGES[name][0], positive(RANGES[name][1], "float16")
    found = bp.einsum(subscripts, *map(jax_lib.array, operands), optimize=False)
    assert_relative(found, subscripts, operands, 2.0**-10)


@pytest.mark.parametrize("name", RANGES)
def test_likewise_under_autograd(torch_lib, name):
    subscripts, operands = RANGES[name][0], positive(RANGES[name][1], "float16")
    leaves = [torch_lib.array(x).clone().requires_grad_() for x in operands]
    found = bp.einsum(subscripts, *leaves, optimize=False)
    assert_relative(torch_lib.host(found), subscripts, operands, 2.0**-10)


@pytest.mark.parametrize("name", RANGES)
@pytest.mark.parametrize(
    ("dtype", "options", "error"),
    [
        ("float16", {"out_dtype": "float32"}, 2.0**-17),
        ("bfloat16", {"out_dtype": "float32"}, 2.0**-17),
        ("float32", {"out_dtype": "float64", "compute": "f64"}, 2.0**-45),
        ("float32", {"compute": "f64"}, 2.0**-45),
    ],
)
def test_a_wider_result_or_compute_widens_the_intermediates(engine, name, dtype, options, error):
    subscripts, operands = RANGES[name][0], positive(RANGES[name][1], ref.np_dtype(dtype))
    found = bp.einsum(subscripts, *map(engine.array, operands), optimize=False, **options)
    assert_relative(engine.host(found), subscripts, operands, error)


def test_a_chain_in_bfloat16_can_be_given_float32_intermediates(engine):
    subscripts, sizes = RANGES["a chain that rises"]
    operands = positive(sizes, ref.np_dtype("bfloat16"))
    found = bp.einsum(subscripts, *map(engine.array, operands), optimize=False, compute="f32")
    assert_relative(engine.host(found), subscripts, operands, 2.0**-17)
