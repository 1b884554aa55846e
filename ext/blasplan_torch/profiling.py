"""Naming products for `torch.profiler`, which also makes NVTX ranges of them, and for Nsight."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import peel

from . import _private
from .tensors.dtypes import NAMES

R = TypeVar("R")

IS_UNDER_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ  # by which a tool collects NVTX ranges

_labelled = contextvars.ContextVar("blasplan_torch.labelled", default=False)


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


def is_due() -> bool:
    """Whether someone is profiling, and this call has no name yet."""
    return (_private.PROFILER[_private.IS_ENABLED] or IS_UNDER_NSIGHT) and not _labelled.get()


def _run(name: str, tensors: list[Tensor], work: Callable[[], R]) -> R:
    _labelled.set(True)
    is_ranged = IS_UNDER_NSIGHT and torch.cuda.is_initialized()
    ranged = torch.cuda.nvtx.range("{}", name) if is_ranged else contextlib.nullcontext()
    with ranged, _private.record_function(name, tensors):
        return work()


def labelled(name: str, between: str, operands: Sequence[Any], work: Callable[[], R]) -> R:
    """Do `work`, a call once more, under its name. No interruption can leave the flag on."""
    name = f"blasplan::{name} {between.join(map(_text, operands))}".rstrip()
    tensors = [parent for x in operands if isinstance(parent := peel(x)[1], Tensor)]
    return contextvars.copy_context().run(_run, name, tensors, work)
