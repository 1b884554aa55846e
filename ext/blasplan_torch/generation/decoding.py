"""One call of `generate`, whose steps are replayed for as long as that is right."""

import copy
import operator
import warnings
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import policy
from . import caches, capture
from .graphs import Graphs
from .state import State
from .step import Call, Step, UnsuitedError, call_of

_SHARE = 8  # a model's static caches take at most one part in so many of the GPU's memory
_ATTENTIONS = "sdpa", "eager"  # which follow a mask without reading it on the host
_UNUSUAL = "its cache is the caller's, or not a dynamic one of keys and values"


def _why_not(model: Any, call: Call) -> str | None:
    if not policy.is_unobserved():
        return "a mode must see each operation"
    if not caches.is_usual(call.cache):
        return _UNUSUAL
    if torch.is_grad_enabled():
        return "gradients are being recorded"
    if not model._can_compile_fullgraph:
        return "its class does not declare that it works with a static cache"
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in _ATTENTIONS:
        return f"its attention is {attention}"
    if any(x for name, x in call.constants.items() if name.startswith("output_")):
        return "attentions, hidden states or the like are asked for"
    return None


def _is_prompt(inputs: dict[str, Any]) -> bool:
    """It may come in chunks."""
    tokens = inputs.get("input_ids")
    return tokens is not None and tokens.shape[-1] > 1


class Decoding:
    """It gets the calls of `forward`. The first with a cache has the prompt, and each later one
    with that cache is a step.

    The loop keeps its dynamic cache, which is always up to date. So the model can run any step.
    """

    def __init__(self, model: Any, forward: Any, graphs: Graphs) -> None:
        self.model, self._forward, self._graphs, self._device = model, forward, graphs, model.device
        self._room = capture.memory_of(self._device) // _SHARE
        self._is_replaying = True
        self._cache: Any = None
        self._tensors: list[Tensor] = []  # of the cache, as the latest call left it
        self._state: Any = None
        self._step: Step | None = None  # of whose buffers the cache has views
        self._signature: Hashable = None
        self._key: tuple[Hashable, ...] = ()  # of that step, with its capacity first
        graphs.reason = "its forward was given no cache"

    def __call__(self, inputs: dict[str, Any]) -> Any:
        cache = caches.among(inputs) if self._is_replaying else None
        if cache is None or not (self._cache is None or self._cache is cache):
            return self._forward(**inputs)  # as for the guidance of a logits processor
        if self._cache is None or (self._state is None and _is_prompt(inputs)):
            return self._prompt(inputs, cache)
        try:
            return self._replayed(inputs)
        except UnsuitedError as error:
            self._stop(str(error))
        return self._forward(**inputs)

    def finish(self) -> None:
        if self._step is not None:
            kept, self._cache = weakref.ref(self._cache), None
            if (cache := kept()) is not None:  # it is the caller's now
                caches.detach(cache)
        self._give_back()

    def _stop(self, reason: str) -> None:
        self._is_replaying, self._graphs.reason, self._tensors = False, reason, []

    def _give_back(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            self._graphs.give(self._key, step, self._state.fingerprint, self._room)

    def _prompt(self, inputs: dict[str, Any], cache: Any) -> Any:
        self._cache, self._tensors, self._graphs.reason = cache, [], None
        output = self._forward(**inputs)
        if caches.is_usual(cache):
            self._tensors = caches.tensors_of(cache)
        else:
            self._stop(_UNUSUAL)
        return output

    def _replayed(self, inputs: dict[str, Any]) -> Any:
        if not all(map(operator.is_, caches.tensors_of(self._cache), self._tensors)):
            raise UnsuitedError("its cache changes between the steps, as in beam search")
        call = call_of(inputs)
        if self._state is None:
            self._begin(call)
        elif call.signature != self._signature:
            raise UnsuitedError("its inputs change from step to step")
        if not self._graphs.is_pure:
            return self._on_trial(inputs, call)
        return self._replay(call)

    def _begin(self, call: Call) -> None:
        if why := _why_not(self.model, call):
            raise UnsuitedError(why)
        self._signature, self._state = call.signature, State(self.model, self._device)
        if self._state.obstacle:
            raise UnsuitedError(self._state.obstacle)
        self._graphs.follow(self._state.fingerprint, self._state.storages[0])
        if self._graphs.failure:
            raise UnsuitedError(self._graphs.failure)

    def _on_trial(self, inputs: dict[str, Any], call: Call) -> Any:
        """A capture runs the model twice more, which only one without a state of its own allows."""
        before = list(map(copy.copy, call.cache.layers))
        output = self._forward(**inputs)
        after, call.cache.layers = call.cache.layers, before
        try:
            if self._state.has_changed() or self._state.has_been_written():
                raise self._failure("a step changes its attributes or its buffers")
            self._graphs.is_pure = True
            return self._replay(call)
        except UnsuitedError as error:
            self._stop(str(error))
        call.cache.layers = after
        return output

    def _replay(self, call: Call) -> Any:
        step = self._step_for(call)
        output = step.replay(call)
        if self._state.has_changed():  # asked only now, while the GPU is busy
            raise UnsuitedError("the model changed during the call")
        step.buffers.show(call.cache, call.position + 1)
        self._tensors = caches.tensors_of(call.cache)
        return output

    def _step_for(self, call: Call) -> Step:
        if self._step is not None and self._key[0] == call.capacity:
            return self._step
        # The buffers are only ever used on the stream that they were allocated on.
        key = call.capacity, self._signature, capture.stream_of(self._device)
        step: Step | None = self._graphs.take(key)
        if step is None:
            step = self._captured(call)
        else:
            step.load(call)
        step.buffers.show(call.cache, call.position)
        self._give_back()
        self._step, self._key = step, key
        return step

    def _captured(self, call: Call) -> Step:
        if (size := caches.size_of(call.cache, call.capacity)) > self._room:
            raise UnsuitedError(f"its cache would take over 1/{_SHARE} of the GPU's memory")
        if self._state.has_changed():
            raise UnsuitedError("the model changed during the call")
        self._graphs.shrink(self._room - size)
        try:
            step = Step(call)
            step.load(call)
            step.capture(self._forward, call)
        except torch.OutOfMemoryError:
            self._graphs.shrink(0)
            raise UnsuitedError("there was no memory for a static cache") from None
        except UnsuitedError as error:
            raise self._failure(str(error)) from None
        except Exception as error:
            said = str(error).partition("\n")[0]
            raise self._failure(f"its step cannot be captured ({said})") from None
        return step

    def _failure(self, reason: str) -> UnsuitedError:
        """It is remembered until the model changes."""
        if reason != self._graphs.warned:
            name = type(self.model).__name__
            warnings.warn(f"{name} generates without a CUDA graph, as {reason}", stacklevel=2)
        self._graphs.failure = self._graphs.warned = reason
        return UnsuitedError(reason)
