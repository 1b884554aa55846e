"""`compute="fp8"` for layers and models: which take it, and what their products then compute."""

import copy
from functools import partial

import numpy as np
import pytest

import blasplan as bp
from blasplan.engines.host import HostEngine
from blasplan.kernels.quantize.fp8 import ToFp8

from .. import reference as ref
from ..fp8_rounding import rounded
from ..torch_helpers import compiled, operators_in, torch
from .conftest import H100, forget_verdicts
from .small_models import batch, blasplan_torch, build, outcome, products
from .test_torch_compute import launched_modes
from .test_torch_policy import meta

accelerate, Linear, nn = blasplan_torch.accelerate, blasplan_torch.Linear, torch.nn


@pytest.fixture
def gaining(patch_gpu, fresh_cache):
    """The host plans as a GPU that is bound by its tensor cores, even for a small layer."""
    patch_gpu.setattr(HostEngine, "machine", H100._replace(speed=1e-4, double_speed=1e-6))
    forget_verdicts()
    patch_gpu.setattr(ToFp8, "time", lambda step, machine: 0)
    yield
    bp.cache_clear()


def numbers(x):
    return x.detach().double().cpu().numpy()


def plain(k, n):
    return accelerate(nn.Linear(k, n, dtype=torch.bfloat16), compute="fp8")


def ours(k, n):
    return Linear(k, n, dtype=torch.bfloat16, compute="fp8")


def packed(k, n, scheme=bp.schemes.Q4_0):
    return accelerate(nn.Linear(k, n, dtype=torch.bfloat16), weights=scheme, compute="fp8")


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("make", [plain, ours, packed])
def test_all_three_products_are_rounded(gaining, make, is_compiled):
    torch.manual_seed(0)
    layer = make(384, 256)
    x = torch.randn(2, 128, 384, dtype=torch.bfloat16, requires_grad=True)
    y = (compiled(layer) if is_compiled else layer)(x)
    y.backward(grad := torch.randn_like(y))
    rows, grads = (numbers(z.flatten(0, 1)) for z in (x, grad))
    weight = numbers(layer.weight.dequantize() if make is packed else layer.weight)
    cases = [
        (y, rounded(rows), rounded(weight, 128).T, numbers(layer.bias)),
        (x.grad, rounded(grads), rounded(weight.T, 128).T, 0),
        (layer.weight.grad, rounded(grads.T), rounded(rows.T).T, 0),
    ]
    for found, left, right, bias in cases[: 2 + (make is not packed)]:
        found = numbers(found.flatten(0, -2)).astype(ref.np_dtype("bfloat16"))
        error = 2.0**-20 * (abs(left) @ abs(right)) + ref.rounding(found.dtype, left @ right)
        ref.assert_within(found, left @ right + bias, error)


def test_it_holds_under_autocast_and_not_for_float32(gaining):
    layer, x = accelerate(nn.Linear(256, 256), compute="fp8"), torch.randn(256, 256)
    with torch.autocast("cpu"), launched_modes() as modes:
        layer(x.requires_grad_()).sum().backward()
    assert modes == ["fp8"] * 3
    with products() as calls:
        layer(x)
    assert not any(call.get("compute") for call in calls)


def spy_on_passes(patch):
    found, run = [], ToFp8.run
    patch.setattr(ToFp8, "run", lambda *x: (found.append(x[0]), run(*x))[1])
    return found


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_model_trains(gaining, monkeypatch, is_compiled):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    stock = build("llama", dtype=torch.bfloat16, **sizes, head_dim=64).train()
    for parameter in stock.parameters():
        parameter.data *= 0.25 if parameter.ndim > 1 else 1
    model, inputs = accelerate(copy.deepcopy(stock), compute="fp8"), batch(stock, (16, 16))
    if is_compiled:
        model.forward = compiled(model.forward)
    passes = spy_on_passes(monkeypatch)
    found, expected = outcome(model, inputs), outcome(stock.double(), inputs)
    assert len(passes) == 7 * 3 * 2  # not for the head
    for name, x in expected.items():
        assert (found[name] - x).norm() < 0.15 * x.norm(), name


@pytest.mark.parametrize("weights", [None, bp.schemes.Q4_0], ids=str)
def test_heads_and_routers_stay_in_16_bits(gaining, weights):
    model = accelerate(build("qwen3 moe", dtype=torch.bfloat16), weights=weights, compute="fp8")
    lines = blasplan_torch.report(model).splitlines()[1:]
    assert any("experts" in line for line in lines) and any("lm_head" in line for line in lines)
    for line in lines:
        assert ("may use fp8" in line) == ("lm_head" not in line), line
    router = nn.ModuleDict({"router": nn.Linear(8, 8), "other": nn.Linear(8, 8)}).bfloat16()
    lines = blasplan_torch.report(accelerate(router, compute="fp8")).splitlines()[1:]
    assert ["may use fp8" in line for line in lines] == [False, True]
    assert "fp8" not in blasplan_torch.report(accelerate(model, compute="f32"))


def test_from_pretrained_takes_it(gaining, tmp_path):
    build("llama", dtype=torch.bfloat16).save_pretrained(tmp_path)
    options = {"weights": bp.schemes.Q8_0, "device": "cpu", "compute": "fp8"}
    model = blasplan_torch.from_pretrained(tmp_path, **options)
    with torch.no_grad(), products() as calls:
        model(**batch(model))
    *layers, head = [call.get("compute") for call in calls]
    assert {*layers} == {"fp8"} and head is None


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    "rows, outputs, is_taken",
    [(4096, 4096, True), (2048, 14336, True), (8192, 256, False), (64, 14336, False)],
)
def test_which_layers_an_h100_takes(modelled, rows, outputs, is_taken, is_training):
    layer = accelerate(nn.Linear(4096, outputs, False, "meta", torch.bfloat16), compute="fp8")
    takes = partial(blasplan_torch.policy.takes_layer, meta(rows, 4096), layer.weight, None, True)
    with torch.set_grad_enabled(is_training):
        assert takes(None, layer) == takes("silu", layer) == is_taken
        assert not takes(None)


def test_the_compiler_keeps_a_product_that_does_not_gain(modelled):
    x = torch.randn(64, 64, dtype=torch.bfloat16)
    assert operators_in(lambda x: bp.matmul(x, x + 1, compute="fp8"), x) == []
    leaves = blasplan_torch.policy.leaves_to_autograd
    assert leaves(meta(4096, 4096), meta(4096, 4096), {})
    assert not leaves(meta(4096, 4096), meta(4096, 4096), {"compute": "fp8"})


@pytest.mark.parametrize("make", [plain, packed])
def test_a_large_layer_is_rounded_on_a_gpu(torch_gpu, make):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("a gain at this size is known only for Hopper")
    torch.manual_seed(0)
    layer = make(4096, 4096).cuda()
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y = layer(x)
    y.backward(grad := torch.randn_like(y))
    weight = (layer.weight.dequantize() if make is packed else layer.weight).double()
    cases = [(y, x.double() @ weight.T + layer.bias), (x.grad, grad.double() @ weight)]
    cases += [(layer.weight.grad, grad.double().T @ x.double())] * (make is plain)
    for found, expected in cases:
        errors = numbers((found - expected) / expected.std())
        assert 0.02 < errors.std() < 0.05 and np.abs(errors).max() < 0.3
