"""`quantize` and `dequantize` under `torch.compile`."""

import io

import pytest

import blasplan as bp
from blasplan import schemes

from ..torch_helpers import compiled, operators_in, tensors, torch

NAMES = [name for name, x in vars(schemes).items() if isinstance(x, bp.QuantScheme)]


def plain(lib, dtype, *shapes):
    return tensors(lib, dtype, *shapes, requires_grad=False)


def assert_same(found, expected):
    assert (found.shape, found.scheme) == (expected.shape, expected.scheme)
    assert found.dtype == expected.dtype
    for name in "values", "scales", "global_scale":
        x, y = getattr(found, name), getattr(expected, name)
        assert x is y or (x.dtype, x.shape) == (y.dtype, y.shape)
        assert x is y or torch.equal(*[z.reshape(-1).view(torch.uint8) for z in (x, y)])


def round_trip(x, scheme=schemes.Q8_0):
    return bp.dequantize(bp.quantize(x, scheme))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_scheme_gives_the_same_bits(torch_lib, backend):
    (x,) = plain(torch_lib, "bfloat16", (2, 128, 256))

    def convert(x):
        made = [bp.quantize(x * 2, getattr(schemes, name)) for name in NAMES]
        return [(q, bp.dequantize(q) / 2) for q in made]

    assert len(NAMES) > 10
    for found, expected in zip(compiled(convert, backend)(x), convert(x), strict=True):
        assert_same(found[0], expected[0])
        assert torch.equal(found[1], expected[1])


def test_a_product_of_what_was_just_quantized_is_one_graph(torch_lib):
    x, w = plain(torch_lib, "float32", (8, 64), (64, 32))

    def layer(x, w):
        a, b = (bp.quantize(y, schemes.FP8_ROW) for y in (x, w.mT))
        return bp.matmul(a, bp.transpose(b))

    names = [name.split(".")[1] for name in operators_in(layer, x, w)]
    assert names == ["quantize", "quantize", "matmul"]
    assert torch.equal(compiled(layer)(x, w), layer(x, w))


@pytest.mark.parametrize("name", ["FP8_1x128", "FP8_128x128", "FP8_TENSOR", "NVFP4", "Q4_0"])
def test_new_lengths_compile_nothing(torch_lib, name):
    scheme = getattr(schemes, name)
    function = compiled(round_trip, dynamic=True)
    function(*plain(torch_lib, "float16", (300, 256)), scheme)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in plain(torch_lib, "float16", (390, 256), (700, 256)):
            assert torch.equal(function(x, scheme), round_trip(x, scheme))


def test_another_scheme_is_another_graph(torch_lib):
    (x,), function = plain(torch_lib, "float32", (4, 64)), compiled(round_trip)
    for scheme in schemes.Q8_0, schemes.Q4_0, schemes.INT8_ROW:
        assert torch.equal(function(x, scheme), round_trip(x, scheme))


def test_a_gradient_is_refused_unless_none_is_recorded(torch_lib):
    (x,) = tensors(torch_lib, "float32", (4, 64))
    with pytest.raises(bp.UnsupportedError, match="quantize has no gradient"):
        compiled(round_trip, fullgraph=False)(x)
    with torch.no_grad():
        assert torch.equal(compiled(round_trip)(x), round_trip(x))


def test_a_straight_through_estimator_trains(torch_lib):
    (x,) = tensors(torch_lib, "float32", (4, 64))
    compiled(lambda x: (x + (round_trip(x.detach()) - x.detach())).square().sum())(x).backward()
    torch.testing.assert_close(x.grad, 2 * round_trip(x.detach()))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: bp.quantize(x[:, :33], schemes.Q4_0),
        lambda x: bp.quantize(x[0, 0], schemes.FP8_TENSOR),
        lambda x: bp.quantize(x.int(), schemes.Q4_0),
        lambda x: bp.quantize(x, None),
        lambda x: bp.quantize(bp.transpose(x), schemes.FP8_ROW),
        lambda x: bp.quantize(x, bp.QuantScheme("uint4", (1, 32), "float16", store="runs")),
        lambda x: bp.dequantize(x),
    ],
)
def test_a_mistake_raises_what_it_does_eagerly(torch_lib, mistake):
    (x,) = plain(torch_lib, "float32", (4, 64))
    with pytest.raises((TypeError, ValueError, bp.UnsupportedError)) as eagerly:
        mistake(x)
    with pytest.raises(eagerly.type) as found:
        compiled(mistake, fullgraph=False)(x)
    assert str(found.value) == str(eagerly.value)


def test_an_exported_program_is_saved_and_loaded(torch_lib):
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return round_trip(x)

    (x,), file = plain(torch_lib, "float32", (4, 64)), io.BytesIO()
    torch.export.save(torch.export.export(Rounding(), (x,), strict=True), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), round_trip(x))
