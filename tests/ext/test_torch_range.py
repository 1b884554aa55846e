"""Gradients that float16 can hold, though a step on the way to them might leave its range."""

import functools

import pytest

import blasplan as bp

from ..torch_helpers import FUNCTIONS, compiled, torch
from .test_torch_ragged import by_loop

HALF, SINGLE = torch.float16, torch.float32
ROWS = {"offsets": [3, 8]}
SHAPES = {"a": (8, 16), "b": (16, 64), "grad": (8, 64), "alpha": (8, 1), "c": (64,), "bias": (64,)}
GROUPED = {"b": (2, 16, 64), "bias": (2, 1, 64)}

# The size of each array's elements, with its type unless that is float16; and other arguments.
CASES = {
    "a small weight of each row": ({"a": 1e-3, "b": 1, "alpha": 0.01, "grad": 2e3}, ROWS),
    "a large weight of each row": ({"a": 10, "b": 1e-4, "alpha": 2e4, "grad": 1e-5}, ROWS),
    "small rows and weights": ({"a": 1e-3, "b": 0.01, "alpha": 1e-4, "grad": 2e4}, ROWS),
    "gathered rows": (
        {"a": 1e-3, "b": 1, "alpha": 0.01, "grad": 2e3},
        {"a_index": [0, 1, 1, 7, 3, 3, 3, 2]},
    ),
    "a small beta": ({"a": 1e-3, "b": 1e-3, "c": 1, "grad": 2e4}, {"beta": 0.01}),
    "a wide bias": ({"a": 1e-3, "b": 1e-3, "bias": (1, SINGLE), "grad": 2e4}, {}),
    "a wide bias of each group": ({"a": 1e-3, "b": 1e-3, "bias": (1, SINGLE), "grad": 2e4}, ROWS),
    "wide operands with weights": (
        {"a": (1e-6, SINGLE), "b": (1e-3, SINGLE), "alpha": (1e3, SINGLE), "grad": 1e3},
        {"out_dtype": HALF},
    ),
    "wide operands before a ReLU": (
        {"a": (1e-6, SINGLE), "b": (1e-4, SINGLE), "grad": 1},
        {"out_dtype": HALF, "activation": "relu"},
    ),
    "wide operands before a GELU": (
        {"a": (1e3, SINGLE), "b": (-1e2, SINGLE), "grad": 1},
        {"out_dtype": HALF, "activation": "gelu"},
    ),
    "a wide bias before a SiLU": (
        {"a": 1, "b": 1, "bias": (-1e5, SINGLE), "grad": 1},
        {"activation": "silu"},
    ),
}


def positive(device, shape, size, dtype=HALF):
    """Sums of these do not cancel, so that each element can be held to a relative bound."""
    return (size * (1 + torch.rand(shape, dtype=torch.float64) / 2)).to(device, dtype)


def by_autograd(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


WAYS = {
    "eager": by_autograd,
    "compiled": lambda function, *rest: by_autograd(compiled(function), *rest),
    "torch.func": lambda function, inputs, grad: torch.func.vjp(function, *inputs)[1](grad),
}


def assert_as_in_float64(way, function, reference, inputs, grad):
    expected = by_autograd(reference, [x.double() for x in inputs], grad.double())
    for x, found, wanted in zip(inputs, WAYS[way](function, inputs, grad), expected, strict=True):
        assert found.dtype is x.dtype
        step = torch.finfo(x.dtype).smallest_normal * torch.finfo(x.dtype).eps
        torch.testing.assert_close(found.double(), wanted, rtol=2**-8, atol=step)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
def test_a_product(torch_lib, case, way):
    torch.manual_seed(0)
    (sizes, others), device = CASES[case], torch_lib.device
    shapes = SHAPES | GROUPED if "offsets" in others else SHAPES
    others = {
        k: torch.tensor(x, device=device) if type(x) is list else x for k, x in others.items()
    }
    arrays = {
        name: positive(device, shapes[name], *x if type(x) is tuple else [x])
        for name, x in sizes.items()
    }
    grad, names = arrays.pop("grad"), [*arrays][2:]

    def calling(matmul):
        return lambda a, b, *rest: matmul(a, b, **dict(zip(names, rest, strict=True)), **others)

    assert_as_in_float64(way, calling(bp.matmul), calling(by_loop), [*arrays.values()], grad)


@pytest.mark.parametrize("way", WAYS)
def test_a_plan_of_wide_operands_under_autocast(torch_lib, way):
    torch.manual_seed(0)
    make = functools.partial(positive, torch_lib.device)
    a, b = make((8, 16), 1e3, SINGLE), make((16, 64), 1e-9, SINGLE)
    plan = bp.plan_matmul(a, b, activation="silu", out_dtype=HALF)

    def function(a, b):
        with torch.autocast(a.device.type, HALF):
            return plan(a, b)

    def reference(a, b):
        return FUNCTIONS["silu"](a @ b)

    assert_as_in_float64(way, function, reference, [a, b], make((8, 64), 1e-7))


@pytest.mark.parametrize("way", WAYS)
def test_an_einsum_with_a_wide_operand(torch_lib, way):
    torch.manual_seed(0)
    make = functools.partial(positive, torch_lib.device)
    inputs = [make((64, 8), 100), make((8, 4), 1e-3, SINGLE)]
    function = functools.partial(bp.einsum, "ti,ij->tj", out_dtype=HALF)
    assert_as_in_float64(way, function, torch.matmul, inputs, make((64, 4), 100))
