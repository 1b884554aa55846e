"""Naming products for `torch.profiler`, which also makes NVTX ranges of them, and for Nsight."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import profiler

import blasplan as bp
from blasplan.frontend import peel

from .dtypes import NAMES

R = TypeVar("R")

IS_UNDER_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ  # by which a tool collects NVTX ranges

_labelled = contextvars.ContextVar("blasplan_torch.labelled", default=False)
is_labelled = _labelled.get


def _text(x: Any) -> str:
    flag, parent = peel(x)
    found = bp.stored(parent)
    if isinstance(found, bp.Packed):
        kind, shape = str(found.scheme), found.shape
    elif isinstance(found.array, Tensor):
        kind, shape = NAMES[found.array.dtype], tuple(found.array.shape)
    else:  # only its hook can say what it stands for
        return type(parent).__name__
    return f"{kind}[{','.join(map(str, shape))}]{'' if flag == 'N' else f'.{flag}'}"


def is_on() -> bool:
    return profiler._is_profiler_enabled or IS_UNDER_NSIGHT


def is_due() -> bool:
    """Whether someone is profiling, and this call has no name yet."""
    return is_on() and not is_labelled()


def _run(name: str, tensors: list[Tensor], work: Callable[[], R]) -> R:
    _labelled.set(True)
    is_ranged = IS_UNDER_NSIGHT and torch.cuda.is_initialized()
    ranged = torch.cuda.nvtx.range("{}", name) if is_ranged else contextlib.nullcontext()
    with ranged, torch._C._profiler._RecordFunctionFast(name, tensors):
        return work()


def labelled(name: str, between: str, operands: Sequence[Any], work: Callable[[], R]) -> R:
    """Do `work`, a call once more, under its name. As in `bypass`, the flag cannot be left on."""
    name = f"blasplan::{name} {between.join(map(_text, operands))}"
    tensors = [parent for x in operands if isinstance(parent := peel(x)[1], Tensor)]
    return contextvars.copy_context().run(_run, name, tensors, work)
