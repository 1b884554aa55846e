"""Telling a number that is written out in the user's code from one that may change.

Only the first may shape a kernel. Either way the result is right, as the function is traced anew.
"""

import dis
import functools
import sys
from collections.abc import Container
from types import CodeType, FrameType
from typing import Any

from ..proxy import is_users

_LOADS = "LOAD_CONST", "LOAD_SMALL_INT"
_PREFIXES = "PRECALL", "KW_NAMES", "EXTENDED_ARG"  # which come between a call and its arguments


def _start(x: dis.Instruction) -> tuple[int, int]:
    return (x.positions.lineno or 0, x.positions.col_offset or 0) if x.positions else (0, 0)


@functools.lru_cache(maxsize=1024)
def _literals(code: CodeType, offset: int, are_last: bool) -> list[Any]:
    """Those inside the operation at this offset, or only those with which its operands end."""
    *before, operation = [x for x in dis.get_instructions(code) if x.offset <= offset]
    found = []
    for x in reversed(before):
        if _start(x) < _start(operation) or (are_last and x.opname not in _LOADS + _PREFIXES):
            break
        found += [x.argval] * (x.opname in _LOADS)
    return found


def is_literal(x: Any, wanted: Container[float], is_last: bool = True) -> bool:
    """Whether `x` is among the `wanted` numbers, and is written in the operation that the user's
    code is now at. `is_last` says that it comes after the array there."""
    if type(x) not in (int, float) or x not in wanted:
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and not is_users(frame):
        frame = frame.f_back
    return frame is not None and x in _literals(frame.f_code, frame.f_lasti, is_last)
