"""Which products blasplan expects to win, and what becomes of the others. The model is an H100."""

import copy
from functools import partial

import pytest

import blasplan as bp
from blasplan.frontend import estimates

from ..torch_helpers import FUNCTIONS, assert_same_gradients, compiled, operators_in, tensors, torch
from .conftest import model_gpu, speed_for
from .small_models import blasplan_torch, products, transformers

NewGELUActivation = transformers.activations.NewGELUActivation
policy, T = blasplan_torch.policy, bp.batched_transpose


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    "a, b, epilogue, is_gain",
    [
        ((4, 700, 1024), (1024, 3072), {}, False),
        ((4, 700, 1024), (1024, 30001), {}, True),
        ((4, 700, 1024), (1024, 3072), {"activation": "gelu"}, True),
        ((4, 700, 1024), (1024, 3072), {"activation": "silu", "gated": True}, True),
        ((90000, 6, 6), (90000, 6, 6), {}, True),
        ((24, 8, 1, 64), (24, 1, 64, 3000), {}, True),
        ((4, 32, 300000), (4, 300000, 32), {}, True),
        ((0, 8), (8, 8), {}, False),
        ((8, 8), (7, 8), {}, False),
    ],
)
def test_where_a_gain_is_expected(modelled, a, b, epilogue, is_gain):
    assert bool(policy.expects_gain(meta(*a), meta(*b), epilogue)) == is_gain
    assert bool(policy.expects_gain(meta(*a), meta(*b).mT, epilogue, True)) == is_gain


def test_inductor_pads_an_odd_layer_for_itself(modelled):
    x, weight = meta(4096, 768), meta(30001, 768).requires_grad_()
    assert policy.takes_layer(x, weight, None, True, None)
    arrays = [(x.shape, x.stride()), (weight.shape, weight.stride()), None, None]
    times = estimates.of_product(0, "bfloat16", arrays, True, None, False, None)
    assert times.compiled < times.eager / 2


@pytest.mark.parametrize(
    "dtype, rows, outputs, epilogue, inference, training",
    [
        (torch.bfloat16, 4096, 8192, None, False, False),
        (torch.bfloat16, 4096, 8192, "silu", False, False),
        (torch.bfloat16, 4096, 8192, "gate", True, False),
        (torch.bfloat16, 1024, 8192, "gelu", True, False),
        (torch.bfloat16, 1023, 8192, "gelu", False, False),
        (torch.bfloat16, 1, 1001, None, True, False),
        (torch.bfloat16, 4096, 50257, None, True, True),
        (torch.float32, 64, 8192, None, True, False),
        (torch.float32, 63, 8192, "relu", False, False),
    ],
)
def test_which_layers_an_h100_takes(modelled, dtype, rows, outputs, epilogue, inference, training):
    x, weight = meta(rows, 2048, dtype=dtype), meta(outputs, 2048, dtype=dtype).requires_grad_()
    assert policy.takes_layer(x, weight, None, True, epilogue) == training
    with torch.no_grad():
        assert policy.takes_layer(x, weight, None, True, epilogue) == inference
        assert policy.takes_layer(x, weight.T, None, False, epilogue) == inference


@pytest.mark.parametrize(
    "dtype, width, activation, inference",
    [
        (torch.bfloat16, 128, "SiLU", 0),
        (torch.bfloat16, 128, "ReLU", 1),
        (torch.bfloat16, 100, "ReLU", 2),
        (torch.float32, 128, "SiLU", 2),
    ],
)
def test_an_aligned_16_bit_layer_is_taken_only_for_its_epilogue(
    modelled, monkeypatch, torch_lib, dtype, width, activation, inference
):
    model_gpu(monkeypatch, speed_for(40 * 64 * 256))
    device, nn = "cuda" if torch_lib.on_gpu else "cpu", torch.nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), getattr(nn, activation)(), nn.Linear(256, width))
    model.to(device, dtype)
    x = torch.randn(40, 64, device=device, dtype=dtype)
    expected = copy.deepcopy(model).double()(x.double())
    blasplan_torch.accelerate(model)
    with torch.no_grad(), products() as calls:
        found = model(x)
    assert len(calls) == inference
    with torch.no_grad(), products() as calls:
        model(x[1:])
    assert len(calls) == inference - (activation == "ReLU")
    assert blasplan_torch.report(model).count("its kernel is the best") == 2 - inference
    for y in found, model(x):
        assert (y - expected).abs().max() < 8 * torch.finfo(dtype).eps


class Block(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(64, 72) for _ in range(2))
        self.activation = activation

    def forward(self, x):
        return self.activation(self.gate(x)) * self.up(x)


@pytest.mark.parametrize("activation", [torch.nn.SiLU, NewGELUActivation])
def test_a_block_fuses_by_its_present_type_and_rows(modelled, monkeypatch, torch_lib, activation):
    model_gpu(monkeypatch, speed_for(40 * 64 * 72))
    torch.manual_seed(0)
    model = Block(activation()).to("cuda" if torch_lib.on_gpu else "cpu", torch.bfloat16)
    stock = copy.deepcopy(model).double()
    blasplan_torch.accelerate(model)
    halves = [(torch.bfloat16, 39, 0), (torch.bfloat16, 40, 1)]
    for dtype, rows, count in *halves, (torch.float32, 2, 0), (torch.float32, 3, 1):
        x = torch.randn(rows, 64).to(model.to(dtype).up.weight)
        with torch.no_grad(), products() as calls, monkeypatch.context() as patch:
            patch.delattr(torch, "tanh")  # the activation is one kernel, if it is not fused
            found = model(x)
        assert len(calls) == count
        assert (found - stock(x.double())).abs().max() < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parametrization_runs_once_a_call(modelled, dtype, needs_grad):
    """One with a state, as a spectral norm has, would otherwise give other weights."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.SiLU()).to(dtype)
    identity, runs = torch.nn.Identity(), []
    torch.nn.utils.parametrize.register_parametrization(model[0], "weight", identity)
    blasplan_torch.accelerate(model)
    identity.register_forward_hook(lambda *_: runs.append(1))
    with torch.set_grad_enabled(needs_grad):
        model(torch.ones(4, 64, dtype=dtype))
    assert len(runs) == 1


def test_the_host_gains_nothing():
    x = torch.ones(90000, 4, 32)
    assert policy.expects_gain(x, x, {}, True) is None
    assert policy.why_product_is_left(x, x, {}, True) == "it is not on a GPU"


@pytest.mark.parametrize("activation, dynamic", [("gelu", False), ("silu", True)])
def test_the_compiler_gets_torchs_operations(modelled, torch_lib, activation, dynamic):
    def function(a, b, c, bias):
        options = {"activation": activation, "gated": True, "alpha": 0.5, "beta": -2}
        return bp.matmul(a, T(b), c=c, bias=bias, **options)

    def reference(a, b, c, bias):
        gate, up = (0.5 * a @ b.mT - 2 * c + bias).chunk(2, -1)
        return FUNCTIONS[activation](gate) * up

    inputs = tensors(torch_lib, "float64", (2, 3, 4), (6, 4), (3, 1), (6,))
    assert operators_in(function, *inputs, dynamic=dynamic) == []
    assert_same_gradients(compiled(function, dynamic=dynamic), reference, inputs)


@pytest.mark.parametrize(
    "dtype, options",
    [
        ("float32", {"batch_invariant": True}),
        ("float32", {"strategy": "direct"}),
        ("float32", {"compute": "tf32"}),
        ("float32", {"alpha": 0}),
        ("bfloat16", {"compute": "f32"}),
        ("bfloat16", {"out_dtype": "float32"}),
        ("float16", {"alpha": 2**-10}),
    ],
    ids=str,
)
def test_the_operator_stays_where_torch_would_mean_something_else(
    modelled, torch_lib, dtype, options
):
    (x,) = tensors(torch_lib, dtype, (8, 8), requires_grad=False)
    assert len(operators_in(lambda x: bp.matmul(x, x, **options), x)) == 1


def test_the_operator_stays_for_a_gain(modelled, torch_lib):
    (x,) = tensors(torch_lib, "float32", (40000, 2, 2))
    assert operators_in(lambda x: bp.matmul(x, x), x) == ["blasplan.matmul.default"] * 3


def is_native(y):
    return "Blasplan" not in y.grad_fn.name()


def test_a_hook_for_another_class_leaves_training_its_quick_way(modelled, torch_lib):
    bp.apply_operand.register(type("Unrelated", (), {}), lambda x, trans, name: x)
    x, w = tensors(torch_lib, "float32", (3, 4), (5, 4))
    assert is_native(bp.matmul(x, T(w)))


def test_training_hands_torch_only_its_own_arithmetic(modelled, torch_lib, request):
    inputs = x, w, bias = tensors(torch_lib, "float32", (2, 3, 4), (5, 4), (5,))
    assert is_native(bp.matmul(x, T(w), bias=bias)) and is_native(bp.matmul(x, w.T))
    assert not is_native(bp.matmul(x, T(w), activation="relu"))
    function = compiled(lambda x, w: bp.matmul(x, T(w)))
    function(x, w)
    switches = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switches, "fp32_precision", switches.fp32_precision))
    switches.fp32_precision = "tf32"
    assert not is_native(bp.matmul(x, T(w), bias=bias))
    assert is_native(bp.matmul(x, T(w), bias=bias, compute="tf32"))
    before = sum(bp.cache_info()[:2])
    function(x, w)
    assert sum(bp.cache_info()[:2]) == before + 1
    inputs = [x.detach().double().requires_grad_() for x in inputs]
    for wrap in T, torch.t:
        assert_same_gradients(
            lambda x, w, bias, wrap=wrap: bp.matmul(x, wrap(w), bias=bias),
            torch.nn.functional.linear,
            inputs,
        )


def test_autocast_does_not_reach_the_backward_pass_of_a_plan(modelled, torch_lib):
    inputs = tensors(torch_lib, "float32", (3, 4), (4, 5))
    plan = bp.plan_matmul(*inputs)
    with torch.autocast(inputs[0].device.type, torch.float16):
        y = compiled(lambda a, b: plan(a, b))(*inputs)
    grad = torch.full_like(y, 1e6)
    a, b = (x.double() for x in inputs)
    expected = [grad.double() @ b.T, a.T @ grad.double()]
    found = [x.double() for x in torch.autograd.grad(y, inputs, grad)]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1)
