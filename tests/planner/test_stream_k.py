"""The stream-K scheduler."""

import numpy as np
import pytest

import blasplan as bp
from blasplan.plan import cache

from .. import reference as ref
from ..backends import NumPy
from ..layouts import Maker
from ..packed_weights import Weights, check_gate, plan_of
from ..quantized_problems import planning_for
from ..stream_k_problems import CUTS, VARIANTS, check

T = bp.transpose
Q4_0 = {"scheme": bp.schemes.Q4_0}


def spec(*shape, **more):
    return bp.Spec(shape, "bfloat16", device="cpu", **more)


def streams(plan):
    return "stream-K" in plan.route[-1][1]


def assert_product(found, a, w, plus=0):
    """The roundings of the weights are independent, so they add up as a root of squares."""
    left, right = ref.wide(a.values), w.numbers.T
    error = 2 * w.term_error("bfloat16") * np.sqrt(left**2 @ right**2)
    ref.assert_within(found, left @ right + plus, error)


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_every_variant(engine, number):
    """The host shares no tiles, so one cut is enough there."""
    for cut in list(CUTS)[: None if engine.on_gpu else 1]:
        first, second = check(engine, number, cut, calls=2)
        assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("variant", ["wgmma 48x128/stream-K", "wgmma 256x128/stream-K"])
def test_a_gate_sees_only_whole_sums(engine, variant):
    w = Weights(engine, "Q4_0", (2 * 203, 2816), "bfloat16")
    check_gate(engine, w, ref.random(w.rng, (300, 2816), "bfloat16"), variant)


def test_an_epilogue_in_place_runs_once_on_a_long_sum(engine):
    new, w = Maker(engine), Weights(engine, "Q8_0", (24, 300_032), "bfloat16")
    a, c = (new.random(x, "bfloat16") for x in ((70, 300_032), (70, 24)))
    out = new.of(c.values.astype("float32"))
    given = {"c": out.array, "out": out.array}
    plan_of(a.array, T(w.array), "wgmma 128x128/stream-K", **given)(a.array, T(w.array), **given)
    assert_product(out.read(), a, w, ref.wide(c.values))


def test_the_bits_are_the_same_in_graphs_and_beside_other_streams(cupy_gpu):
    """Each kernel asks for the whole GPU, so its blocks start whenever the others' end."""
    lib, new = cupy_gpu, Maker(cupy_gpu)
    a, b = new.random((200, 4096), "bfloat16"), Weights(lib, "Q4_0", (1500, 4096), "bfloat16")
    outs = [lib.poisoned((200, 1500), "float32") for _ in range(61)]
    plan = plan_of(a.array, T(b.array), "wgmma 128x128/stream-K", out=outs[0])

    def work(some):
        for out in some:
            plan(a.array, T(b.array), out=out)

    work(outs[-1:])
    lib.synchronize()
    queues, replays = [lib.stream() for _ in range(3)], []
    for number, queue in enumerate(queues):
        with queue as stream:
            replays.append(lib.capture(stream, lambda i=number: work(outs[i:30:3])))
    for _ in range(5):
        for number, (queue, replay) in enumerate(zip(queues, replays, strict=True)):
            with queue:
                replay()
                work(outs[30 + number : 60 : 3])
    lib.synchronize()
    expected = lib.host(outs[-1])
    assert_product(expected, a, b)
    assert all(np.array_equal(lib.host(out), expected) for out in outs)


def test_a_few_tiles_past_a_wave_are_shared_unless_there_is_no_scratch():
    a, b = spec(1024, 8192), spec(34 * 128, 8192, **Q4_0)
    with planning_for((9, 0)):
        free, bound = (bp.plan_matmul(a, T(b), max_workspace=x) for x in (None, 0))
    assert streams(free)
    assert (bound.strategy, streams(bound), bound.workspace_size) == (free.strategy, False, 0)


def test_new_lengths_of_gathered_rows_are_bound_without_planning(monkeypatch):
    described, describe = [], cache.describe
    monkeypatch.setattr(cache, "describe", lambda x: described.append(x) or describe(x))
    w = Weights(NumPy(), "Q4_0", (256, 8192), "bfloat16")
    x = ref.random(w.rng, (9, 8192), "bfloat16")
    expected, size = ref.wide(x) @ w.numbers.T, abs(ref.wide(x)) @ abs(w.numbers.T)
    with planning_for((8, 0)):  # which has no clusters to split K
        for rows in 41, 43, 46:
            index = w.rng.integers(9, size=rows)
            found = bp.matmul(x, T(w.array), a_index=index)
            ref.assert_within(found, expected[index], w.term_error("bfloat16") * size[index])
        assert len(described) == 1
        assert streams(bp.plan_matmul(x, T(w.array), a_index=index))


def test_it_is_never_ragged():
    a, b = spec(1024, 8192), bp.batched_transpose(spec(1, 34 * 128, 8192, **Q4_0))
    more = {"offsets": bp.Spec(1, "int32")}
    with planning_for((9, 0)):
        assert not streams(bp.plan_matmul(a, b, **more))
        with pytest.raises(bp.UnsupportedError):
            plan_of(a, b, "wgmma 256x128/stream-K", **more)
