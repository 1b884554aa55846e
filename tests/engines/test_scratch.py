"""Where scratch comes from, and that it goes back."""

import gc
import time

import pytest

import blasplan as bp
from blasplan.engines import engine_for
from blasplan.runtime._program import Launcher

from ..crowd import PRODUCTS, THREADS, crowd
from ..layouts import Maker
from ..reference import assert_product


@pytest.fixture(params=["pooled", "shared"])
def scratch(request, gpu, fresh_cache, monkeypatch):
    """Each kind, the second being for GPUs without memory pools."""
    from blasplan.engines.cuda.scratch import SharedScratch

    engine = engine_for(0)
    if request.param == "shared":
        with engine.planning():
            monkeypatch.setattr(engine, "scratch", SharedScratch(engine.driver))
        launcher = Launcher(engine.driver, engine.recorder, engine.scratch, bool)
        monkeypatch.setattr(engine, "launcher", launcher)
    yield engine.scratch
    bp.cache_clear()


def comes_true(condition):
    """The driver tells of a graph's end from a thread of its own."""
    return any(condition() or time.sleep(0.01) for _ in range(1000))


def long_product(lib):
    new = Maker(lib)
    a, out = new.random((4, 96, 20011)), new.poisoned((4, 96, 96))
    operands = a.array, bp.batched_transpose(a.array)
    return a, out, lambda: bp.matmul(*operands, out=out.array, strategy="split_k")


def test_scratch_goes_back_once_no_graph_needs_it(gpu, scratch):
    a, out, work = long_product(gpu)

    def reserved():
        gc.collect()
        gpu.synchronize()
        bp.cache_clear()
        return scratch.reserved()

    before = reserved()
    replay = gpu.capture(gpu.stream(), work)
    assert reserved() > before
    replay()
    gpu.synchronize()
    assert_product(out.read(), a.values, a.values.mT)
    del replay
    work()
    assert comes_true(lambda: reserved() == before)


def test_scratch_goes_with_its_graphs_though_no_call_follows(gpu, fresh_cache):
    gc.collect()
    scratch, work = engine_for(0).scratch, long_product(gpu)[2]
    assert comes_true(lambda: scratch.reserved() == 0)
    replays = [gpu.capture(gpu.stream(), work) for _ in range(3)]
    assert scratch.reserved() > 0
    del replays
    gc.collect()
    assert comes_true(lambda: scratch.reserved() == 0)


def test_threads_share_plans_and_streams(gpu, scratch):
    assert crowd(gpu, 4, graphs=False) == 2 * 4 * THREADS * len(PRODUCTS)


def test_making_room_empties_the_array_librarys_cache(torch_gpu):
    torch = torch_gpu.torch
    x = torch.ones(4, 4, device="cuda")
    bp.matmul(x, x)
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    held = torch.cuda.memory_reserved()
    engine_for(0).scratch.make_room()
    assert torch.cuda.memory_reserved() <= held - (1 << 28)
