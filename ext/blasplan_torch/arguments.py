"""A call's arguments in torch's terms. The compiler traces this file, so it stays simple."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.problem import roles
from blasplan.problem.arguments import Options
from blasplan.problem.roles import ROLES

from .dtypes import dtype_name
from .memory import on_stream
from .packed import Operand, PackedOperand
from .subclasses import BARE

FLAGS = ("gated", "batch_invariant")
IRREGULAR = (*roles.INDICES, *FLAGS)  # which only blasplan::irregular_matmul takes
OPTIONS = tuple(name for name in Options._fields if name not in ("activation_grad", *FLAGS))
ADDENDS = tuple(name for name, role in ROLES.items() if role.is_trainable and role.form == "term")
SCALARS = tuple(name for name in roles.SCALARS if ROLES[name].is_trainable)
_DIFFERENTIABLE = (*ADDENDS, *SCALARS, *OPTIONS)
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


def completed(arguments: dict[str, Any], plan: bp.Plan | None) -> dict[str, Any]:
    """The arguments with which `matmul` means the same as this call, less those that are None."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if plan is None:
        return given
    planned = {name: x for name, x in plan.options.items() if x is not None and x is not False}
    return {**planned, **given}


def obstacles(given: dict[str, Any]) -> list[str]:
    """The names of the arguments that stand in the way of a product's gradient."""
    return [name for name in given if name not in (*_DIFFERENTIABLE, *IRREGULAR)]


def is_irregular(given: dict[str, Any]) -> bool:
    """Whether a product is ragged, gathered, gated or batch-invariant, or has axes in its alpha."""
    alpha = given.get("alpha")
    return (
        any(name in given for name in roles.INDICES)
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
