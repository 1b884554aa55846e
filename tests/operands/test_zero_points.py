"""Zero points, scales in a checkpoint's own type, and the errors for arrays that do not fit."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s

from .. import reference as ref
from ..backends import backend
from ..quantized_problems import NAMED, each
from ..stored_arrays import (
    assert_linear,
    assert_stands_for,
    quantized,
    random_arrays,
    random_quantized,
)

HOST = backend("numpy")
SHAPE = (2, 136, 256)
FLOATS = ["float32", "float16", "bfloat16"]
ZERO_POINTS = [*FLOATS, "int8", "uint8", "int32"]
Q4_K = bp.QuantScheme("uint4", (1, 256), "q4_k", store="planes")


def activations(lib, dtype):
    return lib.array(ref.random(np.random.default_rng(1), (2, 5, SHAPE[-1]), dtype))


def assert_serves(lib, q, numbers):
    assert_stands_for(lib, q, numbers)
    x = activations(lib, q.dtype)
    assert_linear(lib, bp.plan_matmul(x, bp.batched_transpose(q)), x, q, numbers)


@pytest.mark.parametrize("scheme", each(NAMED))
@pytest.mark.parametrize("zero_points", ZERO_POINTS)
def test_every_scheme_with_every_type_of_zero_points(scheme, zero_points):
    q, numbers = random_quantized(HOST, scheme, SHAPE, zero_points=zero_points)
    assert_stands_for(HOST, q, numbers)
    x = activations(HOST, "float32")
    for plan in bp.plan_candidates(x, bp.batched_transpose(q)):
        assert_linear(HOST, plan, x, q, numbers)


@pytest.mark.parametrize(
    ("scheme", "zero_points", "scales"),
    [
        (s.Q4_0, "uint8", "bfloat16"),
        (s.Q8_0, "float16", "float32"),
        (s.INT8_ROW, "int32", "float16"),
        (s.FP8_128x128, "float32", "bfloat16"),
        (s.NVFP4, "int8", None),
        (s.MXFP4, "bfloat16", None),
    ],
    ids=str,
)
def test_each_engine_beside_16_bit_activations(engine, scheme, zero_points, scales):
    types = {"zero_points": zero_points, "scales": scales}
    assert_serves(engine, *random_quantized(engine, scheme, SHAPE, "bfloat16", **types))


@pytest.mark.parametrize("scheme", [s.INT8_ROW, s.FP8_ROW, s.FP8_1x128], ids=str)
def test_no_route_for_two_quantized_operands_drops_them(scheme):
    a, left = random_quantized(HOST, scheme, (2, 16, 256), zero_points="int8", seed=1)
    b, right = random_quantized(HOST, scheme, SHAPE, zero_points="float16")
    for plan in bp.plan_candidates(a, bp.batched_transpose(b)):
        out = HOST.poisoned((2, 16, 136), "float32")
        ref.assert_product(plan(a, bp.batched_transpose(b), out=out), left, right.mT, mode="f32")
    for strategy in ("scaled", "blockwise"):
        assert not bp.supported(a, bp.batched_transpose(b), strategy=strategy)


def test_blocks_that_run_across_k():
    q, numbers = random_quantized(HOST, s.Q4_0, (2, 256, 64), zero_points="uint8")
    x, out = activations(HOST, "float32"), HOST.poisoned((2, 5, 64), "float32")
    ref.assert_product(bp.matmul(x, q, out=out), x, numbers)


@pytest.mark.parametrize("scheme", each({n: x for n, x in NAMED.items() if x.scale in FLOATS}))
@pytest.mark.parametrize("scales", FLOATS)
def test_scales_are_taken_in_their_own_type(scheme, scales):
    q, numbers = random_quantized(HOST, scheme, SHAPE, scales=scales)
    assert q.scheme == replace(scheme, scale=scales) and q.scales.dtype.name == scales
    assert_serves(HOST, q, numbers)


def test_a_strangers_container():
    arrays, numbers = random_arrays(s.Q8_0, (8, 64), zero_points="int8", scales="bfloat16")

    class Weight:
        shape = numbers.shape

    bp.stored.register(Weight, lambda _: bp.Packed(**arrays, scheme=s.Q8_0, dtype="float32"))
    assert_stands_for(HOST, Weight(), numbers)


def test_plans_pickled_and_tuned(engine, tuning_folder):
    types = {"zero_points": "uint8", "scales": "bfloat16"}
    q, _ = random_quantized(engine, s.Q4_0, SHAPE, "bfloat16", **types)
    other, numbers = random_quantized(engine, s.Q4_0, SHAPE, "bfloat16", **types, seed=1)
    x = activations(engine, "bfloat16")
    plan = bp.plan_matmul(x, bp.batched_transpose(q))
    assert plan.arrays["b_zeros"] == ((2, 136, 8), "uint8")
    tuned = bp.tune(x, bp.batched_transpose(q), budget=0.05)
    for found in (plan, pickle.loads(pickle.dumps(plan)), tuned):
        assert_linear(engine, found, x, other, numbers)


def test_a_plan_takes_only_the_zero_points_and_scales_that_were_planned():
    x = activations(HOST, "float32")
    kinds = [{}, {"zero_points": "uint8"}, {"zero_points": "float16"}, {"scales": "float32"}]
    weights = [bp.batched_transpose(random_quantized(HOST, s.Q4_0, SHAPE, **k)[0]) for k in kinds]
    for planned in weights:
        plan = bp.plan_matmul(x, planned)
        for w in weights:
            if w is not planned:
                with pytest.raises(bp.PlanMismatchError):
                    plan(x, w)


def test_zero_points_are_never_written():
    out, numbers = random_quantized(HOST, s.INT8_ROW, (4, 8), zero_points="int8")
    with pytest.raises(bp.UnsupportedError, match="never writes") as refused:
        bp.matmul(np.ones((4, 3), np.float32), np.ones((3, 8), np.float32), out=out)
    assert refused.value.reason is bp.Refusal.SCHEME
    assert_stands_for(HOST, out, numbers)


def zeros(shape, dtype="uint8"):
    return np.zeros(shape, dtype)


VALID = {
    s.Q4_0: {"values": zeros((4, 32)), "scales": zeros((4, 2), "float16")},
    s.MXFP4: {"values": zeros((4, 32)), "scales": zeros((4, 2))},
    s.NVFP4: random_arrays(s.NVFP4, (4, 32))[0],
    Q4_K: {"values": zeros((4, 128)), "scales": zeros((4, 1, 16))},
}


@pytest.mark.parametrize(
    ("scheme", "changes", "error", "message"),
    [
        (s.Q4_0, {"zero_points": zeros((4, 3))}, ValueError, r"one for each block: \(4, 2\)"),
        (s.Q4_0, {"zero_points": zeros(())}, ValueError, "one for each block"),
        (s.Q4_0, {"zero_points": zeros((4, 2), "float64")}, TypeError, "are float64, but must"),
        (s.Q4_0, {"zero_points": zeros((4, 2), "int64")}, TypeError, "zero_points .* int64"),
        (s.Q4_0, {"zero_points": 8}, TypeError, "zero_points .* not an array"),
        (s.Q4_0, {"scales": zeros((4, 2), "float64")}, TypeError, "scales of .* are float64"),
        (s.Q4_0, {"scales": zeros((4, 3), "float32")}, ValueError, r"have shape \(4, 3\)"),
        (s.Q4_0, {"values": zeros((4, 32), "int8")}, TypeError, "values of .* are int8"),
        (s.Q4_0, {"values": zeros((4, 24))}, ValueError, "whole blocks of 32"),
        (s.Q4_0, {"values": zeros((4, 64))[:, ::2]}, bp.UnsupportedError, "values .* stride 2"),
        (s.Q4_0, {"global_scale": zeros((), "float32")}, ValueError, "only one level"),
        (s.Q4_0, {"dtype": "int8"}, TypeError, "float of 16 bits or more"),
        (s.MXFP4, {"scales": zeros((4, 2), "float16")}, TypeError, "needs float8_e8m0fnu scales"),
        (s.NVFP4, {"global_scale": None}, ValueError, "missing or malformed"),
        (Q4_K, {"zero_points": zeros((4, 1))}, ValueError, "scales of Q4_K take their place"),
        (Q4_K, {"scales": zeros((4, 1, 12))}, ValueError, r"uint8 scales of shape \(4, 1, 16\)"),
        (Q4_K, {"scales": zeros((4, 1, 16), "float16")}, TypeError, "Q4_K needs uint8 scales"),
        (Q4_K, {"scales": zeros((4, 1, 32))[..., ::2]}, bp.UnsupportedError, "scales .* stride 2"),
    ],
)
def test_arrays_that_do_not_fit(scheme, changes, error, message):
    arguments = VALID[scheme] | {"scheme": scheme, "dtype": "float32"}
    assert bp.Quantized(**arguments).shape[0] == 4
    with pytest.raises(error, match=message):
        bp.Quantized(**arguments | changes)


def test_values_that_end_inside_a_block():
    scheme = bp.QuantScheme("int5", (1, 32), "float16", store="halves")
    with pytest.raises(ValueError, match="Q5_0 needs whole blocks of 32"):
        quantized(HOST, {"values": zeros((4, 39)), "scales": zeros((4, 2), "float16")}, scheme)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (replace(s.Q8_0, value="float16"), "a value type among"),
        (replace(s.Q8_0, scale="float64"), "a scale type among"),
        (replace(s.Q8_0, global_scale="float16"), "a float32 global scale"),
        (replace(Q4_K, value="int6", store="bytes"), "6-bit values to be packed in a store"),
        (replace(s.MXFP4, block=(1, 4)), "a multiple of 8 wide"),
        (replace(s.Q4_0, block=(1, 48), store="runs"), "a multiple of 32 wide in this store"),
        (replace(s.Q4_0, block=(1, 64)), "for the store 'halves'"),
        (replace(Q4_K, block=(1, 512)), "under a record with parts"),
        (replace(Q4_K, store="bytes"), "one of GGUF's stores"),
        (replace(Q4_K, global_scale="float32"), "no global scale"),
    ],
    ids=str,
)
def test_schemes_that_are_not_supported(scheme, message):
    with pytest.raises(bp.UnsupportedError, match=message) as refused:
        bp.Quantized(zeros((4, 768)), zeros((4, 1)), scheme, dtype="float32")
    assert refused.value.reason is bp.Refusal.SCHEME


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        (Q4_K, "Q4_K"),
        (replace(s.Q4_0, store="runs"), "Q4_0(store=runs)"),
        (
            bp.QuantScheme("nf4", (1, 64), store="bytes"),
            "nf4(block=(1, 64), scale=float32, store=bytes)",
        ),
    ],
    ids=str,
)
def test_schemes_that_are_only_read(scheme, name):
    assert str(scheme) == name
    x, (values, scales) = np.ones((4, 256), np.float32), np.zeros((2, 4096), np.uint8)
    out = bp.Quantized(
        values[:512].reshape(4, 128),
        np.resize(scales.view(scheme.scales_dtype), scheme.scales_shape(x.shape)),
        scheme,
        dtype="float32",
    )
    for call in (lambda: bp.quantize(x, scheme), lambda: bp.matmul(x[:, :4], x, out=out)):
        with pytest.raises(bp.UnsupportedError, match="cannot quantize to it") as refused:
            call()
        assert refused.value.reason is bp.Refusal.SCHEME
