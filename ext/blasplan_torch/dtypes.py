"""torch's element types by name, and the type that blasplan gives a product."""

import functools
from typing import Any

import torch

import blasplan as bp
from blasplan.frontend import arguments, constant

NAMES = {
    d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)
}
BY_NAME = {name: dtype for dtype, name in NAMES.items()}


@functools.lru_cache(maxsize=256)
def result_dtype(a: torch.dtype, b: torch.dtype, out_dtype: Any) -> torch.dtype:
    """Raises what a product of these types would."""
    return BY_NAME[arguments.result_dtype(a, b, out_dtype)]


@constant
def dtype_name(a: torch.dtype, b: torch.dtype, out_dtype: Any) -> str:
    """The result's type, or "" if there is none, in a form that the compiler keeps as it is."""
    try:
        return NAMES[result_dtype(a, b, out_dtype)]
    except (TypeError, bp.UnsupportedError):
        return ""
