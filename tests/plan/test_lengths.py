"""New lengths: one route for a family, bound without planning, and kept from flooding the cache."""

import gc
import random
import sys

import numpy as np
import pytest

import blasplan as bp
from blasplan import engines
from blasplan import schemes as s
from blasplan.plan import cache
from blasplan.plan.tuning import store, trial
from blasplan.planner import planning

from .. import reference as ref
from ..layouts import Maker

pytestmark = pytest.mark.usefixtures("fresh_cache")
T = bp.batched_transpose

# For a length n: the shapes of a and of b.mT, the type, and the options.
SERIES = {
    "rows": lambda n: ((n, 64), (48, 64), "bfloat16", {"activation": "gelu"}),
    "rows of a batch": lambda n: ((3, n, 40), (24, 40), "float16", {"activation": "silu"}),
    "columns": lambda n: ((2, 4, 1, 128), (2, 1, n, 128), "bfloat16", {}),
    "terms": lambda n: ((2, 24, n), (2, 40, n), "float16", {}),
    "both sides": lambda n: ((n, 16), (n, 16), "float32", {}),
    "batch": lambda n: ((n, 5, 40), (n, 8, 40), "complex64", {}),
    "pad": lambda n: ((2, 33, n), (2, 50, n), "float16", {"strategy": "pad"}),
    "split_k": lambda n: ((2, 8, n), (2, 16, n), "float32", {"strategy": "split_k"}),
    "small": lambda n: ((n, 3, 5), (n, 4, 5), "float32", {"strategy": "small"}),
    "table": lambda n: ((2, 1, n, 16), (1, 3, 24, 16), "float32", {"strategy": "pointer_array"}),
    "chunks": lambda n: (
        (4, n, 8),
        (4, 15, 8),
        "float16",
        {"activation": "silu", "strategy": "general", "max_workspace": 1 << 16},
    ),
}
FAMILY = range(577, 641)


@pytest.fixture
def counted(monkeypatch):
    """Counts the calls that reach Python's planner, and the searches that they make."""
    counts = {"describe": 0, "Search": 0}
    for module, name in (cache, "describe"), (planning, "Search"):

        def spy(*arguments, name=name, function=getattr(module, name)):  # noqa: B008
            counts[name] += 1
            return function(*arguments)

        monkeypatch.setattr(module, name, spy)
    return counts


def product(lib, name, n, function=bp.matmul):
    """The checked result."""
    left, right, dtype, options = SERIES[name](n)
    new = Maker(lib, n)
    a, b, bias = (new.random(shape, dtype) for shape in (left, right, right[-2:-1]))
    out = new.poisoned((a.values[..., :1] @ b.values.mT[..., :1, :]).shape, dtype)
    arrays = {"bias": bias.array, "out": out.array}
    if function is bp.matmul:
        bp.matmul(a.array, T(b.array), **arrays, **options)
    else:
        function(a.array, T(b.array), **arrays, **options)(a.array, T(b.array), **arrays)
    found, activation = out.read(), options.get("activation")
    ref.assert_product(
        found, a.values, b.values.mT, plus=bias.values, activation=activation, twice=True
    )
    return found


@pytest.mark.parametrize("name", SERIES)
def test_most_lengths_are_bound_without_python(engine, counted, name):
    for n in FAMILY:
        product(engine, name, n)
    assert bp.cache_info() == (0, len(FAMILY), len(FAMILY), 1024)
    assert counted["describe"] <= len(FAMILY) // 4
    assert counted["Search"] <= 8


@pytest.mark.parametrize("name", SERIES)
def test_bits_depend_neither_on_the_order_of_lengths_nor_on_binding(engine, name):
    lengths = random.Random(0).sample(FAMILY, 10)
    forwards = {n: product(engine, name, n) for n in lengths}
    bp.cache_clear()
    for n in reversed(lengths):
        assert np.array_equal(product(engine, name, n), forwards[n])
    for n in lengths[:4]:
        bp.cache_clear()
        assert np.array_equal(product(engine, name, n, bp.plan_matmul), forwards[n])


@pytest.mark.parametrize("axis", "mnk")
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64", "complex64"])
def test_an_algorithm_is_kept_only_for_the_lengths_that_it_takes(engine, dtype, axis):
    """One for int8 takes 144 columns, and fails to launch on 136."""
    rng = np.random.default_rng(0)
    for length in range(125, 146):
        m, n, k = ({"m": 20, "n": 48, "k": 64} | {axis: length}).values()
        a, b = rng.integers(-3, 4, (3, m, k)), rng.integers(-3, 4, (3, n, k))
        found = bp.matmul(engine.array(a.astype(dtype)), T(engine.array(b.astype(dtype))))
        assert np.array_equal(engine.host(found), a @ b.mT)


def test_a_shorter_k_may_need_more_workspace(engine):
    """Asked for 33 parts, a kernel cuts 287 into 24 of 12 terms, but 259 into 33 of 8."""
    new = Maker(engine)
    for k in range(257, 289):
        a, b = new.random((4, k)), new.random((k, 130))
        ref.assert_product(engine.host(bp.matmul(a.array, b.array)), a.values, b.values)


def test_slices_of_a_key_cache_are_one_family(engine, counted):
    new = Maker(engine)
    q, keys = new.random((2, 4, 1, 64), "float16"), new.random((2, 1, 700, 64), "float16")
    for n in FAMILY:
        found = engine.host(bp.matmul(q.array, T(keys.array[:, :, :n])))
        ref.assert_product(found, q.values, keys.values[:, :, :n].mT)
    assert counted["describe"] <= 8


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_decoders_scattered_lengths_are_mostly_bound(engine, counted, is_summed):
    def attend(n):
        new = Maker(engine, n)
        a = new.random((2, 4, 1, n if is_summed else 16), "float16")
        b = new.random((2, 1, n, 16) if is_summed else (2, 1, 16, n), "float16")
        found = engine.host(bp.matmul(a.array, b.array))
        ref.assert_product(found, a.values, b.values)
        return found

    lengths = random.Random(0).sample([n for n in range(1025, 2049) if n % 8], 60)
    forwards = {n: attend(n) for n in lengths}
    assert counted["describe"] <= 18  # for four coarse families of each of three alignments
    bp.cache_clear()
    for n in lengths[::-7]:
        assert np.array_equal(attend(n), forwards[n])


@pytest.mark.parametrize("kinds", [(None, s.Q4_0), (s.FP8_ROW, s.FP8_ROW), (s.FP8_1x128,) * 2])
def test_the_rows_beside_quantized_weights_are_bound(engine, counted, kinds):
    new = Maker(engine)

    def operand(rows, scheme):
        x = new.random((rows, 128)).array
        x = bp.quantize(x, scheme) if scheme else x
        return x, engine.host(bp.dequantize(x) if scheme else x)

    w, weights = operand(48, kinds[1])
    for n in range(129, 144):
        x, rows = operand(n, kinds[0])
        found = engine.host(bp.matmul(x, T(w)))
        ref.assert_product(found, rows, weights.T, mode="fp8" if kinds[0] else "f32")
    assert counted["describe"] <= 4


def test_a_bound_length_is_checked_like_any_other(engine):
    new = Maker(engine)
    x, bias = new.random((640, 640)).array, new.random((640,)).array
    out = new.poisoned((640, 640))
    bp.matmul(x[:600, :600], x[:600, :600], bias=bias[:600], out=out.array[:600, :600])
    before = out.read()
    for k, columns, rows, words in [
        (604, 600, 600, "inner sizes"),
        (600, 604, 600, "does not broadcast"),
        (600, 600, 604, "out has shape"),
    ]:
        with pytest.raises(ValueError, match=words):
            bp.matmul(x[:600, :k], x[:600, :600], bias=bias[:columns], out=out.array[:rows, :600])
    assert np.array_equal(out.read(), before, equal_nan=True)


def test_a_defect_is_looked_for_at_each_length(monkeypatch, counted):
    def adapt(gemm, kernel):
        if gemm.k % 7 == 0:
            raise bp.UnsupportedError(bp.Refusal.NO_ALGORITHM, "struck")
        return kernel

    monkeypatch.setattr(engines.engine_for(-1), "adapt", adapt)
    alone = []
    for k in range(580, 640, 4):
        before = counted["Search"]
        assert bp.matmul(np.ones((40, k), "f4"), np.ones((k, 40), "f4"))[0, 0] == k
        alone += [k] * (counted["Search"] > before)
    assert alone == [580, 588, 616]


def test_no_length_drops_the_end_of_k(gpu):
    new = Maker(gpu)
    tails, b = np.zeros((16, 12288), np.float16), new.random((256, 12288), "float16")
    for k in range(11272, 12288, 8):
        tails[:], tails[:, k - 8 : k] = 0, 1
        found = bp.matmul(gpu.array(tails)[:, :k], T(b.array[:, :k]))
        ref.assert_product(gpu.host(found), tails[:, :k], b.values[:, :k].T)


def test_planning_a_bound_length_is_a_hit(engine):
    for n in 600, 604:
        product(engine, "rows", n)
    product(engine, "rows", 604, bp.plan_matmul)
    product(engine, "rows", 604)
    assert bp.cache_info()[:3] == (2, 2, 2)


@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_tuned_length_keeps_its_winner_among_bound_ones(tuning_folder, monkeypatch, from_a_file):
    def call(function, n):
        return function(np.ones((n, 40), "f4"), np.ones((40, 8), "f4"), activation="relu")

    monkeypatch.setattr(trial, "pick", lambda times: 1)
    call(bp.matmul, 600)
    call(bp.matmul, 610)
    winner = call(bp.tune, 610).route
    assert winner != call(bp.plan_matmul, 611).route
    if from_a_file:
        store._winners.clear()
        bp.cache_clear()
    compiled = []
    monkeypatch.setattr(
        cache, "compile_best", lambda p: compiled.append(store.compile_best(p)) or compiled[-1]
    )
    for n in 600, 609, 610, 612:
        call(bp.matmul, n)
    assert [list(x.schedule.route) for x in compiled] == [winner]


def test_a_tuned_length_keeps_its_winner_in_a_coarse_family(tuning_folder, monkeypatch):
    def call(function, n):
        return function(np.ones((2, 4, 8), "f2"), np.ones((2, 8, n), "f2"))

    monkeypatch.setattr(trial, "pick", lambda times: 1)
    winner, compiled = call(bp.tune, 601).route, []
    bp.cache_clear()
    monkeypatch.setattr(
        cache, "compile_best", lambda p: compiled.append(store.compile_best(p)) or compiled[-1]
    )
    for n in 521, 601, 603:
        call(bp.matmul, n)
    assert [list(x.schedule.route) for x in compiled] == [winner]


@pytest.mark.parametrize("size", [32, 1024])
def test_a_flood_of_lengths_pushes_no_fixed_shape_out_and_takes_no_more_memory(size):
    x, w = np.ones((40_000, 2), "f4"), np.ones((2, 2), "f4")

    def flood(lengths):
        for n in lengths:
            bp.matmul(x[:n], w[:, :1])
        gc.collect()
        return sys.getallocatedblocks()

    bp.set_cache_size(size)
    fixed = [(x[:n], w[:, :columns]) for n in (7, 300, 1024) for columns in (1, 2)]
    fixed += [(x[:n].T, x[:n]) for n in range(90, 90 + size // 32 * 8, 8)]  # a short series
    for operands in fixed:
        bp.matmul(*operands)
    level = flood(range(1, 2100))
    assert flood(range(33_000, 36_000)) < level + 2000
    before = bp.cache_info()
    for operands in fixed:
        bp.matmul(*operands)
    assert bp.cache_info() == (before.hits + len(fixed), before.misses, size, size)


def test_a_length_that_a_defect_strikes_still_has_its_k_split(gpu):
    """The heuristic's other offers for so long a K can be a hundred times slower."""
    for k in range(82_000, 90_113, 104):
        a, b = (bp.Spec((k, n), "bfloat16", device=gpu.device) for n in (8, 32))
        assert bp.plan_matmul(bp.transpose(a), b).steps[0].algorithm["split_k"] > 1, k
