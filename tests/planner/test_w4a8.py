"""`w4a8`: 4-bit weights that become FP8 in registers, times activations that a pass rounds."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import blasplan as bp
from blasplan.engines import engine_for

from .. import packed_weights
from .. import reference as ref
from ..backends import NumPy
from ..fp8_rounding import uneven
from ..layouts import Maker
from ..packed_weights import GROUPED, Weights, plan_of
from ..quantized_problems import planning_for
from ..ragged_problems import ragged_product

T = bp.batched_transpose
_GPTQ = GROUPED["uint4"][0]
_MORE = {
    "pairs": (replace(_GPTQ, store="bytes", block=(1, 64)), "float32"),
    "rows": (replace(_GPTQ, value="int4", store="bytes", block=(1, None), partial=False), None),
}


@pytest.fixture(autouse=True)
def _more_formats(monkeypatch):
    monkeypatch.setattr(packed_weights, "GROUPED", GROUPED | _MORE)


@pytest.fixture
def lib(engine):
    if engine.on_gpu and not engine_for(0).machine.has("wgmma"):
        pytest.skip("needs wgmma")
    return engine


def rounded(x):
    """Under one scale for each row."""
    x = np.asarray(x).astype(np.float32)
    scales = np.maximum(abs(x).max(-1, keepdims=True) / np.float32(448), np.float32(2.0**-126))
    return ref.wide((x * (1 / scales)).astype(ml_dtypes.float8_e4m3fn)) * ref.wide(scales)


def error_of(lib, left, right, multiply=np.matmul):
    """A GPU rounds each weight by under 3% in the mean square. This is over seven times that."""
    if lib.on_gpu:
        return 0.22 * np.sqrt(multiply(left**2, right**2))
    return 4 * ref.TERM_ERROR["f32"] * multiply(abs(left), abs(right))


def run(lib, a, b, shape, variant=None, **arguments):
    out = Maker(lib).poisoned(shape, "float32")
    plan = plan_of(a, b, variant, "w4a8", compute="fp8", out=out.array, **arguments)
    fixed = "activation", "gated", "max_workspace"
    plan(a, b, out=out.array, **{k: x for k, x in arguments.items() if k not in fixed})
    assert plan.route[-1][0] == "w4a8"
    return out.read()


@pytest.mark.parametrize(
    "name, variant, k, dtype",
    [
        ("Q4_0", "128x128/1", 1312, "bfloat16"),
        ("Q4_1", "96x128/2", 608, "float16"),
        ("uint4", "128x128/stream-K", 8800, "bfloat16"),
        ("int4", "144x128/1", 224, "bfloat16"),
        ("pairs", "128x128/4", 704, "float16"),
        ("rows", "144x128/stream-K", 2080, "bfloat16"),
    ],
)
def test_no_extent_is_a_whole_number_of_tiles(lib, name, variant, k, dtype):
    w = Weights(lib, name, (261, k), dtype)
    x = uneven(w.rng, (301, k), dtype)
    found = run(lib, lib.array(x), T(w.array), (301, 261), f"wgmma {variant}")
    left, right = rounded(x), w.numbers.T
    ref.assert_within(found, left @ right, error_of(lib, left, right))


@pytest.mark.parametrize("name", ["Q4_0", "pairs"])
def test_each_weight_keeps_four_bits(lib, name):
    """A product with the identity shows them."""
    w = Weights(lib, name, (136, 512), "bfloat16")
    found = run(lib, lib.array(np.eye(512), "bfloat16"), T(w.array), (512, 136), "wgmma 128x128/1")
    least = 2.0**-14 * abs(w.numbers).max(-1, keepdims=True)
    ref.assert_within(found.T, w.numbers, (2**-4 + 2**-6) * abs(w.numbers) + least)


@pytest.mark.parametrize("name, height", [("Q4_0", 144), ("uint4", 128)])
def test_gathered_groups_under_a_gate(lib, name, height):
    new, ends = Maker(lib), [70, 70, 320, 461]
    w, x = Weights(lib, name, (4, 304, 800), "bfloat16"), uneven(new.rng, (90, 800))
    index, aux = new.rng.integers(0, 90, 470), new.poisoned((470, 304))
    if lib.on_gpu:  # where an index may name no row
        index[::7] = np.resize([-1, 90, 2**32 + 1], index[::7].shape)
    given = {"offsets": lib.array(ends, "int32"), "a_index": lib.array(index), "aux": aux.array}
    given |= {"activation": "relu", "gated": True}
    found = run(lib, lib.array(x), T(w.array), (470, 152), f"wgmma {height}x128/1", **given)
    left, right = rounded(x)[index % 90] * ((index >= 0) & (index < 90))[:, None], w.numbers.mT
    multiply = partial(ragged_product, "M", ends=ends)
    ref.assert_within(aux.read(), multiply(left, right), error_of(lib, left, right, multiply))
    gate, up = np.split(ref.wide(aux.read()), 2, -1)
    ref.assert_within(found, np.maximum(gate, 0) * up, 0)


@pytest.mark.parametrize("batches", [((3,), ()), ((), (2,)), ((2, 1), (3,))], ids=str)
def test_batches_with_an_epilogue(lib, batches):
    new, w = Maker(lib), Weights(lib, "Q4_0", (*batches[1], 136, 288), "bfloat16")
    x = uneven(new.rng, (*batches[0], 72, 288))
    left, right = rounded(x), w.numbers.mT
    shape = (left @ right).shape
    c, bias = new.random(shape), new.random(shape[-1:])
    terms = {"c": c.array, "bias": bias.array, "alpha": 0.5, "beta": 2.0, "activation": "relu"}
    found = run(lib, lib.array(x), T(w.array), shape, "wgmma 96x128/1", **terms)
    expected = np.maximum(0.5 * left @ right + 2 * c.values + bias.values, 0)
    ref.assert_within(found, expected, error_of(lib, left, right) + 2.0**-19)


def test_weights_first_and_in_chunks():
    lib = NumPy()
    w = Weights(lib, "Q4_0", (40, 288), "bfloat16")
    x = uneven(w.rng, (700, 288))
    found = run(lib, w.array, x.T, (40, 700), max_workspace=1 << 17)
    left, right = w.numbers, rounded(x).T
    ref.assert_within(found, left @ right, error_of(lib, left, right))


def test_an_outlier_leaves_the_rest_of_its_row_and_an_infinity_the_other_rows(lib):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((130, 1024)), rng.standard_normal((128, 1024))
    x[:, 5], w[:, 5], x[7, 900] = 3000, 0, np.inf
    packed = bp.quantize(lib.array(w, "bfloat16"), bp.schemes.Q4_0)
    found = run(lib, lib.array(x, "bfloat16"), T(packed), (130, 128), "wgmma 128x128/1")
    exact = np.delete(x, 7, 0) @ ref.wide(lib.host(bp.dequantize(packed))).T
    assert np.isnan(found[7]).all()
    assert np.linalg.norm(np.delete(found, 7, 0) - exact) < 0.045 * np.linalg.norm(exact)


def route_of(m, capability=(9, 0), scheme=bp.schemes.Q4_0, k=4096, **arguments):
    x = bp.Spec((m, k), "bfloat16", device="cpu")
    w = bp.Spec((14336, k), "bfloat16", device="cpu", scheme=scheme)
    with planning_for(capability):
        return [name for name, _ in bp.plan_matmul(x, T(w), **arguments).route]


def test_it_is_used_only_where_it_is_allowed_and_gains():
    assert route_of(512, compute="fp8") == ["w4a8"]
    assert route_of(512) == route_of(64, compute="fp8") == ["tiled"]
    assert "w4a8" not in route_of(512, compute="fp8", max_workspace=1 << 20)


@pytest.mark.parametrize(
    "arguments, text",
    [
        ({"compute": "f32"}, "compute='fp8'"),
        ({"capability": (8, 9)}, "compute capability 9.0"),
        ({"scheme": bp.schemes.MXFP4}, "4-bit integers"),
        ({"scheme": GROUPED["uint4-8"][0]}, "4-bit integers"),
        ({"scheme": _MORE["rows"][0], "k": 4104}, "multiple of 32"),
    ],
)
def test_refusals(arguments, text):
    with pytest.raises(bp.UnsupportedError, match=text):
        route_of(512, **{"compute": "fp8", "strategy": "w4a8"} | arguments)
