"""Calls whose buffers and scalars recur are replayed, and nobody can tell."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blasplan as bp
from blasplan.engines import engine_for

from ..crowd import PRODUCTS
from ..layouts import Maker
from ..processes import python
from ..reference import assert_product

OFTEN = 30


@pytest.fixture
def replays(gpu, fresh_cache, monkeypatch):
    """Counts the replays since the test began. Threads of earlier tests would prevent captures."""
    every = threading.enumerate
    earlier = set(every()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [x for x in every() if x not in earlier])
    recorder = engine_for(0).recorder
    start = recorder.replays
    yield lambda: recorder.replays - start
    bp.set_replay(True)


@pytest.mark.parametrize("left, right, dtype, strategy", PRODUCTS)
def test_a_replay_gives_the_same_bits_for_new_data(gpu, replays, left, right, dtype, strategy):
    new = Maker(gpu)
    a, other, b, bias = (new.random(shape, dtype) for shape in (left, left, right, right[-1:]))
    out = bp.matmul(other.array, b.array, bias=bias.array, strategy=strategy)
    expected, poison = gpu.host(out), gpu.poisoned(out.shape, dtype)
    for _ in range(OFTEN):
        bp.matmul(a.array, b.array, bias=bias.array, strategy=strategy, out=out)
    a.array[...], out[...], before = other.array, poison, replays()
    bp.matmul(a.array, b.array, bias=bias.array, strategy=strategy, out=out)
    assert replays() == before + 1
    assert np.array_equal(gpu.host(out), expected)
    assert_product(expected, other.values, b.values, plus=bias.values, twice=True)


@pytest.mark.parametrize("changed", ["a", "b", "c", "bias", "out", "alpha", "beta"])
def test_every_pointer_and_scalar_is_in_the_key(gpu, replays, changed):
    new = Maker(gpu)
    shapes = {"a": (2, 32, 16), "b": (16, 24), "c": (2, 32, 24), "bias": (24,), "out": (2, 32, 24)}
    x = {name: new.random(shape) for name, shape in shapes.items()} | {"alpha": 2, "beta": 3}

    def call():
        arguments = {name: getattr(value, "array", value) for name, value in x.items()}
        bp.matmul(arguments.pop("a"), arguments.pop("b"), **arguments)

    for _ in range(OFTEN):
        call()
    assert replays() > 0
    x[changed] = new.random(shapes[changed]) if changed in shapes else 5
    call()
    plus = x["beta"] * x["c"].values.astype(float) + x["bias"].values
    assert_product(
        x["out"].read(),
        x["alpha"] * x["a"].values.astype(float),
        x["b"].values,
        plus=plus,
        mode="f32",
    )


def test_neither_a_capture_nor_a_caller_who_says_so_is_replayed(gpu, replays):
    new, stream = Maker(gpu), gpu.stream()
    a, out = new.random((2, 32, 32)), new.poisoned((2, 32, 32))
    gpu.synchronize()

    def often():
        for _ in range(OFTEN):
            bp.matmul(a.array, a.array, out=out.array, stream=stream)

    often()
    before = replays()
    graph = gpu.capture(stream, often)
    bp.set_replay(False)
    often()
    assert replays() == before > 0
    gpu.synchronize()
    out.array[...] = np.nan
    gpu.synchronize()
    graph()
    gpu.synchronize()
    assert_product(out.read(), a.values, a.values)


@pytest.mark.parametrize("daemon", [False, True])
def test_a_busy_thread_prevents_capturing_and_an_idle_one_does_not(daemon):
    pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
    script = f"""
import threading, time
from blasplan.engines.cuda.threads import may_capture

def comes_to_be(expected):
    return any(time.sleep(0.01) or may_capture() == expected for _ in range(1000))

def work():
    lock.acquire()  # in C, called from outside the standard library
    done.wait()

lock, done = threading.Lock(), threading.Event()
with lock:
    threading.Thread(target=work, daemon={daemon}).start()
    print(comes_to_be(False))
print(comes_to_be(True))
done.set()
"""
    assert python("-c", script) == "True\nTrue\n"


@pytest.mark.parametrize("strategy, is_replayed", [("small", True), ("direct", False)])
def test_a_thread_may_synchronise_the_device_all_the_while(gpu, replays, strategy, is_replayed):
    new, done = Maker(gpu), threading.Event()
    a, outs = new.random((50, 8, 8)), [new.poisoned((50, 8, 8)) for _ in range(20)]

    def synchronise():
        while not done.is_set():
            gpu.synchronize()

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(synchronise)
        try:
            for out in outs * OFTEN:
                bp.matmul(a.array, a.array, out=out.array, strategy=strategy)
        finally:
            done.set()
        watcher.result()
    assert replays() > 0 or not is_replayed
    assert_product(outs[-1].read(), a.values, a.values)
