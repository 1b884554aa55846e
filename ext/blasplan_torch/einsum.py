"""`einsum` under autograd, autocast and the compiler. Each stage is one node, or one operator."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import blasplan as bp
from blasplan.frontend import calls, contractions
from blasplan.frontend.contractions import Contraction, Request, Stage, batched, written

from . import _private, profiling
from .autograd import transforms
from .autograd.gradients import in_memory
from .tensors.dtypes import BY_NAME, NAMES
from .tensors.operands import cast, needs_gradient


def _run(subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str) -> Tensor:
    request = Request(written(subscripts), "auto", dtype, compute)
    result: Tensor = calls.nested(contractions.contract, request, operands, {})
    return result


def _save(ctx: Any, subscripts: str, operands: Sequence[Tensor], compute: str, needs: Any) -> None:
    """An operand is kept only for the gradients of the others."""
    ctx.contraction, ctx.compute = written(subscripts), compute
    ctx.forms, count = [(x.shape, NAMES[x.dtype]) for x in operands], sum(needs)
    ctx.save_for_backward(*[x if count > n else None for x, n in zip(operands, needs, strict=True)])


def _gradients(ctx: Any, grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    # The function that `vjp` returns runs after its transform has ended.
    saved: Any = [x if x is None else _private.unwrap_if_dead(x) for x in ctx.saved_tensors]
    grad = in_memory(grad)

    def of(position: int) -> Tensor:
        shape, name = form = ctx.forms[position]
        inputs = [grad, *[x.conj() for i, x in enumerate(saved) if i != position]]
        types, dtype = tuple([NAMES[x.dtype] for x in inputs]), BY_NAME[name]
        request, own = contractions.gradient(ctx.contraction, ctx.compute, position, form, types)
        found = _by_stages(request, inputs)
        if found.dtype is not dtype:
            found = found.real.to(dtype)
        return found if found.shape == shape else found.reshape(own).expand(shape)

    return [of(position) if is_needed else None for position, is_needed in enumerate(needs)]


_operator = torch.library.custom_op("blasplan::contract", _run, mutates_args=())


@_operator.register_fake
def _(subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str) -> Tensor:
    contraction, shapes = written(subscripts), [x.shape for x in operands]
    extents = contraction.extents(shapes)
    for term, shape in zip(contraction.terms, shapes, strict=True):
        for label, extent in zip(term, shape, strict=True):
            _private.check(extent == extents[label], lambda: f"{shapes} do not suit {subscripts}")
    return operands[0].new_empty(contraction.result_shape(shapes), dtype=dtype)


def _save_inputs(ctx: Any, inputs: Any, output: Tensor) -> None:
    subscripts, operands, _, compute = inputs
    _save(ctx, subscripts, operands, compute, [x.requires_grad for x in operands])


_operator.register_autograd(
    lambda ctx, grad: (None, _gradients(ctx, grad, ctx.needs_input_grad[1]), None, None),
    setup_context=_save_inputs,
)
_operator.register_vmap(
    lambda info, axes, text, *rest: (_operator(str(batched(written(text), axes[1])), *rest), 0)
)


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
        _save(ctx, subscripts, operands, compute, ctx.needs_input_grad[3:])
        return _run(subscripts, operands, dtype, compute)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, grad, ctx.needs_input_grad[3:])


def _tangent(values: list[Any], tangents: list[Any]) -> Any:
    subscripts, dtype, compute, *operands, _ = values
    terms = [
        _apply(subscripts, dtype, compute, *operands[:i], tangent, *operands[i + 1 :])
        for i, tangent in enumerate(tangents[3:])
        if tangent is not None
    ]
    return sum(terms[1:], terms[0])


_recorded = _private.direct_apply(BlasplanEinsum)
_transformable = transforms.transformable(
    lambda subscripts, dtype, compute, *operands: _operator(subscripts, operands, dtype, compute),
    lambda ctx, inputs, _: _save(ctx, inputs[0], inputs[3:], inputs[2], ctx.needs_input_grad[3:]),
    BlasplanEinsum.backward,
    _tangent,
    lambda _, axes, inputs: (_apply(str(batched(written(inputs[0]), axes[3:])), *inputs[1:]), 0),
)


def _apply(subscripts: str, dtype: torch.dtype, compute: str, *operands: Tensor) -> Any:
    """One stage, by the cheapest way that those who are watching can follow."""
    if _private.is_followed():
        if transforms.is_active():
            return _transformable(subscripts, dtype, compute, *operands)
        return _operator(subscripts, operands, dtype, compute)
    if needs_gradient(*operands):
        return _recorded(subscripts, dtype, compute, *operands)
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
    return _apply(subscripts, BY_NAME[stage.dtype], stage.compute, *operands)


def _by_stages(request: Request, operands: Sequence[Tensor]) -> Tensor:
    """The order is only a matter of speed, so it is found for the lengths of the moment."""
    forms = [(_private.hints(x.shape), NAMES[x.dtype]) for x in operands]
    return contractions.by_stages(request, operands, forms, _stage)


def intercept(request: Request, operands: Sequence[Tensor], kwargs: dict[str, Any]) -> Any:
    """The types of a plan are fixed, and so are those of `out`, so autocast leaves those alone."""
    if not torch.compiler.is_compiling() and profiling.is_due():
        again = functools.partial(contractions.contract, request, operands, kwargs)
        return profiling.labelled("einsum", ", ", operands, again)
    if _private.is_any_autocast_enabled() and not (request.planned or "out" in kwargs):
        operands = [cast(x, kwargs.get("stream")) for x in operands]
    if not kwargs:
        return _by_stages(request, operands)
    if needs_gradient(*operands, kwargs.get("out")):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but an einsum with {' and '.join(kwargs)} has "
            "none; leave that out, detach the tensor, or use torch.no_grad()",
        )
    return calls.nested(contractions.contract, request, operands, kwargs)
