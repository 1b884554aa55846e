"""Products under `torch.vmap`, `torch.func.grad` and their kin, whose tensors have no memory.

torch peels one transform after another off an autograd function, until its forward pass is given
ordinary tensors. A mapped axis becomes a batch axis of one product, where it can.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

import blasplan as bp
from blasplan.frontend import constant

from . import gradients, irregular_ops, operators, ops, products, rows, tangents
from .packed import Operand

_TERMS = (2, 3, 4)  # the positions of c, bias and alpha among an operator's inputs, after a and b


@constant
def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_active() -> bool:
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


def may_differentiate() -> bool:
    return torch.is_grad_enabled() or is_forward_mode()


@contextlib.contextmanager
def primals(ctx: Any) -> Iterator[list[Any]]:
    """The saved tensors, for a `jvp`. torch switches forward mode off in there, for the transforms
    around it too, whose derivatives of the tangent would silently be zero."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [
            x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors
        ]


def _in_turn(function: Callable[..., Any], info: Any, dims: Any, *inputs: Any) -> Any:
    """One call for each index of the mapped axis. If there is none, zeros give the shapes."""

    def at(i: int, x: Any, dim: int | None) -> Any:
        return x if dim is None else x.select(dim, i) if info.batch_size else x.sum(dim).to(x.dtype)

    turns = range(max(1, info.batch_size))
    results = [function(*map(functools.partial(at, i), inputs, dims)) for i in turns]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    return tuple([torch.stack(x)[: info.batch_size] for x in zip(*results, strict=True)]), (0, 0)


def _in_one_batch(info: Any, dims: Any, *inputs: Any) -> Any:
    """None where the mapped axis cannot be a batch axis."""
    a, b, given, _ = irregular_ops.call_of(inputs)
    ranks = [len(x.shape) - (dim is not None) for x, dim in zip((a, b), dims, strict=False)]
    is_fixed = [
        not isinstance(a, Tensor) or given["a_index"] is not None,
        not isinstance(b, Tensor),
    ]
    varies = [dims[0] is not None or dims[1] is None, dims[1] is not None]
    if (
        given["offsets"] is not None
        or any(dim is not None for dim in dims[_TERMS[-1] + 1 :])
        or 0 in ranks
        or any(is_fixed[i] and (varies[i] or ranks[i] == 1) for i in (0, 1))
    ):
        return None
    rank, arrays = max(*ranks, 2), list(inputs)
    for i in (0, 1, *_TERMS):
        if (x := arrays[i]) is None or (i < 2 and is_fixed[i]):
            continue
        x = x[None] if dims[i] is None else x.movedim(dims[i], 0)
        if i == 0 and varies[0]:
            x = x.expand(info.batch_size, *x.shape[1:])
        # A vector becomes a row or a column, and each term gets the axis that this adds.
        if ranks[1] == 1 and i != 0:
            x = x[..., None]
        if ranks[0] == 1 and i != 1 and x.ndim > 1:
            x = x[..., None, :]
        if x.ndim > rank + 1:
            return None
        x = x[(slice(None), *[None] * (rank + 1 - x.ndim))]
        arrays[i] = arrays[i] if dims[i] is None and i in _TERMS and not arrays[i].ndim else x
    out, aux = _Product.apply(*arrays)
    added = [axis for axis, own in zip((-2, -1), ranks, strict=True) if own == 1]
    if aux.ndim == 1:  # none is kept
        return (out.squeeze(added), aux), (0, None)
    return (out.squeeze(added), aux.squeeze(added)), (0, 0)


class _Product(torch.autograd.Function):
    apply: Any

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        operators.save(ctx, inputs, output)
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_forward(*output, *[x if isinstance(x, Tensor) else None for x in inputs])

    @staticmethod
    def jvp(ctx: Any, *found: Any) -> Any:
        with primals(ctx) as (out, aux, *tensors):
            inputs = [y if x is None else x for x, y in zip(tensors, ctx.constants, strict=True)]
            a, b, given, _ = irregular_ops.call_of(tuple(inputs))
            moving = {
                name: gradients.in_memory(x)
                for name, x in zip(gradients.DIFFERENTIABLE, found, strict=False)
                if x is not None
            }
            frozen = [t for t, x in zip(found, (a, b), strict=False) if not isinstance(x, Tensor)]
            if any(x is not None for x in (*frozen, *found[6:])):
                gradients.refuse_packed()
            has_aux = products.needs_aux(given["activation"], given["gated"])
            z = aux if has_aux else out if given["activation"] else None
            after, before = tangents.of_product(a, b, given, moving, z, product)
            return after, before if has_aux else None

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return irregular_ops.irregular_matmul(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return operators.backward(sys.modules[__name__], ctx, *grads)

    @staticmethod
    def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
        return _in_one_batch(info, dims, *inputs) or _in_turn(_Product.apply, info, dims, *inputs)


class _Rows(torch.autograd.Function):
    """Adds rows into `count`, or gathers them if that is None."""

    apply: Any

    @staticmethod
    def forward(x: Tensor, index: Tensor, count: int | None) -> Any:
        return rows.gathered(x, index) if count is None else rows.added(x, index, count)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows.save(ctx, inputs, output)
        ctx.count = ctx.count if inputs[2] is None else None
        ctx.own_count = inputs[2]
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        with primals(ctx) as (index,):
            return _Rows.apply(gradients.in_memory(tangent), index, ctx.own_count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Rows.apply(grad, *ctx.saved_tensors, ctx.count), None, None

    @staticmethod
    def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
        return _in_turn(_Rows.apply, info, dims, *inputs)


add_rows = _Rows.apply


def gather_rows(x: Tensor, index: Tensor) -> Any:
    return _Rows.apply(x, index, None)


def through(*inputs: Any) -> Any:
    """The result for an operator's inputs."""
    return _Product.apply(*inputs)[0]


def product(a: Operand, b: Operand, **options: Any) -> Any:
    return through(*irregular_ops.inputs_of(a, b, options, False))


def call_matmul(a: Operand, b: Operand, given: dict[str, Any], hindrances: list[str]) -> Any:
    if TransformType.Functionalize in [x.key() for x in get_interpreter_stack() or ()]:
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE, "torch.func.functionalize cannot record a blasplan call"
        )
    if hindrances:
        raise bp.UnsupportedError(
            bp.Refusal.NO_STORAGE,
            f"inside torch.func a product cannot have {' and '.join(hindrances)}; leave that out",
        )
    if not ops.takes(a, b, given):  # the planner names the mistake
        forms = [bp.Spec(x.shape, x.dtype) for x in (a, b)]
        bp.plan_matmul(*forms, **{name: x for name, x in given.items() if not torch.is_tensor(x)})
    return through(*irregular_ops.inputs_of(a, b, given, may_differentiate()))
