"""`Linear.from_checkpoint` for each format, against our own packers and against the makers'."""

import copy
import re
from functools import partial

import pytest

import blasplan as bp

from ..torch_helpers import torch
from . import checkpoint_formats as formats
from .checkpoint_formats import STATE, assert_product, awq, gptq, nf4, pack_quantized, wide

Linear = pytest.importorskip("blasplan_torch").Linear

# Each with the value type, the block and the store that it must end up in.
CASES = {
    "gptq": (gptq, "uint4", (1, 32), "runs"),
    "gptq symmetric": (partial(gptq, sym=True), "int4", (1, 32), "runs"),
    "gptq act-order": (partial(gptq, order="shuffled"), "uint4", (1, 32), "runs"),
    "gptq uneven": (partial(gptq, order="uneven"), "uint4", (1, 32), "runs"),
    "gptq partial": (partial(gptq, k=160, size=64, order="shuffled"), "uint4", (1, 64), "runs"),
    "gptq 8 bits": (partial(gptq, bits=8, size=-1), "uint8", (1, None), "native"),
    "awq": (awq, "uint4", (1, 32), "runs"),
    "packed narrow": (partial(pack_quantized, k=72, size=16), "uint4", (1, 16), "bytes"),
    "packed 8 bits": (partial(pack_quantized, bits=8, sym=True), "int8", (1, 32), "native"),
    "fp8 channel": (
        partial(formats.float_quantized, "channel"),
        "float8_e4m3fn",
        (1, None),
        "native",
    ),
    "block fp8": (formats.block_fp8, "float8_e4m3fn", (128, 128), "native"),
    "nf4": (partial(nf4, nested=True), "nf4", (1, 64), "runs"),
    "nf4 across rows": (partial(nf4, k=72, storage=torch.bfloat16), "nf4", (1, 8), "bytes"),
}
# These differ from the others only in how they are repacked, so the host is enough.
ODD_CASES = {
    "gptq v2": partial(gptq, version="gptq_v2"),
    "gptq v2 8 bits": partial(gptq, bits=8, version="gptq_v2", order="shuffled"),
    "gptq 8 bits uneven": partial(gptq, bits=8, sym=True, order="uneven"),
    "gptq one word": partial(gptq, n=3, k=8, size=-1),
    "gptq one row": partial(gptq, n=1),
    "gptq group past K": partial(gptq, k=96, size=128),
    "gptq groups of 12": partial(gptq, size=12),
    "awq odd": partial(awq, n=8, k=105, size=35),
    "packed act-order": partial(pack_quantized, order="shuffled"),
    "packed odd": partial(pack_quantized, n=5, k=37, size=None),
    "packed odd act-order": partial(pack_quantized, k=69, order="shuffled"),
    "packed 8 bits odd": partial(pack_quantized, n=5, k=37, bits=8, size=16),
    "fp8 tensor": partial(formats.float_quantized, "tensor"),
    "fp8 block": partial(formats.float_quantized, "block", k=100),
    "block fp8 e8m0": partial(formats.block_fp8, dtype=torch.float8_e8m0fnu),
    "nf4 odd": partial(nf4, n=5, k=37, nested=True),
    "nf4 pairs": partial(nf4, n=6, k=38),
}


@pytest.mark.parametrize("name", CASES)
def test_formats(torch_lib, name):
    make, *layout = CASES[name]
    case = make()
    layer = case.layer(torch_lib)
    case.check(torch_lib, layer)
    assert (layer.out_features, layer.in_features) == case.weight.shape
    scheme = layer.weight.scheme
    assert [scheme.value, scheme.block, scheme.store] == layout
    assert (layer.columns is not None) == bool(case.config.get("desc_act"))


@pytest.mark.parametrize("name", ODD_CASES)
def test_odd_shapes(name):
    case = ODD_CASES[name]().with_bias()
    before = copy.deepcopy(case.tensors)
    check(case.tensors, case.config, case.weight)
    assert all((wide(x) == wide(before[part])).all() for part, x in case.tensors.items())


def check(tensors, config, weight):
    torch.manual_seed(0)
    x = torch.randn(5, weight.shape[1])
    assert_product(Linear.from_checkpoint(tensors, config)(x), x, weight, tensors.get("bias"))


def test_gptq_without_g_idx():
    tensors, config, weight = gptq()
    del tensors["g_idx"]
    check(tensors, config, weight)


def test_fp8_with_one_scale():
    tensors, _, weight = formats.float_quantized("tensor")
    check(tensors, {"quant_method": "fp8", "activation_scheme": "static"}, weight)


def merged(*cases):
    groups = {f"group_{i}": x.config["config_groups"]["group_0"] for i, x in enumerate(cases)}
    groups = {
        key: x | {"format": y.config["format"]}
        for (key, x), y in zip(groups.items(), cases, strict=True)
    }
    return cases[0].config | {"format": "mixed-precision", "config_groups": groups}


def test_a_layer_finds_its_config_group():
    cases = pack_quantized(), pack_quantized(bits=8, size=64), formats.float_quantized("channel")
    for case in cases:
        check(case.tensors, merged(*cases), case.weight)
    alike = pack_quantized(k=96, size=64), pack_quantized(k=96, size=48)
    with pytest.raises(ValueError, match=r"weight_scale fits .*group_0.*group_1"):
        Linear.from_checkpoint(alike[0].tensors, merged(*alike))


@pytest.mark.parametrize(
    "make",
    [
        partial(gptq, order="shuffled"),
        awq,
        partial(pack_quantized, order="shuffled"),
        partial(formats.float_quantized, "channel"),
        formats.block_fp8,
        partial(nf4, nested=True),
    ],
)
def test_a_bad_tensor_is_named(make):
    tensors, config, _ = make().with_bias()
    for name, x in tensors.items():
        spoilt = [tensors | {name: x[:-1]}, tensors | {name: x.to(torch.complex64)}]
        if name != "bias":
            spoilt.append({other: y for other, y in tensors.items() if other != name})
        if name == "weight" and "weight_scale_inv" in tensors:  # a row less is another layer
            spoilt[0] = tensors | {name: x[:100]}
        for each in spoilt:
            with pytest.raises(ValueError, match=re.escape(name)):
                Linear.from_checkpoint(each, config)


@pytest.mark.parametrize(
    ("make", "name", "change", "words"),
    [
        (gptq, "g_idx", lambda x: x + 1, "g_idx names a group outside 0 to 3"),
        (gptq, "g_idx", lambda x: x - 1, "g_idx names a group outside 0 to 3"),
        (nf4, "weight.quant_map", lambda x: x.flip(0), "quant_map does not hold the levels"),
        (pack_quantized, "weight_shape", lambda x: -x, "weight_shape is -44"),
    ],
)
def test_bad_contents_are_named(make, name, change, words):
    tensors, config, _ = make()
    with pytest.raises(ValueError, match=words):
        Linear.from_checkpoint(tensors | {name: change(tensors[name])}, config)


@pytest.mark.parametrize(
    ("make", "change", "words"),
    [
        (gptq, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        (gptq, {"bits": 3}, "bits is 3"),
        (gptq, {"checkpoint_format": "marlin"}, "marlin"),
        (awq, {"version": "gemv"}, "gemv"),
        (pack_quantized, {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (pack_quantized, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (pack_quantized, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (nf4, {"load_in_8bit": True}, "load_in_8bit"),
    ],
)
def test_other_formats_are_refused_by_name(make, change, words):
    tensors, config, _ = make()
    with pytest.raises(bp.UnsupportedError, match=words):
        Linear.from_checkpoint(tensors, config | change)


def bitsandbytes_layer(shape, **options):
    library = pytest.importorskip("bitsandbytes.functional", reason="bitsandbytes is not installed")
    torch.manual_seed(0)
    values, state = library.quantize_4bit(torch.randn(shape), **options)
    tensors = {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    return tensors | {"weight": values}, wide(library.dequantize_4bit(values, state))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 128), {}),
        ((300, 200), {"compress_statistics": True}),
        ((24, 96), {"blocksize": 128, "quant_storage": torch.bfloat16}),
        ((7, 37), {}),
    ],
)
def test_against_bitsandbytes(shape, options):
    tensors, weight = bitsandbytes_layer(shape, quant_type="nf4", **options)
    assert STATE in tensors
    check(tensors, {"quant_method": "bitsandbytes"}, weight)


def test_fp4_of_bitsandbytes_is_refused():
    tensors, _ = bitsandbytes_layer((8, 64), quant_type="fp4")
    with pytest.raises(bp.UnsupportedError, match="fp4"):
        Linear.from_checkpoint(tensors, {"quant_method": "bitsandbytes"})


_STRATEGIES = {
    "group": ({"group_size": 32}, (44, 5)),
    "channel": ({}, (44, 1)),
    "tensor": ({}, (1,)),
    "block": ({"block_structure": [16, 64]}, (3, 3)),
}


@pytest.mark.parametrize(
    ("format", "bits", "symmetric", "strategy"),
    [
        *[
            (format, bits, symmetric, strategy)
            for format in ("pack-quantized", "int-quantized")
            for bits in (4, 8)
            for symmetric in (True, False)
            for strategy in ("group", "channel", "tensor")
        ],
        *[("float-quantized", 8, True, strategy) for strategy in _STRATEGIES],
    ],
)
def test_against_compressed_tensors(format, bits, symmetric, strategy):
    library = pytest.importorskip("compressed_tensors", reason="it is not installed")
    torch.manual_seed(0)
    (options, grid), kind = _STRATEGIES[strategy], "float" if "float" in format else "int"
    weights = library.quantization.QuantizationArgs(
        num_bits=bits, type=kind, symmetric=symmetric, strategy=strategy, **options
    )
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    state = {
        "weight": torch.randn(44, 160),
        "weight_scale": (1 + torch.rand(grid)) * 2.0 ** (2 - bits),
    }
    if not symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    compressor = library.compressors.BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    config = library.quantization.QuantizationConfig(config_groups={"a": scheme}, format=format)
    expected = wide(compressor.decompress(tensors, scheme)["weight"])
    check(tensors, config.model_dump(mode="json"), expected)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("NVFP4", "nvfp4-pack-quantized"),
        ("MXFP4", "mxfp4-pack-quantized"),
        ("MXFP8", "mxfp8-quantized"),
    ],
)
def test_microscaling_against_compressed_tensors(preset, format):
    """Its own decompression rounds to bfloat16."""
    library = pytest.importorskip("compressed_tensors", reason="it is not installed")
    torch.manual_seed(0)
    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    grid = 44, 160 // scheme.weights.group_size
    state = {"weight": torch.randn(44, 160), "weight_scale": 2.0 ** torch.randint(-3, 1, grid)}
    if preset == "NVFP4":
        state["weight_scale"] = (20 + 80 * torch.rand(grid)).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([123.4])
    compressor = library.compressors.BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    config = library.quantization.QuantizationConfig(config_groups={"a": scheme}, format=format)
    found = Linear.from_checkpoint(tensors, config.model_dump(mode="json")).weight
    expected = compressor.decompress(tensors, scheme)["weight"]
    assert found.scheme == getattr(bp.schemes, preset)
    assert torch.equal(found.float().dequantize().bfloat16(), expected.bfloat16())


@pytest.mark.parametrize("algo", ["NVFP4", "MXFP4", "MXFP8", "FP8", "FP8_PB_WO"])
def test_against_modelopt(algo):
    library = pytest.importorskip("modelopt.torch.quantization.qtensor", reason="not installed")
    torch.manual_seed(0)
    weight = torch.randn(256, 384) * torch.rand(256, 1)
    sizes = {"NVFP4": {-1: 16}, "MXFP4": {-1: 32}, "FP8_PB_WO": {-1: 128, -2: 128}}.get(algo)
    kind = getattr(library, f"{algo.partition('_')[0]}QTensor")
    if "FP4" in algo:
        made, scales, *overall = kind.quantize(weight, sizes[-1])
    else:
        made, scales, *overall = kind.quantize(weight, **{"block_sizes": sizes} if sizes else {})
    tensors = {"weight": made._quantized_data, "weight_scale": scales}
    if algo == "MXFP4":
        tensors["weight_scale"] = scales.view(256, -1)
    if overall:
        tensors["weight_scale_2"] = overall[0]
    options = {"scale": scales, "double_scale": tensors.get("weight_scale_2"), "block_sizes": sizes}
    expected = wide(made.dequantize(torch.float32, **options))
    check(tensors, {"quant_method": "modelopt", "quant_algo": algo}, expected)
