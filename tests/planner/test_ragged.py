"""Ragged, gathered, gated and batch-invariant products, against float64."""

import contextlib
import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.core.limits import MAX_GROUPS
from blasplan.planner import search
from blasplan.planner.strategies import STRATEGIES as TABLE
from blasplan.products.proposal import Strategy

from .. import problems
from .. import reference as ref
from ..backends import NumPy
from ..layouts import Maker
from ..quantized_problems import each, planning_for
from ..ragged_problems import (
    FEATURES,
    FORMS,
    STRATEGIES,
    RandomRaggedProblem,
    ragged_product,
    run,
)

T = bp.batched_transpose
PINS = [None, "ordered", "dense"]  # the strategies that the cases below are tried with
PLAIN = dict.fromkeys(FEATURES, False) | {"types": ("bfloat16",) * 3 + (None,), "bare": True}


def seeded(lib, strategy, count, **fixed):
    """The strategies that ran. A GPU gets few problems, as each compiles kernels of its own."""
    draws = [random.Random(f"{strategy} {fixed} {i}") for i in range(count)]
    draws = draws[: -(-count // 20)] if lib.on_gpu else draws
    return [run(RandomRaggedProblem(draw, lib, strategy, **fixed)) for draw in draws]


def test_the_default_is_right(lib):
    used = seeded(lib, None, 160)
    assert used.count(None) <= len(used) / 4  # only a drawn max_workspace may rule one out


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_pinned_strategy_is_right(engine, strategy):
    used = seeded(engine, strategy, 60)
    assert set(used) <= {strategy, None} and used.count(strategy) >= len(used) / 2


@pytest.mark.parametrize("strategy", problems.STRATEGIES)
def test_gathers_gates_and_alphas_lead_to_every_plain_strategy(strategy):
    with planning_for((9, 0)):
        used = seeded(NumPy(), strategy, 60, form=None, invariant=False)
    assert set(used) <= {strategy, None} and strategy in used


def test_every_candidate_is_right():
    counts = []
    for seed in range(30):
        problem = RandomRaggedProblem(random.Random(seed), NumPy(), bare=True)
        plans = bp.plan_candidates(problem.a, problem.b, count=64, **problem.arguments)
        assert all(
            run(RandomRaggedProblem(random.Random(seed), NumPy(), bare=True), x) for x in plans
        )
        assert len(plans) == 1 or not problem.arguments["batch_invariant"]
        counts.append(len(plans))
    assert max(counts) > 1


SPLITS = {
    "empty groups": {"sizes": [0, 0, 70, 0, 3, 0], "tail": 0},
    "only empty groups": {"sizes": [0, 0, 0], "tail": 5},
    "no rows": {"sizes": [0, 0], "tail": 0},
    "no groups": {"sizes": [], "tail": 5},
    "one group": {"sizes": [131], "tail": 0},
    "one-row groups": {"sizes": [1] * 64, "tail": 1},
    "past the last end": {"sizes": [5, 64, 1], "tail": 200},
    "no terms": {"sizes": [5, 64, 1], "tail": 2, "extents": (9, 9, 0)},
    "most groups": {"sizes": [1, 0, 2, 0] * (MAX_GROUPS // 4), "tail": 3, "extents": (3, 3, 5)},
}


@pytest.mark.parametrize("strategy", PINS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("split", each(SPLITS))
def test_every_split(engine, strategy, form, split):
    fixed = PLAIN | {"form": form, "extents": (67, 67, 35)} | split
    assert run(RandomRaggedProblem(random.Random(0), engine, strategy, **fixed))


@pytest.mark.parametrize("types", dict.fromkeys(problems.TYPES), ids=str)
def test_every_type(engine, types):
    fixed = PLAIN | {"types": types, "form": "M", "sizes": [3, 0, 66], "extents": (0, 19, 21)}
    assert run(RandomRaggedProblem(random.Random(0), engine, **fixed))


@pytest.mark.parametrize("strategy", PINS)
@pytest.mark.parametrize("form", [*FORMS, None])
def test_a_gpu_clamps_ends_and_indices(engine, strategy, form):
    """The host does the same when it runs a GPU's steps. Guard bytes surround every array."""
    fixed = PLAIN | {"form": form, "gathered": True, "corrupt": True, "extents": (70, 24, 40)}
    with contextlib.nullcontext() if engine.on_gpu else planning_for((9, 0)):
        for seed in range(6):
            assert run(RandomRaggedProblem(random.Random(seed), engine, strategy, **fixed))


@pytest.mark.parametrize("strategy", PINS)
def test_a_captured_graph_follows_new_routing(gpu, strategy):
    new, stream = Maker(gpu), gpu.stream()
    a, b = new.random((20, 32), "bfloat16"), new.random((3, 32, 24), "bfloat16")
    ends, index = gpu.array([10, 20, 30], "int32"), gpu.array(np.zeros(30), "int64")
    out = new.poisoned((30, 24), "bfloat16")
    arguments = {"offsets": ends, "a_index": index, "out": out.array}
    plan = bp.plan_matmul(a.array, b.array, strategy=strategy, **arguments)
    gpu.synchronize()
    replay = gpu.capture(stream, lambda: plan(a.array, b.array, **arguments))
    for split in [0, 29, 30], [7, 7, 12]:
        rows = new.rng.integers(0, 20, 30)
        ends[:], index[:] = gpu.array(split, "int32"), gpu.array(rows, "int64")
        gpu.synchronize()
        replay()
        gpu.synchronize()
        left, right = ref.wide(a.values)[rows], ref.wide(b.values)
        error = ref.TERM_ERROR["f32"] * ragged_product("M", abs(left), abs(right), split)
        ref.assert_within(out.read(), ragged_product("M", left, right, split), error)


@pytest.mark.parametrize(
    "strategy, dtype, scheme, gated",
    [
        (None, "float16", None, False),
        ("ordered", "float16", None, False),
        ("dense", "bfloat16", None, True),
        (None, "float32", None, True),
        (None, "bfloat16", bp.schemes.Q4_0, False),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_batch(engine, strategy, dtype, scheme, gated):
    new, (m, n, k) = Maker(engine), (300, 70, 1056)
    x, w, bias = ref.random(new.rng, (m, k), dtype), new.random((3, n, k), dtype), new.random((n,))
    weights = bp.quantize(w.array, scheme) if scheme else w.array
    options = {"bias": bias.array, "batch_invariant": True, "strategy": strategy}

    def product(a, b, shape, strides=None, shift=0, **more):
        out = new.poisoned((*shape, n // 2 if gated else n), dtype, strides, shift)
        bp.matmul(a.array, T(b), out=out.array, activation="silu", gated=gated, **options, **more)
        return out.read()

    whole = product(new.of(x), weights[1], (m,))
    assert np.isfinite(ref.wide(whole)).all() and whole.any()
    index, ends = new.rng.integers(0, m, 150), engine.array([3, 140, 150], "int32")
    others = [
        *[
            (product(new.of(x[i:j]), weights[1], (j - i,)), whole[i:j])
            for i, j in ((7, 8), (9, 42))
        ],
        (product(new.of(x[5]), weights[1], ()), whole[5]),
        (product(new.of(x[:65], [1, 67], 1), weights[1], (65,), [1, 69], 3), whole[:65]),
        (product(new.of(x.reshape(3, 100, k)), weights, (3, 100))[1], whole[100:200]),
        (
            product(new.of(x), weights, (150,), offsets=ends, a_index=engine.array(index))[3:140],
            whole[index[3:140]],
        ),
    ]
    assert [found.tobytes() == wanted.tobytes() for found, wanted in others] == [True] * 6


def test_integers_are_gated_exactly():
    new = Maker(NumPy())
    a, b = (new.of(new.rng.integers(-9, 9, shape, np.int8)) for shape in ((5, 40), (40, 6)))
    out, z = new.poisoned((5, 3), "int32"), a.values.astype(int) @ b.values
    bp.matmul(a.array, b.array, out=out.array, activation="relu", gated=True)
    assert np.array_equal(out.read(), np.maximum(z[:, :3], 0) * z[:, 3:])


@pytest.mark.parametrize("form", [None, *FORMS])
@pytest.mark.parametrize("feature", ["gathered", "gated", "packed"])
def test_chunks_keep_groups_rows_and_halves_together(form, feature):
    fixed = PLAIN | {"form": form, "gathered": True, feature: True, "extents": (300, 300, 128)}
    problem = RandomRaggedProblem(random.Random(1), NumPy(), sizes=[100, 0, 150], **fixed)
    size = bp.plan_matmul(problem.a, problem.b, **problem.arguments).workspace_size
    problem.arguments["max_workspace"] = size // 2
    is_uncut = (form, feature) == ("M", "gated")  # neither rows in groups nor halves can be parted
    assert (run(problem) is None) == is_uncut


def test_indices_may_overlap_the_result():
    new, memory = Maker(NumPy()), np.zeros((4, 2), np.int64)
    a, b = new.random((5, 3), "float64"), new.random((3, 2), "float64")
    memory[:, 0] = index = [4, 0, 2, 4]
    found = bp.matmul(a.array, b.array, a_index=memory[:, 0], out=memory.view(np.float64))
    ref.assert_product(found, a.values[index], b.values)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("cost", [0, 1e9])
def test_a_strategy_with_the_trait_competes_on_cost(monkeypatch, packed, cost):
    def propose(p, context):
        seen.append((p.is_plain, p.ragged, p.gathered, p.epilogue.is_gated))
        yield next(TABLE["gate"].propose(p, context))._replace(cost=cost)

    def only_gated(p, context):
        return propose(p, context) if p.epilogue.is_gated else iter(())

    seen, traits = [], {"quantized": "operands", "takes_plain": True, "irregular": "also"}
    monkeypatch.setitem(TABLE, "rival", rival := Strategy("rival", only_gated, **traits))
    monkeypatch.setattr(search, "_IRREGULAR", [rival, *search._IRREGULAR])
    w = bp.Spec((4, 16, 32), "float16", scheme=bp.schemes.Q4_0 if packed else None, device="cpu")
    arguments = {"offsets": bp.Spec(4, "int32"), "a_index": bp.Spec(8, "int64")}
    with planning_for((9, 0)):
        plan = bp.plan_matmul(
            bp.Spec((16, 32), "float16"), T(w), activation="silu", gated=True, **arguments
        )
    assert seen[0] == (not packed, -3, 16, True)
    assert (plan.strategy == "rival") == (cost == 0)
