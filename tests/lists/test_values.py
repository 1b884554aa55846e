"""`grouped_matmul` beside float64, and how it shares a list out."""

import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.kernels.gemm.lists.step import capacity_for

from .. import reference as ref
from ..backends import NumPy
from ..layouts import Maker
from ..list_problems import DTYPES, check_list, edge_shapes
from ..quantized_problems import planning_for


def kinds(plan):
    return [step.kind for step in plan.steps]


def operands(lib, shapes, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    a = [ref.random(rng, (m, k), dtype) for m, _, k in shapes]
    b = [ref.random(rng, (k, n), dtype) for _, n, k in shapes]
    return a, b, [lib.array(x) for x in a], [lib.array(x) for x in b]


def assert_products(lib, found, a, b):
    for z, x, y in zip(found, a, b, strict=True):
        ref.assert_product(lib.host(z), x, y)


@pytest.mark.parametrize("layout", ["dense", "aligned"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_around_the_edges_of_a_tile_take_one_launch(engine, dtype, layout):
    draw = random.Random(dtype)
    flags = ("N", "N") if layout == "dense" else ("C", "T")
    plan = check_list(engine, draw, dtype, edge_shapes(draw, 40), layout, flags)
    assert kinds(plan) == ["list"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64"])
def test_any_strides_with_c_take_up_to_four_launches(engine, dtype):
    draw = random.Random(dtype)
    plan = check_list(engine, draw, dtype, edge_shapes(draw, 60), has_c=True)
    assert kinds(plan) == ["list"] * 4


def test_conjugated_and_plain_entries_side_by_side():
    draw = random.Random(0)
    check_list(NumPy(), draw, "complex128", edge_shapes(draw, 60), flags=("NTC", "NTC"))


def test_other_gpus_split_float32():
    draw = random.Random(0)
    with planning_for((8, 9)):
        plan = check_list(NumPy(), draw, "float32", edge_shapes(draw, 12), has_c=True)
    assert "split mainloop" in plan.explain()


def test_new_results_are_contiguous_and_each_its_own(lib):
    a, b, x, y = operands(
        lib, [(3, 5, 7), (0, 4, 2), (65, 1, 9), (4, 3, 0), (2, 0, 3), (9, 70, 33)]
    )
    found = bp.grouped_matmul(x, tuple(y))
    assert type(found) is list and {type(z) for z in found} == {type(x[0])}
    assert_products(lib, found, a, b)
    for z in found:
        if hasattr(z, "untyped_storage"):
            assert z.is_contiguous() and z.untyped_storage().nbytes() == z.nbytes
        else:
            assert z.flags.c_contiguous and z.base is None


def test_empty_lists():
    assert bp.grouped_matmul([], []) == bp.plan_grouped_matmul([], [])([], []) == []


def test_a_batch_is_a_list(lib):
    a, b, *_ = operands(lib, [(3, 5, 7)] * 4)
    assert_products(lib, bp.grouped_matmul(lib.array(a), lib.array(b)), a, b)


@pytest.mark.parametrize("more", [0, 1])
@pytest.mark.parametrize("has_c", [False, True])
def test_a_full_table_and_one_entry_more(engine, has_c, more):
    draw = random.Random(0)
    shapes = [[draw.randrange(1, 6) for _ in "mnk"] for _ in range(capacity_for(has_c) + more)]
    plan = check_list(engine, draw, "float64", shapes, "dense", ("N", "N"), has_c)
    assert kinds(plan) == ["list"] * (1 + more)


def test_a_hundred_thousand_entries(engine):
    count, rng = 100_000, np.random.default_rng(0)
    a, b = (ref.random(rng, (count, *shape), "float64") for shape in ((2, 3), (3, 3)))
    out = engine.poisoned((count, 2, 3), "float64")
    bp.grouped_matmul(list(engine.array(a)), list(engine.array(b)), out=list(out))
    ref.assert_product(engine.host(out), a, b)


def test_c_may_be_out_and_scalars_may_be_arrays(lib):
    shapes = (3, 5, 7), (66, 9, 20), (5, 5, 0), (4, 1, 3), (1, 4, 3)
    a, b, x, y = operands(lib, shapes)
    c = [Maker(lib).random((m, n), "float64").values for m, n, _ in shapes]
    out = [lib.array(z) for z in c]
    bp.grouped_matmul(x, y, out=out, c=out, alpha=lib.array(2.0), beta=lib.array(-3.0))
    for found, p, q, z in zip(out, a, b, c, strict=True):
        ref.assert_product(lib.host(found), 2 * p, q, plus=-3 * z)


def test_a_zero_scalar_leaves_its_arrays_unread(engine):
    a, b, x, y = operands(engine, [(3, 5, 7), (66, 9, 20)])
    poisoned = [[engine.poisoned(z.shape, "float64") for z in each] for each in (a, b)]
    c = [engine.poisoned((len(p), q.shape[1]), "float64") for p, q in zip(a, b, strict=True)]
    products = bp.grouped_matmul(x, y, c=c, beta=0)
    assert_products(engine, products, a, b)
    assert_products(engine, bp.grouped_matmul(*poisoned, c=products, alpha=0), a, b)


def test_16_bit_operands_into_float32(engine):
    a, b, x, y = operands(engine, [(3, 5, 7), (66, 9, 20)], "float16")
    out = [engine.poisoned((len(p), q.shape[1]), "float32") for p, q in zip(a, b, strict=True)]
    assert_products(engine, bp.grouped_matmul(x, y, out=out), a, b)


def test_compute_widens_the_sums(engine):
    a = [np.array([[2.0**30, 1, -(2.0**30)]], "float32")]
    (found,) = bp.grouped_matmul(
        [engine.array(a[0])], [engine.array(np.ones((3, 1), "float32"))], compute="f64"
    )
    assert engine.host(found).tolist() == [[1]]


def test_int8_runs_as_ordinary_products(engine):
    a, b, x, y = operands(engine, [(4, 8, 16), (5, 3, 7)], "int8")
    for z, p, q in zip(bp.grouped_matmul(x, y), a, b, strict=True):
        assert np.array_equal(engine.host(z), p.astype("int32") @ q) and "int32" in str(z.dtype)


def test_quantized_entries_beside_plain_ones(lib):
    a, b, x, y = operands(lib, [(3, 8, 64), (5, 9, 7), (17, 16, 32)], "float32")
    for i in 0, 2:
        packed = bp.quantize(lib.array(b[i].T), bp.schemes.Q8_0)
        y[i], b[i] = bp.transpose(packed), lib.host(bp.dequantize(packed)).T
    assert_products(lib, bp.grouped_matmul(x, y), a, b)
    assert kinds(bp.plan_grouped_matmul(x, y)).count("list") == 1


class Turned:
    def __init__(self, array):
        self.array = array


bp.unwrap_op.register(Turned, lambda x: ("T", x.array))


def test_a_wrapper_of_the_callers_shares_the_launch():
    a, b, x, y = operands(NumPy(), [(3, 5, 7), (4, 6, 8)])
    y = [Turned(np.ascontiguousarray(b[0].T)), bp.transpose(np.ascontiguousarray(b[1].T))]
    assert_products(NumPy(), bp.grouped_matmul(x, y), a, b)
    assert kinds(bp.plan_grouped_matmul(x, y)) == ["list"]


def test_arrays_that_only_export_dlpack():
    class Foreign:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    a, b, x, y = operands(NumPy(), [(3, 5, 7), (4, 6, 8)])
    assert_products(NumPy(), bp.grouped_matmul([Foreign(x[0]), x[1]], y), a, b)


def alone_in(shapes, dtype="float64"):
    a = [bp.Spec((m, k), dtype, device="cpu") for m, _, k in shapes]
    b = [bp.Spec((k, n), dtype, device="cpu") for _, n, k in shapes]
    lines = bp.plan_grouped_matmul(a, b).explain().splitlines()
    return [int(line.split()[1]) for line in lines if " alone: " in line]


def test_a_big_entry_gets_a_product_of_its_own():
    assert alone_in([(100, 100, 100), (3000, 3000, 3000), (500, 500, 500)]) == [1]


def test_so_does_a_long_sum_unless_there_are_many():
    assert alone_in([(100, 100, 100), (32, 32, 50_000), (50, 50, 50)]) == [1]
    assert alone_in([(32, 32, 50_000)] * 300) == []


def test_entries_that_go_alone_are_right_too(engine):
    make = Maker(engine)
    a = [make.random((m, k), "float64") for m, k in ((9, 5), (8, 20_000), (3, 3))]
    b = [make.random((x.values.shape[1], 6), "float64") for x in a]
    found = bp.grouped_matmul([x.array for x in a], [x.array for x in b])
    assert_products(engine, found, [x.values for x in a], [x.values for x in b])


def test_many_long_sums_are_promoted(engine):
    rng = np.random.default_rng(0)
    a, b = (np.abs(ref.random(rng, shape, "float16")) for shape in ((2, 70_000), (70_000, 3)))
    x, y, out = engine.array(a), engine.array(b), engine.poisoned((80, 2, 3), "float32")
    assert kinds(bp.plan_grouped_matmul([x] * 80, [y] * 80, out=list(out))) == ["list"]
    bp.grouped_matmul([x] * 80, [y] * 80, out=list(out))
    expected = np.broadcast_to(ref.wide(a) @ ref.wide(b), (80, 2, 3))
    ref.assert_within(engine.host(out), expected, 2.0**-14 * expected)


def test_a_captured_list_keeps_its_own_table(gpu):
    shapes = [(i + 1, 70 - i, i % 40) for i in range(60)] * 10
    (a, b, x, y), (_, _, *others) = operands(gpu, shapes), operands(gpu, shapes[::-1], seed=1)
    out, stream = [gpu.poisoned((m, n), "float64") for m, n, _ in shapes], gpu.stream()
    plan = bp.plan_grouped_matmul(x, y, out=out)
    gpu.synchronize()
    replay = gpu.capture(stream, lambda: plan(x, y, out=out))
    bp.grouped_matmul(*others)
    bp.cache_clear()
    for z in x:
        z *= 2
    gpu.synchronize()
    replay()
    gpu.synchronize()
    assert_products(gpu, out, [2 * z for z in a], b)


def test_lists_on_two_streams_at_once(gpu):
    shapes = [(i + 1, 70 - i, i % 40) for i in range(60)]
    work = [(operands(gpu, shapes, seed=i), gpu.stream()) for i in range(2)]
    gpu.synchronize()
    found = [bp.grouped_matmul(x, y, stream=stream) for (_, _, x, y), stream in work * 20]
    gpu.synchronize()
    for results, ((a, b, _, _), _) in zip(found[-2:], work, strict=True):
        assert_products(gpu, results, a, b)


def test_jax_multiplies_and_differentiates_a_product_at_a_time(jax_lib):
    jax = jax_lib.jax
    a, b, x, y = operands(jax_lib, [(3, 5, 7), (4, 6, 8)], "float32")
    assert_products(NumPy(), jax.jit(bp.grouped_matmul)(x, y), a, b)
    assert_products(NumPy(), bp.plan_grouped_matmul(x, y)(x, y), a, b)
    grads = jax.grad(lambda x: sum(z.sum() for z in bp.grouped_matmul(x, y)))(x)
    ones = [np.ones((len(p), q.shape[1]), "float32") for p, q in zip(a, b, strict=True)]
    assert_products(NumPy(), grads, ones, [q.T for q in b])
    with pytest.raises(bp.UnsupportedError, match="immutable"):
        bp.grouped_matmul(x, y, out=bp.grouped_matmul(x, y))
