"""Autograd through blasplan, in eager mode."""

import numpy as np
import pytest

import blasplan as bp

from ..reference import assert_product
from ..torch_helpers import FUNCTIONS, Flipped, assert_same_gradients, compiled, tensors, torch

gradcheck = torch.autograd.gradcheck

SHAPES = [
    ((3, 4), (4, 2)),
    ((2, 3, 4), (2, 4, 2)),
    ((2, 3, 4), (4, 2)),
    ((3, 4), (2, 4, 2)),
    ((2, 1, 3, 2), (3, 2, 2)),
    ((1, 3, 2), (2, 2, 1)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((4,), (4,)),
    ((2, 3, 0), (0, 2)),
    ((0, 3, 4), (4, 2)),
]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_gradcheck_with_broadcasting(torch_lib, dtype, left, right):
    shape = np.matmul(np.zeros(left), np.zeros(right)).shape
    inputs = tensors(torch_lib, dtype, left, right, shape, shape[-1:])
    alpha, beta = (0.5 + 2j, 1j - 1) if dtype == "complex128" else (0.5, -2)

    def scaled(a, b, c, bias):
        return bp.matmul(a, b, c=c, bias=bias, alpha=alpha, beta=beta)

    def plain(a, b, c, bias):
        return bp.matmul(a, b, c=c, bias=bias)

    assert gradcheck(scaled, inputs, fast_mode=True)
    assert gradcheck(plain, inputs, fast_mode=True)
    assert_same_gradients(plain, lambda a, b, c, bias: a @ b + c + bias, inputs)


WRAPPERS = {
    "transpose": (bp.batched_transpose, lambda x: x.mT),
    "adjoint": (bp.batched_adjoint, lambda x: x.mH),
    "conjugate": (lambda x: bp.batched_transpose(bp.batched_adjoint(x)), lambda x: x.conj()),
    "native": (lambda x: x.mH, lambda x: x.mH),
    "stranger": (Flipped, lambda x: x.mT),
}


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_gradients_through_wrappers(torch_lib, name, dtype, planned):
    wrap, native = WRAPPERS[name]
    inputs = a, b, bias = tensors(torch_lib, dtype, (2, 3, 3), (3, 3), (3,))
    call = bp.plan_matmul(wrap(a), wrap(b), bias=bias) if planned else bp.matmul

    def product(a, b, bias):
        return call(wrap(a), wrap(b), bias=bias)

    assert gradcheck(product, inputs, fast_mode=True)
    assert_same_gradients(product, lambda a, b, bias: native(a) @ native(b) + bias, inputs)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("bias_shape", [(), (5,), (2, 1, 5), (3, 1), (2, 3, 5)])
def test_gradients_of_fused_activations(torch_lib, activation, bias_shape, planned):
    inputs = a, b, bias = tensors(torch_lib, "float64", (2, 3, 4), (2, 4, 5), bias_shape)
    plan = bp.plan_matmul(a, b, bias=bias, activation=activation)

    def product(a, b, bias):
        if planned:
            return plan(a, b, bias=bias)
        return bp.matmul(a, b, bias=bias, activation=activation)

    assert_same_gradients(product, lambda a, b, bias: FUNCTIONS[activation](a @ b + bias), inputs)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_activations_at_every_rank(torch_lib, activation, left, right):
    assert_same_gradients(
        lambda a, b: bp.matmul(a, b, activation=activation),
        lambda a, b: FUNCTIONS[activation](a @ b),
        tensors(torch_lib, "float64", left, right),
    )


@pytest.mark.parametrize(
    "function", [torch.relu, *(getattr(torch.nn.functional, n) for n in ("relu", "gelu", "silu"))]
)
def test_torch_functions_are_activations(torch_lib, function):
    assert_same_gradients(
        lambda a, b: bp.matmul(a, b, activation=function),
        lambda a, b: function(a @ b),
        tensors(torch_lib, "float64", (2, 3, 4), (4, 5)),
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_expert_layer_in_narrow_types(torch_lib, dtype, transposed):
    x, w, bias, grad = tensors(torch_lib, dtype, (4, 48, 32), (4, 32, 32), (4, 1, 32), (4, 48, 32))
    y = bp.matmul(x, bp.batched_transpose(w) if transposed else w, bias=bias)
    found = [torch_lib.host(g) for g in torch.autograd.grad(y, (x, w, bias), grad)]
    x, w, grad = map(torch_lib.host, (x, w, grad))
    assert_product(found[0], grad, w if transposed else w.mT)
    assert_product(found[1].mT if transposed else found[1], x.mT, grad)
    assert_product(found[2], np.ones((1, 48), x.dtype), grad)


def test_gradient_is_laid_out_as_its_tensor(torch_lib):
    x, w = tensors(torch_lib, "float32", (2, 3, 4), (2, 5, 4))
    (grad,) = torch.autograd.grad(bp.matmul(x, bp.batched_transpose(w)).sum(), w)
    assert grad.stride() == w.stride()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_scalars_on_the_device(torch_lib, dtype):
    *inputs, alpha, beta = tensors(torch_lib, dtype, (2, 3, 4), (4, 5), (3, 1), (), ())
    alpha, beta = alpha.detach(), beta.detach()
    assert_same_gradients(
        lambda a, b, c: bp.matmul(a, b, c=c, alpha=alpha, beta=beta),
        lambda a, b, c: alpha * (a @ b) + beta * c,
        inputs,
    )


def test_a_plan_differentiates_with_its_planned_scalars(torch_lib):
    inputs = a, b, c = tensors(torch_lib, "float64", (2, 3, 4), (4, 5), (3, 5))
    plan = bp.plan_matmul(a, b, c=c, alpha=3, beta=0.5)
    assert_same_gradients(
        lambda a, b, c: plan(a, b, c=c, beta=-2), lambda a, b, c: 3 * a @ b - 2 * c, inputs
    )


@pytest.mark.parametrize("types", [("float64", "complex128"), ("complex128", "float64")])
def test_real_by_complex(torch_lib, types):
    a, bias = tensors(torch_lib, types[0], (2, 3, 4), (5,))
    (b,) = tensors(torch_lib, types[1], (4, 5))
    assert gradcheck(lambda a, b, bias: bp.matmul(a, b, bias=bias), (a, b, bias), fast_mode=True)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_second_derivatives(torch_lib, dtype):
    def product(a, b, bias):
        return bp.matmul(a, bp.batched_adjoint(b), bias=bias, alpha=2)

    inputs = tensors(torch_lib, dtype, (2, 3, 4), (5, 4), (5,))
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


def test_checkpointing_recomputes_aux(torch_lib):
    from torch.utils.checkpoint import checkpoint

    assert_same_gradients(
        lambda a, b: checkpoint(bp.matmul, a, b, activation="silu", use_reentrant=False),
        lambda a, b: FUNCTIONS["silu"](a @ b),
        tensors(torch_lib, "float64", (2, 3, 4), (4, 5)),
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 4, 5), (3, 5, 6), (3, 1, 6)),
        ((2, 3, 4, 5), (2, 1, 5, 6), (2, 1, 1, 6)),
        ((4, 5), (1, 3, 5, 6), (3, 1, 6)),
        ((2, 4, 5), (5, 1), ()),
        ((2, 0, 5), (2, 5, 6), (2, 1, 6)),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_bias_gradient_from_the_weights_product(torch_lib, shapes, transposed):
    a, b, bias = tensors(torch_lib, "float64", *shapes)
    b = b.mT.contiguous().mT if transposed else b
    assert_same_gradients(
        lambda a, b, bias: bp.matmul(a, b, bias=bias, c=None, activation=None),
        lambda a, b, bias: a @ b + bias,
        (a, b, bias),
    )


def test_relu_has_the_slope_that_torch_gives_it_at_zero(torch_lib):
    signs = torch.randint(-1, 2, (2, 16, 24), generator=torch.Generator().manual_seed(0))
    x = signs.float().to(torch_lib.device).requires_grad_()
    y = bp.matmul(x, torch.eye(24, device=x.device), activation="relu")
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], (x > 0).float())


def through_the_operator(a, b, c, bias, activation):
    import blasplan_torch  # noqa: F401

    options = {"activation": activation, "out_dtype": a.dtype, "keep_aux": True}
    return torch.ops.blasplan.matmul(a, b, c, bias, **options)[0]


PRODUCTS = {
    "matmul": bp.matmul,
    "plan": lambda a, b, activation, **arrays: bp.plan_matmul(
        a, b, activation=activation, **arrays
    )(a, b, **arrays),
    "operator": through_the_operator,
}


@pytest.mark.parametrize("loss", [torch.abs, torch.sin, torch.neg])
@pytest.mark.parametrize("activation", [None, *FUNCTIONS])
@pytest.mark.parametrize("how", PRODUCTS)
def test_gradient_penalty(torch_lib, how, activation, loss):
    """The second derivative of `abs` is a ZeroTensor."""
    inputs = tensors(torch_lib, "float64", (2, 3, 4), (4, 4), (3, 4), (4,))

    def gradients(layer):
        x, w, c, bias = inputs
        y = layer(layer(x, w, c, bias), w, c, bias)
        first = torch.autograd.grad(loss(y).sum(), inputs, create_graph=True)
        penalty = sum(grad.square().sum() for grad in first)
        return first, torch.autograd.grad(penalty, inputs, materialize_grads=True)

    torch.testing.assert_close(
        gradients(lambda a, b, c, bias: PRODUCTS[how](a, b, c=c, bias=bias, activation=activation)),
        gradients(lambda a, b, c, bias: FUNCTIONS.get(activation, torch.clone)(a @ b + c + bias)),
        rtol=1e-10,
        atol=1e-10,
    )


def checkpointed(function, policy):
    from torch.utils import checkpoint

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(policy)

    return lambda *x: checkpoint.checkpoint(function, *x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize(
    "policy", ["MUST_SAVE", "PREFER_SAVE", "MUST_RECOMPUTE", "PREFER_RECOMPUTE"]
)
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("how", ["matmul", "plan", "compiled"])
def test_selective_checkpointing(torch_lib, how, activation, policy):
    from torch.utils.checkpoint import CheckpointPolicy

    def layers(x, w, c, bias):
        for _ in range(2):
            x = PRODUCTS.get(how, bp.matmul)(x, w, c=c, bias=bias, activation=activation).sin()
        return x

    def reference(x, w, c, bias):
        for _ in range(2):
            x = FUNCTIONS.get(activation, torch.clone)(x @ w + c + bias).sin()
        return x

    chosen = CheckpointPolicy[policy]
    function = checkpointed(layers, lambda *_, **__: chosen)
    inputs = tensors(torch_lib, "float64", (2, 3, 4), (4, 4), (3, 4), (4,))
    assert_same_gradients(compiled(function) if how == "compiled" else function, reference, inputs)


def test_a_checkpoint_policy_can_keep_products(torch_lib):
    a, b = tensors(torch_lib, "float32", (3, 4), (4, 5))
    bp.matmul(a, b)

    def products_in_backward(saved):
        loss = checkpointed(lambda: bp.matmul(a, b).sin(), saved)().sum()
        before = sum(bp.cache_info()[:2])
        loss.backward()
        return sum(bp.cache_info()[:2]) - before

    assert products_in_backward([torch.ops.blasplan.matmul.default]) == 2
    assert products_in_backward([]) == 3


def test_quantizing_inside_a_checkpoint_that_keeps_everything(torch_lib):
    x, w = tensors(torch_lib, "float32", (3, 32), (3, 32))

    def function(x):
        return (x * bp.dequantize(bp.quantize(w.detach(), bp.schemes.INT8_ROW))).sin().sum()

    found = torch.autograd.grad(checkpointed(function, lambda *_, **__: True)(x), x)
    torch.testing.assert_close(found, torch.autograd.grad(function(x), x), rtol=0, atol=0)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_layers_in_every_layout(torch_lib, batch, is_wrapped, by_columns, gated):
    """The second call has the signature of the first, and other numbers."""
    shapes = (2, 3, 6), (*batch, 6, 6), (2, 3, 6), (*batch, *[1] * len(batch), 6)
    a, b, c, bias = tensors(torch_lib, "float64", *shapes)
    inputs = a, b.mT.contiguous().mT if by_columns else b, c, bias

    for numbers in {}, {"alpha": 0.5, "beta": 1.5}, {"alpha": 0.25, "beta": -1.5}:

        def layer(a, b, c, bias, numbers=numbers):
            b = bp.batched_transpose(b) if is_wrapped else b
            return bp.matmul(a, b, c=c, bias=bias, activation="silu", gated=gated, **numbers)

        def reference(a, b, c, bias, numbers=numbers):
            z = numbers.get("alpha", 1) * a @ (b.mT if is_wrapped else b)
            z = z + numbers.get("beta", 1) * c + bias
            return FUNCTIONS["silu"](z[..., :3]) * z[..., 3:] if gated else FUNCTIONS["silu"](z)

        assert_same_gradients(layer, reference, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.grad(layer(*inputs).sum(), inputs[1])[0].stride() == inputs[1].stride()


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}])
def test_the_input_of_a_frozen_weight_is_not_kept(torch_lib, options):
    x, w = tensors(torch_lib, "float64", (3, 4), (4, 5))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = bp.matmul(x, w.detach(), alpha=2, **options)
    assert [x.shape for x in saved] == [w.shape]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * w.sum(1).expand(3, 4))
