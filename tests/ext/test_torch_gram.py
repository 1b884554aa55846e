"""Gram products of tensors: through autograd and the compiler, and as the policy estimates them."""

import pytest

import blasplan as bp
from blasplan.frontend import estimates

from ..torch_helpers import assert_same_gradients, compiled, tensors, torch
from .small_models import blasplan_torch


@pytest.mark.parametrize(
    "ours",
    [
        lambda x: bp.matmul(x, x.mH),
        lambda x: bp.matmul(x, bp.batched_adjoint(x)),
        lambda x: bp.einsum("bik,bjk->bij", x, x.conj()),
    ],
    ids=["lazy", "wrapper", "einsum"],
)
@pytest.mark.parametrize("is_compiled, dtype", [(False, "complex128"), (True, "float64")])
def test_gradients(torch_lib, taking, gram_products, ours, is_compiled, dtype):
    inputs = tensors(torch_lib, dtype, (2, 70, 9))
    assert_same_gradients(compiled(ours) if is_compiled else ours, lambda x: x @ x.mH, inputs)
    assert gram_products


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "product", [lambda x, y: x @ y.T, lambda x, y: torch.einsum("ik,jk->ij", x, y)]
)
def test_the_policy_estimates_a_gram_product(modelled, gram_products, product, is_compiled):
    def run(x, y):
        with blasplan_torch.enabled():
            return product(x[:70], x[:70] if y is None else y[:70])

    for cached in estimates._product_times, estimates._contraction_times:
        cached.cache_clear()
    x, y, run = torch.randn(80, 40), torch.randn(80, 40), compiled(run) if is_compiled else run
    run(x, y)
    run(x, x[1:])
    assert not gram_products
    torch.testing.assert_close(run(x, None), x[:70] @ x[:70].T)
    assert any(p.may_unfuse for p in gram_products)  # as only a GPU's are
