"""Products that torch does as well as blasplan, in torch's own operations.

They then cost a native autograd node, and the compiler can fuse them with their neighbours. Only
a call that keeps its meaning is handed over. The compiler traces this file.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from blasplan.frontend import constant

from . import formulas, gains
from .activations import name_of

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ARGUMENTS = ("c", "bias", "alpha", "beta", "activation", "gated", "out_dtype", "compute")
_EPILOGUE = ("c", "alpha", "activation")


@constant
def is_torchs_arithmetic(dtype: torch.dtype, compute: str | None) -> bool:
    """Whether torch's switches give what `compute` asks for. A graph is guarded by them."""
    switches = torch.backends.cuda.matmul
    if dtype is torch.float32:
        return (compute or "f32") == ("tf32" if switches.fp32_precision == "tf32" else "f32")
    return compute is None and not (dtype is torch.float16 and switches.allow_fp16_accumulation)


def _means_the_same(a: Any, b: Any, given: dict[str, Any]) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype in _TYPES):
        return False
    terms = [given[name] for name in ("c", "bias") if name in given]
    numbers = [given[name] for name in ("alpha", "beta") if name in given]
    return (
        all(name in _ARGUMENTS or value is False for name, value in given.items())
        and all(x.dtype is a.dtype and x.device == a.device for x in (b, *terms))
        and all(x.ndim <= max(a.ndim, b.ndim) - (1 in (a.ndim, b.ndim)) for x in terms)
        and min(a.ndim, b.ndim) + max(a.ndim, b.ndim) > 2
        and given.get("out_dtype", a.dtype) is a.dtype
        # With a zero, its term is not read. A NaN, and a beta without c, are mistakes.
        and all(isinstance(x, int | float) and (x < 0 or x > 0) for x in numbers)
        and ("c" in given or "beta" not in given)
        # torch rounds the bare product, which in float16 may overflow where the result would not.
        and (a.dtype is not torch.float16 or is_one_call(a, b, given))
    )


def is_one_call(a: Tensor, b: Tensor, given: dict[str, Any]) -> bool:
    """Whether torch needs only one kernel, and so rounds only once."""
    if any(name in given for name in _EPILOGUE):
        return False
    bias = given.get("bias")
    return bias is None or (b.ndim == 2 and bias.shape == b.shape[1:] and a.is_contiguous())


def is_no_slower(a: Any, b: Any, given: dict[str, Any]) -> bool:
    """Whether torch can do this product, at no loss. `given` holds no None."""
    return _means_the_same(a, b, given) and gains.expects_no_gain(
        a,
        b,
        bias=given.get("bias"),
        c=given.get("c"),
        activation=name_of(given.get("activation")),
        gated=bool(given.get("gated")),
        compute=given.get("compute"),
    )


def suits_compiler(a: Any, b: Any, given: dict[str, Any]) -> bool:
    """The compiler traces a backward pass under the autocast of its forward pass."""
    if not (is_no_slower(a, b, given) and is_torchs_arithmetic(a.dtype, given.get("compute"))):
        return False
    device = a.device.type
    is_cast = a.dtype is not torch.float64 and torch.is_autocast_enabled(device)
    return not is_cast or torch.get_autocast_dtype(device) is a.dtype


def product(a: Any, b: Any, given: dict[str, Any]) -> Tensor:
    bias = given.get("bias")
    if bias is not None and "alpha" not in given and b.ndim == 2 and bias.shape == b.shape[1:]:
        z, bias = functional.linear(a, b.mT, bias), None
    else:
        z = torch.matmul(a, b)
    if "alpha" in given:
        z = z * given["alpha"]
    if "c" in given:
        z = z + (given["c"] * given["beta"] if "beta" in given else given["c"])
    if bias is not None:
        z = z + bias
    if "activation" in given:
        z = formulas.activated(z, name_of(given["activation"]), bool(given.get("gated")))
    return z.contiguous()
