"""`compute` for layers and models: which products are given it, and that it stays with them."""

import contextlib
import copy
import pickle
from functools import partial

import pytest

import blasplan as bp

from ..torch_helpers import compiled, torch
from .small_models import assert_close, batch, blasplan_torch, build, outcome, products

accelerate, Linear, nn = blasplan_torch.accelerate, blasplan_torch.Linear, torch.nn
MODE = "f16x3"


@contextlib.contextmanager
def launched_modes():
    """Of each product that autograd or an operator runs, forward and backward."""
    modes, calls = [], blasplan_torch.ops.calls

    def spy(a, b, arguments, call=None, launch=calls.launch):
        modes.append(arguments.get("compute"))
        return launch(a, b, arguments, call)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "launch", spy)
        yield modes


def modes_in(module, x):
    with torch.no_grad(), products() as calls:
        module(x)
    return [call.get("compute") for call in calls]


@pytest.mark.parametrize("name, layers", [("gpt2", 5), ("bert", 8)])
def test_it_holds_in_the_backward_pass(device, name, layers):
    stock = build(name, device)
    model, inputs = accelerate(copy.deepcopy(stock), compute=MODE), batch(stock)
    with launched_modes() as modes:
        found = outcome(model, inputs)
    assert modes == [MODE] * 3 * layers
    assert_close(found, outcome(stock.double(), inputs))
    assert f"may use {MODE}" in blasplan_torch.report(model)


def plain(device, **options):
    return accelerate(nn.Sequential(nn.Linear(32, 8)).to(device), **options)


def ours(device, **options):
    return Linear(32, 8, device=device, activation="relu", **options)


def quantized(device, **options):
    weight = bp.quantize(torch.randn(8, 32, device=device), bp.schemes.Q8_0)
    return Linear.from_quantized(weight, **options)


def ours_accelerated(device, **options):
    return accelerate(ours(device), **options)


LAYERS = plain, partial(plain, weights=bp.schemes.Q8_0), ours, quantized, ours_accelerated


@pytest.mark.parametrize("make", LAYERS)
def test_it_survives_copies_and_the_compiler(device, make):
    layer, x = make(device, compute=MODE), torch.randn(4, 32, device=device, requires_grad=True)
    for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert modes_in(each, x) == [MODE]
    function = compiled(layer)
    for mode, expected in (None, MODE), ("f32", None):
        accelerate(layer, compute=mode)
        with launched_modes() as modes:
            function(x).sum().backward()
        assert len(modes) > 1 and {*modes} == {expected}


@pytest.mark.parametrize("name", ["llama", "qwen3 moe"])
def test_it_reaches_gates_and_experts(taking, name):
    model = accelerate(build(name), weights=bp.schemes.Q8_0, compute=MODE)
    with torch.no_grad(), products() as calls:
        model(**batch(model))
    assert any("gated" in call for call in calls)
    assert {call.get("compute") for call in calls} == {MODE}


@pytest.mark.parametrize("make", [plain, ours])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types_run_as_before(device, make, dtype):
    layer, x = make(device, compute=MODE), torch.randn(4, 32, device=device)
    with torch.autocast(device):
        assert not any(modes_in(layer, x))
    assert not any(modes_in(layer.to(dtype), x.to(dtype)))
    assert MODE not in blasplan_torch.report(layer)
    assert modes_in(layer.float(), x) == [MODE]


def test_a_float64_weight_is_not_rounded():
    assert modes_in(ours("cpu", compute=MODE).double(), torch.randn(4, 32)) == [None]


@pytest.mark.parametrize("mode, expected", [(MODE, "tf32"), ("fast_bf16", "fast_bf16")])
def test_the_wider_permission_counts(device, request, mode, expected):
    """torch's switch is for GPUs alone."""
    switches = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switches, "fp32_precision", switches.fp32_precision))
    switches.fp32_precision = "tf32"
    found = modes_in(plain(device, compute=mode), torch.randn(4, 32, device=device))
    assert found == [expected if device == "cuda" else mode]


@pytest.mark.parametrize("mode", ["F16X3", "i32", "f64", "", 1, torch.float16, ["tf32"]], ids=repr)
def test_a_bad_mode_is_an_error_at_once(mode):
    model, layer = nn.Linear(2, 2), Linear(2, 2, compute="tf32")
    for mistake in (
        lambda: accelerate(model, compute=mode),
        lambda: Linear(2, 2, compute=mode),
        lambda: setattr(layer, "compute", mode),
    ):
        with pytest.raises(ValueError, match=r"compute is .* one of .*'f16x3'"):
            mistake()
    assert type(model) is nn.Linear and layer.compute == "tf32"
