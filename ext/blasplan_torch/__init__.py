"""torch tensors as blasplan operands. It loads by itself when blasplan first meets a tensor."""

import operator
from typing import Any

import torch

import blasplan as bp

from .activations import ACTIVATIONS
from .eager import check, intercept, wants

__all__: list[str] = []

_NAMES = {
    d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def _view(x: torch.Tensor) -> bp.ArrayView:
    try:
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or x.is_meta:
            raise RuntimeError("it is a meta, fake or wrapper tensor")
        pointer, shape, strides = x.data_ptr(), x.shape, x.stride()
    except RuntimeError as error:
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE,
            f"a tensor has no dense storage ({error}); pass an ordinary strided tensor",
        ) from None
    dtype, device = (
        _NAMES[x.dtype],
        "cpu" if x.is_cpu else x.get_device() if x.is_cuda else x.device,
    )
    return bp.ArrayView(pointer, shape, strides, dtype, device, False, x.is_conj(), x.is_neg())


def _empty(like: torch.Tensor, shape: tuple[int, ...], dtype: str, stream: int | None) -> Any:
    if stream is not None:  # the allocator hands out memory that is only free on the current stream
        device = like.device
        chosen = (
            torch.cuda.ExternalStream(stream, device)
            if stream
            else torch.cuda.default_stream(device)
        )
        with torch.cuda.stream(chosen):
            return _empty(like, shape, dtype, None)
    wanted = _DTYPES[dtype]
    if shape and like.dtype is wanted:  # torch parses this form fastest
        return like.new_empty(*shape)
    return like.new_empty(shape, dtype=wanted)


def _stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


bp.register_array_library(
    torch.Tensor,
    view=_view,
    empty=_empty,
    stream=_stream,
    is_lazy=torch.Tensor.is_neg,
    written=torch._C._increment_version,
    interceptor=bp.Interceptor(operator.attrgetter("requires_grad"), wants, intercept, check),
)
for _function, _name in ACTIVATIONS:
    bp.register_activation(_function, _name)
