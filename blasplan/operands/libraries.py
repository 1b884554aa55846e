"""The interface between blasplan and an array library, with NumPy's side of it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..core.dtypes import BY_NAME
from ..core.errors import Refusal, UnsupportedError
from .extensions import load_extensions_for
from .hooks import learnt
from .transfers import transferred

# Inside blasplan a device is a GPU's ordinal or one of these.
HOST = -1
ANY_DEVICE = -2  # of a Spec that names none
TO_WATCH = 2  # what `Interceptor.wants` says in place of True for a call that it can do without


class ArrayView(NamedTuple):
    """Where an array's elements lie."""

    pointer: int  # the address of the first element
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    dtype: Any
    device: Any  # "cpu", "cuda:1" or a GPU's ordinal
    readonly: bool = False
    conj: bool = False  # the array's values are the conjugates of what is in memory
    neg: bool = False  # likewise, the negatives


class Interceptor(NamedTuple):
    """Lets a library take over a call, to record a gradient for instance."""

    tracked: Callable[[Any], bool]  # asked of each array
    wants: Callable[[bool], int]  # asked once a call, and told whether any array is tracked
    call: Callable[[Any, Any, dict[str, Any], Any], Any]  # (a, b, arguments, plan or None)
    check: Callable[[Any, str], None]  # may refuse an array that is to be (de)quantized
    contract: Callable[[Any, Sequence[Any], dict[str, Any]], Any] | None = None  # for `einsum`
    # For `grouped_matmul`: (a, b, arguments, is_planned). Without it, `call` gets each product.
    grouped: Callable[[list[Any], list[Any], dict[str, Any], bool], list[Any]] | None = None


class Bounds(NamedTuple):
    """C functions, `int (void *handle, int64_t *answer)`, that place an array in its storage."""

    handle: int  # the bytes from the start of an array's Python object to its handle
    size: int  # the address of the function that gives the storage's bytes
    offset: int  # likewise, the elements before the array's first


class Shortcuts(NamedTuple):
    """How the hot path may go around `view`, `stream` and `empty`."""

    has_attributes: bool = False  # data.ptr, data.device_id, shape, dtype, and strides in bytes
    stream: object = None  # a capsule of `stream` as the C function `intptr_t (int)`
    # For the exchange API, which describes an array without looking at what is behind it:
    is_ordinary: Callable[[type], bool] | None = None  # whether it may describe this subclass
    bounds: Bounds | None = None
    # In place of `empty` on the current stream, given (like, shape, strides, dtype):
    empty_strided: Callable[[Any, tuple[int, ...], tuple[int, ...], str], Any] | None = None
    # Likewise for a list of arrays, given a list of shapes and one of strides:
    empty_each: Callable[[Any, list[Any], list[Any], str], list[Any]] | None = None
    # Whether a complex array is lazily conjugated. Without this, `view` reads those.
    is_conj: Callable[[Any], bool] | None = None


class Methods(NamedTuple):
    """What a `Quantized` does to each of its arrays, whatever their types."""

    select: Callable[[Any, tuple[Any, ...]], Any]  # (x, index)
    move: Callable[[Any, Any, bool], Any]  # (x, device, non_blocking)


class Deferred(NamedTuple):
    """Of a library that makes each call a part of a program of its own, to run later.

    Its arrays are immutable, their views have no real address, and its interceptor takes every
    product.
    """

    quantize: Callable[[Any, Any], Any]  # (x, scheme)
    dequantize: Callable[[Any], Any]


class Library(NamedTuple):
    array_type: type
    view: Callable[[Any], ArrayView]
    empty: Callable[[Any, tuple[int, ...], str, int | None], Any]
    stream: Callable[[int], int] | None
    is_lazy: Callable[[Any], bool] | None
    written: Callable[[Any], object] | None
    interceptor: Interceptor | None
    release: Callable[[int], None] | None
    shortcuts: Shortcuts
    methods: Methods | None
    deferred: Deferred | None = None


_libraries: dict[type, Library] = {}
_current_gpu: Callable[[], int] = int  # GPU 0, until an engine says how to ask


def register_array_library(
    array_type: type,
    *,
    view: Callable[[Any], ArrayView],
    empty: Callable[[Any, tuple[int, ...], str, int | None], Any],
    stream: Callable[[int], int] | None = None,
    is_lazy: Callable[[Any], bool] | None = None,
    written: Callable[[Any], object] | None = None,
    interceptor: Interceptor | None = None,
    release: Callable[[int], None] | None = None,
    shortcuts: Shortcuts | None = None,
    methods: Methods | None = None,
) -> None:
    """Make instances of `array_type`, and of its subclasses, usable as arrays.

    - `view(x)` describes an array.
    - `empty(like, shape, dtype, stream)` allocates a C-contiguous one on the device of `like`.
      `dtype` is a name; `stream` is the handle that it will be used on, or None for the current.
    - `stream(device)` is the handle of the current stream. Without it, the default one is used.
    - `is_lazy(x)` opts in to the DLPack C exchange API, which then stands in for `view` and
      `stream`. It says whether a real array's memory differs from its values, so needs `view`.
    - `written(arrays)` is given a tuple of the caller's arrays that a call has written.
    - `release(device)` gives idle cached memory back to the driver, when scratch has run out.
      While the library's current stream is capturing a graph, it must do nothing.
    """
    if not isinstance(array_type, type):
        raise TypeError(f"array_type must be a class, not {array_type!r}")
    _libraries[array_type] = Library(
        array_type, view, empty, stream, is_lazy, written, interceptor, release,
        shortcuts or Shortcuts(), methods,
    )  # fmt: skip
    learnt.clear()


def register_deferred_library(
    array_types: Sequence[type],
    *,
    view: Callable[[Any], ArrayView],
    interceptor: Interceptor,
    methods: Methods,
    deferred: Deferred,
) -> None:
    """Make instances of these types the arrays of one library, as `Deferred` describes it."""
    library = Library(
        array_types[0], view, _immutable, None, None, None, interceptor, None, Shortcuts(), methods,
        deferred,
    )  # fmt: skip
    _libraries.update(dict.fromkeys(array_types, library))
    learnt.clear()


def _immutable(like: Any, *_: Any) -> NoReturn:
    raise UnsupportedError(
        Refusal.NO_STORAGE, f"a {type(like).__name__} is immutable, so an empty one has no use"
    )


def library_of(cls: type) -> Library | None:
    load_extensions_for(cls)
    return next((_libraries[base] for base in cls.__mro__ if base in _libraries), None)


def release_idle_memory(device: int) -> None:
    """Have every library give back what it holds idle on a GPU. This may synchronise the device."""
    for library in list(_libraries.values()):
        if library.release is not None:
            library.release(device)


def register_current_gpu(find: Callable[[], int]) -> None:
    """Say how to find the GPU that "cuda" means without an ordinal."""
    global _current_gpu
    _current_gpu = find


def device_index(device: Any) -> int:
    """The ordinal of a GPU, or HOST, from the ways in which people and libraries name them."""
    if device is None:
        return ANY_DEVICE
    kind, _, index = str(getattr(device, "id", device)).partition(":")
    if kind in ("cpu", "host"):
        return HOST
    if kind == "cuda" and not index:
        return _current_gpu()
    ordinal = index if kind == "cuda" else kind
    if not ordinal.isdecimal():
        raise ValueError(f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N' or an ordinal")
    return int(ordinal)


def device_name(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def element_strides(x: Any) -> list[int]:
    """The strides of a NumPy or CuPy array, which counts them in bytes."""
    return strides_in_elements(x.shape, x.strides, x.itemsize)


def strides_in_elements(shape: Sequence[int], strides: Sequence[int], item_size: int) -> list[int]:
    size = item_size or 1
    if any(stride % size and extent > 1 for stride, extent in zip(strides, shape, strict=True)):
        raise UnsupportedError(
            Refusal.LAYOUT,
            f"the strides {strides} are not whole elements of {size} bytes; pass a copy",
        )
    return [stride // size for stride in strides]


def _view(x: np.ndarray[Any, Any]) -> ArrayView:
    if hasattr(x, "mask"):
        raise TypeError("a masked array would lose its mask; pass x.filled(0)")
    readonly = not x.flags.writeable
    return ArrayView(x.ctypes.data, x.shape, element_strides(x), x.dtype, "cpu", readonly)


def _empty(like: Any, shape: tuple[int, ...], dtype: str, stream: int | None) -> Any:
    return np.empty(shape, BY_NAME[dtype].numpy)


def moved(x: Any, device: Any, non_blocking: bool = False) -> Any:
    """A NumPy or CuPy array on `device`, in whichever of the two libraries serves that."""
    source = HOST if isinstance(x, np.ndarray) else x.data.device_id
    target = device_index(device)
    return x if target == source else transferred(x, None if target == HOST else target)


register_array_library(
    np.ndarray, view=_view, empty=_empty, methods=Methods(operator.getitem, moved)
)
