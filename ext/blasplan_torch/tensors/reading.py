"""Where a tensor's elements lie, once it is certain that they lie there."""

from typing import NoReturn

from torch import Tensor

import blasplan as bp
from blasplan.frontend import ALIGNMENT, calls

from .. import _private
from .dtypes import NAMES
from .subclasses import means_its_memory

has_met_transform = False  # until then, no call needs to ask whether one is running


def _refuse(cause: str, fix: str) -> NoReturn:
    raise bp.UnsupportedError(bp.Refusal.NO_STORAGE, f"a tensor {cause}; {fix}") from None


def check_storage(x: Tensor) -> None:
    ordinary = "pass an ordinary strided tensor"
    if x.is_nested:
        _refuse("is a nested one, whose rows differ in length", ordinary)
    if _private.is_transform_wrapper(x):
        _refuse("is a torch.func transform's, with no memory", "there, call matmul or einsum")
    try:
        storage, shape, strides = x.untyped_storage(), x.shape, x.stride()
    except RuntimeError as error:
        _refuse(f"has no dense storage ({error})", ordinary)
    if storage.device.type == "meta":
        _refuse("is a meta or fake one, which has no memory", ordinary)
    if 0 in shape:
        return
    if _private.is_zero_tensor(x):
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
    global has_met_transform
    if not _private.is_transform_wrapper(x):
        return False
    has_met_transform = True
    return bool(_private.are_transforms_active() and not calls.is_nested())


def view(x: Tensor) -> bp.ArrayView:
    with _private.without_subclass_functions():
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
