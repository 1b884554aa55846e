"""`blasplan_torch.Linear` as a module: its product, and what becomes of its state."""

import copy
import gc
import io
import pickle
import weakref

import pytest

import blasplan as bp

from ..processes import python
from ..torch_helpers import compiled, torch
from . import checkpoint_formats as formats
from .checkpoint_formats import assert_product, device_of, inputs, wide

Linear = pytest.importorskip("blasplan_torch").Linear
nn = torch.nn


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (None, None),
        ("gelu", "gelu"),
        (nn.functional.silu, "silu"),
        (nn.GELU(), "gelu_erf"),
        (nn.GELU("tanh"), "gelu"),
        (nn.SiLU(), "silu"),
        (nn.ReLU(), "relu"),
    ],
)
def test_a_plain_layer(torch_lib, given, name):
    torch.manual_seed(0)
    layer = Linear(24, 16, device=device_of(torch_lib), dtype=torch.float64, activation=given)
    x = inputs(torch_lib, 24, torch.float64) * 4
    assert isinstance(layer, nn.Linear) and list(layer.state_dict()) == ["weight", "bias"]
    expected = wide(x) @ wide(layer.weight).T + wide(layer.bias)
    expected = formats.ref.ACTIVATIONS[name](expected) if name else expected
    torch.testing.assert_close(wide(layer(x)), expected, rtol=0, atol=1e-12)


def test_a_plain_layer_trains_and_keeps_the_type_of_its_input(torch_lib):
    layer = Linear(24, 16, device=device_of(torch_lib), dtype=torch.float64, activation="silu")
    x = inputs(torch_lib, 24, torch.float64).requires_grad_()
    leaves = x, layer.weight, layer.bias
    results = layer(x), nn.functional.silu(nn.functional.linear(*leaves))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in results))
    assert_product(layer(x.float()), x.float(), wide(layer.weight), layer.bias, "silu")


def test_a_plain_layer_compiles_and_follows_autocast(torch_lib):
    layer = Linear(24, 16, device=device_of(torch_lib), activation="relu")
    x = inputs(torch_lib, 24, torch.float32)
    assert_product(compiled(layer)(x), x, wide(layer.weight), layer.bias, "relu")
    with torch.autocast(device_of(torch_lib), torch.bfloat16):
        assert layer(x).dtype == layer(x.half()).dtype == torch.bfloat16


@pytest.mark.parametrize("given", ["tanh", nn.Tanh()])
def test_an_unknown_activation_is_an_error_at_once(given):
    with pytest.raises(ValueError, match=r"(?i)tanh"):
        Linear(4, 4, activation=given)


@pytest.mark.parametrize("scheme", [bp.schemes.Q4_0, bp.schemes.NVFP4], ids=str)
def test_from_quantized(torch_lib, scheme):
    torch.manual_seed(0)
    weight = bp.quantize(torch.randn(40, 128, device=device_of(torch_lib)), scheme)
    bias = torch.randn(40, device=device_of(torch_lib))
    layer, x = Linear.from_quantized(weight, bias, activation="silu"), inputs(torch_lib, 128)
    assert_product(layer(x), x, wide(bp.dequantize(weight)), bias, "silu")
    assert isinstance(layer, Linear) and (layer.out_features, layer.in_features) == (40, 128)
    assert layer.weight.values.data_ptr() == weight.values.data_ptr()
    assert torch.equal(bp.dequantize(layer.weight), bp.dequantize(weight))
    assert (layer.weight.dtype, layer.weight.device) == (torch.float32, bias.device)


def test_from_quantized_checks_its_arguments():
    w = torch.randn(2, 8, 32)
    with pytest.raises(TypeError, match="Quantized that holds torch tensors"):
        Linear.from_quantized(bp.quantize(w[0].numpy(), bp.schemes.Q8_0))
    with pytest.raises(ValueError, match="must be a matrix"):
        Linear.from_quantized(bp.quantize(w, bp.schemes.Q8_0))
    with pytest.raises(ValueError, match=r"bias has shape \(1,\)"):
        Linear.from_quantized(bp.quantize(w[0], bp.schemes.Q8_0), torch.ones(1))


def test_activations_keep_their_type(torch_lib):
    case = formats.gptq().with_bias(torch.float16)
    layer = case.layer(torch_lib)
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        case.check(torch_lib, layer, dtype)


def test_inputs_of_any_rank_but_only_the_right_width():
    case = formats.gptq(order="uneven")
    layer, x = Linear.from_checkpoint(case.tensors, case.config), torch.randn(3, 128)
    for part in (x[0], x[:0], x.T.contiguous().T):
        assert_product(layer(part), part, case.weight)
    with pytest.raises(ValueError, match="needs 128 features"):
        layer(torch.randn(3, 256))


def test_padding_makes_no_nan_of_an_infinity():
    case = formats.gptq(order="uneven")
    x = torch.zeros(128, 128).fill_diagonal_(torch.inf)
    found = Linear.from_checkpoint(case.tensors, case.config)(x)
    torch.testing.assert_close(
        found, torch.tensor(case.weight.T).float() * torch.inf, equal_nan=True
    )


def test_casts_leave_the_packed_arrays_alone(torch_lib):
    case = formats.block_fp8()
    model = nn.Sequential(case.layer(torch_lib))
    before = copy.deepcopy(model[0].weight.arrays)
    model.half().float().type(torch.float64).to("cpu", torch.bfloat16)
    assert model[0].weight.dtype == torch.bfloat16 and model[0].weight.device.type == "cpu"
    model.to(device_of(torch_lib), torch.float16)
    for name, x in model[0].weight.arrays.items():
        assert x.dtype == before[name].dtype and (wide(x) == wide(before[name])).all()
    case.check(torch_lib, model)


def test_a_move_frees_the_old_arrays(torch_lib):
    case = formats.gptq()
    layer = case.layer(torch_lib)
    case.check(torch_lib, layer)
    old = weakref.ref(layer.weight.values)
    layer.to("meta")
    gc.collect()
    assert old() is None and "scheme" in repr(layer)


def test_copies_and_stored_state(torch_lib):
    first, second = (formats.gptq(order="shuffled", seed=i).with_bias(torch.half) for i in (0, 1))
    layer, other = first.layer(torch_lib), second.layer(torch_lib)
    first.check(torch_lib, layer)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)]
    for each in copies:
        first.check(torch_lib, each)
    copies[0].load_state_dict(pickle.loads(pickle.dumps(other.state_dict())))
    copies[1].load_state_dict(other.state_dict(), assign=True)
    second.check(torch_lib, copies[0])
    second.check(torch_lib, copies[1])
    second.check(torch_lib, lambda x: torch.func.functional_call(layer, other.state_dict(), x))
    first.check(torch_lib, layer)


def test_state_of_another_type_is_not_rounded():
    case = formats.gptq()
    layer = Linear.from_checkpoint(case.tensors, case.config)
    arrays = {f"weight_{name}": x for name, x in layer.weight.arrays.items()}
    with pytest.raises(RuntimeError, match=r"source is in uint4\(.*scale=float32"):
        layer.load_state_dict(arrays | {"weight_scales": layer.weight.scales.float()})
    with pytest.raises(RuntimeError, match=r"weight cannot be loaded: .* shape \(39, 4\)"):
        layer.load_state_dict(arrays | {"weight_scales": layer.weight.scales[1:]})


def test_the_operand_is_made_once(monkeypatch):
    case, made, make = formats.gptq(), [], bp.Quantized._hold
    layer = Linear.from_checkpoint(case.tensors, case.config)
    monkeypatch.setattr(bp.Quantized, "_hold", lambda *a, **k: made.append(make(*a, **k)))
    for rows in (1, 1, 5):
        layer(torch.randn(rows, 128))
    assert len(made) == 1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_pass_through_a_quantized_layer(torch_lib, is_compiled):
    case = formats.gptq(order="uneven").with_bias()
    layer = case.layer(torch_lib, activation="silu")
    layer.bias.requires_grad_()
    x = inputs(torch_lib, 128, torch.float32).requires_grad_()
    grad = inputs(torch_lib, 40, torch.float32, seed=1)
    y = (compiled(layer) if is_compiled else layer)(x)
    assert_product(y, x, case.weight, layer.bias, "silu")
    weight = torch.tensor(case.weight, device=x.device)
    reference = nn.functional.silu(x.double() @ weight.T + layer.bias.double())
    found = torch.autograd.grad(y, (x, layer.bias), grad)
    expected = torch.autograd.grad(reference, (x, layer.bias), grad.double())
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def _through_a_checkpoint(is_reentrant):
    def way(layer, x):
        torch.utils.checkpoint.checkpoint(
            layer, x, use_reentrant=is_reentrant
        ).square().sum().backward()
        return x.grad

    return way


def _second_derivative(layer, x):
    (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def _with_hooks(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = layer(x)
    y.register_hook(torch.neg)
    return torch.autograd.grad(y.square().sum(), x)[0]


TRAINING = {
    "a sum": lambda layer, x: torch.autograd.grad(layer(x).sum(), x)[0],
    "in place": lambda layer, x: torch.autograd.grad(layer(x).mul_(2).square().sum(), x)[0],
    "a checkpoint": _through_a_checkpoint(False),
    "a reentrant checkpoint": _through_a_checkpoint(True),
    "a second derivative": _second_derivative,
    "hooks": _with_hooks,
    "torch.func": lambda layer, x: torch.vmap(torch.func.grad(lambda x: layer(x).square().sum()))(
        x
    ),
}


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("way", TRAINING)
def test_every_way_to_train_through_a_quantized_layer(torch_lib, way, is_cast):
    case = formats.gptq().with_bias()
    layer, x = case.layer(torch_lib).float(), inputs(torch_lib, 128, torch.float32)
    weight, bias = torch.tensor(case.weight, device=x.device), layer.bias.double()
    expected = TRAINING[way](lambda x: x @ weight.T + bias, x.double().requires_grad_())
    cast = torch.autocast(device_of(torch_lib), torch.float16, enabled=is_cast)
    found = TRAINING[way](lambda x: cast(layer)(x).float(), x.requires_grad_())
    tolerance = (3e-3 if is_cast else 1e-5) * expected.abs().max().item()
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def test_a_backward_pass_uses_the_weight_of_its_forward_pass(torch_lib):
    case, x = formats.gptq(), inputs(torch_lib, 128, torch.float32).requires_grad_()
    layer = case.layer(torch_lib).float()
    before = layer(x).sum()
    layer.weight.data = torch.zeros(layer.weight.shape, device=x.device)
    after, written = layer(x).sum(), layer(x).sum()
    expected = torch.tensor(case.weight, device=x.device).sum(0).expand(x.shape)
    found = torch.autograd.grad(before, x)[0].double()
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    assert not torch.autograd.grad(after, x)[0].any()
    layer.weight.fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.backward()
    loaded = layer(x).sum()
    layer.load_state_dict(case.layer(torch_lib).float().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded.backward()


def test_a_quantized_layer_follows_autocast(torch_lib):
    case, x = formats.gptq(), inputs(torch_lib, 128)
    layer = case.layer(torch_lib)
    with torch.autocast(device_of(torch_lib), torch.float16):
        y = layer(x.float())
    assert_product(y, x, case.weight)


def test_the_weight_is_an_operand_like_any_other():
    case, x, file = formats.awq(), torch.randn(3, 128), io.BytesIO()
    layer = Linear.from_checkpoint(case.tensors, case.config).float()
    torch.save(layer.weight, file)
    file.seek(0)
    assert_product(bp.matmul(x, bp.transpose(torch.load(file))), x, case.weight)
    assert_product(compiled(lambda x: layer(x.to(layer.weight.dtype)))(x.double()), x, case.weight)


def test_a_graph_captures_the_layer(torch_gpu):
    case = formats.gptq(order="shuffled")
    layer, x, results = case.layer(torch_gpu), inputs(torch_gpu, 128), []
    torch_gpu.synchronize()
    replay = torch_gpu.capture(torch_gpu.stream(), lambda: results.append(layer(x)))
    x.copy_(inputs(torch_gpu, 128, seed=1))
    replay()
    assert_product(results[0], x, case.weight)


def test_importing_needs_neither_transformers_nor_safetensors():
    script = "import sys, blasplan_torch; print({'transformers', 'safetensors'} & set(sys.modules))"
    assert python("-c", script) == "set()\n"
