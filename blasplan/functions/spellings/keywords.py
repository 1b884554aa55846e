"""Entering a spelling in the tables, and reading the arguments that many have."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from ..proxy import METHODS, NUMPY, TORCH

F = TypeVar("F", bound=Callable[..., Any])


def spelled(names: str, *tables: dict[str, Any]) -> Callable[[F], F]:
    """By default as a method, and as a function of both libraries."""

    def enter(function: F) -> F:
        for table in tables or (METHODS, NUMPY, TORCH):
            table.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def spelled_apart(name: str) -> Callable[[F], F]:
    """For a function whose first argument says whose it is: True for torch's, False for NumPy's,
    and None for a method."""

    def enter(function: F) -> F:
        NUMPY[name], TORCH[name] = (functools.partial(function, x) for x in (False, True))
        METHODS[name] = lambda *args, **kwargs: function(None, *args, **kwargs)
        return function

    return enter


def either(*values: Any) -> Any:
    """The first that is given. NumPy says `axis`, and torch `dim`."""
    for value in values:
        if value is not None:
            return value
    return None


def integers(given: Any) -> tuple[int, ...]:
    """One, or several."""
    if isinstance(given, (tuple, list)):
        return tuple(map(operator.index, given))
    return (operator.index(given),)


def refuse_others(name: str, keywords: dict[str, Any]) -> None:
    for keyword, value in keywords.items():
        if value is not None:
            raise TypeError(f"{name} cannot have {keyword} in an epilogue function")
