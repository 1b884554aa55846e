"""Attention of one token over a static cache.

Given a mask, transformers may repeat the keys and values for each head of queries that shares them,
and torch's fused kernels leave a head's whole length to one block. Two products fill the GPU.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..tensors.dtypes import HALVES

_NAME = "sdpa"


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """The heads that share their keys are the rows of one matrix. Scores are never in 16 bits."""
    q, k, v = [x.reshape(len(bias), -1, x.shape[-1]) for x in (query, key, value)]
    if q.is_cuda and q.dtype in HALVES:
        scores = torch.bmm(q, k.mT, out_dtype=torch.float32)
    else:
        scores = q.to(bias.dtype) @ k.mT.to(bias.dtype)
    weights = torch.add(bias, scores, alpha=scale).softmax(-1).to(v.dtype)
    return (weights @ v).view(len(query), 1, query.shape[1], -1)


class _Grouping:
    def __init__(self, original: Any) -> None:
        self._original, self._thread = original, threading.get_ident()
        self._biases: dict[tuple[Tensor, int, torch.dtype], Tensor] = {}

    def _bias(self, mask: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
        """A row for each sequence and head of keys. Tensors are hashed by their identity."""
        if (key := (mask, heads, dtype)) not in self._biases:
            rows = mask[:, 0].repeat_interleave(heads, dim=0)
            self._biases[key] = torch.where(rows, 0.0, -torch.inf).to(dtype)
        return self._biases[key]

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or not _is_usual(args, kwargs):
            return self._original(module, *args, **kwargs)
        query, key, value, mask = args
        bias = self._bias(mask, key.shape[1], torch.promote_types(query.dtype, torch.float32))
        scale = query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
        return _attention(query, key, value, bias, scale), None


def _is_usual(args: Any, kwargs: dict[str, Any]) -> bool:
    """One token, one type, one mask for all heads, and nothing else that changes the scores."""
    if len(args) != 4 or not all(type(x) is Tensor and x.ndim == 4 for x in args):
        return False
    query, key, value, mask = args
    others = [x for name, x in kwargs.items() if name != "scaling"]
    return (
        query.shape[2] == 1
        and key.shape[:3] == value.shape[:3]
        and query.dtype is key.dtype is value.dtype
        and not torch.is_autocast_enabled(query.device.type)
        and (mask.dtype, mask.shape) == (torch.bool, (len(key), 1, 1, key.shape[2]))
        and not any(x.is_floating_point() for x in others if torch.is_tensor(x))
        and not any(x for x in others if isinstance(x, float))  # as a rate of dropout is
    )


@contextlib.contextmanager
def grouping_queries() -> Iterator[None]:
    """For one step, on this thread. One thread at a time may be in here."""
    original = ALL_ATTENTION_FUNCTIONS[_NAME]
    if not getattr(original, "__module__", "").startswith("transformers."):
        yield
        return
    ALL_ATTENTION_FUNCTIONS[_NAME] = _Grouping(original)
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS.pop(_NAME)  # which uncovers the registered one
