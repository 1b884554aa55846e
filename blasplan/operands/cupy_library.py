"""CuPy's side of the array-library interface. It is imported when a CuPy array first appears."""

from typing import Any

import cupy
import cupy_backends.cuda.stream

from ..core.dtypes import BY_NAME
from .libraries import ArrayView, Methods, Shortcuts, element_strides, moved, register_array_library
from .transfers import as_integers


class _Handle:
    """A bare stream handle, in the form that CuPy takes it."""

    def __init__(self, stream: int) -> None:
        self.stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


def _view(x: Any) -> ArrayView:
    return ArrayView(x.data.ptr, x.shape, element_strides(x), x.dtype, x.data.device_id)


def _empty(like: Any, shape: tuple[int, ...], dtype: str, stream: int | None) -> Any:
    if like.data.device_id != cupy.cuda.runtime.getDevice():
        with like.device:
            return _empty(like, shape, dtype, stream)
    if stream is not None:  # the pool hands out memory that is only free on the current stream
        before = cupy.cuda.get_current_stream()
        try:  # `with` would end on the stream of the last `with`, and forget the caller's `use()`
            cupy.cuda.Stream.from_external(_Handle(stream)).use()
            return _empty(like, shape, dtype, None)
        finally:
            before.use()
    wanted = BY_NAME[dtype]
    if wanted.bits == 8:  # CuPy can view the FP8 types, but not allocate them
        return cupy.ndarray(shape, cupy.uint8).view(wanted.numpy)
    return cupy.ndarray(shape, wanted.numpy)


def _select(x: Any, index: tuple[Any, ...]) -> Any:
    return as_integers(x)[index].view(x.dtype)


def _stream(device: int) -> Any:
    return cupy.cuda.get_current_stream(device).ptr


def _release(device: int) -> None:
    with cupy.cuda.Device(device):
        try:
            if cupy.cuda.get_current_stream().is_capturing():
                return
        except RuntimeError:  # the default stream's answer while a blocking stream captures
            return
        cupy.get_default_memory_pool().free_all_blocks()


register_array_library(
    cupy.ndarray,
    view=_view,
    empty=_empty,
    stream=_stream,
    release=_release,
    methods=Methods(_select, moved),
    shortcuts=Shortcuts(
        has_attributes=True, stream=cupy_backends.cuda.stream.__pyx_capi__.get("get_stream_ptr")
    ),
)
