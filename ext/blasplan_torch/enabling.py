"""`enabled`: torch's own products, through blasplan where that gains. The compiler traces this.

A handler returns None to leave a call to torch, as it does any that torch would refuse.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import blasplan as bp

from . import policy
from .tensors.dtypes import compute_for

_MAX_OPERANDS = 32  # of an einsum that is considered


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


# Each function's handler, how many positional arguments it takes, and which keywords.
_HANDLERS: dict[Any, tuple[Callable[..., Tensor | None], tuple[int, ...], tuple[str, ...]]] = {
    function: (handler, counts, keywords)
    for functions, handler, counts, keywords in (
        ((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul), _product, (2,), ()),
        ((torch.mm, Tensor.mm), _mm, (2,), ()),
        ((torch.bmm, Tensor.bmm), _bmm, (2,), ()),
        ((torch.baddbmm, Tensor.baddbmm), _baddbmm, (3,), ("alpha", "beta")),
        ((functional.linear,), _linear, (2, 3), ("bias",)),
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

    They are `matmul`, `@`, `mm`, `bmm`, `baddbmm`, `linear` and `einsum`. Types, errors and
    gradients stay torch's, and so does its TF32 setting.
    """
    return _Enabled()
