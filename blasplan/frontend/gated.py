"""A gate whose two weights lie apart."""

from typing import Any

from ..core.errors import Refusal, UnsupportedError
from ..operands.hooks import Packed, peel, stored
from ..operands.libraries import TO_WATCH, Interceptor
from ..operands.tracing import untraced
from ..plan.cache import CACHE
from ..runtime import _call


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

    `gate` and `up` are operands as `b` is. They, and the biases, must differ only in their
    addresses and values. It is for inference: a call that the arrays' library would have to record
    or to cast raises `UnsupportedError`.
    """
    arguments = {"bias": biases[0], "activation": activation, "compute": compute, "gated": True}
    call = _call.read_halves(a, gate, up, biases[1], arguments)
    if _is_recorded(call.interceptor(), a, gate, up, *biases):
        raise UnsupportedError(
            Refusal.GRADIENT, "a gate of two weights is only for inference, without autocast"
        )
    return CACHE.router.run(call)
