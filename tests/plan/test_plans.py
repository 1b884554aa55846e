"""Holding a plan: what it checks, what may change between calls, and what it says of itself."""

import contextlib
import gc
import pickle
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import blasplan as bp

from ..layouts import Maker
from ..problems import STRATEGIES
from ..reference import assert_product, wide

SHAPES = {"a": (2, 16, 24), "b": (24, 32), "bias": (32,), "out": (2, 16, 32)}


def arrays(new, dtype="float32", shifted=None):
    return {
        name: (new.poisoned if name == "out" else new.random)(shape, dtype, shift=name == shifted)
        for name, shape in SHAPES.items()
    }


def apply(function, placed, **arguments):
    arguments = {name: x.array for name, x in placed.items() if x} | arguments
    return function(arguments.pop("a"), arguments.pop("b"), **arguments)


def check(x, **arguments):
    assert_product(
        x["out"].read(), x["a"].values, x["b"].values, plus=x["bias"].values, **arguments
    )


@pytest.mark.parametrize(
    ("name", "layout", "words"),
    [
        ("a", [(3, 16, 24)], r"a has shape \(3, 16, 24\), but .* \(2, 16, 24\)"),
        ("b", [(1, 24, 32)], "b has shape"),
        ("b", [(24, 32), "float16"], "b has dtype float16, but .* float32"),
        ("b", [(24, 32), "float32", (1, 24)], r"b has strides \(1, 24\), but .* \(32, 1\)"),
        ("bias", [(1, 32)], "bias has shape"),
        ("out", [(2, 16, 32), "float32", (640, 40, 1)], "out has strides"),
        ("out", [(2, 16, 32), "float64"], "out has dtype"),
        ("bias", None, "made with an array as bias"),
        ("out", None, "made with an array as out"),
        ("c", [(32,)], "made without an array as c"),
        ("alpha", [()], "made without an array as alpha"),
    ],
)
def test_other_arrays_are_a_mismatch(lib, name, layout, words):
    new = Maker(lib)
    x = arrays(new)
    plan = apply(bp.plan_matmul, x)
    apply(plan, arrays(new))
    other = x | {name: layout and new.random(*layout)}
    with pytest.raises(bp.PlanMismatchError, match=words):
        apply(plan, other)
    (other["out"] or x["out"]).assert_untouched()
    apply(plan, x)
    check(x)


def test_another_device_is_a_mismatch(gpu):
    x, on_host = Maker(gpu).random((4, 4)).array, np.ones((4, 4), np.float32)
    with pytest.raises(bp.PlanMismatchError, match="on cpu, but the plan was made for cuda:0"):
        bp.plan_matmul(x, x)(on_host, on_host)


@pytest.mark.parametrize("option", ["activation", "out_dtype", "strategy", "max_workspace"])
def test_options_are_fixed_in_the_plan(option):
    x = np.ones((4, 4))
    with pytest.raises(TypeError, match=f"{option} is fixed in a plan"):
        bp.plan_matmul(x, x)(x, x, **{option: "relu"})


def test_a_plan_without_out_takes_a_contiguous_one(lib):
    new = Maker(lib)
    x = arrays(new)
    plan = apply(bp.plan_matmul, x, out=None)
    assert apply(plan, x) is x["out"].array
    check(x)
    assert np.array_equal(lib.host(apply(plan, x, out=None)), x["out"].read())
    with pytest.raises(bp.PlanMismatchError, match="out has strides"):
        apply(plan, x, out=new.poisoned(SHAPES["out"], strides=(512, 1, 16)).array)


def test_strides_of_length_one_axes_do_not_count(lib):
    new = Maker(lib)
    a, b = new.random((1, 1, 8), strides=(0, 77, 1)), new.random((8, 1), strides=(1, 5))
    plan = bp.plan_matmul(new.random((1, 1, 8)).array, new.random((8, 1)).array)
    assert_product(lib.host(plan(a.array, b.array)), a.values, b.values)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_scalars_change_and_default_to_the_planned_ones(engine, strategy):
    new = Maker(engine)
    x = arrays(new) | {"c": new.random(SHAPES["out"])}
    plan = apply(bp.plan_matmul, x, alpha=0.5, beta=0, strategy=strategy)
    for given in [{}, {"alpha": -2}, {"beta": 4.0}, {"alpha": 1, "beta": 1}, {}]:
        apply(plan, x, **given)
        plus = given.get("beta", 0) * wide(x["c"].values) + x["bias"].values
        scaled = given.get("alpha", 0.5) * x["a"].values
        assert_product(x["out"].read(), scaled, x["b"].values, plus=plus)


@pytest.mark.parametrize("planned", [{}, {"alpha": 3}])
def test_an_integer_alpha_changes(engine, planned):
    new = Maker(engine)
    a, b = new.random((8, 16), "int8"), new.random((16, 8), "int8")
    plan = bp.plan_matmul(a.array, b.array, **planned)
    for given in [{}, {"alpha": -2}, {"alpha": 1}, {}]:
        expected = (planned | given).get("alpha", 1) * wide(a.values) @ b.values
        assert np.array_equal(engine.host(plan(a.array, b.array, **given)), expected)
    with pytest.raises(TypeError, match="alpha is real"):
        plan(a.array, b.array, alpha=0.5)


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_a_less_aligned_pointer_gives_the_right_result(engine, strategy):
    new, dtype = Maker(engine), "float32" if strategy in ("split", "double") else "float16"
    plan = apply(bp.plan_matmul, arrays(new, dtype), strategy=strategy)
    for shifted in (*SHAPES, None):
        x = arrays(new, dtype, shifted)
        apply(plan, x)
        check(x, twice=True)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [({"strategy": "direct"}, bp.Refusal.LAYOUT), ({"max_workspace": 0}, bp.Refusal.WORKSPACE)],
)
def test_a_copy_that_was_ruled_out_is_refused(engine, limit, reason):
    new = Maker(engine)
    x, out = new.random((16, 16)), new.poisoned((16, 16))
    plan = bp.plan_matmul(x.array, x.array, out=out.array, **limit)
    with pytest.raises(bp.UnsupportedError) as caught:
        plan(x.array, x.array, out=x.array)
    assert caught.value.reason is reason
    x.assert_untouched()


def test_out_may_start_to_overlap_an_input(lib):
    x = Maker(lib).random((3, 40, 40))
    bp.plan_matmul(x.array, x.array)(x.array, x.array, out=x.array)
    assert_product(x.read(), x.values, x.values)


class TestWorkspace:
    @pytest.fixture
    def planned(self, lib):
        x = arrays(Maker(lib))
        return apply(bp.plan_matmul, x, strategy="split_k"), x

    @pytest.mark.parametrize("shift", [0, 1, 255])
    def test_it_is_used_and_not_exceeded(self, lib, planned, shift):
        plan, x = planned
        workspace = Maker(lib).poisoned((plan.workspace_size,), "uint8", shift=shift)
        apply(plan, x, workspace=workspace.array)
        check(x)
        assert (workspace.read() != 0xFF).any()

    def test_it_must_be_large_contiguous_and_apart(self, lib, planned):
        (plan, x), new = planned, Maker(lib)
        size = plan.workspace_size
        for workspace, words in [
            (new.poisoned((size - 1,), "uint8"), f"has {size - 1} bytes, but .* needs {size}"),
            (new.poisoned((size,), "uint8", (2,)), "must be contiguous"),
            (x["a"], "shares memory with a"),
        ]:
            with pytest.raises(ValueError, match=f"workspace {words}"):
                apply(plan, x, workspace=workspace.array)
        x["out"].assert_untouched()

    def test_it_bounds_the_copy_that_an_overlap_needs(self, lib):
        x, workspace = Maker(lib).random((16, 16)), lib.poisoned((1 << 16,), "uint8")
        plan = bp.plan_matmul(x.array, x.array, strategy="small")
        with pytest.raises(bp.UnsupportedError) as caught:
            plan(x.array, x.array, out=x.array, workspace=workspace[: plan.workspace_size])
        assert caught.value.reason is bp.Refusal.WORKSPACE


@pytest.mark.parametrize("function", [None, lambda z: (2 * z).sum(-1)])
@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize("shape", [(1001, 67, 5003), (8, 20001, 24), (2048, 32, 8192)], ids=str)
def test_planning_leaves_no_array_to_the_collector(engine, fresh_cache, shape, limit, function):
    """An error that was kept while other routes were tried would hold the caller's frames."""

    def call():
        a, b = (engine.array(np.ones(x), "bfloat16") for x in (shape[:2], shape[1:]))
        with contextlib.suppress(bp.UnsupportedError):
            bp.matmul(a, b, max_workspace=limit, epilogue=function)
        return weakref.ref(a)

    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()


def test_neither_a_plan_nor_the_cache_holds_an_array(lib):
    x = arrays(Maker(lib))
    plan = apply(bp.plan_matmul, x)
    results = [apply(multiply, x) for multiply in (plan, bp.matmul) for _ in range(4)]
    alive = [weakref.ref(placed.array) for placed in x.values()]
    del x, results
    gc.collect()
    assert [ref() for ref in alive] == [None] * len(SHAPES)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_plan_and_its_pickle_give_the_same_bits_every_time(engine, strategy):
    x = arrays(Maker(engine))
    for plan in apply(bp.plan_candidates, x, alpha=1.5, activation="gelu", strategy=strategy):
        copy = pickle.loads(pickle.dumps(plan))
        assert (copy.explain(), copy.workspace_size) == (plan.explain(), plan.workspace_size)
        results = set()
        for each in (plan, copy) * 3:
            x = arrays(Maker(engine))
            apply(each, x)
            results.add(x["out"].read().tobytes())
        assert len(results) == 1
        scaled = 1.5 * wide(x["a"].values)
        found, plus = x["out"].read(), x["bias"].values
        assert_product(found, scaled, x["b"].values, plus=plus, activation="gelu", mode="f32")


def test_a_pickle_is_rebuilt_in_another_process():
    x = np.random.default_rng(0).uniform(-1, 1, (3, 8, 40))
    plan = bp.plan_matmul(x, bp.batched_transpose(x), alpha=2, strategy="split_k")
    script = (
        "import pickle, sys; plan, *operands = pickle.load(sys.stdin.buffer);"
        "pickle.dump((plan.strategy, plan(*operands)), sys.stdout.buffer)"
    )
    sent = pickle.dumps((plan, x, bp.batched_transpose(x)))
    strategy, found = pickle.loads(
        subprocess.check_output([sys.executable, "-c", script], input=sent)
    )
    assert strategy == "split_k"
    assert_product(found, 2 * x, x.mT)


def test_candidates_differ_and_start_with_the_default(engine):
    x = arrays(Maker(engine))
    texts = [plan.explain() for plan in apply(bp.plan_candidates, x, activation="silu")]
    assert texts[0] == apply(bp.plan_matmul, x, activation="silu").explain()
    assert 2 < len(set(texts)) <= 8
    assert len(apply(bp.plan_candidates, x, activation="silu", count=2)) == 2


def test_repr_and_explain():
    a = bp.Spec((3, 16, 8), "float16", strides=(256, 16, 2), device="cpu")
    b = bp.batched_transpose(bp.Spec((3, 32, 8), "float16"))
    plan = bp.plan_matmul(a, b, bias=bp.Spec(32, "float16"), activation="relu")
    summary = "float16[3,16,8] @ float16[3,32,8].T -> float16[3,16,32] on cpu"
    assert repr(plan) == f"<Plan {summary}: general>"
    assert plan.explain().splitlines() == [
        summary,
        "strategy: general",
        "  general: cuBLASLt needs copies or several calls, but writes the result itself",
        "steps:",
        "  1. pass, copy: a (float16) -> copy of a (float16), 384 elements",
        "  2. cuBLASLt TN: 3 x (16 x 8) @ (8 x 32), copy of a @ b -> out (float16), compute f32, "
        "fused: RELU_BIAS",
        "scratch: 1.0 KiB (copy of a)",
    ]


def test_a_plan_from_specs_takes_real_arrays(lib):
    specs = {name: bp.Spec(shape, "float32") for name, shape in SHAPES.items()}
    x = arrays(Maker(lib))
    plan = apply(bp.plan_matmul, {}, **specs | {"bias": x["bias"].array})  # which sets the device
    apply(plan, x)
    check(x)
    for multiply in (plan, bp.matmul):
        with pytest.raises(TypeError, match="only be used for planning"):
            apply(multiply, x, a=specs["a"])


@pytest.mark.parametrize(
    ("a", "b", "arguments"),
    [
        ((2**20, 1024, 1024), (2**20, 1024, 1024), {"activation": "silu", "max_workspace": 2**20}),
        ((2**15, 1, 64, 64), (2**15, 64, 64), {}),
        ((2**15, 1, 64, 64), (2**15, 64, 64), {"strategy": "pointer_array"}),
        ((2**30, 3, 3), (2**30, 3, 3), {"strategy": "small"}),
        ((64, 8, 2**24 + 1), (64, 2**24 + 1, 8), {"strategy": "split_k"}),
        ((2**20 + 1, 1027), (1027, 2**20 + 1), {"strategy": "pad"}),
    ],
)
def test_planning_takes_no_memory_in_proportion_to_the_arrays(engine, fresh_cache, a, b, arguments):
    a, b = (bp.Spec(shape, "float16", device=engine.device) for shape in (a, b))
    bp.plan_matmul(a, b, **arguments)  # imports, and compiles kernels
    bp.cache_clear()
    tracemalloc.start()
    try:
        plan = bp.plan_matmul(a, b, **arguments)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20
    assert plan.workspace_size < 2**30


def test_a_dtype_that_has_no_product_is_a_mismatch_too():
    x = np.ones((4, 4))
    with pytest.raises(bp.PlanMismatchError, match="a has dtype int64"):
        bp.plan_matmul(x, x)(x.astype(np.int64), x)
