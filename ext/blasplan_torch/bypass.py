"""Calling blasplan from inside an interception, without being intercepted again."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import blasplan as bp
from blasplan.operands.hooks import unhooked

R = TypeVar("R")

_active = contextvars.ContextVar("blasplan_torch.bypass", default=False)
is_bypassed = _active.get


def bypass(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """The flag is set only in a copy of the context, so no interruption can leave it on."""
    context = contextvars.copy_context()
    context.run(_active.set, True)
    return context.run(function, *args, **kwargs)


def matmul(a: Any, b: Any, /, **arguments: Any) -> Any:
    """`bp.matmul`, of operands whose hooks have run, or that are not the caller's."""
    return bypass(bp.matmul, unhooked(a), unhooked(b), **arguments)
