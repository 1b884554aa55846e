"""Finding extensions: the entry point named after a module loads when its types first appear."""

import functools
import importlib
from typing import Any

GROUP = "blasplan.extensions"
_BUILT_IN = {"cupy": "blasplan.operands.cupy_library"}
_NEEDS_NONE = frozenset({"builtins", "numpy", "blasplan", "typing", "abc"})


@functools.cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points  # slow to import, and NumPy users never need it

    return entry_points(group=GROUP)


@functools.cache
def load_extension(module: str) -> None:
    """Import whatever extends blasplan for the package that `module` belongs to."""
    package = module.partition(".")[0]
    if package in _BUILT_IN:
        importlib.import_module(_BUILT_IN[package])
    elif package not in _NEEDS_NONE:
        for entry in _entry_points().select(name=package):
            entry.load()


@functools.lru_cache(maxsize=256)
def load_extensions_for(cls: type) -> None:
    for base in cls.__mro__:
        load_extension(base.__module__)


def load_if_jax(x: Any) -> None:
    """What holds a JAX array may reach `jax.jit` before any call, and must be a pytree by then."""
    if hasattr(x, "aval"):
        load_extension("jax")
