"""`einsum` under autograd, autocast and the compiler. Each stage is one node, or one operator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils.flop_counter import register_flop_formula

import blasplan as bp
from blasplan.frontend import calls, contractions, peel
from blasplan.frontend.contractions import (
    UPDATE,
    Contraction,
    Recorder,
    Request,
    Stage,
    batched,
    written,
)

from . import _private, profiling
from .autograd import transforms
from .autograd.gradients import in_memory
from .tensors.dtypes import BY_NAME, NAMES
from .tensors.operands import cast, needs_gradient, oriented


@functools.lru_cache(maxsize=1024)
def _stage_of(subscripts: str, dtype: torch.dtype, compute: str, options: str = "") -> Stage:
    return Stage((), written(subscripts), NAMES[dtype], compute, options)


def _run(
    subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, compute: str, options: str = ""
) -> Tensor:
    request = _stage_of(subscripts, dtype, compute, options).request
    result: Tensor = calls.nested(contractions.contract, request, operands, {})
    return result


def _save(ctx: Any, fields: Sequence[Any], operands: Sequence[Tensor], needs: Any) -> None:
    """An operand is kept only for the gradients of the others."""
    ctx.stage = _stage_of(*fields)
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
        request, own = contractions.gradient(ctx.stage, position, form, types)
        found: Tensor = _record(request, inputs, {})
        if found.dtype is not dtype:
            found = found.real.to(dtype)
        return found if found.shape == shape else found.reshape(own).expand(shape)

    return [of(position) if is_needed else None for position, is_needed in enumerate(needs)]


_operator = torch.library.custom_op("blasplan::contract", _run, mutates_args=())


@_operator.register_fake
def _(
    subscripts: str, operands: Sequence[Tensor], dtype: torch.dtype, *_: Any, **__: Any
) -> Tensor:
    contraction, shapes = written(subscripts), [x.shape for x in operands]
    extents = contraction.extents(shapes)
    for term, shape in zip(contraction.terms, shapes, strict=True):
        for label, extent in zip(term, shape, strict=True):
            _private.check(extent == extents[label], lambda: f"{shapes} do not suit {subscripts}")
    return operands[0].new_empty(contraction.result_shape(shapes), dtype=dtype)


def _save_inputs(ctx: Any, inputs: Any, output: Tensor) -> None:
    subscripts, operands, *rest = inputs
    _save(ctx, (subscripts, *rest), operands, [x.requires_grad for x in operands])


def _operator_gradients(ctx: Any, grad: Tensor) -> Any:
    _, needs, *rest = ctx.needs_input_grad  # which lacks an argument that has its default
    return None, _gradients(ctx, grad, needs), *[None] * len(rest)


_operator.register_autograd(_operator_gradients, setup_context=_save_inputs)
_operator.register_vmap(
    lambda info, axes, text, *rest: (_operator(str(batched(written(text), axes[1])), *rest), 0)
)


@register_flop_formula(torch.ops.blasplan.contract)
def _flops(subscripts: str, shapes: Sequence[Any], *rest: Any, **_: Any) -> int:
    """As for torch's own operations, only products count."""
    return contractions.flops(_stage_of(subscripts, *rest), shapes)


# The functions below take the operator's other arguments first, and then its operands.
_FIELDS = 4


def _as_operator(*inputs: Any) -> Any:
    return _operator(inputs[0], inputs[_FIELDS:], *inputs[1:_FIELDS])


def _save_spread(ctx: Any, inputs: Any, output: Any = None) -> None:
    _save(ctx, inputs[:_FIELDS], inputs[_FIELDS:], ctx.needs_input_grad[_FIELDS:])


class BlasplanEinsum(torch.autograd.Function):
    """Outside the compiler, where the operator would cost more host time than the launch."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_spread(ctx, inputs)
        return _run(inputs[0], inputs[_FIELDS:], *inputs[1:_FIELDS])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *[None] * _FIELDS, *_gradients(ctx, grad, ctx.needs_input_grad[_FIELDS:])


def _tangent(values: list[Any], tangents: list[Any]) -> Any:
    *inputs, _ = values
    terms = [
        _apply(*inputs[:i], tangent, *inputs[i + 1 :])
        for i, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return sum(terms[1:], terms[0])


def _mapped(size: int, axes: Any, inputs: list[Any]) -> Any:
    return _apply(str(batched(written(inputs[0]), axes[_FIELDS:])), *inputs[1:]), 0


_recorded = _private.direct_apply(BlasplanEinsum)
_transformable = transforms.transformable(
    _as_operator, _save_spread, BlasplanEinsum.backward, _tangent, _mapped
)


def _apply(*inputs: Any) -> Any:
    """One stage, by the cheapest way that those who are watching can follow."""
    if _private.is_followed():
        return (_transformable if transforms.is_active() else _as_operator)(*inputs)
    if needs_gradient(*inputs[_FIELDS:]):
        return _recorded(*inputs)
    return _run(inputs[0], inputs[_FIELDS:], *inputs[1:_FIELDS])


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
    return _apply(subscripts, BY_NAME[stage.dtype], stage.compute, stage.options, *operands)


# The order is only a matter of speed, so it is found for the lengths of the moment.
_record = Recorder(
    lambda x: (_private.hints(x.shape), NAMES[x.dtype]),
    _stage,
    lambda x, dtype: x.to(BY_NAME[dtype]),
    torch,
)


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and unpack_dual(x).tangent is not None


def intercept(request: Request, operands: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The types of a plan are fixed, and so are those of `out`, so autocast leaves those alone."""
    if not torch.compiler.is_compiling() and profiling.is_due():
        again = functools.partial(contractions.contract, request, operands, kwargs)
        return profiling.labelled("einsum", ", ", operands, again)
    operands = [x if isinstance(x, Tensor) else oriented(*peel(x)) for x in operands]
    if _private.is_any_autocast_enabled() and not (request.planned or "out" in kwargs):
        operands = [cast(x, kwargs.get("stream")) for x in operands]
        kwargs = {k: cast(x, kwargs.get("stream")) if k == "c" else x for k, x in kwargs.items()}
    arrays, others = [*operands, *kwargs.values()], [x for x in kwargs if x not in UPDATE]
    is_differentiated = needs_gradient(*arrays)
    if not others and (is_differentiated or _private.is_followed()):
        return _record(request, operands, kwargs)
    if is_differentiated or (_private.is_forward_mode() and any(map(_has_tangent, arrays))):
        raise bp.UnsupportedError(
            bp.Refusal.GRADIENT,
            f"a tensor requires a gradient, but an einsum with {' and '.join(others)} has "
            "none; leave that out, detach the tensor, or use torch.no_grad()",
        )
    return calls.nested(contractions.contract, request, operands, kwargs)
