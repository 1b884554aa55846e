"""Handing a call to a compiler that traces Python, and cannot follow it into the hot path."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from .extensions import load_extension

P = ParamSpec("P")
R = TypeVar("R")


class Tracer(Protocol):
    """What an extension offers in place of blasplan's functions while its compiler is at work."""

    def product(self, a: Any, b: Any, arguments: Any, plan: Any) -> Any:
        """Stands for `matmul`, or for a call of `plan` if there is one."""

    def contraction(self, request: Any, operands: Any, arguments: Any) -> Any:
        """Stands for `einsum`, or for a call of its plan."""

    def grouped(self, a: Any, b: Any, arguments: Any, plan: Any) -> list[Any]:
        """Stands for `grouped_matmul`, or for a call of `plan` if there is one."""

    def experts(self, arrays: Any, options: Any) -> Any:
        """Stands for `experts`."""

    def conversion(self, x: Any, *scheme: Any) -> Any:
        """Stands for `quantize`, or for `dequantize` if there is no scheme."""

    def outside(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Calls a function where the compiler does not look."""

    def methods(self, x: Any) -> Any:
        """The `Methods` of the library of `x`, if the compiler can follow them, or else None."""


def constant(function: Callable[P, R]) -> Callable[P, R]:
    """torch.compile runs such a function on constants and keeps the result, without tracing it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant
def _is_first_traced() -> bool:
    """A call that is traced may be the first of all, before any array has loaded an extension.

    If it is traced twice, before and after that, it takes the same path both times, as it must.
    """
    guards = sys.modules.get("torch._guards")  # which another thread may still be importing
    if guards is None or not hasattr(guards, "TracingContext"):
        return False
    if guards.TracingContext.try_get() is None:
        return False
    load_extension("torch")
    return True


_tracer: Tracer | None = None
_is_tracing: Callable[[], object] = _is_first_traced
_is_watching: Callable[[], object] = bool  # false until an extension says how to ask


def register_tracer(
    tracer: Tracer, *, is_tracing: Callable[[], object], is_watching: Callable[[], object]
) -> None:
    """Send calls to `tracer` while they are traced, or while the frames that they start may be."""
    global _tracer, _is_tracing, _is_watching
    _tracer, _is_tracing, _is_watching = tracer, is_tracing, is_watching


def tracer() -> Tracer | None:
    """Who must take this call, if anyone."""
    return _tracer if _is_tracing() or _is_watching() else None


def is_traced() -> bool:
    """Whether a compiler is tracing this very line, and arrays are only its stand-ins."""
    return bool(_is_tracing())


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keep the compiler out of a function. Its graph breaks there."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if traced := tracer():
            return traced.outside(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call
