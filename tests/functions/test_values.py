"""A call gives what its function gives on the product in float64."""

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import NumPy
from ..function_problems import RandomFunctionProblem, as_tuple, assert_close, quarters
from ..layouts import Maker
from ..quantized_problems import planning_for


class Case:
    """Exact operands, and any function of their product."""

    def __init__(self, lib, a=(37, 24), b=(24, 40), dtype="float32"):
        self.lib, self.rng = lib, np.random.default_rng(0)
        left, right = (quarters(self.rng, shape, dtype) for shape in (a, b))
        self.a, self.b, self.z = lib.array(left), lib.array(right), ref.wide(left) @ ref.wide(right)

    def check(self, function, *extras, z=None, **more):
        given = [self.lib.array(x) if isinstance(x, np.ndarray) else x for x in extras]
        results = bp.matmul(self.a, self.b, epilogue=function, epilogue_args=given, **more)
        found = [self.lib.host(x) for x in as_tuple(results)]
        with np.errstate(all="ignore"):
            assert_close(found, as_tuple(function(self.z if z is None else z, *extras)))
        return [x.dtype.name for x in found]


def normalized(z, weight):
    return z / np.sqrt((z * z).mean(-1, keepdims=True) + 1e-3) * weight


def test_random_functions(lib):
    first = 1000 * lib.on_gpu + 500 * hasattr(lib, "torch")
    for seed in range(first, first + (4 if lib.on_gpu else 80)):
        RandomFunctionProblem(seed, lib).check()


def test_random_functions_on_the_routes_of_a_gpu():
    with planning_for((9, 0)):
        for seed in range(2000, 2080):
            RandomFunctionProblem(seed, NumPy()).check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_types_of_results(engine, dtype):
    sums = "float64" if dtype == "float64" else "float32"
    found = Case(engine, dtype=dtype).check(
        lambda z: (z, z > 0, z.sum(-1), z.argmax(-2), (z > 0).sum(-1), (z > 3).any(-1))
    )
    assert found == [dtype, dtype, sums, "int64", "int64", "bool"]


def test_z_is_not_rounded_to_the_type_of_the_result(engine):
    case = Case(engine, (64, 2048), (2048, 72), "bfloat16")
    for strategy in None, "general":
        case.check(lambda z: z - np.floor(z), strategy=strategy)


def test_a_cast_rounds(engine):
    case = Case(engine)
    case.check(lambda z: (z * 3.25).astype(np.int32).astype(np.float32) + z.astype(np.int8))
    case.check(lambda z: (z + 1024).astype(np.float16) - 1024)


def test_integers_are_exact(engine):
    case, large = Case(engine), 2**40 + 1
    labels = case.rng.integers(0, 3, 40) + large

    def function(z, labels, rows, first):
        is_kept = (labels != rows[:, None]) & (labels != first)
        return np.where(is_kept, z, -np.inf).argmax(-1) + first, (labels * (z > 0)).max(-1)

    assert case.check(function, labels, labels[:37].copy(), large) == ["int64"] * 2


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint32"])
def test_a_mask_or_small_integers(engine, dtype):
    mask = np.random.default_rng(0).integers(0, 2, (37, 40)).astype(dtype)
    Case(engine).check(lambda z, mask: np.where(mask, z, 0).sum(-1) + (mask < 2**32).sum(-1), mask)


def test_a_product_of_integers(engine):
    rng = np.random.default_rng(0)
    a, b = rng.integers(90, 128, (2, 24, 2048), np.int8)
    z, operands = a.astype(np.int64) @ b.T, (engine.array(a), bp.transpose(engine.array(b)))
    assert z.min() > 2**24

    def function(z):
        return z % 7, z.argmax(-1), z.min(-2), (z & 1).sum(-1)

    found = [engine.host(x) for x in bp.matmul(*operands, epilogue=function)]
    assert [x.dtype.name for x in found] == ["int32", "int64", "int32", "int32"]
    assert_close(found, function(z))
    assert_close([engine.host(bp.matmul(*operands, epilogue=lambda z: z.mean(-1)))], [z.mean(-1)])
    with pytest.raises(TypeError, match="int32, which cannot hold the float values"):
        bp.matmul(*operands, epilogue=np.sqrt)


def test_complex_values(engine):
    case = Case(engine, dtype="complex64")
    v = ref.random(case.rng, 40, "complex64")
    case.a = engine.array(left := ref.random(case.rng, (37, 24), "complex64"))
    case.z = ref.wide(left) @ ref.wide(engine.host(case.b))

    def function(z, v, s):
        return z.conj() * s / (v + 3), abs(z) ** 2, abs(z).max(-1), np.exp(z / 4) @ v, z.imag.sum(0)

    types = case.check(function, v, 0.5 - 1j)
    assert types == ["complex64", "float32", "float32", "complex64", "float32"]
    assert Case(engine).check(lambda z: np.exp(1j * z).mean(-1)) == ["complex64"]


def test_nan_and_ties_are_as_in_numpy(engine):
    case = Case(engine)
    shift = np.zeros((37, 40), np.float32)
    shift[3, [7, 20]], shift[5], shift[8, 11] = np.nan, -np.inf, np.inf

    def function(z, shift):
        z = np.maximum(z + shift, -1)
        return z, z.argmax(-1), z.argmin(-1), z.max(-1), np.minimum(z, 1).sum(-1)

    case.check(function, shift)


def test_one_array_along_rows_and_along_columns():
    """Each chunk moves the two views of it differently."""
    case = Case(NumPy(), (300, 8), (8, 300))
    norms = quarters(case.rng, 300)
    for function in (
        lambda z, n: np.exp(-abs(z + n + n[:, None])) @ n,
        lambda z, n: z - z.sum(-1) + n,
        lambda z, n: normalized(z - n[:, None], n).T,
    ):
        case.check(function, norms, max_workspace=60_000)


@pytest.mark.parametrize("way", ["again", "kept"])
def test_each_way_to_use_a_reduced_value_again(engine, way):
    case = Case(engine, (2, 300, 16), (16, 200))
    weight = engine.array(values := quarters(case.rng, 200, "float32"))
    plans = bp.plan_candidates(
        case.a, case.b, epilogue=normalized, epilogue_args=(weight,), max_workspace=100_000
    )
    plan = next(x for x in plans if (("general", "kept") in x.route) == (way == "kept"))
    assert plan.workspace_size <= 100_000
    workspace = engine.poisoned((plan.workspace_size,), "uint8")
    found = plan(case.a, case.b, epilogue_args=(weight,), workspace=workspace)
    assert_close([engine.host(found)], [normalized(case.z, values)])


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda z: (z > np.take_along_axis(z, z.argmax(-1)[:, None], -1)).sum(-1), 0),
        (lambda z: ((y := z * 0.3) - y.min(-1, keepdims=True) == 0).sum(-1), 1),
        (lambda z: (z >= z.topk(5).values[:, -1:]).sum(-1), 5),
        (lambda z: (z == z.max()).sum(), 1),
    ],
)
def test_z_equals_its_own_elements(engine, function, count):
    """Two kernels would round it differently."""
    rng = np.random.default_rng(0)
    a, b = (engine.array(ref.random(rng, x, "float16")) for x in ((300, 512), (512, 400)))
    for limit in None, 300_000:
        plan = bp.plan_matmul(a, b, epilogue=function, max_workspace=limit)
        assert plan.route[0] in [("general", "kept"), ("general", "alike")]
        assert (engine.host(plan(a, b)) == count).all()


def test_work_on_reduced_values_and_on_arguments(engine):
    case = Case(engine)
    w, labels = quarters(case.rng, (40, 5), "float32"), case.rng.integers(0, 9, 40)

    def function(z, w, labels):
        best = z.argmax(-1, keepdims=True)
        return (
            np.take_along_axis(z * z, best, -1)[:, 0],
            np.take_along_axis(labels[None], best[:1], -1),
            (z @ (w * w)) @ w[:5],
            (z / (1 + (w * w).sum(-1))).max(),
            z.sum(-1)[::-2],
        )

    case.check(function, w, labels)


@pytest.mark.parametrize(("a", "b"), [((24,), (24, 40)), ((37, 24), (24,)), ((24,), (3, 24, 8))])
def test_a_vector_as_an_operand(a, b):
    Case(NumPy(), a, b).check(lambda z: (np.tanh(z), z.argmax(-1), z - z.mean(-1, keepdims=True)))


def test_two_vectors():
    found = bp.matmul(np.ones(3), np.ones(3), epilogue=lambda z: (z * z, -z))
    assert found == (9, -3) and all(map(np.isscalar, found))


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 0)], ids=str)
def test_empty_products(engine, shape):
    m, k, n = shape
    Case(engine, (m, k), (k, n)).check(
        lambda z, v: (z + 1, (z + 1).sum(-1), np.logaddexp.reduce(z, -2), np.exp(z) @ v + 2),
        np.ones((n, 2), np.float32),
    )


def test_halves_of_a_gated_product():
    case = Case(NumPy())
    z = np.maximum(case.z[:, :20], 0) * case.z[:, 20:]
    case.check(lambda z: z[:, 10:] - z[:, :10], z=z, activation="relu", gated=True)


@pytest.mark.parametrize("scheme", ["Q4_0", "FP8_128x128"])
def test_quantized_weights(engine, scheme):
    case = Case(engine, (37, 256), (256, 256), "bfloat16")
    case.b = bp.transpose(weight := bp.quantize(case.b, getattr(bp.schemes, scheme)))
    z = ref.wide(engine.host(case.a)) @ ref.wide(engine.host(bp.dequantize(weight))).T

    def function(z):
        return np.tanh(z[:, ::2] / 9) + z[:, 1::2] / 9, np.logaddexp.reduce(z, -1) / 9

    found = [engine.host(x) for x in bp.matmul(case.a, case.b, epilogue=function)]
    assert_close(found, function(z), tolerance=2e-3)


def test_fp8_operands_need_a_type_only_for_a_whole_result(engine):
    case = Case(engine, (32, 32), (32, 48), "float8_e4m3fn")
    assert case.check(lambda z: z.argmax(-1)) == ["int64"]
    with pytest.raises(TypeError, match="no default result type"):
        case.check(abs)
    found = bp.matmul(case.a, case.b, epilogue=lambda z: z * 1e4, out_dtype="float8_e4m3fn")
    assert_close([engine.host(found)], [np.clip(case.z * 1e4, -448, 448)])


def test_a_mask_goes_to_an_out_of_bools(engine):
    case, out = Case(engine, dtype="bfloat16"), engine.array(np.ones((37, 40), bool))
    assert case.check(lambda z: z > 0.5, out=out) == ["bool"]


def test_out_may_have_other_types_and_may_be_an_argument(engine):
    case, make = Case(engine), Maker(engine)
    x, mask = make.random((37, 40)), make.poisoned((37, 40), "uint8")
    total, best = make.poisoned((37,), "float16"), make.poisoned((40,), "int32")

    def function(z, x):
        return z - x[::-1], z > 0, (z * x).sum(-1), z.argmin(0)

    out = x.array, mask.array, total.array, best.array
    bp.matmul(case.a, case.b, epilogue=function, epilogue_args=(x.array,), out=out)
    assert_close([y.read() for y in (x, mask, total, best)], function(case.z, x.values))
