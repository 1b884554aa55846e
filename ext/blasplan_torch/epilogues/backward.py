"""The backward pass, on real tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import backward
from blasplan.frontend.backward import Form, Window
from blasplan.frontend.calls import nested

from .. import _private, ops
from ..autograd import gradients
from ..tensors.dtypes import BY_NAME
from . import calls


def _fused(arguments: dict[str, Any], forms: Sequence[Form], split: str | None) -> list[Any]:
    def new(shape: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=BY_NAME[dtype], device=arguments["a"].device)

    results = out = [new(*form) for form in forms[2 * bool(split) :]]
    if split:
        (*rows, columns), dtype = forms[0]
        both = new((*rows, 2 * columns), dtype)
        halves = [both[..., half] for half in backward.halves_of(2 * columns, split)]
        results, out = [both, *out], [*halves, *out]
    calls.run(arguments | {"out": tuple(out)})
    return results


def _of_product(arguments: dict[str, Any], grad: Tensor, types: dict[str, str]) -> dict[str, Any]:
    kwargs = dict(arguments)
    wanted = {name: BY_NAME[dtype] for name, dtype in types.items()}
    return gradients.of_piece(kwargs.pop("a"), kwargs.pop("b"), kwargs, grad, wanted)


def _dequantized(x: Any) -> Any:
    return bp.dequantize(x.mH).mT if x.is_transposed else bp.dequantize(x)


def new_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For its gradient. Autograd would copy one that lay by rows where `x` lies by columns."""
    if gradients.is_column_major(x):
        return x.new_empty(x.mT.shape, dtype=dtype).mT
    return x.new_empty(x.shape, dtype=dtype)


def _zeros(form: Form, like: Tensor) -> Tensor:
    shape, dtype = form[0], BY_NAME[form[1]]
    return (
        new_like(like, dtype).zero_() if like.shape == shape else like.new_zeros(shape, dtype=dtype)
    )


def _window(x: Tensor, window: Window) -> Tensor:
    for axis, (start, length, step) in window.items():
        x = x[(*[slice(None)] * axis, slice(start, start + length * step, step))]
    return x


def _add(total: Tensor, window: Window, part: Tensor) -> Tensor:
    _window(total, window).add_(part)
    return total


def _loop(count: int, step: Callable[[int, Any], Any], state: Any) -> Any:
    return functools.reduce(lambda state, i: step(i, state), range(count), state)


def _scatter(values: Tensor, indices: Tensor, axis: int, length: int) -> Tensor:
    """Those that are out of range add a zero, so the order of the additions does not matter."""
    inside = indices.clamp(0, length - 1)
    zeros = values.new_zeros([length if i == axis else n for i, n in enumerate(values.shape)])
    return zeros.scatter_add_(axis, inside, values.where(inside == indices, 0))


_LIBRARY = backward.Library(
    module=torch,
    fused=_fused,
    backward=_of_product,
    is_plain=torch.is_tensor,
    dequantize=_dequantized,
    zeros=_zeros,
    cast=lambda x, dtype: x.to(BY_NAME[dtype]),
    window=_window,
    add=_add,
    loop=_loop,
    scatter=_scatter,
)


def _conformed(grad: Tensor | None, x: Tensor, given: Sequence[Tensor]) -> Tensor:
    """As `new_like` lays it out, and in memory of its own."""
    if grad is None:
        return new_like(x, x.dtype).zero_()
    is_laid_out = (grad.mT if gradients.is_column_major(x) else grad).is_contiguous()
    if is_laid_out and grad.dtype is x.dtype and not any(_private.is_alias(grad, y) for y in given):
        return grad
    return new_like(x, x.dtype).copy_(grad if x.is_complex() else grad.real)


def run(*inputs: Any) -> tuple[Tensor, ...]:
    """The gradients that its text wants."""
    epilogue, arguments = calls.parsed(inputs[0]), calls.arguments_of(inputs)
    names = epilogue.names()
    rest = [x.resolve_conj().resolve_neg() for x in inputs[len(names) :]]
    saved = dict(zip(epilogue.saved, rest, strict=False))
    grads = dict(zip(epilogue.given, rest[len(saved) :], strict=True))
    wanted = [names[i] for i in epilogue.wanted]
    found = nested(backward.gradients, _LIBRARY, ops.by_value(arguments), wanted, saved, grads)
    return tuple([_conformed(found.get(names[i]), inputs[i], rest) for i in epilogue.wanted])
