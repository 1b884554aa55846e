"""blasplan as a back end of opt_einsum, which also calls `tensordot` and `transpose`."""

import numpy as np
import opt_einsum
import pytest

import blasplan as bp

from ..layouts import Maker
from .random_contractions import assert_right

CASES = [
    ("pi,qj,pqrs,rk,sl->ijkl", [(4, 3), (4, 2), (4, 4, 5, 5), (5, 6), (5, 2)]),
    ("abk,kc->cba", [(2, 3, 4), (4, 5)]),
    ("bij,bjk,kk->kib", [(2, 3, 4), (2, 4, 5), (5, 5)]),
    ("i,i,j,k->kj", [(3,), (3,), (4,), (5,)]),
    ("αβ,βγ,γα->", [(2, 3), (3, 4), (4, 2)]),  # noqa: RUF001
]


@pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=[x for x, _ in CASES])
def test_contract_and_its_expressions(lib, subscripts, shapes, fresh_cache):
    make = Maker(lib)
    operands = [make.random(shape, "float64") for shape in shapes]
    arrays, values = [x.array for x in operands], [x.values for x in operands]
    expression = opt_einsum.contract_expression(subscripts, *shapes)
    constants = range(1, len(shapes))
    partly = opt_einsum.contract_expression(subscripts, shapes[0], *arrays[1:], constants=constants)
    plain = opt_einsum.parser.convert_to_valid_einsum_chars(subscripts)
    for found in (
        opt_einsum.contract(subscripts, *arrays, backend="blasplan"),
        expression(*arrays, backend="blasplan"),
        partly(arrays[0], backend="blasplan"),
    ):
        assert type(found) in (type(arrays[0]), np.float64)
        assert_right(lib.host(found), plain, values)
    assert bp.cache_info().misses
    if found.shape:
        out = make.poisoned(tuple(found.shape), "float64")
        assert (
            opt_einsum.contract(subscripts, *arrays, out=out.array, backend="blasplan") is out.array
        )
        assert_right(out.read(), plain, values)


@pytest.mark.parametrize("axes", [0, 1, 2, (1, 0), ([2, 0], [1, -1]), ((), ()), np.int64(1)])
def test_tensordot_is_numpys(axes):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 3, 3))
    expected = np.tensordot(a, b, axes)
    np.testing.assert_allclose(bp.tensordot(a, b, axes), expected, rtol=0, atol=1e-14)
    found = bp.tensordot(a, bp.batched_transpose(b.mT), axes, alpha=2)
    np.testing.assert_allclose(found, 2 * expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    "axes", [-1, 3, (0, 1), ([0, 0], [0, 0]), (2, 0), ([0], []), (1, 0), (0, 0, 0)]
)
def test_tensordot_refuses_axes_that_do_not_match(axes):
    with pytest.raises(ValueError):
        bp.tensordot(np.ones((2, 1)), np.ones((2, 3)), axes)


def test_transpose_with_axes_is_a_view_and_without_a_wrapper():
    x = np.ones((2, 3, 4))
    assert (view := bp.transpose(x, (2, 0, 1))).base is x and view.shape == (4, 2, 3)
    assert bp.unwrap_op(bp.transpose(x[0]))[0] == "T"
    with pytest.raises(TypeError, match="cannot permute"):
        bp.transpose(bp.transpose(x[0]), (1, 0))
