"""Forward-mode derivatives of products, beside torch's of the same formula in float64."""

import functools

import pytest

import blasplan as bp

from ..backends import backend
from ..torch_helpers import FUNCTIONS, compiled, refusal, tensors, torch
from .test_torch_ragged import ALL_CASES, CASES, functions

func, forward_ad = torch.func, torch.autograd.forward_ad
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-11, atol=1e-11)
CPU = backend("torch-cpu")


def by_duals(function, inputs, tangents):
    with forward_ad.dual_level():
        pairs = zip(inputs, tangents, strict=True)
        duals = [x if t is None else forward_ad.make_dual(x, t) for x, t in pairs]
        return tuple(forward_ad.unpack_dual(function(*duals)))


def tangents_for(inputs):
    torch.manual_seed(0)
    return tuple(torch.randn_like(x) for x in inputs)


@pytest.mark.parametrize(
    "case, dtype",
    [*[(case, "float64") for case in ALL_CASES], *[(case, "complex128") for case in CASES]],
)
def test_each_argument_alone_and_all_together(case, dtype):
    function, reference, inputs = functions(CPU, case, dtype)
    every = tangents_for(inputs)
    for tangents in every, *[[t if t is one else None for t in every] for one in every]:
        assert_close(by_duals(function, inputs, tangents), by_duals(reference, inputs, tangents))
    with torch.no_grad():
        assert_close(func.jvp(function, inputs, every), func.jvp(reference, inputs, every))


@pytest.mark.parametrize("case", ["experts", "columns", "sum", "scalars", "gated vector"])
def test_jacobians(torch_lib, case):
    function, reference, inputs = functions(torch_lib, case)
    every = tuple(range(len(inputs)))
    assert_close(func.jacfwd(function, every)(*inputs), func.jacfwd(reference, every)(*inputs))


@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("case", ["gathered", "gated vector", "scalars", "relu", "gelu"])
def test_second_derivatives_in_either_mode(case, outer, inner):
    function, reference, inputs = functions(CPU, case)
    every = tuple(range(len(inputs)))

    def hessian(f):
        return outer(inner(lambda *x: f(*x).sin().sum(), every), every)(*inputs)

    assert_close(hessian(function), hessian(reference))


def test_einsum_in_forward_mode_twice():
    inputs = tensors(CPU, "float64", (2, 3), (3,), (3, 2))

    def hessian(einsum):
        function = func.jacfwd(lambda *x: einsum("ij,j,jk", *x).sin().sum(), (0, 1, 2))
        return func.jacfwd(function, (0, 1, 2))(*inputs)

    assert_close(hessian(bp.einsum), hessian(torch.einsum))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_dual_gradient_through_an_ordinary_graph(activation):
    *inputs, grad = tensors(CPU, "float64", (3, 4), (4, 5), (3, 5))

    def tangent_of_gradient(y):
        return by_duals(lambda g: torch.autograd.grad(y, inputs, g)[1], [grad], [grad.cos()])

    z = torch.matmul(*inputs)
    assert_close(
        tangent_of_gradient(bp.matmul(*inputs, activation=activation)),
        tangent_of_gradient(z * z.sigmoid() if activation else z),
    )


def test_a_plan_under_every_transform(torch_lib):
    inputs = a, w, c, alpha, beta = tensors(torch_lib, "float64", (3, 4), (5, 4), (5,), (), ())
    plan = bp.plan_matmul(a, bp.transpose(w), c=c, alpha=alpha, beta=beta, activation="gelu")
    tangents, every = tangents_for(inputs), tuple(range(5))

    def function(a, w, c, alpha, beta):
        return plan(a, bp.transpose(w), c=c, alpha=alpha, beta=beta)

    def reference(a, w, c, alpha, beta):
        return FUNCTIONS["gelu"](alpha * a @ w.T + beta * c)

    for way in (
        lambda f: torch.autograd.grad(f(*inputs).sin().sum(), inputs),
        lambda f: by_duals(f, inputs, tangents),
        lambda f: func.jvp(f, inputs, tangents),
        lambda f: func.jacfwd(f, every)(*inputs),
        lambda f: func.hessian(lambda *x: f(*x).sin().sum(), (0, 3))(*inputs),
        lambda f: torch.vmap(f)(*[torch.stack([x, -x]) for x in inputs]),
    ):
        assert_close(way(function), way(reference))
    with pytest.raises(bp.PlanMismatchError):
        func.jacfwd(lambda a: function(a, *inputs[1:]))(a[:2])


@pytest.mark.parametrize("way", [by_duals, func.jvp])
def test_compiled(way):
    function, reference, inputs = functions(CPU, "gated vector")
    inputs = tuple(x.detach() for x in inputs)
    tangents = tangents_for(inputs)
    found = compiled(lambda *x: way(function, x, tangents))(*inputs)
    assert_close(found, way(reference, inputs, tangents))


@pytest.mark.parametrize("way", [by_duals, func.jvp])
def test_a_compiled_einsum(way):
    inputs = tensors(CPU, "float64", (2, 3), (3, 4), requires_grad=False)
    tangents, einsum = tangents_for(inputs), functools.partial(bp.einsum, "ij,jk")
    found = compiled(lambda *x: way(einsum, x, tangents), fullgraph=way is func.jvp)(*inputs)
    assert_close(found, way(torch.matmul, inputs, tangents))


def test_terms_that_leave_the_range_of_float16_and_cancel(torch_lib):
    a, b = (torch.full((8, 8), 16.0, device=torch_lib.device).half() for _ in range(2))
    found = func.jvp(bp.matmul, (a, b), (64 * a, -63 * b))[1]
    assert torch.equal(found, torch.full_like(a, 8 * 16 * 16))


def test_beside_a_quantized_operand(torch_lib):
    x, w = tensors(torch_lib, "float64", (3, 32), (5, 32), requires_grad=False)
    q, (tangent,) = bp.quantize(w, bp.schemes.INT8_ROW), tangents_for([x])
    found = by_duals(lambda x: bp.matmul(x, bp.transpose(q)), [x], [tangent])[1]
    assert_close(found, tangent @ bp.dequantize(q).T)


def test_a_tangent_is_never_dropped():
    (x,) = tensors(CPU, "float32", (32, 32), requires_grad=False)
    q = bp.quantize(x, bp.schemes.INT8_ROW)

    def with_scales(scales):
        return bp.matmul(x, bp.transpose(bp.Quantized(q.values, scales, q.scheme, dtype=x.dtype)))

    for function, moving in (
        (lambda a: bp.matmul(a, x, out=torch.empty_like(x)), x),
        (lambda a: bp.quantize(a, bp.schemes.INT8_ROW).scales, x),
        (with_scales, q.scales),
    ):
        assert refusal(by_duals, function, [moving], [moving]) is bp.Refusal.GRADIENT
    assert refusal(func.jacfwd(with_scales), q.scales) is bp.Refusal.GRADIENT
    with forward_ad.dual_level():
        out = bp.matmul(x, x, out=torch.empty_like(x))
    assert torch.equal(out, bp.matmul(x, x))
