"""`einsum`, as the compiler traces it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blasplan.frontend import contractions
from blasplan.frontend.arguments import SCALARS

from .. import _private, einsum
from ..tensors import operands
from ..tensors.dtypes import NAMES
from ..tensors.operands import needs_gradient
from ..tensors.subclasses import BARE
from .tracing import outside_the_graph, unwrap

_NUMBERS = int, float, complex


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(fields: tuple[Any, ...], *tensors: Tensor, **update: Any) -> Any:
    """The order is found on the compiler's fake tensors, and each stage becomes an operator."""
    return einsum.intercept(contractions.Request(*fields), tensors, update)


def _contract(request: Any, given: Sequence[Any], **kwargs: Any) -> Any:
    return contractions.contract(request, given, kwargs)


def _contraction(request: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result, or None for a call that the operator cannot take."""
    peeled = [operands.peel(x, unwrap) for x in given]
    arrays = [parent for _, parent in peeled]
    arrays += [x for k, x in kwargs.items() if k not in SCALARS or type(x) not in _NUMBERS]
    # Outside torch.func, the compiler's later passes do not say that forward mode is on.
    are_dual = _private.is_forward_mode() and not _private.are_transforms_active()
    if are_dual or not (given and all(type(x) in BARE for x in arrays)):
        return None
    tensors = [operands.oriented(flag, parent) for flag, parent in peeled]
    update = {name: x for name, x in kwargs.items() if name != "out"}
    if (out := kwargs.get("out")) is None:
        return _in_graph(tuple(request), *tensors, **update)
    subscripts, optimize, out_dtype, *rest = request
    if needs_gradient(*arrays) or torch.is_autocast_enabled():
        return None
    if out_dtype not in (None, out.dtype, NAMES[out.dtype]):
        return None
    result = _in_graph((subscripts, optimize, out.dtype, *rest), *tensors, **update)
    return out.copy_(result) if result.shape == out.shape else None


def contraction(request: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        result = _contraction(request, given, kwargs)
        if result is not None:
            return result
    return outside_the_graph(_contract, (request, given), kwargs)
