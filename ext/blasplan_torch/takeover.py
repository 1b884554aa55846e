"""Taking over a product that was meant for torch. The compiler traces this file.

`None` in place of a result leaves the call to torch, which also reports any mistake in it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

import blasplan as bp
from blasplan.frontend import constant

from .gains import expects_gain
from .precision import compute_for
from .subclasses import BARE

FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
REFUSALS = ValueError, TypeError, bp.UnsupportedError
_MAX_VERDICTS = 4096

_is_traced, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_has_function_modes = torch._C._is_torch_function_mode_enabled
_count_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_verdicts: dict[Any, bool] = {}
harmless_modes: set[type] = {DeviceContext}  # of torch functions
serves_host = False  # torch is faster there, so only tests set this


def is_served(x: Tensor) -> bool:
    return x.is_cuda or serves_host


@constant
def _is_exporting() -> bool:
    """Not traced, as the compiler of torch 2.10 and 2.11 would take it for true without asking."""
    return torch.compiler.is_exporting()


def is_unobserved() -> bool:
    """Whether no mode, transform or tracer expects to see torch's own operations."""
    if _is_traced():
        return not _is_exporting()
    if _has_function_modes():
        modes = torch.overrides._get_current_function_mode_stack()
        if not harmless_modes.issuperset(map(type, modes)):
            return False
    is_watched = _count_dispatch_modes() or _is_transformed() or _is_jit_tracing()
    return not is_watched and forward_ad._current_level < 0


def result_dtype(x: Tensor) -> torch.dtype:
    """That of torch's product of `x`, under autocast too."""
    device = x.device.type if _is_autocast_enabled() else None
    if device and x.dtype in FLOATS[:3] and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def _gains(x: Tensor, weight: Tensor, trans_b: bool, epilogue: dict[str, Any]) -> bool:
    if _is_traced():
        return expects_gain(x, weight, trans_b=trans_b, compute=compute_for(x), **epilogue)
    is_cast = _is_autocast_enabled()
    is_training = _is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if not (is_cast or is_training):
        return True
    key = x.shape, weight.shape, x.dtype, trans_b, is_cast, is_training
    if (verdict := _verdicts.get(key)) is None:
        if len(_verdicts) >= _MAX_VERDICTS:
            _verdicts.clear()
        # A fused epilogue saves no more than our autograd node costs, so it does not count.
        verdict = _verdicts[key] = expects_gain(x, weight, trans_b=trans_b, compute=compute_for(x))
    return verdict


def wants_layer(x: Any, weight: Any, trans_b: bool, epilogue: dict[str, Any]) -> bool:
    """Whether to take a layer's product with a plain weight. Its `epilogue` has a bias, or None.

    With no gradient to record and nothing to cast, even a tie gains, as the call is cheaper. But
    not by much, so that case is decided without a call that can be spared.
    """
    if type(x) not in BARE or type(weight) not in BARE or not (x.is_cuda or serves_host):
        return False
    bias = weight if epilogue["bias"] is None else epilogue["bias"]
    if _is_grad_enabled() or _is_autocast_enabled() or _is_traced():
        if x.is_nested or not _gains(x, weight, trans_b, epilogue) or type(bias) not in BARE:
            return False
        is_alike = result_dtype(x) is result_dtype(weight) is result_dtype(bias)
    else:
        is_alike = type(bias) in BARE and x.dtype is weight.dtype is bias.dtype
    return is_alike and x.dtype in FLOATS and weight.ndim == 2 and is_unobserved()


def attempt(a: Tensor, b: Any, arguments: dict[str, Any]) -> Tensor | None:
    """The product, as precise as torch's, unless blasplan refuses it."""
    if a.itemsize > 2:
        arguments["compute"] = compute_for(a)
    try:
        result: Tensor = bp.matmul(a, b, **arguments)
    except REFUSALS:
        return None
    return result
