"""New tensors, the streams on which they are safe, and the memory that torch keeps idle."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._private import current_gpu, empty_on_gpu, empty_on_host
from .dtypes import BY_NAME
from .subclasses import BARE

Shape = tuple[int, ...]
_PER_THREAD_STREAM = 2  # the last of the handles for default streams; 1 is the legacy one


def empty_strided(like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Any:
    """The same as `empty`, a microsecond sooner."""
    if type(like) in BARE:
        device = like.get_device()
        if device < 0:
            return empty_on_host(shape, strides, BY_NAME[dtype])
        if device == current_gpu():
            return empty_on_gpu(shape, strides, BY_NAME[dtype])
    return empty(like, shape, dtype)


def empty_each(like: Tensor, shapes: list[Shape], strides: list[Shape], dtype: str) -> list[Any]:
    """Each has its own storage, so it can be saved, freed or resized without the others."""
    device = like.get_device() if type(like) in BARE else None
    if device is None or (device >= 0 and device != current_gpu()):
        return [empty(like, shape, dtype) for shape in shapes]
    allocate = empty_on_host if device < 0 else empty_on_gpu
    return list(map(allocate, shapes, strides, itertools.repeat(BY_NAME[dtype])))


def empty(like: Tensor, shape: Shape, dtype: str, stream: int | None = None) -> Any:
    """No dispatch mode sees this: one that kept the tensor would not see it being filled."""
    if stream is not None:
        return on_stream(stream, like.device, empty, like, shape, dtype)
    if _private.count_dispatch_modes():
        with _private.without_dispatch_modes():
            return like.new_empty(shape, dtype=BY_NAME[dtype])
    return like.new_empty(shape, dtype=BY_NAME[dtype])


def current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def on_stream(stream: Any, device: torch.device, make: Callable[..., Tensor], *args: Any) -> Tensor:
    """`make(*args)`, with its work ordered on `stream`, and its memory safe to use there."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", stream)
    if handle == current_stream(device.index):
        return make(*args)
    if handle > _PER_THREAD_STREAM:
        with torch.cuda.ExternalStream(handle, device):
            return make(*args)
    # torch cannot name the legacy stream by its handle, and would take the streams of all threads
    # for one. Its default stream is the legacy one, with which each of those keeps in order.
    with torch.cuda.default_stream(device):
        made = make(*args)
    if handle == _PER_THREAD_STREAM:
        made.record_stream(torch.cuda.ExternalStream(handle, device))
    return made


def release(device: int) -> None:
    if not torch.cuda.is_initialized():
        return
    with torch.cuda.device(device):
        try:
            if torch.cuda.is_current_stream_capturing():
                return
        except RuntimeError:  # the default stream's answer while a blocking stream captures
            return
        torch.cuda.empty_cache()
