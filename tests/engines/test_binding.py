"""A bound length makes the very calls of CUDA that a planned one does.

The whole CUDA engine runs here on a stand-in for the driver and cuBLASLt, so this needs no GPU.
"""

import ctypes
import math
import random
from types import SimpleNamespace

import pytest

import blasplan as bp
from blasplan import engines
from blasplan.plan import cache
from blasplan.runtime._driver import FUNCTION_NAMES

pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
from blasplan.engines.cuda import background, driver, engine, loader

DEVICE = 7
H100 = {
    "MULTIPROCESSOR_COUNT": 132,
    "MEMORY_CLOCK_RATE": 2_619_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "CLOCK_RATE": 1_980_000,
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
    "MEMORY_POOLS_SUPPORTED": 1,
}
ARITIES = {"cublasLtMatmul": 16, "cublasLtMatmulAlgoCheck": 8, "cublasLtMatrixLayoutCreate": 5}


def word(address):
    return ctypes.c_int64.from_address(address)


class Recording:
    """The C functions. `calls` has each launch, with descriptors as what they describe."""

    def __init__(self):
        self.calls, self.checked, self.described, self.sizes = [], [], {}, {}
        self.maps, self.loaded, self.capturing = [], [], 0
        self.functions = {name: self._function(name) for name in FUNCTION_NAMES}

    def _function(self, name):
        method = getattr(self, name, lambda *_: None)
        kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * ARITIES.get(name, 4))
        return kind(lambda *arguments: method(*arguments) or 0)

    def _create(self, result, *description):
        word(result).value = handle = len(self.described) + 1
        self.described[handle] = {"": description}

    def cublasLtMatmulDescCreate(self, result, compute, scale, _):
        self._create(result, compute & 255, scale & 255)

    def cublasLtMatrixLayoutCreate(self, result, dtype, *extents):
        self._create(result, dtype & 255, *extents)

    def cublasLtMatmulDescSetAttribute(self, handle, key, value, size):
        self.described[handle][key & 255] = ctypes.string_at(value, size)

    cublasLtMatrixLayoutSetAttribute = cublasLtMatmulDescSetAttribute

    def cublasLtMatmulAlgoCheck(self, *arguments):
        self.checked.append(self.described[arguments[2]][""])
        word(arguments[-1] + 64).value = 4  # optional, as the counter of tiles is

    def cublasLtMatmul(self, *arguments):
        self.calls.append([dict(self.described[arguments[i]]) for i in (1, 4, 6, 9, 11)])
        self.calls.append([arguments[i] for i in (3, 5, 8, 10, 13, 14)])

    def cuLaunchKernelEx(self, config, function, parameters, _):
        block = ctypes.string_at(word(parameters).value, self.sizes[self.loaded[function - 1]])
        self.calls.append((function, ctypes.string_at(config, 28), block))

    def cuStreamIsCapturing(self, _, status, *__):
        ctypes.c_int.from_address(status).value = self.capturing

    def cuMemAllocFromPoolAsync(self, result, size, *_):
        word(result).value = 9 << 40
        self.calls.append(size)


KEPT = Recording()  # descriptors that are destroyed late still call it


@pytest.fixture
def calls(monkeypatch, fresh_cache):
    def heuristic(*arguments):
        ctypes.c_int.from_address(arguments[-1]).value = 1

    def attribute(name, _):
        return 0, H100[name.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    answers = {
        "cuDeviceGetCount": 8,
        "cuDriverGetVersion": 13000,
        "cuDeviceGetName": b"a stand-in",
        **dict.fromkeys(["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuStreamCreate"], 0),
        **dict.fromkeys(["cuStreamSynchronize", "cuMemPoolSetAttribute", "cuMemPoolTrimTo"], 0),
        "cuMemPoolCreate": 1,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(driver.cu, name, lambda *_, answer=answer: (0, answer))
    monkeypatch.setattr(driver.cu, "cuDeviceGetAttribute", attribute)
    for name in dir(driver.lt):
        if name.startswith(("matmul_algo_", "matmul_preference_")) or name == "create":
            monkeypatch.setattr(driver.lt, name, lambda *_: 1)
    monkeypatch.setattr(driver.lt, "matmul_algo_get_heuristic", heuristic)
    monkeypatch.setattr(driver.lt, "get_version", lambda: 130100)
    addresses = {name: ctypes.cast(f, ctypes.c_void_p).value for name, f in KEPT.functions.items()}
    monkeypatch.setattr(engine, "address_of", addresses.get)

    def launchable(self, launch, *rest, original=loader.Loader.launchable):
        KEPT.sizes[launch.source] = 8 * (6 + len(launch.addresses) + len(launch.words))
        return original(self, launch, *rest)

    def load_function(source, *_):
        KEPT.loaded.append(source)
        return len(KEPT.loaded)

    KEPT.loaded.clear()
    for name in "binary_of", "stored_binary":
        monkeypatch.setattr(background, name, lambda source, _: source)
    monkeypatch.setattr(loader, "load_function", load_function)
    monkeypatch.setattr(loader, "encoded", lambda *fields: KEPT.maps.append(fields) or bytes(128))
    monkeypatch.setattr(loader.Loader, "launchable", launchable)
    monkeypatch.setitem(engines.started, DEVICE, engine.CudaEngine(DEVICE))
    yield KEPT.calls
    bp.cache_clear()


class Remote(SimpleNamespace):
    """An array that is only an address."""


bp.register_array_library(Remote, view=lambda x: x.view, empty=None)


def remote(number, shape, dtype, transposed=False):
    stored = (*shape[:-2], *shape[:-3:-1]) if transposed else shape
    strides = bp.Spec(stored, dtype).strides
    strides = (*strides[:-2], *strides[:-3:-1]) if transposed else strides
    return Remote(view=bp.ArrayView(number << 40, shape, strides, dtype, DEVICE))


def series(draw):
    """The arguments of a random product, as a function of its length."""
    sides = [draw.choice([1, 4, 24, 64, 197, 512, 2048]) for _ in range(3)]
    left, right = draw.choice(
        [((), ()), ((6,), (6,)), ((8, 4), (8, 1)), ((5, 1), (1, 3)), ((3000,), (3000,))]
    )
    varying = draw.choice([[0], [0], [1], [2], [0, 1], [0, 2]])
    dtype = draw.choice(["float16", "bfloat16", "float32", "float64"])
    flips, stretch = [draw.random() < 0.5 for _ in range(2)], draw.choice([1, 1, 8, 64])
    options = draw.choice([{}, {}, {"activation": "gelu"}, {"activation": "silu"}, {"alpha": 2}])
    has_bias = draw.random() < 0.4
    options = options | ({"strategy": "pad"} if draw.random() < 0.1 else {})  # seldom the default

    def arguments(length):
        m, n, k = (length * stretch if i in varying else side for i, side in enumerate(sides))
        batch = tuple(map(max, left, right))
        a, b = remote(1, (*left, m, k), dtype, flips[0]), remote(2, (*right, k, n), dtype, flips[1])
        arrays = {"out": remote(3, (*batch, m, n), dtype)}
        arrays |= {"bias": remote(4, (n,), dtype)} if has_bias else {}
        return a, b, arrays, options, math.prod(batch) * max(m * n, m * k, n * k)

    return arguments


def test_a_bound_length_launches_what_a_planned_one_does(calls, monkeypatch):
    described, bound, total, routes = [], 0, 0, set()
    monkeypatch.setattr(cache, "describe", lambda x, f=cache.describe: described.append(1) or f(x))
    for seed in range(80):
        draw = random.Random(seed)
        arguments = series(draw)
        first = draw.choice([17, 100, 300, 1100])
        if arguments(first)[-1] > 1 << 29:
            continue
        for length in range(first, first + 24):
            a, b, arrays, options, _ = arguments(length)
            del calls[:], described[:]
            bp.matmul(a, b, **arrays, **options)
            found, calls[:] = calls[:], []
            bound, total = bound + (not described), total + 1
            plan = bp.plan_matmul(a, b, **arrays, **options)
            plan(a, b, **arrays)
            assert found == calls != [], (seed, length, plan)
            routes |= {strategy for strategy, _ in plan.route}
    assert bound > total / 2  # the rest are short, or far apart, or the first of a family
    assert routes == {
        "dense",
        "direct",
        "fold",
        "general",
        "medium",
        "pad",
        "pointer_array",
        "small",
        "split",
        "split_k",
    }


def test_packed_weights_are_bound_to_a_new_length_too(calls, monkeypatch):
    described = []
    monkeypatch.setattr(cache, "describe", lambda x, f=cache.describe: described.append(1) or f(x))
    parts = remote(1, (4096, 2048), "uint8"), remote(2, (4096, 128), "float16")
    w, bound = bp.transpose(bp.Quantized(*parts, bp.schemes.Q4_0, dtype="bfloat16")), 0
    for m in range(1, 300):
        x, out = (remote(i, (m, 4096), "bfloat16") for i in (3, 4))
        del calls[:], described[:], KEPT.maps[:]
        bp.matmul(x, w, out=out)
        found, calls[:], bound = calls[:], [], bound + (not described)
        is_mapped = (4096, m, 1, 1) in [extents for _, extents, *_ in KEPT.maps]
        assert is_mapped == (m > 1)  # the vector kernel has no tensor map
        bp.plan_matmul(x, w, out=out)(x, w, out=out)
        assert found == calls != []
    assert bound > 200 and len(KEPT.loaded) <= 8


def test_one_row_is_bound_to_more_weights(calls, monkeypatch):
    described, x = [], remote(3, (1, 4096), "bfloat16")
    monkeypatch.setattr(cache, "describe", lambda x, f=cache.describe: described.append(1) or f(x))
    bound = 0
    for n in range(1001, 1200, 2):
        parts = remote(1, (n, 2048), "uint8"), remote(2, (n, 128), "float16")
        w = bp.transpose(bp.Quantized(*parts, bp.schemes.Q4_0, dtype="bfloat16"))
        out = remote(4, (1, n), "bfloat16")
        del calls[:], described[:]
        bp.matmul(x, w, out=out)
        found, calls[:], bound = calls[:], [], bound + (not described)
        plan = bp.plan_matmul(x, w, out=out)
        plan(x, w, out=out)
        assert found == calls != [] and plan.steps[-1].kind == "vector"
    assert bound > 80


def test_an_algorithm_with_workspace_is_checked_at_every_length(calls):
    for k in range(257, 288):
        del calls[:], KEPT.checked[:]
        a, b, out = (remote(i, x, "float32") for i, x in enumerate([(4, k), (k, 130), (4, 130)], 1))
        bp.matmul(a, b, out=out, strategy="direct")
        assert calls[0][1][""] in KEPT.checked


def test_a_tiny_shape_gets_its_own_kernel_but_a_growing_one_does_not(calls):
    def kernels(*shapes):
        for batch, m, n, k in shapes:
            a, b, out = (
                remote(i + 1, (batch, *x), "float32")
                for i, x in enumerate([(m, k), (k, n), (m, n)])
            )
            bp.matmul(a, b, out=out)
        return [source.name for source in KEPT.loaded]

    assert kernels((5000, 5, 10, 7), (6000, 19, 1, 4), (7000, 5, 10, 7)) == ["small_fixed"] * 2
    grown = kernels(*[(4096 + n % 3, 9, n, 32) for n in range(1, 25)])[2:]
    assert grown[0] == "small_fixed" and set(grown[1:]) == {"small_general"} and len(grown) <= 4
