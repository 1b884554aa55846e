"""Taking over a product that was meant for torch. The compiler traces this file.

`None` in place of a result leaves the call to torch, which also reports any mistake in it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

import blasplan as bp

from .gains import expects_gain
from .precision import compute_for
from .subclasses import BARE

FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
REFUSALS = ValueError, TypeError, bp.UnsupportedError
_MAX_VERDICTS = 4096

_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_verdicts: dict[Any, bool] = {}
harmless_modes: set[type] = {DeviceContext}  # of torch functions


def is_served(x: Tensor) -> bool:
    """Whether `x` is on a device where blasplan can gain. On the host torch is faster."""
    return x.is_cuda


def is_unobserved() -> bool:
    """Whether no mode, transform or tracer expects to see torch's own operations."""
    if _is_compiling():
        return not torch.compiler.is_exporting()
    if torch._C._is_torch_function_mode_enabled():
        modes = torch.overrides._get_current_function_mode_stack()
        if not harmless_modes.issuperset(map(type, modes)):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def result_dtype(x: Tensor) -> torch.dtype:
    """That of torch's product of `x`, under autocast too."""
    device = x.device.type if _is_autocast_enabled() else None
    if device and x.dtype in FLOATS[:3] and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def _is_worthwhile(x: Tensor, weight: Tensor, trans_b: bool, epilogue: dict[str, Any]) -> bool:
    """With no gradient to record and nothing to cast, even a tie gains: the call is cheaper."""
    if _is_compiling():
        return expects_gain(x, weight, trans_b=trans_b, compute=compute_for(x), **epilogue)
    is_cast = _is_autocast_enabled()
    if not (is_cast or _is_grad_enabled()):
        return True
    is_training = _is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if not (is_cast or is_training):
        return True
    key = x.shape, weight.shape, x.dtype, trans_b, is_cast, is_training, *epilogue
    if (verdict := _verdicts.get(key)) is None:
        if len(_verdicts) >= _MAX_VERDICTS:
            _verdicts.clear()
        verdict = expects_gain(x, weight, trans_b=trans_b, compute=compute_for(x), **epilogue)
        _verdicts[key] = verdict
    return verdict


def wants_layer(x: Any, weight: Any, trans_b: bool, epilogue: dict[str, Any]) -> bool:
    """Whether to take a layer's product with a plain weight, and with a `bias` if it has one."""
    if not (
        type(x) in BARE
        and type(weight) in BARE
        and is_served(x)
        and not x.is_nested
        and _is_worthwhile(x, weight, trans_b, epilogue)
        and is_unobserved()
    ):
        return False
    bias, dtype = epilogue.get("bias", weight), result_dtype(x)
    return (
        dtype in FLOATS
        and weight.ndim == 2
        and type(bias) in BARE
        and (
            dtype is weight.dtype is bias.dtype
            or dtype is result_dtype(weight) is result_dtype(bias)
        )
    )


def attempt(a: Tensor, b: Any, arguments: dict[str, Any]) -> Tensor | None:
    """The product, as precise as torch's, unless blasplan refuses it."""
    if compute := compute_for(a):
        arguments["compute"] = compute
    try:
        result: Tensor = bp.matmul(a, b, **arguments)
    except REFUSALS:
        return None
    return result
