"""Calling blasplan from inside an interception, without being intercepted again."""

from typing import Any

from blasplan.frontend import calls

bypass, is_bypassed = calls.nested, calls.is_nested


def matmul(a: Any, b: Any, /, **arguments: Any) -> Any:
    return calls.run(a, b, arguments)
