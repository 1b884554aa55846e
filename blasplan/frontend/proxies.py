"""For an extension that writes an epilogue function's nodes itself, or translates them."""

from typing import Any

from ..functions.proxy import Proxy, record, unknown
from ..functions.traced import add_place
from ..functions.tracing import TRANSLATORS

__all__ = ["TRANSLATORS", "add_place", "is_integer", "number_beside", "record", "unknown"]


def number_beside(x: Proxy, value: Any) -> Proxy:
    """As the function that `x` belongs to would capture it."""
    return Proxy(x._tape, x._tape.position_of(value, "an epilogue function"))


def is_integer(x: Proxy) -> bool:
    """Whether it is a Python integer among `epilogue_args`."""
    return x._argument_kind() == "int"
