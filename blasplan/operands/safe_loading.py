"""Putting a function on the list of those that `torch.load` may call, without importing torch."""

import sys
from collections.abc import Callable
from typing import Any


class _Waiter:
    """An import finder that finds nothing. It is asked at every import, and so sees torch's.

    `torch.load` imports nothing that a file names, so there is no later moment to act.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.waiting = [function]

    def find_spec(self, *_: Any, **__: Any) -> None:
        if self.waiting:
            allow = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
            if allow is not None:
                allow(self.waiting)
                self.waiting = []  # to leave `sys.meta_path` would make this import skip a finder


def allow_in_torch_load(function: Callable[..., Any]) -> None:
    """Now if torch has been imported, or else while it is."""
    waiter = _Waiter(function)
    waiter.find_spec()
    if waiter.waiting:
        sys.meta_path.insert(0, waiter)
