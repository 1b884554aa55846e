from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from ._call import Routine
from ._signature import Signature
from ._symbols import Tape

P = ParamSpec("P")
T = TypeVar("T")

def later(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

class Binder:
    def __init__(self, tape: Tape, template: Routine) -> None: ...
    def bind(self, signature: Signature) -> Routine | None: ...

class Recording(Generic[T]):
    def __init__(self, tape: Tape, words: int, value: T, blanks: list[Any]) -> None: ...
    def replay(self, words: Sequence[int], make_objects: Callable[[], list[Any]]) -> T | None: ...
