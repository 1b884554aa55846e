"""The calls of `products` as torch operators, which the compiler can see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from . import products
from .activations import name_of
from .arguments import OPTIONS, result_dtype
from .bypass import bypass


def _aux(a: Tensor, b: Tensor, keep: bool, activation: str | None, dtype: torch.dtype) -> Tensor:
    needed = keep and products.needs_aux(activation)
    return products.new_aux(a, b, dtype) if needed else a.new_empty(0)


@torch.library.custom_op(
    "blasplan::matmul",
    mutates_args=(),
    schema="(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? alpha_array, Tensor? beta_array, "
    "Scalar? alpha, Scalar? beta, bool keep_aux, str? activation, ScalarType out_dtype, "
    "str? compute, bool fast_accum, str? strategy, int? max_workspace) -> (Tensor, Tensor)",
)
def matmul(*inputs: Any) -> tuple[Tensor, Tensor]:
    """`bp.matmul`, giving the result and, if it is to be kept, aux."""
    a, b, c, bias, alpha_array, beta_array, alpha, beta, keep_aux, *rest = inputs
    options = dict(zip(OPTIONS, rest, strict=True))
    aux = _aux(a, b, keep_aux, options["activation"], options["out_dtype"])
    out = bypass(
        bp.matmul,
        a,
        b,
        c=c,
        bias=bias,
        alpha=alpha if alpha_array is None else alpha_array,
        beta=beta if beta_array is None else beta_array,
        aux=aux if keep_aux and products.needs_aux(options["activation"]) else None,
        **options,
    )
    return out, aux


@matmul.register_fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, keep_aux, activation, dtype = *inputs[:2], *inputs[8:11]
    torch._check(
        a.shape[-1] == b.shape[-2:][0],
        lambda: f"the inner sizes differ: a has shape {a.shape}, and b has shape {b.shape}",
    )
    out = a.new_empty(products.result_shape(a, b), dtype=dtype)
    return out, _aux(a, b, keep_aux, activation, dtype)


def call_matmul(a: Tensor, b: Tensor, given: dict[str, Any], keep_aux: bool) -> Tensor:
    """The operator, with the keyword arguments of `bp.matmul`."""
    scalars = given.get("alpha"), given.get("beta")
    out: Tensor = matmul(
        a,
        b,
        given.get("c"),
        given.get("bias"),
        *[x if isinstance(x, Tensor) else None for x in scalars],
        *[None if isinstance(x, Tensor) else x for x in scalars],
        keep_aux,
        name_of(given.get("activation")),
        result_dtype(a, b, given.get("out_dtype")),
        given.get("compute"),
        bool(given.get("fast_accum")),
        given.get("strategy"),
        given.get("max_workspace"),
    )[0]
    return out


def product(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    return call_matmul(a, b, options, False)


@torch.library.custom_op("blasplan::activation_backward", mutates_args=())
def activation_backward(grad: Tensor, aux: Tensor, activation: str) -> Tensor:
    return bypass(products.activation_backward, grad, aux, activation)


@activation_backward.register_fake
def _(grad: Tensor, aux: Tensor, activation: str) -> Tensor:
    return grad.new_empty(grad.shape)


@torch.library.custom_op("blasplan::product_and_sum", mutates_args=())
def product_and_sum(
    a: Tensor,
    b: Tensor,
    summed: str,
    sum_shape: Sequence[int],
    compute: str | None = None,
    max_workspace: int | None = None,
) -> tuple[Tensor, Tensor]:
    options = {"compute": compute, "max_workspace": max_workspace}
    return bypass(products.product_and_sum, a, b, summed, sum_shape, **options)


@product_and_sum.register_fake
def _(a: Tensor, b: Tensor, summed: str, sum_shape: Sequence[int], *_: Any) -> Any:
    return a.new_empty(products.result_shape(a, b)), a.new_empty(sum_shape)
