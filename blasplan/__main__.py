"""`python -m blasplan`: one fused, batched product, checked and explained."""

import ctypes
import math
import sys
from typing import Any

import numpy as np

import blasplan as bp

_SHAPES = (8, 128, 256), (8, 512, 256), (8, 1, 512)  # of x, w and bias


class _GpuArray:
    """Just enough of an array library to need neither CuPy nor torch. Exiting frees the memory."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        from .engines.cuda.driver import call, cu

        self.shape, self.dtype = shape, np.dtype(dtype)
        call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, 0)))
        self.pointer = int(call(cu.cuMemAlloc, math.prod(shape) * self.dtype.itemsize))

    @classmethod
    def upload(cls, host: Any) -> "_GpuArray":
        from .engines.cuda.driver import call, cu

        array = cls(host.shape, host.dtype)
        call(cu.cuMemcpyHtoD, array.pointer, host.ctypes.data, host.nbytes)
        return array

    def download(self) -> Any:
        from .engines.cuda.driver import call, cu

        host = np.empty(self.shape, self.dtype)
        call(cu.cuMemcpyDtoH, host.ctypes.data, self.pointer, host.nbytes)
        return host

    def view(self) -> bp.ArrayView:
        strides = bp.Spec(self.shape, self.dtype).strides
        return bp.ArrayView(self.pointer, self.shape, strides, self.dtype, "cuda:0")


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
    bp.register_array_library(
        _GpuArray, view=_GpuArray.view, empty=lambda _, shape, dtype, __: _GpuArray(shape, dtype)
    )
    return _run(plan, *map(_GpuArray.upload, inputs)).download()


def _run(plan: bp.Plan, x: Any, w: Any, bias: Any) -> Any:
    return plan(x, bp.batched_transpose(w), bias=bias)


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
