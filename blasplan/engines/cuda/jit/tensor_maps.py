"""Tensor maps, by which Hopper's copy engine knows an array."""

import ctypes
import functools
from typing import Any

from ....core.limits import SCRATCH_ALIGNMENT
from ....core.views import Shape
from ..driver import address_of, fail

_SIZE = 128  # and its alignment
_UNSIGNED = {1: 0, 2: 1, 4: 2}  # a CUtensorMapDataType, by its bytes
_SWIZZLE_128, _PROMOTE_128, _PROMOTE_256 = 3, 2, 3
_PLACEHOLDER = SCRATCH_ALIGNMENT  # each launch puts the array's address in its place


@functools.cache
def _encode() -> Any:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 12)
    return kind(address_of("cuTensorMapEncodeTiled"))


@functools.lru_cache(maxsize=256)
def encoded(size: int, extents: Shape, strides: Shape, box: Shape, swizzled: bool) -> bytes:
    """The bytes of a `TensorMap`. What lies outside its extents is read as zeros."""
    room, rank = ctypes.create_string_buffer(2 * _SIZE), len(extents)
    at = ctypes.addressof(room) + -ctypes.addressof(room) % _SIZE
    long, short = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    arrays = long(*extents), long(*strides), short(*box), short(*[1] * rank)
    options = (0, _SWIZZLE_128, _PROMOTE_256, 0) if swizzled else (0, 0, _PROMOTE_128, 0)
    if status := _encode()(at, _UNSIGNED[size], rank, _PLACEHOLDER, *arrays, *options):
        fail("cuTensorMapEncodeTiled", status)
    return ctypes.string_at(at, _SIZE)
