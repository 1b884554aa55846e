"""A gate whose two weights lie apart."""

import functools
from typing import Any

from ..core.errors import Refusal, UnsupportedError
from ..hidden import fp8_result, is_recorded
from ..operands.tracing import untraced
from ..plan.cache import CACHE
from ..runtime import _call


@untraced
def gated_matmul(
    a: Any,
    gate: Any,
    up: Any,
    *,
    activation: Any,
    biases: tuple[Any, Any] = (None, None),
    compute: str | None = None,
    following: Any = None,
) -> Any:
    """`activation(a @ gate + biases[0]) * (a @ up + biases[1])`, as a new array.

    `gate` and `up` are operands as `b` is. They, and the biases, must differ only in their
    addresses and values. It is for inference: a call that the arrays' library would have to record
    or to cast raises `UnsupportedError`. If the result is only to be multiplied by `following`,
    with the same `compute`, it may be a `Quantized`.
    """
    arguments = {"bias": biases[0], "activation": activation, "compute": compute, "gated": True}
    call = _call.read_halves(a, gate, up, biases[1], arguments)
    if is_recorded(call, a, gate, up, *biases):
        raise UnsupportedError(
            Refusal.GRADIENT, "a gate of two weights is only for inference, without autocast"
        )
    if compute == "fp8" and following is not None:
        read = functools.partial(_call.read_halves, a, gate, up, biases[1])
        if out := fp8_result(call, read, arguments, following):
            call = read(arguments | {"out": out})
    return CACHE.router.run(call)
