"""A quantized weight as a tensor. Whatever is done with it is also done with its numbers."""

import copy
import io
import pickle
import warnings

import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.frontend import GGUF_SCHEMES

from ..quantized_problems import each
from ..stored_arrays import random_quantized
from ..torch_helpers import compiled, operators_in, torch
from .checkpoint_formats import device_of

quantized = pytest.importorskip("blasplan_torch.tensors.quantized")
QuantizedTensor, as_tensor = quantized.QuantizedTensor, quantized.as_tensor
nn, F = torch.nn, torch.nn.functional

ASYMMETRIC = bp.QuantScheme("uint4", (1, 32), "float16", store="runs")
KINDS = "plain", "transposed", "one scale", "padded", "reordered"


def randn(lib, *shape, **options):
    return torch.randn(*shape, device=device_of(lib), **options)


def weight(lib, kind="plain", batch=()):
    """A parameter of `(..., 32, 64)`, and its numbers."""
    torch.manual_seed(0)
    if kind == "transposed":
        q = bp.quantize(randn(lib, *batch, 64, 32), s.Q8_0)
        return nn.Parameter(as_tensor(q).mT, False), bp.dequantize(q).mT.contiguous()
    width = 96 if kind in ("padded", "reordered") else 64
    q = bp.quantize(randn(lib, *batch, 32, width), s.NVFP4 if kind == "one scale" else s.Q8_0)
    numbers, columns = bp.dequantize(q), None
    if kind == "reordered":
        columns = randn(lib, *batch, width).argsort()
        numbers = numbers.scatter(-1, columns[..., None, :].expand_as(numbers), numbers)
    return nn.Parameter(as_tensor(q, 64, columns), False), numbers[..., :64].contiguous()


def assert_holds(x, numbers):
    assert type(x) is QuantizedTensor and torch.equal(x.dequantize(), numbers)


def assert_near(found, expected, tolerance=1e-5):
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(found.double() + 0, expected.double(), rtol=0, atol=bound)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_a_frozen_parameter_and_a_quantized(torch_lib, kind):
    w, numbers = weight(torch_lib, kind)
    assert isinstance(w, nn.Parameter) and isinstance(w, bp.Quantized)
    assert (w.shape, w.dtype, w.device) == (numbers.shape, numbers.dtype, numbers.device)
    with pytest.warns(UserWarning, match="stays frozen"):
        w.requires_grad = True
    assert not w.requires_grad and str(w.scheme) in repr(w)
    assert torch.equal(bp.dequantize(w), numbers) and w.tolist() == numbers.tolist()
    x = randn(torch_lib, 3, 64)
    for multiply in bp.matmul, compiled(lambda a, b: bp.matmul(a, b)):
        assert_near(multiply(x, bp.transpose(w)), x @ numbers.T)
        assert_near(multiply(x[:, :32], w), x[:, :32] @ numbers)


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, x[0, 0, :32]),
    "linear of a vector": lambda x, w: F.linear(x[0, 0], weight=w),
    "@": lambda x, w: x.transpose(0, 1) @ w.T,
    "@ along the rows": lambda x, w: x[..., :32] @ w,
    "@ on the left": lambda x, w: w @ x.mT,
    "@ a vector": lambda x, w: w @ x[0, 0],
    "mm": lambda x, w: torch.mm(x[0], w.t()),
    "addmm": lambda x, w: torch.addmm(x[1, :, :32], x[0], w.t()),
    "scaled addmm": lambda x, w: torch.addmm(x[1], x[0, :, :32], w, beta=2, alpha=0.5),
}
BATCHED = {
    "bmm": lambda x, w: torch.bmm(x, w.mT),
    "bmm along the rows": lambda x, w: torch.bmm(x[..., :32], w),
    "baddbmm": lambda x, w: torch.baddbmm(x[..., :32], x, w.transpose(1, 2), alpha=2),
    "broadcast": lambda x, w: x[0] @ w.mT,
    "one of the batch": lambda x, w: F.linear(x, w[1]),
    "some of the batch": lambda x, w: x @ w[torch.tensor([1, 1], device=x.device)].mT,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PRODUCTS | BATCHED)
def test_products_read_it_packed(torch_lib, monkeypatch, name, kind):
    function, (w, numbers) = (
        (PRODUCTS | BATCHED)[name],
        weight(torch_lib, kind, (2,) * (name in BATCHED)),
    )
    monkeypatch.delattr(bp, "dequantize")
    x = randn(torch_lib, 2, 5, 64, requires_grad=True)
    found, expected = function(x, w), function(x.double(), numbers.double())
    assert type(found) is torch.Tensor
    assert_near(found, expected)
    grad = torch.randn_like(found)
    assert_near(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (found, expected)))
    with torch.inference_mode():
        assert_near(function(x, w), expected)
    with torch.autocast(device_of(torch_lib), torch.bfloat16):
        assert function(x, w).dtype == function(x, numbers).dtype
        assert_near(function(x, w), expected, 0.02)


@pytest.mark.parametrize("kind", ["plain", "transposed", "reordered"])
@pytest.mark.parametrize("name", ["linear", "@", "addmm", "bmm"])
def test_products_compile(torch_lib, name, kind):
    function, (w, numbers) = (
        (PRODUCTS | BATCHED)[name],
        weight(torch_lib, kind, (2,) * (name in BATCHED)),
    )
    x = randn(torch_lib, 2, 5, 64, requires_grad=True)
    found, expected = compiled(function)(x, w), function(x, numbers)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (found, expected)), 1e-4)
    assert operators_in(function, x, w) == ["blasplan.matmul.default"] * 2


def test_grouped_mm(torch_lib):
    w, numbers = weight(torch_lib, batch=(2,))
    x, w = randn(torch_lib, 24, 64).bfloat16(), w.bfloat16()
    ends = torch.tensor([8, 24], dtype=torch.int32, device=x.device)
    expected = torch.cat([x[:8].float() @ numbers[0].T, x[8:].float() @ numbers[1].T])
    assert_near(torch._grouped_mm(x, w.mT, ends), expected, 0.01)


def test_a_graph_captures_a_product_and_sees_a_later_write(torch_gpu):
    (w, _), x, results = weight(torch_gpu, "reordered"), randn(torch_gpu, 4, 64), []
    F.linear(x, w)
    torch_gpu.synchronize()
    replay = torch_gpu.capture(torch_gpu.stream(), lambda: results.append(F.linear(x, w)))
    w.copy_(randn(torch_gpu, 32, 64))
    replay()
    assert_near(results[0], x @ w.dequantize().T)


READS = {
    "arithmetic": lambda w: w * 2 + w.T.T,
    "a reduction": lambda w: torch.linalg.norm(w, dim=1),
    "a row": lambda w: w[3],
    "rows": lambda w: w[8:20],
    "every other row": lambda w: w[1::2],
    "whole blocks": lambda w: w[:, 32:],
    "part of a block": lambda w: w[:, 5:40][1:],
    "chunks": lambda w: torch.cat(w.chunk(3)[::-1]) + torch.cat(w.T.chunk(2)[::-1]).T,
    "flat": lambda w: w.flatten()[7:],
    "bits": lambda w: w.view(torch.int32),
    "an index": lambda w: w[[3, 1]],
    "an embedding": lambda w: F.embedding(torch.tensor([[3, 1]], device=w.device), w),
    "a cast": lambda w: w.to(torch.int32),
    "einsum": lambda w: torch.einsum("ij,ij->ji", w, w),
    "new tensors": lambda w: w.new_zeros(32, 64) + torch.ones_like(w),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", READS)
def test_other_reads_see_its_numbers(torch_lib, name, kind):
    w, numbers = weight(torch_lib, kind)
    expected = READS[name](numbers)
    assert torch.equal(READS[name](w), expected)
    with torch.inference_mode():
        assert torch.equal(READS[name](w), expected)


def test_other_reads_compile(torch_lib):
    w, numbers = weight(torch_lib, "reordered")
    assert torch.equal(compiled(lambda w: w.flatten()[3:] * 2)(w), numbers.flatten()[3:] * 2)


def _assign(w, x):
    w.data = x


def _add(w, x):
    w.data += x


def _set(w, x):
    w[:5] = x[:5]
    w.data[7, 3:9] = 2


def _add_to_rows(w, x):
    w[4:9] += x[4:9]


WRITES = {
    "copy_": lambda w, x: w.copy_(x),
    "data =": _assign,
    "data +=": _add,
    "an item": _set,
    "rows +=": _add_to_rows,
    "the transpose": lambda w, x: w.T.mul_(x.T),
    "a row": lambda w, x: w[3].zero_(),
    "a flat view": lambda w, x: w.detach().view(-1)[5:70].fill_(1),
    "out": lambda w, x: torch.add(x, 1, out=w),
    "a list": lambda w, x: torch._foreach_mul_([w], 2),
    "an initializer": lambda w, x: nn.init.constant_(w, 0.5),
}


@pytest.mark.parametrize("kind", ["plain", "transposed", "reordered"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_quantized(torch_lib, name, kind):
    (w, numbers), x = weight(torch_lib, kind), randn(torch_lib, 32, 64)
    before, row = numbers.clone(), randn(torch_lib, 1, 64)
    F.linear(row, w)
    for target in w, numbers:
        WRITES[name](target, x)
    assert type(w) is QuantizedTensor and isinstance(w, nn.Parameter)
    assert_near(w, numbers, 1 / 250)
    assert_near(F.linear(row, w), F.linear(row, w.dequantize()))
    same = (numbers == before).all(0 if kind == "transposed" else 1, keepdim=True)
    assert torch.equal(w * same, before * same)


def test_a_write_that_cannot_be_made_changes_nothing(torch_lib):
    w, numbers = weight(torch_lib, "one scale")
    with pytest.raises(ValueError, match="shares its global_scale"):
        w[:4].mul_(100)
    with pytest.raises(ValueError, match="source is in Q8_0, but this weight holds NVFP4"):
        w.copy_(weight(torch_lib)[0])
    with pytest.raises(ValueError, match=r"cannot hold torch.float32 of shape \(3, 64\)"):
        w.data = numbers[:3]
    with pytest.raises(TypeError, match="would change the shape"):
        w.t_()
    with pytest.raises(ValueError, match="read-only"):
        w.cpu().numpy()[0] = 0
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        numbers.data = w
    assert_holds(w, numbers)
    q, _ = random_quantized(torch_lib, s.FP8_128x128, (8, 8), zero_points="int8")
    with pytest.raises(bp.UnsupportedError, match="dequantize it first"):
        as_tensor(q).zero_()


def test_data_is_rebound_and_copies_are_apart(torch_lib):
    w, numbers = weight(torch_lib)
    for other in w.clone(), w.double(), copy.deepcopy(w):
        other.zero_()
    old, w.data = w.data, numbers * 2
    assert_holds(old, numbers)
    w.data = old.half()
    assert_holds(w, numbers.half())


def test_a_change_that_is_rounded_away_gives_a_warning(torch_lib):
    w, numbers = weight(torch_lib)
    with pytest.warns(UserWarning, match="lost in rounding it to Q8_0"):
        w += torch.randn_like(numbers) / 1e4
    with warnings.catch_warnings(action="error"):
        w += torch.randn_like(numbers) / 10


UNWRITTEN = GGUF_SCHEMES | {
    "asymmetric": ASYMMETRIC,
    "symmetric": bp.QuantScheme("int4", (1, 128), "bfloat16", store="runs"),
    "uint8": bp.QuantScheme("uint8", (1, None)),
    "partial": bp.QuantScheme("uint4", (1, 96), store="words", partial=True),
    "nf4": bp.QuantScheme("nf4", (1, 64), store="bytes"),
}


@pytest.mark.parametrize("scheme", each(UNWRITTEN))
def test_every_scheme_of_a_checkpoint_can_be_written(torch_lib, scheme):
    shape, device = (2, 6, 512), device_of(torch_lib)

    def zeros(shape, dtype):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    has_zeros = scheme.value.startswith("uint") and not scheme.format.record
    q = bp.Quantized(
        zeros(scheme.values_shape(shape), scheme.values_dtype),
        zeros(scheme.scales_shape(shape), scheme.scales_dtype),
        scheme,
        dtype="float32",
        zero_points=zeros(scheme.zero_points_shape(shape), "uint8") if has_zeros else None,
    )
    torch.manual_seed(0)
    w, x = as_tensor(q), torch.rand(shape, device=device) * 2 - 1
    step = 2 / (2**scheme.value_type.bits - 2)
    assert_near(w.copy_(x), x, step * (2 if scheme.value.startswith("float") else 1.2))
    if scheme.store in ("runs", "planes"):  # a small change keeps the scales
        before = w.dequantize()
        assert_near(w.copy_(before + torch.randn_like(x) / 1e5), before, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_moves_copies_and_stores_it(torch_lib, kind):
    layer, (w, numbers) = nn.Linear(64, 32, device=device_of(torch_lib)), weight(torch_lib, kind)
    layer.weight, x = w, randn(torch_lib, 3, 64)
    expected = F.linear(x, numbers, layer.bias)
    compiled(layer)(x)
    layer.double().cpu().float().to(x.device)
    assert layer.weight is w
    torch.save(layer.state_dict(), state := io.BytesIO())
    torch.save(layer, whole := io.BytesIO())
    blank = copy.deepcopy(layer).to("meta")
    assert blank(x.to("meta")).shape == (3, 32) and blank.weight.values.is_meta
    assigned, filled = copy.deepcopy(blank), blank.to_empty(device=x.device)
    assigned.load_state_dict(torch.load(io.BytesIO(state.getvalue())), assign=True)
    filled.load_state_dict(torch.load(io.BytesIO(state.getvalue()), "cpu"))
    for other in (
        layer,
        assigned,
        filled,
        torch.load(io.BytesIO(whole.getvalue()), weights_only=False),
    ):
        assert_holds(other.weight, numbers)
        assert other.get_parameter("weight") is other.weight and not other.weight.requires_grad
        assert_near(other(x), expected)


@pytest.mark.parametrize("scheme", s.__all__)
def test_every_scheme_is_pickled(torch_lib, scheme):
    w = nn.Parameter(as_tensor(bp.quantize(randn(torch_lib, 128, 128), getattr(s, scheme))), False)
    torch.save(w, file := io.BytesIO())
    for other in pickle.loads(pickle.dumps(w)), torch.load(io.BytesIO(file.getvalue())):
        assert_holds(other, w.dequantize())
        assert isinstance(other, nn.Parameter) and other.scheme == w.scheme


def test_safetensors_is_told_what_to_do_instead():
    from safetensors.torch import save

    with pytest.raises(RuntimeError, match="write it with save_pretrained"):
        save({"weight": as_tensor(bp.quantize(torch.randn(4, 32), s.Q8_0))})


@pytest.mark.parametrize("strict", [True, False])
def test_a_module_is_exported_with_it(torch_lib, strict):
    layer, x = nn.Linear(64, 32, device=device_of(torch_lib)), randn(torch_lib, 3, 64)
    layer.weight, _ = weight(torch_lib, "reordered")
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert_near(program.module()(x), layer(x))
    assert "blasplan.matmul" in program.run_decompositions().graph_module.code
