"""The operator `blasplan::matmul`, for products of plain tensors. The others extend its inputs."""

from typing import Any

import torch
from torch import Tensor

from . import bypass, products
from .activations import name_of
from .arguments import FLAGS, OPTIONS, SCALARS
from .dtypes import BY_NAME, dtype_name
from .packed import Operand

INPUTS = (
    "Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? alpha_array, Tensor? beta_array, "
    "Scalar? alpha, Scalar? beta, bool keep_aux, str? activation, ScalarType out_dtype, "
    "str? compute, bool fast_accum, str? strategy, int? max_workspace, bool by_value"
)
_SCHEMA_TYPES: dict[str, Any] = {
    **dict.fromkeys(SCALARS, (Tensor, int, float, complex)),
    "compute": str,
    **dict.fromkeys(("fast_accum", *FLAGS), bool),
    "strategy": str,
    "max_workspace": int,
}


def scalar(array: Tensor | None, number: Any, by_value: bool) -> Any:
    if array is None:
        return number
    return array.item() if by_value and array.is_cpu else array


def run(*inputs: Any) -> tuple[Tensor, Tensor]:
    """`bp.matmul`, giving the result and, if it is to be kept, aux.

    With `by_value`, a scalar's array on the host stands for the number in it. That is how the
    compiler holds a NumPy scalar.
    """
    a, b, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = inputs
    options, by_value = dict(zip(OPTIONS, rest, strict=False)), any(rest[len(OPTIONS) :])
    has_aux = keep_aux and products.needs_aux(options["activation"], False)
    aux = products.new_aux(a, b, options) if has_aux else None
    out = bypass.matmul(
        a,
        b,
        c=c,
        bias=bias,
        alpha=scalar(alpha_array, alpha, by_value),
        beta=scalar(beta_array, beta, by_value),
        aux=aux,
        **options,
    )
    return out, a.new_empty(0) if aux is None else aux


def fake(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, keep_aux, activation, dtype = *inputs[:2], *inputs[8:11]
    torch._check(
        a.shape[-1] == b.shape[-2:][0],
        lambda: f"the inner sizes differ: a has shape {a.shape}, and b has shape {b.shape}",
    )
    out = a.new_empty(products.product_shape(a.shape, b.shape, {}), dtype=dtype)
    if keep_aux and products.needs_aux(activation, False):
        return out, torch.empty_like(out, dtype=products.aux_dtype(dtype))
    return out, a.new_empty(0)


matmul = torch.library.custom_op(
    "blasplan::matmul", run, mutates_args=(), schema=f"({INPUTS}=False) -> (Tensor, Tensor)"
)
matmul.register_fake(fake)


def takes(a: Operand, b: Operand, given: dict[str, Any]) -> bool:
    """Whether the operator's schema can hold these values of its arguments."""
    for name, types in _SCHEMA_TYPES.items():
        if name in given and not isinstance(given[name], types):
            return False
    return dtype_name(a.dtype, b.dtype, given.get("out_dtype")) != ""


def other_inputs(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> tuple[Any, ...]:
    """Those after the operands, from the keywords of `bp.matmul` and perhaps `by_value`."""
    scalars = [given.get(name) for name in SCALARS]
    return (
        given.get("c"),
        given.get("bias"),
        *[x if isinstance(x, Tensor) else None for x in scalars],
        *[None if isinstance(x, Tensor) else x for x in scalars],
        keep_aux,
        name_of(given.get("activation")),
        BY_NAME[dtype_name(a.dtype, b.dtype, given.get("out_dtype"))],
        given.get("compute"),
        bool(given.get("fast_accum")),
        given.get("strategy"),
        given.get("max_workspace"),
        given.get("by_value", False),
    )


def call_matmul(a: Tensor, b: Tensor, given: dict[str, Any], keep_aux: bool) -> Tensor:
    out: Tensor = matmul(a, b, *other_inputs(a, b, given, keep_aux))[0]
    return out
