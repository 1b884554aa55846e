"""Acting on another package's module, whether it is imported before this one or after.

Importing torch or transformers from here would take seconds, which most programs would not want.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


class _Waiter:
    """An import finder that waits for one module, and leaves the finding to the others."""

    def __init__(self, name: str, action: Action) -> None:
        self.name, self.action, self.is_finding = name, action, False

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self.name or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self.action(module)

            loader.exec_module = execute_and_act
        return spec


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module `name`: now, or as soon as it has been imported."""
    if name in sys.modules:
        action(importlib.import_module(name))  # which waits for a thread that is importing it
    else:
        sys.meta_path.insert(0, _Waiter(name, action))
