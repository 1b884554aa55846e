"""torch's element types by name, and the types of products. The compiler traces this file."""

import functools
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import arguments, constant

from .._private import is_any_autocast_enabled

NAMES = {
    d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)
}
BY_NAME = {name: dtype for dtype, name in NAMES.items()}
HALVES = torch.bfloat16, torch.float16
FLOATS = *HALVES, torch.float32, torch.float64
COMPUTE = "_blasplan_compute"  # on a module: the mode that its products are permitted
_PERMISSIONS = "f32", "bf16x9", "f16x3", "tf32", "fast_f16", "fast_bf16"  # the most exact first
FP8 = "fp8"  # the one permission for 16 bits


@functools.lru_cache(maxsize=256)
def result_dtype(a: torch.dtype, b: torch.dtype, out_dtype: Any) -> torch.dtype:
    """Raises what a product of these types would."""
    return BY_NAME[arguments.result_dtype(a, b, out_dtype)]


@constant
def result_name(a: torch.dtype, b: torch.dtype, out_dtype: Any) -> str:
    """The result's type, or "" if there is none, in a form that the compiler keeps as it is."""
    try:
        return NAMES[result_dtype(a, b, out_dtype)]
    except (TypeError, bp.UnsupportedError):
        return ""


def aux_dtype(result: torch.dtype) -> torch.dtype:
    return result if result.itemsize > 1 else torch.bfloat16


def autocast_dtype(x: Any) -> torch.dtype:
    """The type in which torch multiplies `x`, which is its own outside autocast."""
    dtype: torch.dtype = x.dtype
    if is_any_autocast_enabled() and dtype in FLOATS[:3]:
        device = x.device.type
        if device in ("cuda", "cpu") and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return dtype


@constant
def allows_tf32() -> bool:
    """The compiler guards on this setting itself. Reading the older switches may raise."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def check_compute(compute: object) -> None:
    if compute is not None and not (isinstance(compute, str) and compute in (*_PERMISSIONS, FP8)):
        modes = ", ".join(map(repr, (*_PERMISSIONS, FP8)))
        raise ValueError(f"compute is {compute!r}, but a layer takes one of {modes}")


def compute_for(x: Tensor, module: Any = None) -> str | None:
    """The mode for `x` by another of its type: torch's, or the module's if that permits more."""
    dtype = x.dtype
    mode: str = (module is not None and module.__dict__.get(COMPUTE)) or "f32"
    if mode == FP8:
        if dtype in HALVES or autocast_dtype(x) in HALVES:
            return FP8
        mode = "f32"
    if dtype is not torch.float32 and dtype is not torch.complex64:
        return None
    if x.is_cuda and allows_tf32() and _PERMISSIONS.index(mode) < _PERMISSIONS.index("tf32"):
        mode = "tf32"
    return mode if mode != "f32" and autocast_dtype(x) is dtype else None
