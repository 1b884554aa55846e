"""What `torch.compile` traces in place of `einsum`. Importing this imports the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blasplan.frontend import contractions as calls
from blasplan.frontend.contractions import Request

from . import contractions
from .arguments import needs_gradient
from .compiling import outside_the_graph
from .subclasses import BARE
from .transforms import is_forward_mode


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(fields: tuple[Any, ...], *operands: Tensor) -> Any:
    """The order is found on the compiler's stand-ins, and each stage becomes an operator."""
    return contractions.intercept(Request(*fields), operands, {})


def intercept(request: Request, operands: Sequence[Any], arguments: dict[str, Any]) -> Any:
    out = arguments.get("out")
    tensors = [*operands, *arguments.values()]
    are_bare = operands and all(type(x) in BARE for x in tensors)
    # The compiler's later passes would not tell an operator of dual tensors outside torch.func.
    are_dual = is_forward_mode() and not torch._C._are_functorch_transforms_active()
    if torch.compiler.is_dynamo_compiling() and are_bare and not are_dual:
        if out is None:
            return _in_graph(tuple(request), *operands)
        if not (needs_gradient(*tensors) or request.out_dtype or torch.is_autocast_enabled()):
            subscripts, optimize, _, *rest = request
            result = _in_graph((subscripts, optimize, out.dtype, *rest), *operands)
            if result.shape == out.shape:
                return out.copy_(result)
    return outside_the_graph(calls.contract, (request, operands, arguments), {})
