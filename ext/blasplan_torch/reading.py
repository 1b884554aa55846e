"""Where a tensor's elements lie, once it is certain that they lie there."""

import ctypes
import sys
from typing import NoReturn

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import ALIGNMENT, Bounds

from .bypass import is_bypassed
from .dtypes import NAMES
from .memory import empty_on_host
from .subclasses import means_its_memory


def bounds() -> Bounds:
    """torch's stable C interface, which answers in a tenth of the time that Python needs."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    functions = library.aoti_torch_get_storage_size, library.aoti_torch_get_storage_offset
    # Its handle is the address of a C++ tensor: the word of the Python object that holds `_cdata`.
    x, word = empty_on_host((), (), torch.uint8), ctypes.c_size_t
    words = (word * (torch._C.TensorBase.__basicsize__ // ctypes.sizeof(word))).from_address(id(x))
    handle = list(words).index(x._cdata) * ctypes.sizeof(word)
    return Bounds(handle, *(word.from_buffer(function).value for function in functions))


def _refuse(cause: str, fix: str) -> NoReturn:
    raise bp.UnsupportedError(bp.Refusal.NO_STORAGE, f"a tensor {cause}; {fix}") from None


def check_storage(x: Tensor) -> None:
    ordinary = "pass an ordinary strided tensor"
    if x.is_nested:
        _refuse("is a nested one, whose rows differ in length", ordinary)
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        _refuse("is a torch.func transform's, with no memory", "there, call matmul or einsum")
    try:
        storage, shape, strides = x.untyped_storage(), x.shape, x.stride()
    except RuntimeError as error:
        _refuse(f"has no dense storage ({error})", ordinary)
    if storage.device.type == "meta":
        _refuse("is a meta or fake one, which has no memory", ordinary)
    if 0 in shape:
        return
    if x._is_zerotensor():
        _refuse("is a ZeroTensor, which has no memory", "pass its clone()")
    last = sum(stride * (extent - 1) for extent, stride in zip(shape, strides, strict=True))
    size, needed = storage.nbytes(), (x.storage_offset() + last + 1) * x.element_size()
    if size < needed:
        _refuse(
            f"needs {needed} bytes of a storage that has been freed or shrunk to {size}",
            "gather it, or restore its storage, first",
        )
    if x.data_ptr() == x.storage_offset() * x.element_size():
        _refuse("is a wrapper or a functionalized one, with no memory of its own", ordinary)


def _is_stand_in(x: Tensor) -> bool:
    """Whether it is a running transform's. Its call is then intercepted, so it needs no address."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return is_wrapped and torch._C._are_functorch_transforms_active() and not is_bypassed()


def view(x: Tensor) -> bp.ArrayView:
    with torch._C.DisableTorchFunctionSubclass():
        is_stand_in = _is_stand_in(x)
        if not is_stand_in:
            check_storage(x)
        device = "cpu" if x.is_cpu else x.get_device() if x.is_cuda else x.device
        found = bp.ArrayView(
            ALIGNMENT if is_stand_in else x.data_ptr(),
            x.shape,
            x.stride(),
            NAMES[x.dtype],
            device,
            False,
            x.is_conj(),
            x.is_neg(),
        )
    if not means_its_memory(x, found):
        _refuse(
            f"is a {type(x).__name__}, which torch does not multiply as the numbers in its memory",
            "pass a plain tensor of its values",
        )
    return found
