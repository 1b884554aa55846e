"""`compute="fp8"` for layers and models: which take it, and what their products then compute."""

import copy
from functools import partial

import numpy as np
import pytest

import blasplan as bp
from blasplan import hidden
from blasplan.engines.host import HostEngine
from blasplan.kernels.gemm.block_scaled.step import BlockScaled
from blasplan.kernels.quantize.fp8 import ToFp8

from .. import reference as ref
from ..backends import backend
from ..expert_problems import Layer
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
        (layer.weight.grad, rounded(grads.T), rounded(rows.T, 128).T, 0),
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


@pytest.fixture
def fusing(gaining, patch_gpu):
    """And our kernel, which can round its result, beats cuBLASLt's."""
    patch_gpu.setattr(BlockScaled, "time", lambda step, machine: 0)
    patch_gpu.setattr(ToFp8, "time", lambda step, machine: 1)


@pytest.mark.parametrize("name", ["llama", "qwen3 moe"])
def test_in_inference_a_gate_rounds_its_own_result(fusing, monkeypatch, name):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 384}
    model = build(name, dtype=torch.bfloat16, num_hidden_layers=1, **sizes)
    model = accelerate(model, weights=bp.schemes.FP8_128x128, compute="fp8")
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 256, 256, dtype=torch.bfloat16)
    passes = spy_on_passes(monkeypatch)
    with torch.no_grad():
        found = mlp(x).double()
    assert [step.shape[-1] for step in passes] == [256]
    with torch.no_grad():
        traced = compiled(mlp)(x).double()
    expected = mlp(x.requires_grad_()).double()
    assert passes[-1].shape[-1] > 256
    assert max((y - expected).norm() for y in (found, traced)) < 0.03 * expected.norm()


def check_rounded_experts(lib, layer, arrays):
    found = ref.wide(lib.host(bp.experts(*arrays, activation="silu", compute="fp8")))
    some = slice(0, None, len(found) // 64)
    layer.x, layer.ids, layer.weights, layer.is_expert = (
        x[some] for x in (layer.x, layer.ids, layer.weights, layer.is_expert)
    )
    expected, _ = layer.expected(*layer.wide())
    spread = np.sqrt(np.mean(expected**2, 1, keepdims=True))
    assert np.isfinite(found).all() and (abs(found[some] - expected) <= 0.3 * spread).all()


@pytest.mark.parametrize("name", ["numpy", "torch-cpu"])
def test_experts_round_their_hidden_rows_without_a_pass(fusing, monkeypatch, name):
    layer = Layer((257, 2, 2, 256, 384, 256), "bfloat16", scheme="FP8_128x128")
    passes = spy_on_passes(monkeypatch)
    check_rounded_experts(backend(name), layer, layer.arrays(backend(name)))
    assert [step.shape for step in passes] == [(257, 256)]


def test_experts_round_their_hidden_rows_on_a_gpu(gpu, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("a gain at this size is known only for Hopper")
    layer = Layer((4099, 2, 2, 2048, 1024, 2048), "bfloat16", scheme="FP8_128x128")
    found, make = [], hidden.fp8_result
    monkeypatch.setattr(hidden, "fp8_result", lambda *x: (found.append(make(*x)), found[-1])[1])
    check_rounded_experts(gpu, layer, layer.arrays(gpu))
    assert [type(x) for x in found] == [bp.Quantized]


@pytest.mark.parametrize("trained", [0, 1, 2, 4])
def test_experts_keep_every_gradient(fusing, monkeypatch, trained):
    layer = Layer((256, 2, 2, 256, 384, 256), "bfloat16")
    arrays, passes = layer.arrays(backend("torch-cpu")), spy_on_passes(monkeypatch)
    arrays[trained].requires_grad_()
    y = bp.experts(*arrays, activation="silu", compute="fp8")
    assert (512, 384) in [step.shape for step in passes]
    y.sum().backward()
    assert arrays[trained].grad.any()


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
    layer = make(8192, 8192).cuda()  # so wide that the gradient of the weight gains too
    x = torch.randn(4096, 8192, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y = layer(x)
    y.backward(grad := torch.randn_like(y))
    weight = (layer.weight.dequantize() if make is packed else layer.weight).double()
    cases = [(y, x.double() @ weight.T + layer.bias), (x.grad, grad.double() @ weight)]
    cases += [(layer.weight.grad, grad.double().T @ x.double())] * (make is plain)
    for found, expected in cases:
        errors = numbers((found - expected) / expected.std())
        assert 0.02 < errors.std() < 0.05 and np.abs(errors).max() < 0.3
