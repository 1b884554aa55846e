"""torch by itself. It gets quantized operands as the same numbers in bfloat16."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from ..operands import Matrices, Product


def product(w: Matrices) -> Product:
    plain = w.exact().bfloat16()
    return lambda x: partial(torch.mm, x.exact().bfloat16(), plain.T)


def bare(row: Any) -> Callable[[], Any]:
    return partial(row.bare, *row.operands())


def eager(row: Any) -> Callable[[], Any]:
    return row.call(row.plain)


def compiled(row: Any) -> Callable[[], Any]:
    """Its programs have too few kernels to repay a pool of compilers in each process."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import_module("torch._dynamo").config.recompile_limit = 64
    return row.call(torch.compile(row.plain, dynamic=False, fullgraph=True))
