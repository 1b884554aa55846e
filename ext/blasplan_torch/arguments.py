"""A call's arguments in torch's terms. The compiler traces this file, so it stays simple."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import arguments as names

from .dtypes import dtype_name
from .memory import on_stream
from .packed import Operand, PackedOperand
from .subclasses import BARE

FLAGS = ("gated", "batch_invariant")
IRREGULAR = (*names.INDICES, *FLAGS)  # which only blasplan::irregular_matmul takes
OPTIONS = tuple(name for name in names.OPTIONS if name not in FLAGS)
ADDENDS, SCALARS = names.TERMS, names.SCALARS
completed, obstacles = names.completed, names.without_gradient
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_WIDER_THAN_HALF = (torch.bfloat16, torch.float32, torch.float64)
_Wrapper = type(bp.transpose(bp.Spec((1, 1), "float32")))


def peel(x: Any, unwrap: Callable[[Any], tuple[str, Any]]) -> tuple[str, Any]:
    """The flag that the wrappers around `x` add up to, and what is inside them."""
    transposed = conjugated = False
    while type(x) not in BARE:
        flag, parent = (x.flag, x.parent) if type(x) is _Wrapper else unwrap(x)
        transposed, conjugated = transposed != (flag in "TC"), conjugated != (flag in "RC")
        if parent is x:
            break
        x = parent
    return "NTRC"[transposed + 2 * conjugated], x


def oriented(flag: str, parent: Tensor) -> Tensor:
    """torch's own view for a flag, which autograd follows."""
    parent = parent.mT if flag in "TC" else parent
    return parent.conj() if flag in "RC" else parent


def is_irregular(given: dict[str, Any]) -> bool:
    """Whether a product is ragged, gathered, gated or batch-invariant, or has axes in its alpha."""
    alpha = given.get("alpha")
    return (
        any(name in given for name in names.INDICES)
        or any(given.get(name) for name in FLAGS)
        or (isinstance(alpha, Tensor) and alpha.ndim > 0)
    )


def narrows_to_half(a: Operand, b: Operand, given: dict[str, Any]) -> bool:
    """Whether a float16 result comes of wider numbers, whose range the backward pass needs."""
    terms = [given.get(name) for name in (*ADDENDS, "alpha") if "activation" in given]
    types = [a.dtype, b.dtype, *[x.dtype for x in terms if isinstance(x, Tensor)]]
    return any(dtype in _WIDER_THAN_HALF for dtype in types) and (
        dtype_name(a.dtype, b.dtype, given.get("out_dtype")) == "float16"
    )


def autocasts(a: Operand, given: dict[str, Any], plan: bp.Plan | None) -> bool:
    """Whether autocast applies. The types of a plan are fixed, and so are those of `out`."""
    return plan is None and "out" not in given and torch.is_autocast_enabled(a.device.type)


def _autocast(x: Any, stream: Any) -> Any:
    if not (isinstance(x, Tensor) and x.dtype in _AUTOCAST_TYPES):
        if isinstance(x, PackedOperand) and x.dtype in _AUTOCAST_TYPES:
            return x.standing_for(torch.get_autocast_dtype(x.device.type))
        return x
    dtype = torch.get_autocast_dtype(x.device.type)
    if stream is None or x.dtype == dtype:
        return x.to(dtype)
    return on_stream(stream, x.device, x.to, dtype)


def autocast(a: Operand, b: Operand, given: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    stream = given.get("stream")
    cast = {name: _autocast(x, stream) if name in ADDENDS else x for name, x in given.items()}
    return _autocast(a, stream), _autocast(b, stream), cast


def needs_gradient(*values: Any) -> bool:
    for x in values:
        if isinstance(x, Tensor) and x.requires_grad:
            return torch.is_grad_enabled()
    return False
