"""`python -m blasplan`: one fused, batched product, checked and explained."""

import ctypes
import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

import blasplan as bp

from .engines import engine_for

_SHAPES = (8, 128, 256), (8, 512, 256), (8, 1, 512)  # of x, w and bias
_RESULT = 8, 128, 512


def _has_gpu() -> bool:
    """Asks the driver itself, so that the answer does not depend on what is installed."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return not driver.cuInit(0)


def _plan(device: str) -> bp.Plan:
    x, w, bias = (bp.Spec(shape, "float16", device=device, align=16) for shape in _SHAPES)
    return bp.plan_matmul(x, bp.batched_transpose(w), bias=bias, activation="gelu")


def _gpu_plan() -> bp.Plan | None:
    if not _has_gpu():
        print("No NVIDIA GPU was found.")
        return None
    try:
        return _plan("cuda:0")
    except bp.CudaError as error:
        print(f"There is a GPU, but it cannot be used: {error}.")
        return None


def _run_on_gpu(plan: bp.Plan, *inputs: Any) -> Any:
    """In the tuner's memory, so that it needs neither CuPy nor torch."""
    engine, hosts = engine_for(0), [*inputs, np.zeros(_RESULT, np.float16)]
    with engine.planning(), engine.bench(0) as bench:
        arrays = []
        for x in hosts:
            bench.fill(address := bench.allocate(x.nbytes), x.nbytes, x.reshape(-1).view("u1"))
            interface = x.__array_interface__ | {"data": (address, False), "stream": bench.stream}
            arrays.append(SimpleNamespace(__cuda_array_interface__=interface))
        _run(plan, *arrays)
        return bench.read(address, x.nbytes).view(x.dtype).reshape(_RESULT)


def _run(plan: bp.Plan, x: Any, w: Any, bias: Any, out: Any = None) -> Any:
    return plan(x, bp.batched_transpose(w), bias=bias, out=out)


def main() -> int:
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(-0.5, 0.5, shape).astype(np.float16) for shape in _SHAPES]
    if plan := _gpu_plan():
        print("Running gelu(x @ w.mT + bias) on the GPU.")
        found = _run_on_gpu(plan, *inputs)
    else:
        print("Running gelu(x @ w.mT + bias) on the host.")
        found = _run(plan := _plan("cpu"), *inputs)
    print(f"\n{plan.explain()}\n")

    x, w, bias = (array.astype(np.float64) for array in inputs)
    z = x @ w.mT + bias
    error = abs(found - z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))))
    # A few roundings to float16, and sums in float32.
    is_right = error <= 2**-9 * abs(z) + 2**-19 * (abs(x) @ abs(w).mT + abs(bias))
    if not is_right.all():
        print(f"WRONG: {np.sum(~is_right)} of {z.size} elements differ from float64.")
        return 1
    print(f"OK: all {z.size} elements match float64, to within {error.max():.1e}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
