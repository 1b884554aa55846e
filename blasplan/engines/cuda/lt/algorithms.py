"""cuBLASLt's opaque algorithms, to and from the named fields in which they are stored."""

import ctypes
import functools

from ....steps.cublaslt import Algorithm, Gemm
from ..driver import lt
from .descriptors import type_codes

Opaque = ctypes.c_uint64 * 8  # cublasLtMatmulAlgo_t
_SIZES = (4,) * 7 + (2,) * 2  # of the fields of `Algorithm`, which are in the attributes' order


@functools.lru_cache(maxsize=4096)
def fields_of(opaque: bytes) -> Algorithm:
    algorithm = Opaque.from_buffer_copy(opaque)
    values, written = (ctypes.c_int32 * len(_SIZES))(), ctypes.c_size_t()
    source, target, count = (ctypes.addressof(x) for x in (algorithm, values, written))
    for attribute, size in enumerate(_SIZES):
        lt.matmul_algo_config_get_attribute(source, attribute, target + 4 * attribute, size, count)
    return Algorithm(*values)


def opaque_of(fields: Algorithm, g: Gemm, handle: int) -> bytes:
    """Raises cuBLASLt's error if it has no such algorithm for the types of `g`."""
    algorithm, values = Opaque(), (ctypes.c_int32 * len(_SIZES))(*fields)
    target, source = ctypes.addressof(algorithm), ctypes.addressof(values)
    lt.matmul_algo_init(handle, *type_codes(g), values[0], target)
    for attribute, default in enumerate(fields_of(bytes(algorithm))):
        if default != fields[attribute]:
            size = _SIZES[attribute]
            lt.matmul_algo_config_set_attribute(target, attribute, source + 4 * attribute, size)
    return bytes(algorithm)


def capability(opaque: bytes, name: str) -> int:
    """One of the 32-bit CUBLASLT_ALGO_CAP_* attributes."""
    algorithm = Opaque.from_buffer_copy(opaque)
    value, written = ctypes.c_uint32(), ctypes.c_size_t()
    source, target, count = (ctypes.addressof(x) for x in (algorithm, value, written))
    lt.matmul_algo_cap_get_attribute(source, lt.MatmulAlgoCapAttribute[name], target, 4, count)
    return value.value
