"""One decoding step as a graph, with the memory that it reads and writes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import policy
from . import attention, caches, capture
from .capture import Tensors
from .graphs import UnsuitedError

_MASK = "attention_mask"
_ATTENTIONS = "sdpa", "eager"  # which follow a mask without reading it on the host
CONSTANTS = type(None), bool, int, float, str


def is_prompt(inputs: dict[str, Any]) -> bool:
    """It may come in chunks."""
    tokens = inputs.get("input_ids")
    return tokens is not None and tokens.shape[-1] > 1


def why_not(model: Any, inputs: dict[str, Any]) -> str | None:
    """Why no graph can stand for a step, whatever its cache."""
    if not policy.is_unobserved():
        return "a mode must see each operation"
    if torch.is_grad_enabled():
        return "gradients are being recorded"
    if not model._can_compile_fullgraph:
        return "its class does not declare that it works with a static cache"
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in _ATTENTIONS:
        return f"its attention is {attention}"
    if any(x for name, x in inputs.items() if name.startswith("output_")):
        return "attentions, hidden states or the like are asked for"
    return None


class Output:
    """What a model returns, taken apart for a capture and put together after a replay."""

    def tensors_of(self, output: Any, cache: Any) -> Tensors:
        self._type, self._cache_names = type(output), [k for k, x in output.items() if x is cache]
        tensors = {name: x for name, x in output.items() if x is not cache}
        if not all(type(x) is Tensor for x in tensors.values()):
            raise UnsuitedError("it returns more than tensors and its cache")
        return tensors

    def of(self, tensors: Tensors, cache: Any) -> Any:
        return self._type(**tensors, **dict.fromkeys(self._cache_names, cache))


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
    constants = {name: x for name, x in inputs.items() if type(x) in CONSTANTS}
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
        self.size, self._output = caches.size_of(call.cache, call.capacity), Output()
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
        with attention.grouping_queries(), capture.FillingScalars():
            cache = self.buffers.as_cache()
            output = forward(**self._inputs, **call.constants, **{call.cache_name: cache})
        if any(layer.updates != 1 for layer in cache.layers):
            raise UnsuitedError("it does not add one token to each layer of its cache")
        return self._output.tensors_of(output, cache)

    def capture(self, forward: Any, call: Call) -> None:
        """The step first runs once, so that whatever it makes on first use is made for real."""
        self._set(call)
        device = self.buffers.position.device
        with capture.preparing():
            self._forward(forward, call)
            self._graph = capture.Graph(lambda: self._forward(forward, call), device)

    def replay(self, call: Call) -> Any:
        """The model's output. Its cache is the call's, which `buffers.show` brings up to date."""
        self._set(call)
        return self._output.of(self._graph.replay(), call.cache)
