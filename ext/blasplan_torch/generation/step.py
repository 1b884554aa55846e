"""One decoding step as a graph, with the memory that it reads and writes."""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import attention, caches, capture
from .capture import Tensors

_MASK = "attention_mask"
_CONSTANTS = type(None), bool, int, float, str
_capturing = threading.Lock()


class UnsuitedError(Exception):
    """Its message says why a graph cannot serve."""


class Call(NamedTuple):
    """The arguments of a model's `forward` for one token."""

    cache_name: str
    cache: Any
    tensors: Tensors
    constants: dict[str, Any]
    position: int  # the tokens before this one

    @property
    def capacity(self) -> int:
        return caches.capacity_for(self.position + 1)

    @property
    def signature(self) -> Hashable:
        """All but the capacity that a graph is captured for. The mask grows with the cache."""
        shapes = [
            (name, x.shape[: 1 if name == _MASK else None], x.dtype, x.device)
            for name, x in self.tensors.items()
        ]
        return *shapes, *self.constants.items()


def call_of(inputs: dict[str, Any]) -> Call:
    """Of inputs that have a usual cache."""
    tensors = {name: x for name, x in inputs.items() if type(x) is Tensor}
    constants = {name: x for name, x in inputs.items() if type(x) in _CONSTANTS}
    others = [name for name in inputs if name not in tensors and name not in constants]
    if len(others) != 1:
        raise UnsuitedError("its inputs are not tensors, numbers and one cache")
    cache = inputs[others[0]]
    position, tokens, mask = cache.get_seq_length(), tensors.get("input_ids"), tensors.get(_MASK)
    if tokens is None or tokens.shape[1:] != (1,):
        raise UnsuitedError("its steps are not of one token")
    if mask is not None and mask.shape[1:] != (position + 1,):
        raise UnsuitedError("its mask does not have one column for each token")
    return Call(others[0], cache, tensors, constants, position)


class Step:
    """For the calls that have the signature and the capacity of this one."""

    def __init__(self, call: Call) -> None:
        self.size = caches.size_of(call.cache, call.capacity)
        with torch.inference_mode(False):  # or only calls in that mode could write to them
            self.buffers = caches.Buffers(call.cache, call.capacity)
            self._inputs = {
                name: x.new_empty((len(x), call.capacity) if name == _MASK else x.shape)
                for name, x in call.tensors.items()
            }

    def load(self, call: Call) -> None:
        """Take over a sequence."""
        self.buffers.load(call.cache)
        if _MASK in self._inputs:
            self._inputs[_MASK].zero_()

    def _set(self, call: Call) -> None:
        self.buffers.position.fill_(call.position)
        for name, x in call.tensors.items():
            buffer = self._inputs[name]
            (buffer.narrow(1, 0, call.position + 1) if name == _MASK else buffer).copy_(x)

    def _forward(self, forward: Any, call: Call) -> Tensors:
        cache = self.buffers.as_cache()
        with attention.grouping_queries():
            output = forward(**self._inputs, **call.constants, **{call.cache_name: cache})
        if any(layer.updates != 1 for layer in cache.layers):
            raise UnsuitedError("it does not add one token to each layer of its cache")
        self._output = type(output), [name for name, x in output.items() if x is cache]
        results = {name: x for name, x in output.items() if x is not cache}
        if not all(type(x) is Tensor for x in results.values()):
            raise UnsuitedError("it returns more than tensors and its cache")
        return results

    def capture(self, forward: Any, call: Call) -> None:
        """The step first runs once, so that whatever it makes on first use is made for real."""
        self._set(call)
        device = self.buffers.position.device
        kept = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # whose copies of weights do not last
        try:
            with _capturing:
                self._forward(forward, call)
                self._graph = capture.Graph(lambda: self._forward(forward, call), device)
        finally:
            torch.set_autocast_cache_enabled(kept)

    def replay(self, call: Call) -> Any:
        """The model's output. Its cache is the call's, which `buffers.show` brings up to date."""
        self._set(call)
        cls, cache_names = self._output
        return cls(**self._graph.replay(), **dict.fromkeys(cache_names, call.cache))
