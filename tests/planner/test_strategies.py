"""What each strategy does when it is pinned, what it refuses, and when a GPU would choose it."""

import re

import numpy as np
import pytest

import blasplan as bp
from blasplan import Refusal, engines
from blasplan.core.limits import LIBRARY_WORKSPACE
from blasplan.engines.host import HostEngine
from blasplan.operands.libraries import HOST
from blasplan.steps.machine import Machine, gpu

from ..layouts import Maker
from ..reference import assert_product

T = bp.batched_transpose


def array(*shape, dtype="float32", strides=None, shift=0):
    """A description, from which `build` makes an array."""
    return shape, dtype, strides, shift


def half(*shape, **layout):
    return array(*shape, dtype="float16", **layout)


def build(lib, a, b, **arguments):
    """The operands and the arrays among `arguments`, as `Placed`; and a poisoned `out`."""
    new = Maker(lib)
    placed = {"a": a, "b": b} | {n: x for n, x in arguments.items() if isinstance(x, tuple)}
    placed = {name: new.random(*description) for name, description in placed.items()}
    shape = (np.zeros(a[0], bool) @ np.zeros(b[0], bool)).shape
    placed["out"] = new.poisoned(*arguments.get("out", (shape, a[1])))
    return placed, arguments | {name: x.array for name, x in placed.items()}


def run(lib, a, b, **arguments):
    """Plan a product, check its result, and return the plan."""
    placed, arguments = build(lib, a, b, **arguments)
    a, b = arguments.pop("a"), arguments.pop("b")
    plan = bp.plan_matmul(a, b, **arguments)
    plan(a, b, **{name: arguments[name] for name in placed.keys() - {"a", "b"}})
    assert_product(
        *(placed["out"].read(), placed["a"].values, placed["b"].values),
        plus=placed["bias"].values if "bias" in placed else 0,
        activation=arguments.get("activation"),
        plan=plan,
    )
    return plan


def steps(plan):
    return [step.kind for step in plan.steps]


def types_by_array(plan):
    return dict(array for step in plan.steps for array in step.arrays.values())


GEMM, TABLE, PASS, LOOP = "gemm", "table", "pass", "loop"
SPARSE = array(3, 16, 16, strides=(1024, 64, 2))  # no axis has stride 1
HEADS = array(2, 3, 16, 8, strides=(384, 8, 24, 1))  # stored (batch, tokens, heads, width)
LONG = array(3, 8, 512, strides=(4096, 1, 8))  # K is outermost, so its parts join the batch
DENSE, CROSSED = (array(3, 16, 16),) * 2, (array(2, 1, 16, 16), array(1, 3, 16, 16))

DOES = {
    "direct: one call": (DENSE, {"bias": array(16), "activation": "gelu"}, [GEMM]),
    "direct: a shared operand": ((array(16, 16), array(3, 16, 16)), {}, [GEMM]),
    "direct: batch axes that merge": ((array(2, 3, 16, 16),) * 2, {}, [GEMM]),
    "general: a copy": ((SPARSE, array(3, 16, 16)), {}, [PASS, GEMM]),
    "general: a cast": ((array(3, 16, 16), half(3, 16, 16)), {}, [PASS, GEMM]),
    "general: a loop": (CROSSED, {}, [LOOP, GEMM]),
    "general: a pass": (DENSE, {"activation": "silu"}, [GEMM, PASS]),
    "general: an odd out": (DENSE, {"out": SPARSE}, [GEMM, PASS]),
    "fold: shared weights": ((array(2, 3, 5, 16), array(16, 24)), {"bias": array(24)}, [GEMM]),
    "fold: a batch of vectors": ((array(24, 16), array(7, 16, 1)), {}, [GEMM]),
    "pointer_array: heads": ((HEADS, array(2, 3, 8, 16)), {}, [TABLE, GEMM]),
    "pointer_array: crossed axes": (CROSSED, {}, [TABLE, GEMM]),
    "pointer_array: an epilogue": (CROSSED, {"bias": array(16)}, [TABLE, GEMM, PASS]),
    "small: any strides": (
        (SPARSE, SPARSE),
        {"bias": array(16, 1), "activation": "silu"},
        ["small"],
    ),
    "small: tall": ((array(1000, 3), array(3, 3)), {}, ["small"]),
    "small: wide": ((array(5, 3, 3), array(5, 3, 100)), {}, ["small"]),
    "split_k: even parts": ((LONG, array(3, 512, 8)), {}, [GEMM, PASS]),
    "pad: odd extents": ((half(2, 17, 19), half(2, 19, 21)), {}, [PASS, PASS, GEMM, PASS]),
    "pad: one odd pointer": ((half(2, 16, 16, shift=1), half(2, 16, 16)), {}, [PASS, GEMM]),
}

REFUSES = {
    "direct: no unit stride": ((SPARSE, SPARSE), {}, Refusal.LAYOUT),
    "direct: two batch strides": (CROSSED, {}, Refusal.LAYOUT),
    "direct: a cast": ((array(16, 16), half(16, 16)), {}, Refusal.LAYOUT),
    "direct: silu": (DENSE, {"activation": "silu"}, Refusal.EPILOGUE),
    "direct: a bias along M": (DENSE, {"bias": array(16, 1)}, Refusal.EPILOGUE),
    "direct: a narrower result": (DENSE, {"out": half(3, 16, 16)}, Refusal.DTYPE),
    "fold: no shared operand": (DENSE, {}, Refusal.SHAPE),
    "small: a long K": ((array(3, 4, 33), array(3, 33, 4)), {}, Refusal.SHAPE),
    "small: large M and N": ((array(3, 33, 4), array(3, 4, 33)), {}, Refusal.SHAPE),
    "split_k: K is 1": ((array(8, 1), array(1, 8)), {}, Refusal.SHAPE),
    "split_k: no scratch": (DENSE, {"max_workspace": 0}, Refusal.WORKSPACE),
    "pointer_array: no scratch": (CROSSED, {"max_workspace": 0}, Refusal.WORKSPACE),
    "pad: no scratch": ((half(17, 19), half(19, 21)), {"max_workspace": 0}, Refusal.WORKSPACE),
    "dequantize: plain operands": (DENSE, {}, Refusal.QUANTIZED),
}


@pytest.mark.parametrize("case", DOES)
def test_a_pinned_strategy_does(engine, case):
    (operands, arguments, expected), strategy = DOES[case], case.partition(":")[0]
    plan = run(engine, *operands, strategy=strategy, **arguments)
    assert (plan.strategy, steps(plan)) == (strategy, expected), plan.explain()


@pytest.mark.parametrize("case", REFUSES)
def test_a_pinned_strategy_refuses(engine, case):
    (operands, arguments, reason), strategy = REFUSES[case], case.partition(":")[0]
    with pytest.raises(bp.UnsupportedError, match=f"strategy '{strategy}' cannot") as caught:
        run(engine, *operands, strategy=strategy, **arguments)
    assert caught.value.reason is reason


def test_direct_refuses_an_out_that_is_an_operand(engine):
    x = Maker(engine).random((8, 8)).array
    with pytest.raises(bp.UnsupportedError, match="a overlaps an output"):
        bp.matmul(x, x, out=x, strategy="direct")


@pytest.mark.parametrize("strategy", [None, "general", "fold", "pointer_array", "pad"])
@pytest.mark.parametrize("step", [1, 2], ids=["in place", "copied"])
def test_a_broadcast_operand_is_never_expanded(engine, strategy, step):
    k = 4096  # expanded, an operand would take 64 MiB
    a, b = (
        bp.Spec(shape, "float16", strides=[step * s for s in strides], device=engine.device)
        for shape, strides in [((32, 1, 8, k), (8 * k, 0, k, 1)), ((32, k, 8), (8 * k, 8, 1))]
    )
    plan = bp.plan_matmul(a, b, strategy=strategy)
    copies, result = 2 * (32 * 8 * k * 2), 32 * 32 * 8 * 8 * 4
    library = LIBRARY_WORKSPACE * ("cuBLASLt workspace" in types_by_array(plan))
    assert plan.workspace_size <= copies + 16 * result + library, plan.explain()


@pytest.mark.parametrize(
    ("strategy", "a", "b"),
    [
        ("general", array(6, 70, 40, strides=(5600, 80, 2)), array(6, 40, 75)),
        ("pad", half(6, 70, 67), half(6, 67, 75)),
        ("split_k", array(6, 70, 259), array(6, 259, 75)),
        ("fold", array(6, 1, 20, 40), array(1, 5, 40, 75)),
    ],
)
def test_work_is_done_in_chunks_that_fit(engine, strategy, a, b):
    arguments = {"strategy": strategy, "bias": array(75, dtype=a[1]), "activation": "silu"}
    assert run(engine, a, b, **arguments).workspace_size > 2**16
    for limit in (2**16, 2**14):
        plan = run(engine, a, b, max_workspace=limit, **arguments)
        assert plan.workspace_size <= limit
        assert LOOP in steps(plan)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("k", [2, 3, 521, 4099])
@pytest.mark.parametrize("k_first", [False, True], ids=["K last", "K first"])
def test_split_k_takes_a_prime_k(engine, dtype, k, k_first):
    a = array(3, 8, k, dtype=dtype, strides=(8 * k, 1, 8) if k_first else (8 * k, k, 1))
    b = array(3, k, 16, dtype=dtype, strides=(16 * k, 16, 1) if k_first else (16 * k, 1, k))
    types = types_by_array(run(engine, a, b, strategy="split_k"))
    assert types["partial products"] == ("float32" if dtype == "bfloat16" else dtype)


@pytest.mark.parametrize("strategy", [None, "fold"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_grouped_queries_fold_into_one_call(engine, strategy, tokens):
    queries, weights = half(6, 4, tokens, 64), half(6, 4, tokens, 96)
    keys, values = half(6, 1, 64, 96, strides=(6144, 0, 1, 64)), half(6, 1, 96, 64)
    for a, b in [(queries, keys), (weights, values)]:
        plan = run(engine, a, b, strategy=strategy)
        assert (plan.strategy, steps(plan)) == ("fold", [GEMM])
        assert (plan.steps[0].batch, plan.steps[0].n) == (6, 4 * tokens)


def spec(*shape, dtype="bfloat16", strides=None):
    return bp.Spec(shape, dtype, strides=strides, device="cpu")


PER_HEAD = spec(16, 12, 512, 64, strides=(512 * 768, 64, 768, 1))
A_GPU_CHOOSES = {
    "direct": (spec(4, 2048, 2048), spec(4, 2048, 2048)),
    "fold": (spec(128, 4, 1, 128), T(spec(128, 1, 4096, 128))),
    "pointer_array": (PER_HEAD, T(PER_HEAD)),
    "small": (spec(2**20, 3, 3, dtype="float32"), spec(2**20, 3, 3, dtype="float32")),
    "split_k": (T(spec(16, 16384, 64, dtype="float32")), spec(16, 16384, 64, dtype="float32")),
    "pad": (spec(5, 2000, 2501), T(spec(5, 1600, 2501))),
    "dense": (spec(4, 1023, 1027), spec(4, 1027, 1025)),
}


@pytest.fixture
def host_plans_as_a_gpu(monkeypatch, fresh_cache):
    monkeypatch.setattr(engines.started[HOST], "machine", Machine(True))
    yield
    bp.cache_clear()


@pytest.mark.parametrize("strategy", A_GPU_CHOOSES)
def test_a_gpu_chooses(host_plans_as_a_gpu, strategy):
    plan = bp.plan_matmul(*A_GPU_CHOOSES[strategy])
    assert plan.strategy == strategy, plan.explain()
    assert re.search(f"^  {strategy}: .+", plan.explain(), re.MULTILINE)  # and it says why


@pytest.mark.parametrize("strategy", ["pointer_array", "small", "split_k", "pad"])
def test_the_host_skips_what_only_helps_a_gpu(strategy):
    assert bp.plan_matmul(*A_GPU_CHOOSES[strategy]).strategy in ("direct", "general")


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("few, k", [(2, 128), (5, 40), (8, 64)])
def test_small_takes_long_rows_that_meet_few_columns(engine, dtype, few, k):
    new = Maker(engine)
    keys, queries = new.random((3, 301, k), dtype), new.random((3, few, k), dtype)
    for a, b in ((keys, queries), (queries, keys)):
        rows, columns = a.values.shape[1], b.values.shape[1]
        bias, out = new.random((columns,), dtype), new.poisoned((3, rows, columns), dtype)
        arrays = {"bias": bias.array, "out": out.array}
        bp.matmul(a.array, bp.batched_transpose(b.array), strategy="small", **arrays)
        assert_product(out.read(), a.values, b.values.mT, plus=bias.values)


@pytest.mark.parametrize("columns", [1, 4])
def test_a_gpu_does_not_split_what_cublaslt_already_shares_out(host_plans_as_a_gpu, columns):
    a, b = spec(12, columns, 2048, dtype="float32"), T(spec(12, 320, 2048, dtype="float32"))
    assert bp.plan_matmul(a, b).strategy == "direct"


def test_a_gpu_pads_only_what_many_tiles_read(host_plans_as_a_gpu):
    assert bp.plan_matmul(spec(12, 90, 2501), T(spec(12, 600, 2501))).strategy == "dense"
    assert bp.plan_matmul(spec(5, 2000, 2501), T(spec(5, 1600, 2501))).strategy == "pad"
    assert bp.plan_matmul(spec(200, 3000, 32), spec(200, 32, 601)).strategy == "dense"


def test_a_gpu_folds_many_vectors_but_not_a_few(host_plans_as_a_gpu):
    matrix = spec(1024, 2560, dtype="float32")
    assert bp.plan_matmul(matrix, spec(64, 2560, 1, dtype="float32")).strategy == "fold"
    assert bp.plan_matmul(matrix, spec(3, 2560, 1, dtype="float32")).strategy == "direct"


def test_a_gpu_does_not_add_launches_to_a_brief_product(host_plans_as_a_gpu):
    def estimate(plan):
        return sum(step.estimate for step in plan.steps)

    a, b = spec(2, 96, 384), spec(2, 384, 55)
    default, direct, padded = (bp.plan_matmul(a, b, strategy=x) for x in (None, "direct", "pad"))
    assert len(default.steps) == 1 and estimate(padded) < estimate(direct)


@pytest.mark.parametrize(
    "rate, speed, credited",
    [(0.9e6, 0.7, 0.9e6), (4.3e6, 1.0, 3e6), (7e6, 2.0, 6e6), (3e6, 0.5, 3e6), (0, 0.5, 3e6)],
)
def test_memory_is_not_taken_to_outgrow_arithmetic(rate, speed, credited):
    found = gpu("a GPU", (9, 0), 132, round(1_980_000 * speed), rate / 0.9, 2)
    assert found.bandwidth == pytest.approx(credited)


@pytest.mark.parametrize(
    "name, is_fast", [("NVIDIA H200", True), ("NVIDIA H20", False), ("NVIDIA H800 PCIe", False)]
)
def test_float32_goes_by_float64_only_where_that_is_fast(monkeypatch, name, is_fast):
    monkeypatch.setattr(HostEngine, "machine", gpu(name, (9, 0), 132, 1_980_000, 0, 2))
    bp.cache_clear()
    x = bp.Spec((4096, 48, 48), "float32", device="cpu")
    plan = bp.plan_matmul(x, x, strategy="medium")
    bp.cache_clear()
    assert plan.route[0][1].startswith("doubles") == is_fast
