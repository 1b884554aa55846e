"""`grouped_matmul`, from inside an intercepted call."""

from typing import Any

from ..lists import calls
from ..lists.calls import LISTS, Arguments, entry_arguments, multiply, one_by_one
from ..lists.plan import GroupedPlan

__all__ = ["LISTS", "GroupedPlan", "check_types", "entry_arguments", "multiply", "one_by_one"]


def check_types(a: list[Any], b: list[Any], arguments: Arguments) -> None:
    """That each list has one type, which is left until autocast has had its say."""
    calls.read(a, b, arguments)[0].types()
