"""Eight threads on four streams share plans, while the cache is shrunk and cleared under them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import blasplan as bp

from .layouts import Maker
from .reference import assert_product

THREADS, STREAMS = 8, 4
# Each takes scratch, or stores its bias in a descriptor that the threads share.
PRODUCTS = [
    ((64, 65536), (65536, 64), "float16", None),
    ((3, 16, 4099), (3, 4099, 24), "float32", "split_k"),
    ((3, 37, 51), (3, 51, 29), "bfloat16", "pad"),
    ((3, 1, 16, 32), (1, 4, 32, 24), "float32", "pointer_array"),
    ((4, 64, 64), (4, 64, 64), "bfloat16", "direct"),
    ((500, 3, 3), (500, 3, 3), "float32", "small"),
]


class _Job:
    """One thread's own data for one product, with the bits that it gives alone."""

    def __init__(self, lib, seed, left, right, dtype, strategy):
        new = Maker(lib, seed)
        a, b, bias = (new.random(shape, dtype) for shape in (left, right, right[-1:]))
        self.lib, self.operands, self.strategy = lib, (a.array, b.array), strategy
        self.out = bp.matmul(a.array, b.array, bias=bias.array, strategy=strategy)
        self.arrays, self.serial = {"bias": bias.array, "out": self.out}, lib.host(self.out)
        assert_product(self.serial, a.values, b.values, plus=bias.values, twice=True)
        self.poison = lib.poisoned(self.serial.shape, dtype)

    def plan(self):
        return bp.plan_matmul(*self.operands, **self.arrays, strategy=self.strategy)

    def planless(self):
        bp.matmul(*self.operands, **self.arrays, strategy=self.strategy)

    def check(self, work):
        self.out[...] = self.poison
        work()
        assert np.array_equal(self.lib.host(self.out), self.serial), self.plan().explain()


def crowd(lib, rounds, *, graphs):
    """Returns the number of results that were checked."""
    jobs = [[_Job(lib, seed, *product) for product in PRODUCTS] for seed in range(THREADS)]
    plans = [job.plan() for job in jobs[0]]
    streams = [lib.stream() for _ in range(STREAMS)]
    lib.synchronize()

    def work(number):
        checked = 0
        # A stream that is capturing belongs to its thread.
        captures = graphs and number % 4 == 0
        stream = lib.stream() if captures else streams[number % STREAMS]
        for turn, (job, plan) in itertools.product(
            range(rounds), zip(jobs[number], plans, strict=True)
        ):
            with lib.using(stream):
                job.check(lambda: plan(*job.operands, **job.arrays))  # noqa: B023
                job.check(lib.capture(stream, job.planless) if captures else job.planless)
            checked += 2
            if number == 1:
                bp.set_cache_size(turn % 4)
            elif number == 2 and turn % 3 == 0:
                bp.cache_clear()
        return checked

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS)))
