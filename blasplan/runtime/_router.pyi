from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..functions.traced import Traced
from ..problem.arguments import Options
from ._call import Call, Routine
from ._table import Table

T = TypeVar("T")

def call_directly(cls: type[T]) -> type[T]: ...

class Router:
    def __init__(
        self,
        table: Table[Any],
        miss: Callable[..., Routine],
        planned: tuple[str, str] | None = None,
        options: Options | None = None,
        defaults: dict[str, complex] = ...,
        traced: Traced | None = None,
        extras: tuple[Any, ...] | None = None,
    ) -> None: ...
    def routine(self, call: Call) -> Routine: ...
    def run(self, call: Call) -> Any: ...
    def call(self, a: Any, b: Any, arguments: Mapping[str, Any], plan: object = None) -> Any: ...
