"""Running a product from inside an intercepted call: no interceptor or hook sees it again."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from ..api import matmul, supported
from ..operands.hooks import apply_operand, unhooked
from ..plan.cache import CACHE
from ..plan.plan import Plan
from ..runtime import _call
from ..runtime._call import Call

R = TypeVar("R")

_HOOKS = apply_operand.registry  # the default, and any that are registered
_nested = contextvars.ContextVar("blasplan.nested", default=False)
is_nested = _nested.get  # while it is true, an interceptor must want no call


def nested(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """The flag is set only in a copy of the context, so no interruption can leave it on."""
    context = contextvars.copy_context()
    context.run(_nested.set, True)
    return context.run(function, *args, **kwargs)


def run(a: Any, b: Any, arguments: dict[str, Any], plan: Plan | None = None) -> Any:
    """`matmul`, or a call of `plan`. An interceptor that only watches still sees it."""
    return nested(plan or matmul, unhooked(a), unhooked(b), **arguments)


def is_supported(a: Any, b: Any, arguments: dict[str, Any]) -> bool:
    return supported(unhooked(a), unhooked(b), **arguments)


def is_hooked(a: Any, b: Any) -> bool:
    """Whether either operand has an `apply_operand` of its own."""
    return len(_HOOKS) > 1 and not (unhooked(a) is a and unhooked(b) is b)


def read(a: Any, b: Any, arguments: dict[str, Any]) -> Call:
    """Its `key()` is the same for all calls with the same types, layouts and options."""
    if len(_HOOKS) > 1:
        a, b = unhooked(a), unhooked(b)
    return _call.read(a, b, arguments)


def launch(a: Any, b: Any, arguments: dict[str, Any], call: Call | None = None) -> Any:
    """`matmul` by the shortest way. `call` is what `read` gave for it, if that is at hand."""
    if call is None:
        call = _call.read(a, b, arguments) if len(_HOOKS) == 1 else read(a, b, arguments)
    # Such a reading is for a plan, which serves every alpha and so takes no shortcut for zero.
    is_zero = "alpha" in arguments and call.scalars.get("alpha") == 0
    if not is_zero and (routine := CACHE.find(call.key())):
        return call.run(routine)
    return run(a, b, arguments)
