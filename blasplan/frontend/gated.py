"""A gate whose two weights lie apart."""

from typing import Any

from ..core.errors import Refusal, UnsupportedError
from ..operands.hooks import Packed, peel, stored
from ..operands.libraries import TO_WATCH, Interceptor
from ..operands.tracing import untraced
from ..runtime import _call
from . import calls


def _is_recorded(interceptor: Interceptor | None, *arrays: Any) -> bool:
    """Whether it needs this call. One that only watches, as for a profiler, does not."""
    if interceptor is None:
        return False
    found = [stored(peel(x)[1]) for x in arrays if x is not None]
    parts = [y for x in found for y in (x.arrays.values() if isinstance(x, Packed) else x)]
    return interceptor.wants(any(map(interceptor.tracked, parts))) != TO_WATCH


@untraced
def gated_matmul(
    a: Any,
    gate: Any,
    up: Any,
    *,
    activation: Any,
    biases: tuple[Any, Any] = (None, None),
    compute: str | None = None,
) -> Any:
    """`activation(a @ gate + biases[0]) * (a @ up + biases[1])`, as a new array.

    `gate` and `up` are operands as `b` is, and have one shape. It is for inference: a call that
    the arrays' library would have to record or to cast raises `UnsupportedError`.
    """
    products = []
    for b, bias, function in zip((gate, up), biases, (activation, None), strict=True):
        arguments = {"bias": bias, "activation": function, "compute": compute}
        call = _call.read(a, b, arguments)
        a, b = call.applied_a or a, call.applied_b or b
        if _is_recorded(call.interceptor(), a, b, bias):
            raise UnsupportedError(
                Refusal.GRADIENT, "a gate of two weights is only for inference, without autocast"
            )
        products.append((b, arguments))
    first, second = [calls.run(a, b, arguments) for b, arguments in products]
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        raise UnsupportedError(Refusal.SHAPE, "gate and up give results of unlike shapes or types")
    first *= second
    return first
