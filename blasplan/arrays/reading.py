"""Reading and checking one array, outside any product."""

import functools
from typing import Any

from ..core.dtypes import DType
from ..core.views import Layout
from ..operands.schemes import QuantScheme
from ..problem.problem import Operand
from ..problem.storage import check_packed
from ..runtime import _call
from ..runtime._call import Call


def read_one(x: Any, **arguments: Any) -> Call:
    call = _call.read_one(x, arguments)
    if call.reading().trans[0] != "N":
        raise TypeError("a wrapper is only for the operands of a product; pass its parent")
    return call


@functools.lru_cache(maxsize=256)
def _checked(scheme: QuantScheme, dtype: DType, arrays: tuple[tuple[str, Layout], ...]) -> Operand:
    return check_packed("a", scheme, dtype, dict(arrays), "the quantized array")


def operand_of(call: Call) -> Operand:
    reading = call.reading()
    if "a" in reading.storage:
        return _checked(*reading.storage["a"], tuple(reading.arrays.items()))
    return Operand(reading.arrays["a"].shape, reading.arrays["a"].dtype)
