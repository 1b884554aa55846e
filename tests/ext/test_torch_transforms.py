"""`torch.vmap` and `torch.func` through `bp.matmul`."""

import functools
import itertools

import pytest

import blasplan as bp

from ..backends import backend
from ..torch_helpers import FUNCTIONS, compiled, refusal, tensors, torch
from .test_torch_ragged import ALL_CASES, CASES, functions

func = torch.func
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-11, atol=1e-11)


@pytest.fixture(scope="module")
def cpu():
    return backend("torch-cpu")


def layer(a, b, bias):
    return bp.matmul(a, b, bias=bias, alpha=0.5, activation="gelu")


def torch_layer(a, b, bias):
    return FUNCTIONS["gelu"](0.5 * (a @ b) + bias)


def launches(work):
    work()
    before = sum(bp.cache_info()[:2])
    work()
    return sum(bp.cache_info()[:2]) - before


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 2), (2,)),
        ((4,), (4, 2), (2,)),
        ((3, 4), (4,), (3,)),
        ((4,), (4,), ()),
        ((4,), (2, 4, 3), (2, 3)),
        ((2, 1, 3, 4), (6, 4, 2), (3, 1)),
    ],
)
def test_any_mapped_axes_make_one_product(cpu, shapes):
    for dims in itertools.product([None, 0, -1], repeat=3):
        if dims == (None,) * 3:
            continue
        mapped = [
            {None: x, 0: (5, *x), -1: (*x, 5)}[dim] for x, dim in zip(shapes, dims, strict=True)
        ]
        inputs = tensors(cpu, "float64", *mapped)
        found, expected = (torch.vmap(f, dims)(*inputs) for f in (layer, torch_layer))
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (found, expected)))
        assert launches(functools.partial(torch.vmap(layer, dims), *inputs)) == 1


def test_per_sample_gradients(torch_lib):
    x, w, bias = tensors(torch_lib, "float64", (6, 4), (3, 4), (3,), requires_grad=False)

    def of(product):
        grad = func.grad(lambda w, bias, x: product(x, w, bias).square().sum(), (0, 1))
        return torch.vmap(grad, (None, None, 0))(w, bias, x)

    assert_close(
        of(lambda x, w, bias: layer(x, bp.transpose(w), bias)),
        of(lambda x, w, bias: torch_layer(x, w.T, bias)),
    )


@pytest.mark.parametrize("case", [*ALL_CASES][: len(CASES) + 4])
def test_jacobians_and_maps_of_every_form(cpu, case):
    function, reference, inputs = functions(cpu, case)
    every = tuple(range(len(inputs)))
    assert_close(func.jacrev(function, every)(*inputs), func.jacrev(reference, every)(*inputs))
    for i, x in enumerate(inputs):
        stacked = *inputs[:i], torch.stack([x, -2 * x]), *inputs[i + 1 :]
        dims = tuple(0 if j == i else None for j in every)
        assert_close(torch.vmap(function, dims)(*stacked), torch.vmap(reference, dims)(*stacked))


@pytest.mark.parametrize("case", ["gathered", "gated vector", "silu gate"])
def test_second_derivatives(cpu, case):
    function, reference, (a, *rest) = functions(cpu, case)

    def hessian(f):
        return func.jacrev(func.grad(lambda a: f(a, *rest).sin().sum()))(a)

    assert_close(hessian(function), hessian(reference))


def test_mapped_indices_and_an_empty_map(cpu):
    a, b = tensors(cpu, "float64", (5, 3), (3, 2))
    index = torch.tensor([[0, 4], [2, 2], [1, 3]])
    gathered = torch.vmap(lambda index: bp.matmul(a, b, a_index=index))
    assert_close(gathered(index), a[index] @ b)
    assert gathered(index[:0]).shape == (0, 2, 2)
    assert torch.vmap(bp.matmul, (0, None))(a[:0], b).shape == (0, 2)


def test_beside_a_packed_weight(torch_lib):
    x, w = tensors(torch_lib, "float64", (4, 32), (5, 32), requires_grad=False)
    packed = bp.quantize(w, bp.schemes.Q8_0)
    found = torch.vmap(func.jacrev(lambda x: bp.matmul(x, bp.transpose(packed))))(x)
    assert_close(found, bp.dequantize(packed).expand(4, 5, 32))


def test_a_product_of_tensors_from_outside(cpu):
    x, w, v = tensors(cpu, "float64", (3,), (3, 3), (4, 3))
    found = torch.vmap(lambda v: v * bp.matmul(x, w))(v)
    assert_close(*(torch.autograd.grad(y.sum(), w) for y in (found, v * (x @ w))))


def test_a_mapped_backward_pass_of_an_ordinary_graph(cpu):
    x, w, bias, grads = tensors(cpu, "float64", (2, 2, 3), (3, 4), (4,), (5, 2, 2, 4))

    def rows(y):
        return torch.vmap(lambda g: torch.autograd.grad(y, (x, w), g, retain_graph=True))(grads)

    expected = rows(torch_layer(x, w, bias))
    assert_close(rows(layer(x, w, bias)), expected)
    found = torch.autograd.grad(layer(x, w, bias), (x, w), grads, is_grads_batched=True)
    assert_close(found, expected)


def test_transforms_compile_without_a_graph_break(torch_lib):
    inputs = tensors(torch_lib, "float64", (5, 3), (3, 4), (4,), requires_grad=False)

    def of(f):
        return torch.vmap(func.grad(lambda *x: f(*x).square().sum(), 1), (0, None, None))

    assert_close(compiled(of(layer))(*inputs), of(torch_layer)(*inputs))


def test_what_is_refused(cpu):
    x, out = tensors(cpu, "float64", (2, 3, 3), (3, 3), requires_grad=False)
    assert refusal(func.functionalize(lambda a: bp.matmul(a, a)), x) is bp.Refusal.NO_STORAGE
    quantize = functools.partial(bp.quantize, scheme=bp.schemes.INT8_ROW)
    assert refusal(torch.vmap(lambda a: quantize(a).values), x) is bp.Refusal.NO_STORAGE
    escaped = []
    torch.vmap(lambda a: escaped.append(a) or a)(x)
    assert refusal(bp.matmul, out, *escaped) is bp.Refusal.NO_STORAGE
    assert refusal(torch.vmap(lambda a: bp.matmul(a, a, out=out)), x) is bp.Refusal.NO_STORAGE
    with pytest.raises(ValueError, match="inner sizes differ"):
        torch.vmap(bp.matmul)(x, x[:, :2])
    with pytest.raises(ValueError, match="compute is 7"):
        torch.vmap(lambda a: bp.matmul(a, a, compute=7))(x)
