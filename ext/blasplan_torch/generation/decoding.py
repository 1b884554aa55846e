"""One call of `generate`, whose steps are replayed for as long as that is right."""

import copy
import operator
import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from . import caches, capture
from .graphs import Graphs, UnsuitedError
from .state import State
from .step import Call, Step, call_of, is_prompt, why_not

_SHARE = 8  # a model's static caches take at most one part in so many of the GPU's memory
_UNUSUAL = "its cache is the caller's, or not a dynamic one of keys and values"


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
        if self._cache is None or (self._state is None and is_prompt(inputs)):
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
        if not caches.is_usual(call.cache):
            raise UnsuitedError(_UNUSUAL)
        if why := why_not(self.model, call.constants):
            raise UnsuitedError(why)
        self._signature, self._state = call.signature, State(self.model, self._device)
        self._graphs.follow(self._state)

    def _on_trial(self, inputs: dict[str, Any], call: Call) -> Any:
        """A capture runs the model twice more, which only one without a state of its own allows."""
        before = list(map(copy.copy, call.cache.layers))
        output = self._forward(**inputs)
        after, call.cache.layers = call.cache.layers, before
        try:
            with self._graphs.remembering_failure(self.model):
                self._state.check_untouched()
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
        with self._graphs.remembering_failure(self.model):
            step = Step(call)
            step.load(call)
            step.capture(self._forward, call)
        return step
