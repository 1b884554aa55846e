"""Changing how a module runs, while it stays the same object with the same class name.

Its class becomes a subclass of its own, so hooks, ties, `isinstance` and copies work as before. Of
the names that a model may use, that subclass has only those that it overrides.
"""

import abc
import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn


class Kind(NamedTuple):
    """A way to run modules.

    `forward_for` is given a class and its `forward`. It gives ours, or None if that must stay. Ours
    calls the class's if that is another by then, or has not just one argument.
    """

    name: str  # as pickles have it
    forward_for: Callable[[Any, Any], Callable[..., Any] | None]
    others_for: Callable[[Any], dict[str, Any]] = lambda _: {}  # methods besides that, by name


class Recipe(NamedTuple):
    kind: Kind
    base: Any
    original: Any  # the `forward` of `base` that ours stands for
    forward: Any  # ours


class Subclass:
    """The last base of each class that is made here. `pickles.py` teaches it to be stored."""

    __slots__ = ()


def recipe_of(cls: type) -> Recipe | None:
    """Of a class that was made here."""
    return cls.__dict__.get("_blasplan_recipe")


def original_class(module: nn.Module) -> Any:
    recipe = recipe_of(type(module))
    return type(module) if recipe is None else recipe.base


def origin(function: Any) -> tuple[str, str] | None:
    """The module and the name under which a function was written. A patch has others."""
    if type(function) is not FunctionType:
        return None
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname


def forward_of(cls: type) -> Any:
    """With no descriptor run, as a scripted module's would raise."""
    return inspect.getattr_static(cls, "forward")


@functools.lru_cache(maxsize=1024)
def _subclass(kind: Kind, base: Any, original: Any) -> Any:
    if (forward := kind.forward_for(base, original)) is None:
        return base
    functools.update_wrapper(forward, original)
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "_blasplan_recipe": Recipe(kind, base, original, forward)}
    return type(base.__name__, (base, Subclass), members | kind.others_for(base))


def subclass(kind: Kind, base: type) -> Any:
    """The class for a module of the class `base`, which is that one if `kind` does not suit it."""
    return _subclass(kind, base, forward_of(base))


def may_change(module: nn.Module) -> bool:
    """Not if its `forward` is patched, or if other code has a stake in its exact class: that which
    registers subclasses, or torch's for a parametrization."""
    cls, recipe = type(module), recipe_of(type(module))
    if "forward" in vars(module) or (recipe and cls.forward is not recipe.forward):
        return False
    is_watched = any("__init_subclass__" in vars(base) for base in cls.__mro__[:-1])
    is_parametrized = nn.utils.parametrize.is_parametrized(module)
    return type(cls) in (type, abc.ABCMeta) and not (is_watched or is_parametrized)


def has_plain_attributes(cls: Any, names: Iterable[str]) -> bool:
    """Whether an instance finds these where torch keeps them, with no code of the class's own."""
    is_torchs = cls.__getattr__ is nn.Module.__getattr__
    is_torchs = is_torchs and cls.__getattribute__ is object.__getattribute__
    return is_torchs and not any(hasattr(cls, name) for name in names)
