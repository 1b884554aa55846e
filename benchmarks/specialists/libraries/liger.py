"""Liger's fused linear cross-entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

from ..loss import Row


def loss(row: Row) -> Callable[[], Any]:
    return row.call(liger_fused_linear_cross_entropy)


def in_quarters(row: Row) -> Callable[[], Any]:
    """Its chunks have a power of two of rows: here the first that reaches a quarter of them."""
    budget = -(-row.classes // (4 * row.width))
    return row.call(partial(liger_fused_linear_cross_entropy, chunk_mem_const=budget))
