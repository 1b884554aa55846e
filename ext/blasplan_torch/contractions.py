"""`einsum` under autograd, autocast and the compiler. Each stage is one node, or one operator."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import blasplan as bp
from blasplan.frontend import contractions as calls
from blasplan.frontend.contractions import Contraction, Request, Stage, batched, written

from . import profiling, transforms
from .arguments import _autocast, needs_gradient
from .bypass import bypass
from .dtypes import BY_NAME, NAMES
from .gains import _numbers
from .gradients import in_memory


def _run(subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str) -> Tensor:
    request = Request(written(subscripts), "auto", dtype, compute)
    result: Tensor = bypass(calls.contract, request, operands, {})
    return result


def _save(ctx: Any, subscripts: str, operands: Sequence[Tensor], compute: str) -> None:
    ctx.contraction, ctx.compute = written(subscripts), compute
    ctx.forms = [(x.shape, x.dtype) for x in operands]
    # An operand is needed only for the gradients of the others.
    count = sum([x.requires_grad for x in operands])
    ctx.save_for_backward(*[x if count > x.requires_grad else None for x in operands])


def _gradients(ctx: Any, grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    # The function that `vjp` returns runs after its transform has ended.
    unwrap: Any = torch._C._functorch.unwrap_if_dead
    saved: Any = [x if x is None else unwrap(x) for x in ctx.saved_tensors]
    grad = in_memory(grad)

    def of(position: int) -> Tensor:
        shape, dtype = ctx.forms[position]
        inputs = [grad, *[x.conj() for i, x in enumerate(saved) if i != position]]
        form, types = (shape, NAMES[dtype]), [NAMES[x.dtype] for x in inputs]
        request, own = calls.gradient(ctx.contraction, ctx.compute, position, form, types)
        found = _differentiable(request, inputs)
        found = (found if dtype.is_complex else found.real).to(dtype)
        return found if found.shape == shape else found.reshape(own).expand(shape)

    return [of(position) if is_needed else None for position, is_needed in enumerate(needs)]


def _mapped(
    apply: Callable[..., Tensor],
    axes: Sequence[int | None],
    subscripts: str,
    operands: Sequence[Tensor],
    *options: Any,
) -> tuple[Tensor, int]:
    return apply(str(batched(written(subscripts), axes)), operands, *options), 0


@torch.library.custom_op("blasplan::contract", mutates_args=())
def _operator(
    subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str
) -> Tensor:
    return _run(subscripts, operands, dtype, compute)


@_operator.register_fake
def _(subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str) -> Tensor:
    contraction, shapes = written(subscripts), [x.shape for x in operands]
    extents = contraction.extents(shapes)
    for term, shape in zip(contraction.terms, shapes, strict=True):
        for label, extent in zip(term, shape, strict=True):
            torch._check(extent == extents[label], lambda: f"{shapes} do not suit {subscripts}")
    return operands[0].new_empty(contraction.result_shape(shapes), dtype=dtype)


_operator.register_autograd(
    lambda ctx, grad: (None, _gradients(ctx, grad, ctx.needs_input_grad[1]), None, None),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1], inputs[3]),
)
_operator.register_vmap(lambda info, axes, *inputs: _mapped(_operator, axes[1], *inputs))


@register_flop_formula(torch.ops.blasplan.contract)
def _flops(subscripts: str, shapes: Sequence[Sequence[int]], *_: Any, **__: Any) -> int:
    """As for torch's own operations, only products count."""
    contraction = written(subscripts)
    first, *others = map(set, contraction.terms)
    if not others or not (first & others[0]) - {*contraction.result}:
        return 0
    return 2 * math.prod(contraction.extents(shapes).values())


class BlasplanEinsum(torch.autograd.Function):
    """Outside the compiler, where the operator would cost more host time than the launch."""

    @staticmethod
    def forward(ctx: Any, subscripts: str, dtype: Any, compute: str, *operands: Tensor) -> Tensor:
        _save(ctx, subscripts, operands, compute)
        return _run(subscripts, operands, dtype, compute)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, grad, ctx.needs_input_grad[3:])


# The Python around this only serves torch.func, and takes as long as a launch.
_apply_directly: Any = super(torch.autograd.Function, BlasplanEinsum).apply


class _Transformable(BlasplanEinsum):
    """For `torch.func` and forward mode. torch takes much longer to call one of this form."""

    @staticmethod
    def forward(subscripts: str, dtype: Any, compute: str, *operands: Tensor) -> Any:  # type: ignore[override]
        return _operator(subscripts, operands, dtype, compute)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        subscripts, ctx.dtype, ctx.compute, *operands = inputs
        ctx.contraction, ctx.forms = written(subscripts), [(x.shape, x.dtype) for x in operands]
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        subscripts, options = str(ctx.contraction), (ctx.dtype, ctx.compute)
        with transforms.primals(ctx) as saved:
            first, *others = [
                _apply(subscripts, [*saved[:i], in_memory(tangent), *saved[i + 1 :]], *options)
                for i, tangent in enumerate(tangents[3:])
                if tangent is not None
            ]
            return sum(others, first)

    @staticmethod
    def vmap(info: Any, axes: Any, subscripts: str, dtype: Any, compute: str, *xs: Tensor) -> Any:
        return _mapped(_apply, axes[3:], subscripts, xs, dtype, compute)


def _apply(subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str) -> Any:
    """One stage, by the cheapest way that those who are watching can follow."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return _Transformable.apply(subscripts, dtype, compute, *operands)  # type: ignore[no-untyped-call]
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return _operator(subscripts, operands, dtype, compute)
    if needs_gradient(*operands):
        return _apply_directly(subscripts, dtype, compute, *operands)
    return _run(subscripts, operands, dtype, compute)


def _diagonal(term: str, x: Tensor) -> tuple[str, Tensor]:
    """A view with no label twice. Its gradient is torch's own."""
    for label in term:
        while (first := term.index(label)) != (last := term.rindex(label)):
            x = x.diagonal(0, first, last)
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + label
    return term, x


def _stage(stage: Stage, inputs: list[Tensor]) -> Any:
    terms, operands = zip(*map(_diagonal, stage.contraction.terms, inputs), strict=True)
    subscripts = str(Contraction(terms, stage.contraction.result))
    return _apply(subscripts, operands, BY_NAME[stage.dtype], stage.compute)


def _differentiable(request: Request, operands: Sequence[Tensor]) -> Tensor:
    """The order is only a matter of speed, so it is found for the lengths of the moment."""
    forms = [(_numbers(x.shape), NAMES[x.dtype]) for x in operands]
    return calls.by_stages(request, operands, forms, _stage)


def intercept(request: Request, operands: Sequence[Tensor], arguments: dict[str, Any]) -> Any:
    """The types of a plan are fixed, and so are those of `out`, so autocast leaves those alone."""
    if not torch.compiler.is_compiling() and profiling.is_due():
        again = functools.partial(calls.contract, request, operands, arguments)
        return profiling.labelled("einsum", ", ", operands, again)
    if not (request.planned or "out" in arguments):
        is_cast = torch.is_autocast_enabled(operands[0].device.type)
        operands = [_autocast(x, arguments.get("stream")) if is_cast else x for x in operands]
    if not arguments:
        return _differentiable(request, operands)
    if needs_gradient(*operands, arguments.get("out")):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but an einsum with {' and '.join(arguments)} has "
            "none; leave that out, detach the tensor, or use torch.no_grad()",
        )
    return bypass(calls.contract, request, operands, arguments)
