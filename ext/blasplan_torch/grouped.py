"""`grouped_matmul` under autograd and the compiler. A whole list is one node, or one operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from blasplan.frontend import calls, lists

from . import _private
from .autograd.gradients import as_dtype_of, in_memory
from .tensors.dtypes import result_dtype
from .tensors.operands import needs_gradient

Tensors = Sequence[Tensor]
Number = int | float | complex


def _run(a: Any, b: Any, c: Any, alpha: Number, beta: Number, compute: str | None) -> list[Tensor]:
    terms = {"c": c, "beta": beta} if c else {}
    return calls.nested(lists.multiply, a, b, {"alpha": alpha, "compute": compute, **terms})


def _save(ctx: Any, a: Tensors, b: Tensors, c: Tensors, settings: Any) -> None:
    """An operand is kept only for the other's gradient."""
    ctx.settings, ctx.terms = settings, [(x.shape, x.dtype) for x in c]
    others = zip((*a, *b), (*b, *a), strict=True)
    ctx.save_for_backward(*[x if other.requires_grad else None for x, other in others])


def _gradients(ctx: Any, grads: Sequence[Any], needs: Sequence[bool]) -> list[Tensor | None]:
    """For all of `a`, of `b` and of `c`. Each of the first two is a list of products again."""
    (alpha, beta, compute), saved, n = ctx.settings, ctx.saved_tensors, len(grads)
    grads = [x if x is None else in_memory(x) for x in grads]
    wanted = [i for i, is_needed in enumerate(needs) if is_needed and grads[i % n] is not None]
    products = [i for i in wanted if i < 2 * n]
    left = [grads[i] if i < n else saved[i - n].mH for i in products]
    right = [saved[n + i].mH if i < n else grads[i - n] for i in products]
    found = dict(zip(products, apply(left, right, [], alpha.conjugate(), 1, compute), strict=True))
    for i in wanted[len(products) :]:
        shape, dtype = ctx.terms[i % n]
        grad = grads[i % n].sum_to_size(shape)
        found[i] = as_dtype_of(grad if beta == 1 else grad * beta.conjugate(), dtype)
    return [found.get(i) for i in range(len(needs))]


class BlasplanGroupedMatmul(torch.autograd.Function):
    """Outside the compiler, where the operator would cost more host time than the launch."""

    @staticmethod
    def forward(ctx: Any, n: int, settings: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        a, b, c = tensors[:n], tensors[n : 2 * n], tensors[2 * n :]
        results, needs = _run(a, b, c, *settings), ctx.needs_input_grad[2:]
        _save(ctx, a, b, c, settings)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for i, x in enumerate(results) if not any(needs[i::n])])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads, ctx.needs_input_grad[2:])


_recorded = _private.direct_apply(BlasplanGroupedMatmul)

operator = torch.library.custom_op(
    "blasplan::grouped_matmul",
    _run,
    mutates_args=(),
    schema="(Tensor[] a, Tensor[] b, Tensor[] c, Scalar alpha, Scalar beta, str? compute) "
    "-> Tensor[]",
)


@operator.register_fake
def _(a: Tensors, b: Tensors, *_: Any) -> list[Tensor]:
    for i, (x, y) in enumerate(zip(a, b, strict=True)):
        text = (
            f"entry {i}: the inner sizes differ: a has shape {x.shape}, and b has shape {y.shape}"
        )
        _private.check(x.shape[1] == y.shape[0], lambda text=text: text)
    dtype = result_dtype(a[0].dtype, b[0].dtype, None)
    return [x.new_empty((x.shape[0], y.shape[1]), dtype=dtype) for x, y in zip(a, b, strict=True)]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    n, needs = len(grads), [x for each in ctx.needs_input_grad[:3] if each for x in each]
    found = _gradients(ctx, grads, needs)
    return found[:n], found[n : 2 * n], found[2 * n :], None, None, None


def _save_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    a, b, c, *settings = inputs
    _save(ctx, a, b, c, settings)


operator.register_autograd(_backward, setup_context=_save_inputs)


@register_flop_formula(torch.ops.blasplan.grouped_matmul)
def _flops(a: Sequence[Sequence[int]], b: Sequence[Sequence[int]], *_: Any, **__: Any) -> int:
    return sum([2 * m * k * n for (m, k), (_, n) in zip(a, b, strict=True)])


def takes(kwargs: dict[str, Any]) -> bool:
    """Whether the node and the operator can hold these values of its other arguments."""
    are_numbers = all(
        isinstance(kwargs.get(x, 1), (int, float, complex)) for x in ("alpha", "beta")
    )
    is_complete = "c" in kwargs or "beta" not in kwargs
    return are_numbers and is_complete and isinstance(kwargs.get("compute", ""), str)


def settings_of(kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    return kwargs.get("alpha", 1), kwargs.get("beta", 1), kwargs.get("compute")


def apply(a: list[Tensor], b: list[Tensor], c: list[Tensor], *settings: Any) -> list[Tensor]:
    """By the cheapest way that those who are watching can follow."""
    if not a:
        return []
    if _private.is_followed():
        return operator(a, b, c, *settings)  # type: ignore[no-any-return]
    if needs_gradient(*a, *b, *c):
        return list(_recorded(len(a), settings, *a, *b, *c))
    return _run(a, b, c, *settings)
