"""What lies around the products of a layer of experts. The compiler traces this file.

Where no gradient is due, the sum over a token's rows applies the routing weights. Otherwise the
second product does, as its `alpha`: their gradient then needs only that product's input, and its
far larger result is not kept.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blasplan.frontend import experts as shared
from blasplan.frontend.experts import ID_TYPES, Mixer, Routing

from . import _private
from .autograd import transforms
from .autograd.gradients import in_memory
from .tensors.dtypes import NAMES
from .tensors.operands import needs_gradient


def _is_direct() -> bool:
    """Whether nobody needs to see an operator, which takes several times as long as a launch."""
    return not (torch.compiler.is_compiling() or _private.is_followed())


@torch.library.custom_op("blasplan::route", mutates_args=())
def _route(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (*shared.route(ids, count),)


@_route.register_fake
def _(ids: Tensor, count: int) -> Any:
    shapes = shared.routing_shapes(ids.shape, count)
    return tuple([ids.new_empty(shape, dtype=torch.int32) for shape in shapes])


@_route.register_vmap
def _(info: Any, dims: Any, *inputs: Any) -> Any:
    return transforms.in_turn(_route, info.batch_size, dims, inputs)


def route(ids: Tensor, count: int) -> Routing:
    ids = ids if NAMES[ids.dtype] in ID_TYPES else ids.long()
    return shared.route(ids, count) if _is_direct() else Routing(*_route(ids, count))


@torch.library.custom_op("blasplan::weighted_sum", mutates_args=())
def _weighted_sum(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """It has no gradient."""
    sums: Tensor = shared.sum_rows(x, index, weights)
    return sums


@torch.library.custom_op("blasplan::sum_rows", mutates_args=())
def _sum(x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """Each row of `index` names the rows of `x` to add, and each of `inverse` the sums that a row
    of `x` is in. So the gradient is the same with the two exchanged, and needs no atomics."""
    sums: Tensor = shared.sum_rows(x, index)
    return sums


for _operator in _weighted_sum, _sum:
    _operator.register_fake(lambda x, index, _: x.new_empty((index.shape[0], x.shape[1])))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    index, inverse = ctx.saved_tensors
    add = _sum if _private.is_batched_gradient(grad) else _summed
    return add(in_memory(grad), inverse, index), None, None


class BlasplanSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Any:
        _save(ctx, inputs, None)
        return shared.sum_rows(inputs[0], inputs[1])

    backward = staticmethod(_backward)


_sum.register_autograd(_backward, setup_context=_save)
_apply = _private.direct_apply(BlasplanSum)
_transformable = transforms.transformable(
    _sum, _save, _backward, lambda values, tangents: _summed(tangents[0], *values[1:3])
)


def transformed_sum(*inputs: Tensor) -> Any:
    return _transformable(*inputs)


def _summed(*inputs: Tensor) -> Any:
    if transforms.is_active():
        return transformed_sum(*inputs)
    return _apply(*inputs) if _is_direct() else _sum(*inputs)


def _is_differentiated(*tensors: Tensor) -> bool:
    return needs_gradient(*tensors) or transforms.is_active()


def _sorted(weights: Tensor, routing: Routing) -> Any:
    """As a column, with zeros for the ids that name no expert."""
    return _summed(weights.reshape(-1, 1), routing.order[:, None], routing.places.view(-1, 1))


def _by_token(rows: Tensor, routing: Routing) -> Any:
    owners = routing.order[:, None] // max(routing.places.shape[1], 1)  # -1 stays -1
    return _summed(rows, routing.places, owners)


def weighted_sum(rows: Tensor, routing: Routing, weights: Tensor) -> Any:
    """Of each token's rows."""
    if _is_differentiated(rows, weights):
        return _by_token(rows * _sorted(weights, routing), routing).to(rows.dtype)
    return (shared.sum_rows if _is_direct() else _weighted_sum)(rows, routing.places, weights)


def mix(multiply: Callable[..., Tensor], h: Tensor, routing: Routing, weights: Tensor) -> Any:
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights is a {type(weights).__name__}, but must be a tensor as ids is")
    if _is_differentiated(h, weights):
        return _by_token(multiply(h, alpha=_sorted(weights, routing)), routing)
    return weighted_sum(multiply(h), routing, weights)


MIXER = Mixer(route, mix)
shared.mixer_for.register(Tensor, lambda _: MIXER)
