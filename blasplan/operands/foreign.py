"""Arrays of libraries that blasplan does not know, by `__cuda_array_interface__` or DLPack."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from ..core.dtypes import ALL
from ..core.errors import Refusal, UnsupportedError
from ..core.views import contiguous_strides
from .libraries import ArrayView, register_array_library, strides_in_elements

_LEGACY_STREAM = 1  # which the protocols do not let anyone call 0
_UNORDERED = -1
_HOST_KINDS, _GPU_KINDS = (1, 3), (2, 13)  # DLPack's CPU and pinned; CUDA and managed memory
_READONLY, _COPIED = 1, 2
_DTYPES = {(t.dlpack, t.bits): t.name for t in ALL if t.dlpack is not None}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class Gpus(Protocol):
    """What the protocols leave to the driver."""

    def owner(self, pointer: int) -> int | None:
        """The ordinal of the GPU whose memory that is, if it is any's."""

    def order(self, device: int, first: int, then: int) -> None:
        """Make the stream `then` wait for what is on the stream `first`."""


_gpus: Callable[[], Gpus]


def register_gpus(find: Callable[[], Gpus]) -> None:
    global _gpus
    _gpus = find


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_named, _contents = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for result, name in (
        (ctypes.c_int, "PyCapsule_IsValid"),
        (ctypes.c_size_t, "PyCapsule_GetPointer"),
    )
)


class Export:
    """What an array says of itself for one call. It keeps the array's memory alive."""

    source: Any
    view: ArrayView
    stream: int | None = None  # on which it is in use, if it says

    def before(self, device: int, stream: int) -> None:
        """Make a call's stream wait for the array's pending work."""
        if self.stream not in (None, stream):
            _gpus().order(device, self.stream, stream)

    def after(self, device: int, stream: int) -> None:
        """Make the array's later work wait for the call."""
        if self.stream not in (None, stream):
            _gpus().order(device, stream, self.stream)


class _Interface(Export):
    def __init__(self, x: Any, interface: Mapping[str, Any], name: str) -> None:
        if interface.get("mask") is not None:
            raise TypeError(f"{name} is a masked array, which would lose its mask; fill it first")
        (pointer, readonly), shape = interface["data"], tuple(interface["shape"])
        dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
        if strides is None:
            strides = contiguous_strides(shape)
        else:
            strides = strides_in_elements(shape, strides, dtype.itemsize)
        self.source, self.stream = x, interface.get("stream")
        if self.stream is not None and (not isinstance(self.stream, int) or self.stream < 1):
            raise ValueError(
                f"the __cuda_array_interface__ of {name} has the stream {self.stream!r}; it must "
                "be None, a handle, or 1 or 2 for CUDA's default streams"
            )
        device = None  # an empty array lies nowhere, so it follows the others
        if 0 not in shape and (device := _gpus().owner(pointer or 0)) is None:
            raise UnsupportedError(
                Refusal.NO_STORAGE, f"{name} points to no GPU's memory; pass a real array"
            )
        self.view = ArrayView(pointer or 0, shape, strides, dtype, device, bool(readonly))


class _Capsule(Export):
    """It never claims the capsule, whose destructor therefore tells the producer when to let go."""

    def __init__(self, x: Any, name: str) -> None:
        self.source, kind = x, x.__dlpack_device__()[0]
        if kind not in _HOST_KINDS + _GPU_KINDS:
            raise UnsupportedError(
                Refusal.DEVICE,
                f"{name} is on a device of DLPack's type {int(kind)}; move it to the host or to "
                "an NVIDIA GPU",
            )
        try:
            self._capsule = self._exported(_UNORDERED if kind in _GPU_KINDS else None)
        except BufferError as error:
            raise UnsupportedError(
                Refusal.NO_STORAGE, f"{name} cannot export its memory ({error}); pass a copy"
            ) from None
        tensor, flags = self._opened(name)
        shape = tuple(tensor.shape[: tensor.ndim])
        self.view = ArrayView(
            tensor.data + tensor.byte_offset,
            shape,
            tensor.strides[: tensor.ndim] if tensor.strides else contiguous_strides(shape),
            _dtype_of(tensor, name),
            tensor.device_id if kind in _GPU_KINDS else "cpu",
            bool(flags & (_READONLY | _COPIED)),  # writing to a copy would be lost
        )

    def _exported(self, stream: int | None) -> Any:
        try:
            return self.source.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # this is how a producer says that it is older than DLPack 1.0
            return self.source.__dlpack__(stream=stream)

    def _opened(self, name: str) -> tuple[_Tensor, int]:
        if _is_named(self._capsule, b"dltensor"):
            return _Tensor.from_address(_contents(self._capsule, b"dltensor")), 0
        if _is_named(self._capsule, b"dltensor_versioned"):
            found = _VersionedTensor.from_address(_contents(self._capsule, b"dltensor_versioned"))
            if found.major == 1:
                return found.tensor, found.flags
        raise TypeError(f"the __dlpack__ of {name} gave no unused capsule of DLPack 1 or older")

    def before(self, device: int, stream: int) -> None:
        """The producer does the ordering, now that the stream is known."""
        self._exported(stream)


def _dtype_of(tensor: _Tensor, name: str) -> str:
    if tensor.lanes == 1 and (found := _DTYPES.get((tensor.code, tensor.bits))):
        return found
    kind = _KINDS.get(tensor.code, f"code{tensor.code}_")
    lanes = f"x{tensor.lanes}" * (tensor.lanes != 1)
    raise UnsupportedError(
        Refusal.DTYPE, f"{name} has dtype {kind}{tensor.bits}{lanes}; convert it to a floating type"
    )


def export(x: Any, name: str) -> Export | None:
    """Of an array with both protocols, the interface serves if it names a stream and a dtype.

    Only it lets the array's later work be ordered too, but it has no name for bfloat16 or FP8.
    """
    interface = getattr(x, "__cuda_array_interface__", None)
    if hasattr(x, "__dlpack__") and not (
        interface and "stream" in interface and "V" not in interface["typestr"]
    ):
        return _Capsule(x, name)
    return None if interface is None else _Interface(x, interface, name)


def own_stream(exports: Sequence[Export]) -> int:
    """For a call that has no other array, and is given no stream."""
    return next((x.stream for x in exports if x.stream is not None), 0)


def before(exports: Sequence[Export], device: int, stream: int) -> None:
    for x in exports:
        x.before(device, stream or _LEGACY_STREAM)


def after(exports: Sequence[Export], device: int, stream: int) -> None:
    for x in exports:
        x.after(device, stream or _LEGACY_STREAM)


def _empty(like: Export, *_: Any) -> NoReturn:
    kind = type(like.source)
    raise TypeError(
        f"blasplan cannot allocate a {kind.__module__}.{kind.__name__}, so a product of such "
        "arrays needs out=; pass that, or see blasplan.register_array_library"
    )


register_array_library(Export, view=lambda x: x.view, empty=_empty)
