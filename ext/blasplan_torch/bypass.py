"""Calling blasplan from inside an interception, without being intercepted again."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")


class _Bypass(threading.local):
    active = False

    def __call__(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        before, self.active = self.active, True
        try:
            return function(*args, **kwargs)
        finally:
            self.active = before


bypass = _Bypass()
