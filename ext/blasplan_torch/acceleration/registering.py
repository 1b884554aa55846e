"""Offering transformers our experts, whichever package is imported first.

Importing transformers from here would take seconds, which most programs would not want.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import experts


def _register(home: ModuleType) -> None:
    home.ExpertsInterface.register(experts.NAME, experts.forward)


class _Waiter:
    """A finder that waits for one module, and leaves the finding to the others."""

    is_finding = False

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != experts.HOME or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register(module)

            loader.exec_module = execute_and_register
        return spec


def offer_experts() -> None:
    if experts.HOME in sys.modules:
        _register(sys.modules[experts.HOME])
    else:
        sys.meta_path.insert(0, _Waiter())
