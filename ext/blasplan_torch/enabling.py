"""`enabled`: torch's own products, through blasplan where that gains. The compiler traces this.

A handler returns None to leave a call to torch, as it does any that torch would refuse.
"""

import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import blasplan as bp

from . import policy
from ._private import is_any_autocast_enabled
from .tensors.dtypes import compute_for
from .tensors.subclasses import BARE

_MAX_OPERANDS = 32  # of an einsum that is considered
_LABELS = string.ascii_letters


def _product(a: Any, b: Any, **kwargs: Any) -> Tensor | None:
    return policy.attempt(a, b, kwargs) if policy.takes_product(a, b, kwargs) else None


def _have_rank(rank: int, a: Any, b: Any) -> bool:
    are_dense = all(isinstance(x, Tensor) and not x.is_nested for x in (a, b))
    return are_dense and a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]


def _mm(input: Any, mat2: Any) -> Tensor | None:
    return _product(input, mat2) if _have_rank(2, input, mat2) else None


def _bmm(input: Any, mat2: Any) -> Tensor | None:
    return _product(input, mat2) if _have_rank(3, input, mat2) else None


def _baddbmm(input: Any, batch1: Any, batch2: Any, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    if not _have_rank(3, batch1, batch2) or not isinstance(input, Tensor):
        return None
    if not all(type(x) in (int, float) for x in (alpha, beta)) or alpha == 0:
        return None
    return _product(batch1, batch2, c=input, alpha=alpha, beta=beta)


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    kwargs = {} if bias is None else {"bias": bias}
    if not (isinstance(weight, Tensor) and weight.ndim == 2):
        return None
    if not policy.takes_product(input, weight, kwargs, True):
        return None
    is_by_columns = bias is None or bias.shape == weight.shape[:1]
    return policy.attempt(input, bp.transpose(weight), kwargs) if is_by_columns else None


def _einsum(subscripts: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not (isinstance(subscripts, str) and policy.takes_einsum(subscripts, operands)):
        return None
    try:
        return bp.einsum(subscripts, *operands, compute=compute_for(operands[0]))
    except policy.REFUSALS:
        return None


def _tensordot(a: Any, b: Any, dims: Any = 2, out: Any = None) -> Any:
    """Autocast gives it the wider of its operands' types, and not the type that an einsum gets."""
    if out is not None or is_any_autocast_enabled() or type(a) not in BARE or type(b) not in BARE:
        return None
    if type(dims) is int and 0 <= dims <= min(a.ndim, b.ndim):
        dims = [*range(a.ndim - dims, a.ndim)], [*range(dims)]
    if not (isinstance(dims, list | tuple) and len(dims) == 2) or a.ndim + b.ndim > len(_LABELS):
        return None
    left, right = _summed(dims[0], a.ndim), _summed(dims[1], b.ndim)
    if left is None or right is None or len(left) != len(right):
        return None
    first = _LABELS[: a.ndim]
    second = [first[left[right.index(i)]] if i in right else _LABELS[~i] for i in range(b.ndim)]
    kept = [x for x in first if x not in second] + [x for x in second if x not in first]
    return _einsum(f"{first},{''.join(second)}->{''.join(kept)}", a, b)


def _summed(axes: Any, rank: int) -> list[int] | None:
    if not isinstance(axes, list | tuple) or any(type(i) is not int for i in axes):
        return None
    found = [i % rank for i in axes if -rank <= i < rank]
    return found if len({*found}) == len(axes) else None


# Each function's handler, how many positional arguments it takes, and which keywords.
_HANDLERS: dict[Any, tuple[Callable[..., Tensor | None], tuple[int, ...], tuple[str, ...]]] = {
    function: (handler, counts, keywords)
    for functions, handler, counts, keywords in (
        ((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul), _product, (2,), ()),
        ((torch.mm, Tensor.mm), _mm, (2,), ()),
        ((torch.bmm, Tensor.bmm), _bmm, (2,), ()),
        ((torch.baddbmm, Tensor.baddbmm), _baddbmm, (3,), ("alpha", "beta")),
        ((functional.linear,), _linear, (2, 3), ("bias",)),
        ((torch.tensordot,), _tensordot, (2, 3), ("dims", "out")),
        ((torch.einsum,), _einsum, tuple(range(2, _MAX_OPERANDS + 2)), ()),
    )
    for function in functions
}


class _Enabled(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS:
            handler, counts, keywords = _HANDLERS[func]
            if len(args) in counts and all(name in keywords for name in kwargs):
                result = handler(*args, **kwargs)
                if result is not None:
                    return result
        return func(*args, **kwargs)


policy.HARMLESS_MODES.add(_Enabled)


def enabled() -> TorchFunctionMode:
    """A context in which this thread's products go through blasplan where it expects a gain.

    They are `matmul`, `@`, `mm`, `bmm`, `baddbmm`, `linear`, `tensordot` and `einsum`. Types,
    errors and gradients stay torch's, and so does its TF32 setting.
    """
    return _Enabled()
