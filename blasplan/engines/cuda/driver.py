"""The CUDA driver and its libraries, with errors that say what to do."""

import ctypes
from typing import Any, NoReturn

from ...core.errors import CudaError
from ...operands.libraries import release_idle_memory

INSTALL = "install blasplan with its extra [cu13], or [cu12] for a driver older than 580"

try:
    from cuda.bindings import driver as cu
    from cuda.bindings import nvrtc
    from nvmath.bindings import cublasLt as lt
    from nvmath.bindings import cycublasLt
except ImportError as error:
    raise CudaError(f"the GPU needs the package {error.name!r}; {INSTALL}") from error

__all__ = ["INSTALL", "call", "cu", "fail", "lt", "nvrtc"]

_OUT_OF_MEMORY = 2
_NON_BLOCKING = 1


def fail(what: str, status: int) -> NoReturn:
    if what.startswith("cublasLt"):
        raise CudaError(f"{what} failed with {lt.get_status_name(status)}")
    if status == _OUT_OF_MEMORY:
        raise CudaError(
            f"the GPU is out of memory ({what}); free some, or pass a smaller max_workspace"
        )
    raise CudaError(f"{what} failed with {cu.CUresult(status).name}")


def call(function: Any, *arguments: Any) -> Any:
    """Call a driver function, check its status, and return its result or results."""
    status, *results = function(*arguments)
    if status == _OUT_OF_MEMORY:  # as is usual in training, where torch keeps all that it has had
        release_idle_memory(int(cu.cuCtxGetDevice()[1] or 0))
        status, *results = function(*arguments)
    if status:
        fail(function.__name__, int(status))
    return results[0] if len(results) == 1 else results


def private_stream() -> int:
    return int(call(cu.cuStreamCreate, _NON_BLOCKING))


def initialise() -> None:
    try:
        call(cu.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise CudaError(
            f"no GPU can be used ({error}). Install the NVIDIA driver, so that nvidia-smi works; "
            "and in a process that has used CUDA, spawn children instead of forking them"
        ) from error


def address_of(name: str) -> int:
    """The address of a C function of the driver or of cuBLASLt."""
    if not name.startswith("cublasLt"):
        legacy_stream = 1  # as torch and CuPy mean stream 0
        return int(call(cu.cuGetProcAddress, name.encode(), 12000, legacy_stream)[0])
    capsule = ctypes.py_object(cycublasLt.__pyx_capi__[name])
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return int(get_pointer(capsule, get_name(capsule)))
