"""The host engine works in pieces: its temporaries stay small, and the pieces add up."""

import random
import tracemalloc

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.engines.host import gemm
from blasplan.kernels.host import pieces

from .. import problems, quantized_problems
from .. import reference as ref
from ..backends import NumPy
from ..quantized_problems import NAMED, SCHEMES, assert_quantized, each, whole

SIDE = 2048


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def data(shape, dtype="float32"):
    return ref.random(np.random.default_rng(0), shape, dtype)


def square(dtype):
    return np.ones((SIDE, SIDE), dtype)


EPILOGUES = {
    "bare": lambda dtype: {},
    "bias and c": lambda dtype: {"bias": data(SIDE, dtype), "c": square(dtype), "beta": 0.5},
    **{name: lambda dtype, name=name: {"activation": name} for name in ("gelu", "silu")},
    "mask": lambda dtype: {"activation": "relu", "aux": bp.empty_aux(square(dtype), "relu")},
    "gradient": lambda dtype: {
        "activation_grad": "gelu",
        "aux": square(dtype),
        "bias_grad": np.empty(SIDE, dtype),
    },
    "small": lambda dtype: {"strategy": "small"},
    "split_k": lambda dtype: {"strategy": "split_k"},
    "pad": lambda dtype: {"strategy": "pad"},
}


def assert_frugal(a, b, **arguments):
    """Beside the result and the plan's own scratch, less than the result again."""
    plan = bp.plan_matmul(a, b, **arguments)
    result, peak = peak_of(lambda: bp.matmul(a, b, **arguments))
    assert peak - plan.workspace_size < 2 * result.nbytes


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("epilogue", each(EPILOGUES))
def test_a_product_needs_little_more_than_its_result(dtype, epilogue):
    batch = (SIDE // 16,) if epilogue is EPILOGUES["small"] else ()
    a = data((*batch, SIDE, 5), dtype)
    assert_frugal(a, data((5, 16 if batch else SIDE), dtype), **epilogue(dtype))


def test_the_exact_gelu_needs_little_more_than_its_result():
    assert_frugal(data((1024, 4)), data((4, 1024)), activation="gelu_erf")


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_large_operand_is_widened_a_band_at_a_time(dtype):
    a, b = data((1, SIDE), dtype), np.tile(data((SIDE, 64), dtype), 64).T.copy().T
    assert peak_of(lambda: bp.matmul(a, b))[1] < 1.5 * b.nbytes


@pytest.mark.parametrize("scheme", each(NAMED))
@pytest.mark.parametrize("shape", [(SIDE, SIDE), (SIDE * SIDE,)], ids=["matrix", "row"])
def test_conversions_need_little_more_than_their_results(scheme, shape):
    x = np.resize(data(4099, "bfloat16"), shape)
    q, peak = peak_of(lambda: bp.quantize(x, scheme))
    assert peak < 3 * q.values.nbytes
    assert peak_of(lambda: bp.dequantize(q))[1] < 2 * x.nbytes


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 200)
    monkeypatch.setattr(gemm, "_LEAST_BAND", 1)
    monkeypatch.setattr(gemm, "_LEAST_ROWS", 1)


@pytest.mark.parametrize("strategy", quantized_problems.STRATEGIES)
def test_products_are_right_in_tiny_pieces(tiny_pieces, strategy):
    draw, ran = random.Random(strategy), []
    for _ in range(20):
        problem = quantized_problems.RandomQuantizedProblem(draw, NumPy(), strategy)
        ran.append(quantized_problems.run(problem))
        if strategy in problems.STRATEGIES:
            ran.append(problems.run(problems.RandomProblem(draw, NumPy(), strategy)))
    assert any(ran)


@pytest.mark.parametrize("scheme", each(SCHEMES))
def test_quantizing_is_right_in_tiny_pieces(tiny_pieces, scheme):
    x = np.asfortranarray(data(whole(scheme, (2, 19, 450))))
    q = bp.quantize(x, scheme)
    parts = [part for part in (q.values, q.scales, q.global_scale) if part is not None]
    assert_quantized(scheme, ref.wide(x), 0, *parts)


def test_a_block_scaled_result_is_right_in_bands(tiny_pieces):
    product = quantized_problems.Linear(NumPy(), [s.MXFP8] * 2, (150, 64), (160, 64))
    out = bp.quantize(np.full((150, 160), np.nan, np.float32), s.MXFP8)
    bp.matmul(product.a, product.b, out=out, strategy="blockwise")
    error = ref.TERM_ERROR["f32"] * (np.abs(product.left) @ np.abs(product.right))
    assert_quantized(s.MXFP8, product.product, error, out.values, out.scales)
