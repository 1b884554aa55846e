"""blasplan's products as torch operators, which autograd and the compiler can see."""

from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from .bypass import bypass

OPTIONS = ("activation", "out_dtype", "compute", "fast_accum", "strategy", "max_workspace")


def _result(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty(
        (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())), dtype=dtype
    )


def _aux(out: Tensor, activation: str | None, wanted: bool) -> Tensor:
    if not (activation and wanted):
        return out.new_empty(0)
    if activation != "relu":
        return torch.empty_like(out)
    columns = out.shape[-1] if out.ndim else 1
    return out.new_zeros((*out.shape[:-1], (columns + 127) // 128 * 16), dtype=torch.uint8)


@torch.library.custom_op(
    "blasplan::matmul",
    mutates_args=(),
    schema="(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? alpha_array, Tensor? beta_array, "
    "Scalar alpha, Scalar beta, bool keep_aux, str? activation, ScalarType out_dtype, "
    "str? compute, bool fast_accum, str? strategy, int? max_workspace) -> (Tensor, Tensor)",
)
def matmul(*inputs: Any) -> tuple[Tensor, Tensor]:
    """`bp.matmul`, giving the result and, if it is to be kept, aux."""
    a, b, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = inputs
    options = dict(zip(OPTIONS, rest, strict=True))
    out = _result(a, b, options["out_dtype"])
    aux = _aux(out, options["activation"], keep_aux)
    bypass(
        *(bp.matmul, a, b),
        out=out,
        c=c,
        bias=bias,
        alpha=alpha if alpha_array is None else alpha_array,
        beta=None if c is None else beta if beta_array is None else beta_array,
        aux=aux if keep_aux and options["activation"] else None,
        **options,
    )
    return out, aux


@matmul.register_fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    out = _result(inputs[0], inputs[1], inputs[10])
    return out, _aux(out, inputs[9], inputs[8])


@torch.library.custom_op("blasplan::activation_backward", mutates_args=())
def activation_backward(grad: Tensor, aux: Tensor, activation: str) -> Tensor:
    """`grad` times the derivative at `aux`: a gradient epilogue on a product with no terms."""
    out = grad.new_empty(grad.shape)
    rows = grad.new_empty((*grad.shape[:-1], 0))
    columns = grad.new_empty((0, *grad.shape[-1:]))
    bypass(bp.matmul, rows, columns, c=grad, activation_grad=activation, aux=aux, out=out)
    return out


@activation_backward.register_fake
def _(grad: Tensor, aux: Tensor, activation: str) -> Tensor:
    return grad.new_empty(grad.shape)


def _product_and_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    out = _result(a, b, b.dtype)
    return out, b.new_empty((*out.shape[:-2], out.shape[-1]))


@torch.library.custom_op("blasplan::matmul_and_sum", mutates_args=())
def matmul_and_sum(a: Tensor, b: Tensor, compute: str | None) -> tuple[Tensor, Tensor]:
    """`a @ b`, and `b` summed over K by the same call: a weight's gradient and its bias's."""
    out, total = _product_and_sum(a, b)
    bypass(bp.matmul, a, b, out=out, b_sum=total, compute=compute)
    return out, total


@matmul_and_sum.register_fake
def _(a: Tensor, b: Tensor, compute: str | None) -> tuple[Tensor, Tensor]:
    return _product_and_sum(a, b)
