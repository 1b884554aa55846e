"""The geometry of schemes, the checks on a quantized array, and the `stored` hook."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s

from .. import reference as ref
from ..problems import E4M3
from ..quantized_problems import E8M0, SCHEMES, RandomQuantized

SHAPE = (3, 200, 320)
GEOMETRY = {  # a block, the scales and their type, the width of the values and their type
    "FP8_TENSOR": (SHAPE, (), "float32", 320, E4M3),
    "FP8_MATRIX": ((1, 200, 320), (3, 1, 1), "float32", 320, E4M3),
    "FP8_ROW": ((1, 1, 320), (3, 200, 1), "float32", 320, E4M3),
    "FP8_1x128": ((1, 1, 128), (3, 200, 3), "float32", 320, E4M3),
    "FP8_128x128": ((1, 128, 128), (3, 2, 3), "float32", 320, E4M3),
    "INT8_ROW": ((1, 1, 320), (3, 200, 1), "float32", 320, "int8"),
    "MXFP8": ((1, 1, 32), (3, 200, 10), E8M0, 320, E4M3),
    "MXFP4": ((1, 1, 32), (3, 200, 10), E8M0, 160, "uint8"),
    "NVFP4": ((1, 1, 16), (3, 200, 20), E4M3, 160, "uint8"),
    "Q4_0": ((1, 1, 32), (3, 200, 10), "float16", 160, "uint8"),
    "Q8_0": ((1, 1, 32), (3, 200, 10), "float16", 320, "int8"),
    "Q8_1": ((1, 1, 32), (3, 200, 10), "float32", 320, "int8"),
    "Q4_0-words": ((1, 1, 32), (3, 200, 10), "float16", 40, "uint32"),
    "Q8_0-words": ((1, 1, 32), (3, 200, 10), "float16", 80, "uint32"),
}


@pytest.mark.parametrize("name", GEOMETRY)
def test_geometry(name):
    scheme, (block, grid, scales_dtype, width, values_dtype) = SCHEMES[name], GEOMETRY[name]
    assert scheme.block_dims(SHAPE) == block
    assert (scheme.scales_shape(SHAPE), scheme.scales_dtype) == (grid, scales_dtype)
    assert (scheme.values_shape(SHAPE), scheme.values_dtype) == ((3, 200, width), values_dtype)
    assert scheme.logical_shape((3, 200, width), grid) == SHAPE
    assert scheme.scales_shape(SHAPE[-1:]) == grid[-1:]


def test_every_scheme_has_a_name_of_its_own():
    assert GEOMETRY.keys() >= set(s.__all__)
    assert [str(getattr(s, name)) for name in s.__all__] == s.__all__
    assert str(replace(s.FP8_ROW, value="float8_e5m2")) == "FP8_ROW(value=float8_e5m2)"
    assert len({str(scheme) for scheme in SCHEMES.values()}) == len(SCHEMES)


def test_schemes_compare_by_meaning():
    spelled = bp.QuantScheme(np.int8, [1, np.int64(32)], np.dtype("float16"))
    assert spelled == s.Q8_0 and hash(spelled) == hash(s.Q8_0)


@pytest.mark.parametrize("scheme", [s.MXFP8, s.MXFP4, s.NVFP4, s.Q4_0, s.Q8_0, s.Q8_1], ids=str)
def test_an_axis_must_divide_into_blocks(scheme):
    for ask in (scheme.block_dims, scheme.scales_shape, scheme.values_shape):
        with pytest.raises(ValueError, match="axis of 56; pad it to 64"):
            ask((4, 56))


@pytest.mark.parametrize(
    "field, value",
    [("value", "uint16"), ("block", 32), ("block", (0, 32)), ("block", (32,)), ("store", "bits")],
)
def test_a_malformed_scheme(field, value):
    with pytest.raises(ValueError, match=f"{field} is"):
        replace(s.Q8_0, **{field: value})


@pytest.mark.parametrize(
    "scheme, reason",
    [
        (replace(s.MXFP4, block=(32, 1)), bp.Refusal.SCALE_AXIS),
        (replace(s.Q8_0, block=(32, 1), store="words"), bp.Refusal.SCALE_AXIS),
        (replace(s.MXFP4, store="native"), bp.Refusal.SCHEME),
        (replace(s.Q4_0, block=(1, 64)), bp.Refusal.SCHEME),
        (replace(s.Q8_0, scale="float64"), bp.Refusal.SCHEME),
        (replace(s.Q8_0, value="float16"), bp.Refusal.SCHEME),
        (replace(s.NVFP4, global_scale="float16"), bp.Refusal.SCHEME),
    ],
    ids=str,
)
def test_an_unsupported_scheme_has_a_geometry_and_a_named_refusal(scheme, reason):
    assert len(scheme.scales_shape((64, 64))) == 2
    spec = bp.Spec((64, 64), "float32", device="cpu", scheme=scheme)
    assert not bp.supported(spec, spec)
    with pytest.raises(bp.UnsupportedError) as refused:
        bp.quantize(np.ones((64, 64), np.float32), scheme)
    assert refused.value.reason is reason


EXPECTED = r"FP8_1x128 needs float32 scales of shape \(6, 3\)"


@pytest.mark.parametrize(
    "shape, dtype, error",
    [
        ((3, 6), "float32", ValueError),
        ((6, 2), "float32", ValueError),
        ((18,), "float32", ValueError),
        ((6,), "float32", ValueError),
        ((), "float32", ValueError),
        ((6, 3), "float64", TypeError),
        ((6, 3), "int64", TypeError),
    ],
)
def test_wrong_scales_are_told_the_expected_shape(lib, shape, dtype, error):
    values, scales = lib.poisoned((6, 300), E4M3), lib.poisoned(shape, dtype)
    with pytest.raises(error, match=EXPECTED):
        bp.Quantized(values, scales, s.FP8_1x128, dtype="bfloat16")


@pytest.mark.parametrize(
    "scales, error, cause",
    [(np.ones((6, 3), np.float32), ValueError, "on cpu"), (1.0, TypeError, "a float")],
)
def test_scales_elsewhere_are_told_the_expected_shape(scales, error, cause):
    values = bp.Spec((6, 300), E4M3, device="cuda:0")
    with pytest.raises(error, match=f"{EXPECTED}.*{cause}"):
        bp.Quantized(values, scales, s.FP8_1x128, dtype="bfloat16")


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"values": np.zeros((4, 16), np.int8)}, TypeError, "NVFP4 needs uint8"),
        ({"values": [1, 2]}, TypeError, "list"),
        ({"values": np.zeros((4, 32), np.uint8)[:, ::2]}, bp.UnsupportedError, "contiguous"),
        ({"global_scale": None}, ValueError, r"float32 global_scale of shape \(\)"),
        ({"global_scale": np.ones(4, np.float32)}, ValueError, r"global_scale of shape \(\)"),
        ({"global_scale": 2.0}, TypeError, r"global_scale of shape \(\)"),
        ({"scheme": replace(s.NVFP4, global_scale=None)}, ValueError, "only one level"),
        ({"scheme": "NVFP4"}, TypeError, "blasplan.schemes"),
        ({"dtype": "int8"}, TypeError, "float of 16 bits"),
    ],
)
def test_a_malformed_quantized_array(change, error, message):
    q = bp.quantize(np.ones((4, 32), np.float32), s.NVFP4)
    names = ("values", "scales", "scheme", "dtype", "global_scale")
    with pytest.raises(error, match=message):
        bp.Quantized(**{name: getattr(q, name) for name in names} | change)


@pytest.mark.parametrize(
    "scheme, values_shape, scales_shape",
    [
        (s.FP8_TENSOR, (2, 4, 64), (1,)),
        (s.FP8_MATRIX, (2, 4, 64), (2,)),
        (s.FP8_ROW, (2, 4, 64), (2, 4)),
        (s.MXFP4, (2, 4, 2, 16), (2, 4, 2)),
        (s.Q8_0, (2, 4, 2, 32), (2, 4, 2)),
    ],
    ids=str,
)
def test_the_other_shapes_that_checkpoints_use(lib, scheme, values_shape, scales_shape):
    x = RandomQuantized(random.Random(0), lib, scheme, (2, 4, 64))
    values = lib.array(x.parts["values"].values.reshape(values_shape))
    scales = lib.array(x.parts["scales"].values.reshape(scales_shape))
    q = bp.Quantized(values, scales, scheme, dtype="float32")
    assert (q.shape, q.ndim, q.dtype) == ((2, 4, 64), 3, "float32")
    ref.assert_within(lib.host(bp.dequantize(q)), x.numbers, 0)


@pytest.mark.parametrize(
    "name, values_dtype, scales_dtype",
    [
        ("FP8_128x128", E4M3, "float32"),
        ("MXFP8", E4M3, E8M0),
        ("MXFP8", E4M3, "uint8"),
        ("MXFP4", "float4_e2m1fn_x2", E8M0),
        ("MXFP4", "uint8", "uint8"),
        ("NVFP4", "float4_e2m1fn_x2", E4M3),
        ("Q4_0-words", "int32", "float16"),
    ],
)
def test_torch_checkpoints_load_without_a_copy(torch_lib, name, values_dtype, scales_dtype):
    torch, x = torch_lib.torch, RandomQuantized(random.Random(0), torch_lib, SCHEMES[name], (8, 64))
    values = x.array.values.view(getattr(torch, values_dtype))
    scales = x.array.scales.view(getattr(torch, scales_dtype))
    w = bp.Quantized(
        values, scales, x.scheme, dtype=torch.float32, global_scale=x.array.global_scale
    )
    assert w.values is values and w.scales is scales
    found = bp.matmul(w, torch_lib.array(np.eye(64), "float32"))
    ref.assert_product(torch_lib.host(found), x.numbers, np.eye(64))


def test_specs_can_stand_for_the_arrays_of_a_checkpoint(engine):
    x = RandomQuantized(random.Random(0), engine, s.MXFP4, (8, 64))
    scales = engine.array(x.parts["scales"].values.view(np.uint8))
    specs = [bp.Spec(shape, "uint8", device=engine.device) for shape in ((8, 32), (8, 2))]
    identity = engine.array(np.eye(64), "float32")
    plan = bp.plan_matmul(bp.Quantized(*specs, s.MXFP4, dtype="float32"), identity)
    found = plan(bp.Quantized(x.array.values, scales, s.MXFP4, dtype="float32"), identity)
    ref.assert_product(engine.host(found), x.numbers, np.eye(64))


@dataclass
class Weights:
    """Someone else's container, which claims to hold float32."""

    storage: object
    dtype = "float32"


@bp.stored.register
def _(weights: Weights):
    if isinstance(weights.storage, Exception):
        raise weights.storage
    return weights.storage


def test_one_registration_makes_a_container_an_operand(lib):
    draw = random.Random(0)
    values = ref.random(np.random.default_rng(0), (2, 5, 64), "float32")
    x = Weights(bp.Plain(lib.array(values)))
    first, second = (RandomQuantized(draw, lib, s.Q4_0, (7, 64)) for _ in range(2))
    w = Weights(bp.stored(first.array))
    assert bp.transpose(w).shape == (64, 7)
    ref.assert_within(lib.host(bp.dequantize(w)), first.numbers, 0)
    ref.assert_product(lib.host(bp.matmul(x, bp.transpose(w))), values, first.numbers.T)
    plan = bp.plan_matmul(x, bp.transpose(w))
    w.storage = bp.stored(second.array)  # the hook is asked on every call
    ref.assert_product(lib.host(plan(x, bp.transpose(w))), values, second.numbers.T)


def test_a_hook_can_refuse():
    w, x = Weights(bp.UnsupportedError(bp.Refusal.SCALE_AXIS, "by column")), np.ones((4, 4))
    assert not bp.supported(x, w)
    with pytest.raises(bp.UnsupportedError, match="by column") as refused:
        bp.matmul(x, w)
    assert refused.value.reason is bp.Refusal.SCALE_AXIS


def test_what_a_hook_gives_is_checked():
    x, values = np.ones((4, 4)), np.zeros((4, 32), np.int8)
    with pytest.raises(TypeError, match="not a Plain or a Packed"):
        bp.matmul(x, Weights(values))
    with pytest.raises(ValueError, match=r"scales of b have shape \(1, 4\).* shape \(4, 1\)"):
        bp.matmul(x, Weights(bp.Packed(values, np.ones((1, 4), "float16"), s.Q8_0, "float32")))


def test_storage_is_told_apart_from_dtype(lib):
    q = RandomQuantized(random.Random(0), lib, s.FP8_ROW, (4, 32)).array
    plain = [lib.poisoned((4, 32), "float32"), q.values, bp.Spec((4, 32), "float32")]
    exotic = [q, Weights(bp.stored(q)), bp.Spec((4, 32), "float32", scheme=s.Q4_0)]
    for arrays, kind in (([*plain, Weights(bp.Plain(q.values))], bp.Plain), (exotic, bp.Packed)):
        for x in arrays:
            assert isinstance(bp.stored(x), kind)
            for operand in (x, bp.transpose(x)):
                assert bp.is_plain(operand) == (kind is bp.Plain) != bp.is_exotic(operand)


def test_packed_bytes_are_not_an_operand(lib):
    values = RandomQuantized(random.Random(0), lib, s.MXFP4, (16, 32)).array.values
    with pytest.raises(bp.UnsupportedError, match=r"blasplan\.Quantized"):
        bp.matmul(values, values, out_dtype="float32")
