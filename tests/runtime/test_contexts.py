"""Threads that have no CUDA context, green contexts, and private ones."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blasplan as bp

from ..layouts import Maker
from ..reference import assert_product

SIDE = 512
PRODUCTS = {
    "cuBLASLt": ("float32", {"strategy": "direct"}),
    "cuBLASLt in 16 bits": ("bfloat16", {"strategy": "direct"}),
    "with scratch": ("float32", {"strategy": "split_k"}),
    "with tensor maps": ("bfloat16", {"strategy": "dense"}),
}
each_product = pytest.mark.parametrize(("dtype", "options"), PRODUCTS.values(), ids=PRODUCTS)


def on_a_new_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


@each_product
def test_a_new_length_on_a_new_thread(torch_gpu, dtype, options, fresh_cache):
    new = Maker(torch_gpu)
    a, b = new.random((200, SIDE), dtype), new.random((SIDE, SIDE), dtype)
    for rows in 200, 199, 197, 70:
        out = new.poisoned((rows, SIDE), dtype)
        on_a_new_thread(bp.matmul, a.array[:rows], b.array, out=out.array, **options)
        assert_product(out.read(), a.values[:rows], b.values)


def test_a_new_length_of_packed_weights_on_a_new_thread(torch_gpu, fresh_cache):
    new = Maker(torch_gpu)
    a, w = new.random((40, SIDE), "float16"), new.random((SIDE, SIDE), "float16")
    q = bp.quantize(w.array, bp.schemes.Q8_0)
    expected = torch_gpu.host(bp.matmul(a.array, bp.transpose(q)))
    found = on_a_new_thread(bp.matmul, a.array[:39], bp.transpose(q))
    assert np.array_equal(torch_gpu.host(found), expected[:39])


@contextlib.contextmanager
def green_context(torch):
    from torch.cuda.green_contexts import GreenContext

    torch.cuda.synchronize()
    green = GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        green.pop_context()


@each_product
def test_a_green_context_keeps_its_order(torch_gpu, dtype, options):
    """The calls recur, before and inside it, so they would be replayed too."""
    torch = torch_gpu.torch
    x = torch.zeros(SIDE, SIDE, dtype=getattr(torch, dtype), device="cuda")
    out = torch.empty_like(x)
    for _ in range(20):
        bp.matmul(x, x, out=out, **options)
    with green_context(torch):
        for i in range(24):
            torch.cuda._sleep(5_000_000)
            bp.matmul(x.fill_(i % 8), x, out=out, **options)
            assert bool((out == SIDE * (i % 8) ** 2).all())


@pytest.mark.parametrize("shape", [(1000, 1100, 900), (64, 128, 16384)])
def test_every_candidate_is_right_in_a_green_context(torch_gpu, shape):
    (m, n, k), new = shape, Maker(torch_gpu)
    a, b = new.random((m, k), "bfloat16"), new.random((k, n), "bfloat16")
    with green_context(torch_gpu.torch):
        for strategy in None, "dense":
            for plan in bp.plan_candidates(a.array, b.array, strategy=strategy, count=4):
                assert_product(torch_gpu.host(plan(a.array, b.array)), a.values, b.values)


def test_a_private_context_is_refused(torch_gpu):
    from cuda.bindings import driver

    new = Maker(torch_gpu)
    a, out = new.random((8, 8)), new.poisoned((8, 8))
    status, context = driver.cuCtxCreate(None, 0, 0)
    assert not status
    try:
        with pytest.raises(bp.UnsupportedError, match="primary context"):
            bp.matmul(a.array, a.array, out=out.array)
    finally:
        driver.cuCtxDestroy(context)
    assert np.isnan(out.read()).all()
    bp.matmul(a.array, a.array, out=out.array)
    assert_product(out.read(), a.values, a.values)
